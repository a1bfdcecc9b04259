#pragma once

#include "problem.h"

namespace jk {

// Cuts a problem into blocks that fit the caches, and tasks that threads can share.
Plan MakePlan(const Problem& problem, const Build& build);

}  // namespace jk
