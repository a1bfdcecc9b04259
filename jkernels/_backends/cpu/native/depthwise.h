#pragma once

#include "parallel.h"
#include "problem.h"

namespace jk {

// The axis from dy back to dx.
Axis Transposed(const Axis& forward);

// Runs a forward or backward pass on arrays that are not empty. False if memory ran out.
bool RunDepthwise(const Problem& problem, const Build& build, const Pool& pool);

}  // namespace jk
