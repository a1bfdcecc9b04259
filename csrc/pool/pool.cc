// The pooling kernel, channels-last: the maximum or the sum of each window, without its padding.
//
// A task is some rows of targets. Where windows overlap much, it first reduces a row's sources down
// their columns, and then along the row, so a window costs its sides and not its area.
#include "pool/windows.h"

namespace jk {
namespace {

constexpr Index kPieceFloats = 4096;

struct PoolPlan : Operator {
  const Pooling p;
  const Axis& row = p.axes[2];
  const Index column_taps = p.axes[0].taps * p.axes[1].taps;
  // Columns fill the vectors, however few the channels are.
  const double filling = double(p.channels) / RoundUp(p.channels, uk.lanes);
  const bool is_separated =
      (column_taps + 1) * row.stride * filling + row.taps < column_taps * row.taps;
  const Index width =
      EvenPart(row.target, max(kPieceFloats / p.channels, 4 * Extent(row)));  // of a piece of a row
  const Index pieces = CeilDiv(row.target, width);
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
        is_direct_(IsPlain(y_) && p_.channels % plan.uk.lanes == 0 && !HasBound(y_.clamp)),
        results_(workspace.Next().Get(is_direct_ ? 0 : plan.width * p_.channels + plan.uk.lanes)),
        columns_(workspace.Next().Get(
            plan.is_separated * Reach(plan.row, plan.width) * p_.channels + plan.uk.lanes)) {}

  void Run(Index task) override {
    const Range own = Range{0, plan_.units}.Share(task, plan_.tasks);
    for (Index unit = own.first; unit < own.end; ++unit) {
      RunPiece(unit / plan_.pieces,
               Range{0, plan_.row.target}.Part(unit % plan_.pieces, plan_.width));
    }
  }

 private:
  void RunPiece(Index row, Range targets) {
    const Index at = (row * plan_.row.target + targets.first) * p_.channels;
    float* const to = is_direct_ ? static_cast<float*>(y_.data) + at : results_;
    if (const Range read = RealReads(plan_.row, targets); plan_.is_separated && read.size()) {
      Axis along = plan_.row;
      along.source = read.size(), along.pad += read.first;
      const Axis whole = {plan_.row.source, plan_.row.source};
      Reduce({p_.axes[0], p_.axes[1], whole}, x_, row, read, columns_);
      Reduce({{}, {}, along}, {columns_}, 0, targets, to);
    } else {
      Reduce(p_.axes, x_, row, targets, to);
    }
    if (!is_direct_) plan_.uk.write(results_, 0, y_, {at, 1, targets.size() * p_.channels, 0});
  }

  // It may write up to a vector past the end. With no stride, adjacent targets are one long row.
  void Reduce(const Axis (&axes)[3], const Input& x, Index row, Range targets, float* to) {
    const Index channels = p_.channels, stride = axes[2].stride;
    ForEachWindow(axes, channels, row, targets, false, taps_, [&](Range alike) {
      const Rows rows = stride == 1 ? Rows{0, 1, alike.size() * channels, 0}
                                    : Rows{0, alike.size(), channels, stride * channels};
      plan_.uk.pool({&x, rows, taps_.data(), taps_.data() + taps_.size(), p_.is_max,
                     to + (alike.first - targets.first) * channels, channels});
    });
  }

  const PoolPlan& plan_;
  const Pooling& p_;
  const Input& x_;
  const Output& y_;
  const bool is_direct_;
  float *const results_, *const columns_;
  std::vector<Index> taps_;
};

void PoolPlan::Run(const Arrays& arrays, const Pool& pool) const {
  RunTasks<PoolWorker>(pool, *this, arrays);
}

}  // namespace

Plan PlanPool(const Pooling& p, const Machine& machine) {
  if (!p.backward) return std::make_unique<PoolPlan>(p, machine);
  if (p.is_max || Volume(Along(p.axes, &Axis::stride)) > 1) return PlanPoolBackward(p, machine);
  // The gradient of a sum with no stride is another such sum.
  Pooling back = {false, false, p.images, p.channels};
  std::transform(p.axes, p.axes + 3, back.axes, Transposed);
  return PlanPool(back, machine);
}

}  // namespace jk
