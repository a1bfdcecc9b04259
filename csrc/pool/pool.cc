// The pooling kernel, channels-last: the maximum or the sum of each window, without its padding.
//
// A task is some rows of targets. Adjacent targets whose windows are cut alike share one call of
// the microkernel. Memory bounds it.
#include "dwconv/taps.h"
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
    const auto& [d, h, w] = p_.axes;
    const Index channels = p_.groups, plane = row / h.target, image = plane / d.target;
    const Index at = (row * w.target + targets.first) * channels;
    float* const to = is_direct_ ? static_cast<float*>(p_.target.data) + at : row_;
    const Range whole = {CeilDiv(w.pad, w.stride),
                         FloorDiv(w.source + w.pad - Extent(w), w.stride) + 1};
    for (Index x = targets.first, end; x < targets.end; x = end) {
      end = x >= whole.first && x < whole.end ? min(whole.end, targets.end) : x + 1;
      taps_.clear();
      ForEachRealTap(d, plane % d.target, [&](Index, Index z) {
        ForEachRealTap(p_.axes[1], row % p_.axes[1].target, [&](Index, Index y) {
          const Index line =
              ((image * p_.axes[0].source + z) * p_.axes[1].source + y) * p_.axes[2].source;
          ForEachRealTap(p_.axes[2], x,
                         [&](Index, Index own) { taps_.push_back((line + own) * channels); });
        });
      });
      plan_.uk.pool({&p_.source,
                     {0, end - x, channels, w.stride * channels},
                     taps_.data(),
                     taps_.data() + taps_.size(),
                     p_.kernel == Kernel::kMaxPool,
                     to + (x - targets.first) * pitch_,
                     pitch_});
    }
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
  RunWorkers<PoolWorker>(pool, PoolPlan(p, uk, pool));
}

}  // namespace jk
