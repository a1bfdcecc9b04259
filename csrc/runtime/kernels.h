// The four kernels. Each runs a whole pass on arrays that are not empty, or throws bad_alloc.
#pragma once

#include "runtime/parallel.h"
#include "ukernels/microkernels.h"

namespace jk {

void RunDwconvNhwc(const Problem&, const Microkernels&, const Pool&);
void RunDwconvNchw(const Problem&, const Microkernels&, const Pool&);
void RunDwconvNchwFlat(const Problem&, const Microkernels&, const Pool&);
void RunGemm(const Problem&, const Microkernels&, const Pool&);

}  // namespace jk
