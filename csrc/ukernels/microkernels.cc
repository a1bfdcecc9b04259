// One instruction set's microkernels. This is the only file that is compiled more than once.
#include "ukernels/dwconv.h"
#include "ukernels/fft.h"
#include "ukernels/fir.h"
#include "ukernels/gather.h"
#include "ukernels/guard.h"
#include "ukernels/igemm.h"
#include "ukernels/moments.h"
#include "ukernels/norm.h"
#include "ukernels/pool.h"
#include "ukernels/shuffle.h"
#include "ukernels/softmax.h"
#include "ukernels/transfer.h"
#include "ukernels/wgrad.h"
#include "ukernels/winograd_dw.h"

#define JK_QUOTE_TOKEN(name) #name
#define JK_QUOTE(name) JK_QUOTE_TOKEN(name)

namespace jk::JK_ISA {

template <class T>
constexpr FirKernels<T> kFirKernels = {FirConvolve<T>, FirCorrelate<T>, Deinterleave<T>,
                                       Interleave<T>,  Widen<T>,        Settle<T>};

extern const Microkernels kMicrokernels = {JK_QUOTE(JK_ISA),
                                           kLanes,
                                           JK_TILE,
                                           kPanel,
                                           Activations::kNames,
                                           Read,
                                           ReadScaled,
                                           Write,
                                           Add,
                                           Unzip,
                                           Zip,
                                           SumColumns,
                                           SumRows,
                                           Transpose,
                                           PickLanes,
                                           SplatEach,
                                           Dwconv,
                                           DwconvWgrad,
                                           Igemm<MultiplyAdd>,
                                           Wgrad<MultiplyAdd>,
                                           Pack,
                                           kWinograd<FloatPoints>,
                                           WinogradDy,
                                           WinogradTaps,
                                           QuietCells,
                                           FindTypical,
                                           AreCoarse,
                                           kFirKernels<float>,
                                           kFirKernels<double>,
                                           {Fft, InverseFft, MultiplySpectra, Dot},
                                           CopyDoubles,
                                           GatherRows,
                                           Resample,
                                           PoolWindows,
                                           PoolGradient,
                                           RowMoments,
                                           ColumnMoments,
                                           MergeMoments,
                                           RunNormPass<NormPass::kForward>,
                                           RunNormPass<NormPass::kSums>,
                                           RunNormPass<NormPass::kDx>,
                                           ScoreStepOf,
                                           SoftmaxGradient};

}  // namespace jk::JK_ISA
