// The backward pass of pooling: each element of dy goes to its whole window, or to its maximum.
//
// A task owns a band of dx along the outermost axis. It sums in scratch every window that meets the
// band, in the order of dy, so the bands do not affect the result. Memory bounds it.
#include "pool/windows.h"

namespace jk {
namespace {

constexpr Index kBandFloats = 32 << 10;

struct BackwardPlan : Operator {
  const Pooling p;
  int outer = 0;
  Index step;  // in x, along the outermost axis
  Index band, bands, threads, tasks;

  BackwardPlan(const Pooling& p, const Machine& machine)
      : Operator(machine), p(p), threads(machine.ThreadsFor(Work(p))) {
    while (outer < 2 && IsUnit(p.axes[outer])) ++outer;
    const Axis& a = p.axes[outer];
    step = Volume(Along(p.axes, &Axis::source)) / a.source * p.channels;
    band = RoundUp(max({kBandFloats / step, 8 * (Extent(a) - a.stride), Index{1}}), a.stride);
    bands = CeilDiv(a.source, band), tasks = p.images * bands;
  }

  void Run(const Arrays&, const Pool&) const override;
};

class BackwardWorker : public Worker {
 public:
  BackwardWorker(const BackwardPlan& plan, const Arrays& arrays, Workspace& workspace)
      : plan_(plan), p_(plan.p), arrays_(arrays), sums_(workspace.Next()) {}

  void Run(Index task) override {
    const Axis &a = p_.axes[plan_.outer], &w = p_.axes[2];
    const Index image = task / plan_.bands, channels = p_.channels, step = plan_.step;
    const Range band = Range{0, a.source}.Part(task % plan_.bands, plan_.band);
    const Range met = RealReads(Transposed(a), band);
    const Range read = met.size() ? RealReads(a, met) : band;
    const Range held = {min(band.first, read.first), max(band.end, read.end)};
    float* const sums = sums_.Get(held.size() * step + plan_.uk.lanes);
    Zero(sums, held.size() * step + plan_.uk.lanes);

    const Index rows = p_.axes[0].target * p_.axes[1].target, per_step = rows / a.target;
    const Range own =
        plan_.outer == 2 ? Range{0, 1} : Range{met.first * per_step, met.end * per_step};
    const Input* const x = p_.is_max ? &arrays_.forward_input : nullptr;
    for (Index row = image * rows + own.first; row < image * rows + own.end; ++row) {
      const Range targets = plan_.outer == 2 ? met : Range{0, w.target};
      ForEachWindow(p_.axes, channels, row, targets, x, taps_, [&](Range alike) {
        const bool is_joined = w.stride == 1 && channels % plan_.uk.lanes;
        plan_.uk.pool_gradient({&arrays_.source, x, (row * w.target + alike.first) * channels,
                                is_joined ? Rows{0, 1, alike.size() * channels, 0}
                                          : Rows{0, alike.size(), channels, w.stride * channels},
                                taps_.data(), taps_.data() + taps_.size(), sums,
                                (image * a.source + held.first) * step});
      });
    }
    plan_.uk.write(sums + (band.first - held.first) * step, 0, arrays_.target,
                   {(image * a.source + band.first) * step, 1, band.size() * step, 0});
  }

 private:
  const BackwardPlan& plan_;
  const Pooling& p_;
  const Arrays& arrays_;
  Reusable& sums_;
  std::vector<Index> taps_;
};

void BackwardPlan::Run(const Arrays& arrays, const Pool& pool) const {
  RunTasks<BackwardWorker>(pool, *this, arrays);
}

}  // namespace

Plan PlanPoolBackward(const Pooling& p, const Machine& machine) {
  return std::make_unique<BackwardPlan>(p, machine);
}

}  // namespace jk
