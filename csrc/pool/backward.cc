// The backward pass of pooling: each element of dy goes to its whole window, or to its maximum.
//
// A task owns a band of dx along the outermost axis. It sums in scratch every window that meets the
// band, in the order of dy, so the bands do not affect the result. Memory bounds it.
#include "pool/windows.h"
#include "runtime/kernels.h"
#include "runtime/workspace.h"

namespace jk {
namespace {

constexpr Index kBandFloats = 32 << 10;

struct BackwardPlan {
  const Problem& p;
  const Microkernels& uk;
  Axis axes[3];  // of the forward pass
  int outer = 0;
  Index step;  // in x, along the outermost axis
  Index band, bands, threads, tasks;

  BackwardPlan(const Problem& p, const Microkernels& uk, const Pool& pool)
      : p(p), uk(uk), threads(UsefulThreads(pool, Work(p))) {
    for (int i = 0; i < 3; ++i) axes[i] = Transposed(p.axes[i]);
    while (outer < 2 && axes[outer].source == 1 && axes[outer].target == 1 && !axes[outer].pad)
      ++outer;
    const Axis& a = axes[outer];
    step = TargetPixels(p) / a.source * p.groups;
    band = RoundUp(max({kBandFloats / step, 8 * (Extent(a) - a.stride), Index{1}}), a.stride);
    bands = CeilDiv(a.source, band), tasks = p.weight_batch * p.batch * bands;
  }
};

class BackwardWorker {
 public:
  BackwardWorker(const BackwardPlan& plan, Workspace& workspace)
      : plan_(plan), p_(plan.p), sums_(workspace.Next()) {}

  void Run(Index task) {
    const Axis &a = plan_.axes[plan_.outer], &w = plan_.axes[2];
    const Index image = task / plan_.bands, channels = p_.groups, step = plan_.step;
    const Range band = Range{0, a.source}.Part(task % plan_.bands, plan_.band);
    const Range met = RealReads(p_.axes[plan_.outer], band);
    const Range read = met.size() ? RealReads(a, met) : band;
    const Range held = {min(band.first, read.first), max(band.end, read.end)};
    float* const sums = sums_.Get(held.size() * step + plan_.uk.lanes);
    Zero(sums, held.size() * step + plan_.uk.lanes);

    const Index rows = SourcePixels(p_) / w.target, per_step = rows / a.target;
    const Range own =
        plan_.outer == 2 ? Range{0, 1} : Range{met.first * per_step, met.end * per_step};
    const Input* const x = p_.kernel == Kernel::kMaxPool ? &p_.forward_input : nullptr;
    for (Index row = image * rows + own.first; row < image * rows + own.end; ++row) {
      const Range targets = plan_.outer == 2 ? met : Range{0, w.target};
      ForEachWindow(plan_.axes, channels, row, targets, x, taps_, [&](Range alike) {
        plan_.uk.pool_gradient({&p_.source,
                                x,
                                (row * w.target + alike.first) * channels,
                                {0, alike.size(), channels, w.stride * channels},
                                taps_.data(),
                                taps_.data() + taps_.size(),
                                sums,
                                (image * a.source + held.first) * step});
      });
    }
    plan_.uk.write(sums + (band.first - held.first) * step, 0, p_.target,
                   {(image * a.source + band.first) * step, 1, band.size() * step, 0});
  }

 private:
  const BackwardPlan& plan_;
  const Problem& p_;
  Reusable& sums_;
  std::vector<Index> taps_;
};

}  // namespace

void RunPoolBackward(const Problem& p, const Microkernels& uk, const Pool& pool) {
  RunWorkers<BackwardWorker>(pool, BackwardPlan(p, uk, pool));
}

}  // namespace jk
