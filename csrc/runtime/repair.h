#pragma once

#include "runtime/kernels.h"

namespace jk {

// Follows a backward pass of a kernel whose vectors lie along the pixels.
void RepairDw(const Problem&, const Microkernels&, const Pool&, KernelFunction kernel);

}  // namespace jk
