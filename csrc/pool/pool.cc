// The pooling kernel, channels-last: the maximum or the sum of each window, without its padding.
//
// A task is some rows of targets. Memory bounds it.
#include "pool/windows.h"

namespace jk {
namespace {

constexpr Index kPieceFloats = 4096;

struct PoolPlan : Operator {
  const Pooling p;
  const Index width = EvenPart(p.axes[2].target, kPieceFloats / p.channels);  // of a piece of a row
  const Index pieces = CeilDiv(p.axes[2].target, width);
  const Index units = p.images * p.axes[0].target * p.axes[1].target * pieces;
  const Index threads = machine.ThreadsFor(Work(p)), tasks = min(units, 8 * threads);

  PoolPlan(const Pooling& p, const Machine& machine) : Operator(machine), p(p) {}

  void Run(const Arrays&, const Pool&) const override;
};

class PoolWorker : public Worker {
 public:
  PoolWorker(const PoolPlan& plan, const Arrays& arrays, Workspace& workspace)
      : plan_(plan),
        p_(plan.p),
        x_(arrays.source),
        y_(arrays.target),
        pitch_(RoundUp(p_.channels, plan.uk.lanes)),
        is_direct_(IsPlain(y_) && pitch_ == p_.channels && !HasBound(y_.clamp)),
        row_(workspace.Next().Get(is_direct_ ? 0 : plan.width * pitch_)) {}

  void Run(Index task) override {
    const Range own = Range{0, plan_.units}.Share(task, plan_.tasks);
    for (Index unit = own.first; unit < own.end; ++unit) {
      RunPiece(unit / plan_.pieces,
               Range{0, p_.axes[2].target}.Part(unit % plan_.pieces, plan_.width));
    }
  }

 private:
  void RunPiece(Index row, Range targets) {
    const Index channels = p_.channels, at = (row * p_.axes[2].target + targets.first) * channels;
    float* const to = is_direct_ ? static_cast<float*>(y_.data) + at : row_;
    ForEachWindow(p_.axes, channels, row, targets, false, taps_, [&](Range x) {
      plan_.uk.pool({&x_,
                     {0, x.size(), channels, p_.axes[2].stride * channels},
                     taps_.data(),
                     taps_.data() + taps_.size(),
                     p_.is_max,
                     to + (x.first - targets.first) * pitch_,
                     pitch_});
    });
    if (!is_direct_) plan_.uk.write(row_, pitch_, y_, {at, targets.size(), channels, channels});
  }

  const PoolPlan& plan_;
  const Pooling& p_;
  const Input& x_;
  const Output& y_;
  const Index pitch_;
  const bool is_direct_;
  float* const row_;
  std::vector<Index> taps_;
};

void PoolPlan::Run(const Arrays& arrays, const Pool& pool) const {
  RunTasks<PoolWorker>(pool, *this, arrays);
}

}  // namespace

Plan PlanPool(const Pooling& p, const Machine& machine) {
  return p.backward ? PlanPoolBackward(p, machine) : std::make_unique<PoolPlan>(p, machine);
}

}  // namespace jk
