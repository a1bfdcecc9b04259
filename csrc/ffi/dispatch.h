// Checks and runs a custom call, which is one layer or the layers of a block.
#pragma once

#include "ffi/call.h"

namespace jk {

using FindIsa = std::function<const Microkernels*(const Problem&)>;

// Returns what is wrong with the calls, or null after running them. It may throw bad_alloc.
const char* CheckAndRun(std::vector<Call>& calls, const FindIsa& find_isa, const Pool& pool);

}  // namespace jk
