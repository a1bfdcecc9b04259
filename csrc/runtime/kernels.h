// The kernels. Each runs a whole pass on arrays that are not empty, or throws bad_alloc.
#pragma once

#include "runtime/parallel.h"
#include "ukernels/microkernels.h"

namespace jk {

using KernelFunction = void (*)(const Problem&, const Microkernels&, const Pool&);

void RunDwconvNhwc(const Problem&, const Microkernels&, const Pool&);
void RunDwconvNchw(const Problem&, const Microkernels&, const Pool&);
void RunDwconvNchwFlat(const Problem&, const Microkernels&, const Pool&);
void RunFir(const Problem&, const Microkernels&, const Pool&);
void RunFft(const Problem&, const Microkernels&, const Pool&);
void RunGemm(const Problem&, const Microkernels&, const Pool&);
void RunIgemm(const Problem&, const Microkernels&, const Pool&);
void RunWinograd(const Problem&, const Microkernels&, const Pool&);
void RunWgrad(const Problem&, const Microkernels&, const Pool&);  // igemm's dw and dbias
void RunWinogradWgrad(const Problem&, const Microkernels&, const Pool&);
void RunPool(const Problem&, const Microkernels&, const Pool&);
void RunPoolBackward(const Problem&, const Microkernels&, const Pool&);
void RunMoments(const Problem&, const Microkernels&, const Pool&);
void RunNorm(const Problem&, const Microkernels&, const Pool&);
void RunBlock(const Block&, const Microkernels&, const Pool&);

}  // namespace jk
