#pragma once

#include <string_view>
#include <vector>

#include "problem.h"

namespace jk {

// The builds that this processor can run, the fastest first.
const std::vector<const Build*>& RunnableBuilds();

// The first runnable build, from the one named onwards, whose vectors these channels fill.
// Null if no runnable build has that name.
const Build* FindBuild(std::string_view name, Index channels);

}  // namespace jk
