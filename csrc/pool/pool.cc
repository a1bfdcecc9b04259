// The pooling kernel, channels-last: the maximum or the sum of each window, without its padding.
//
// A task is some rows of targets. Memory bounds it.
#include "pool/windows.h"
#include "runtime/kernels.h"
#include "runtime/workspace.h"

namespace jk {
namespace {

struct PoolPlan {
  const Problem& p;
  const Microkernels& uk;
  Index width, pieces;  // A long row is cut into pieces of this width.
  Index units, threads, tasks;

  PoolPlan(const Problem& p, const Microkernels& uk, const Pool& pool)
      : p(p), uk(uk), threads(UsefulThreads(pool, Work(p))) {
    width = EvenPart(p.axes[2].target, 4096 / p.groups), pieces = CeilDiv(p.axes[2].target, width);
    units = p.weight_batch * p.batch * p.axes[0].target * p.axes[1].target * pieces;
    tasks = min(units, 8 * threads);
  }
};

class PoolWorker {
 public:
  PoolWorker(const PoolPlan& plan, Workspace& workspace)
      : plan_(plan),
        p_(plan.p),
        pitch_(RoundUp(p_.groups, plan.uk.lanes)),
        is_direct_(IsPlain(p_.target) && pitch_ == p_.groups && !HasBound(p_.target.clamp)),
        row_(workspace.Next().Get(is_direct_ ? 0 : plan.width * pitch_)) {}

  void Run(Index task) {
    const Range own = Range{0, plan_.units}.Share(task, plan_.tasks);
    for (Index unit = own.first; unit < own.end; ++unit) {
      RunPiece(unit / plan_.pieces,
               Range{0, p_.axes[2].target}.Part(unit % plan_.pieces, plan_.width));
    }
  }

 private:
  void RunPiece(Index row, Range targets) {
    const Index channels = p_.groups, at = (row * p_.axes[2].target + targets.first) * channels;
    float* const to = is_direct_ ? static_cast<float*>(p_.target.data) + at : row_;
    ForEachWindow(p_.axes, channels, row, targets, false, taps_, [&](Range x) {
      plan_.uk.pool({&p_.source,
                     {0, x.size(), channels, p_.axes[2].stride * channels},
                     taps_.data(),
                     taps_.data() + taps_.size(),
                     p_.kernel == Kernel::kMaxPool,
                     to + (x.first - targets.first) * pitch_,
                     pitch_});
    });
    if (!is_direct_)
      plan_.uk.write(row_, pitch_, p_.target, {at, targets.size(), channels, channels});
  }

  const PoolPlan& plan_;
  const Problem& p_;
  const Index pitch_;
  const bool is_direct_;
  float* const row_;
  std::vector<Index> taps_;
};

}  // namespace

void RunPool(const Problem& p, const Microkernels& uk, const Pool& pool) {
  if (p.backward) return RunPoolBackward(p, uk, pool);
  RunWorkers<PoolWorker>(pool, PoolPlan(p, uk, pool));
}

}  // namespace jk
