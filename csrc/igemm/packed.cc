// The passes of the packed GEMM and of Winograd. A channels-first backward pass works on
// channels-last copies of w and of dw: every phase of a stride would otherwise read all of w, for
// the few taps that it needs.
#include "runtime/kernels.h"
#include "runtime/platform.h"

namespace jk {
namespace {

// From the forward pass's [source, target, tap] to [mirrored tap, source, group, target].
void MirrorWeights(const Problem& p, const Machine& machine, const Pool& pool, float* to) {
  const Index taps = Taps(p), sources = p.source_per_group, targets = p.target_per_group;
  const Index all = TargetChannels(p), rows = p.weight_batch * p.groups * sources;
  const Index threads = machine.ThreadsFor(kWorkPerFloat * rows * targets * taps);
  const Index tasks = min(rows, 8 * threads);
  ParallelFor(pool, threads, tasks, [&](Index task, Workspace&) {
    const Range own = Range{0, rows}.Share(task, tasks);
    for (Index row = own.first; row < own.end; ++row) {
      const Index group = row / sources, last_tap = (taps - 1) * sources + row % sources;
      float* const first =
          to + group / p.groups * Weights(p) + last_tap * all + group % p.groups * targets;
      ReadTransposed(machine.uk, p.stored_weights, {row * targets * taps, targets, taps, taps},
                     first, -sources * all);
    }
  });
}

// From [tap, input, output] to dw, which is [output, input, tap].
void TransposeDw(const Problem& p, const Machine& machine, const Pool& pool, const float* from) {
  constexpr Index kOutputs = 64;
  const Index taps = Taps(p), inputs = p.target_per_group, outputs = SourceChannels(p);
  const Range all = {0, outputs}, depth = {0, inputs};
  const Index together = kMaxLanes * max<Index>(8 / taps, 1);
  const Index down = depth.Parts(together), parts = all.Parts(kOutputs) * down;
  const Index threads = machine.ThreadsFor(kWorkPerFloat * p.weight_batch * Weights(p));
  ParallelFor(pool, threads, p.weight_batch * parts, [&](Index task, Workspace& workspace) {
    const Index first = task / parts * Weights(p);
    const Range columns = all.Part(task % parts / down, kOutputs),
                own = depth.Part(task % down, together);
    float* const rows = workspace.Next().Get(min(together, inputs) * taps * kOutputs);
    for (Index tap = 0; tap < taps; ++tap) {
      const Index at = first + (tap * inputs + own.first) * outputs + columns.first;
      machine.uk.read({from}, {at, own.size(), columns.size(), outputs}, rows + tap * kOutputs,
                      taps * kOutputs);
    }
    machine.uk.transpose(rows, {0, own.size() * taps, columns.size(), kOutputs},
                         p.dw + first + (columns.first * inputs + own.first) * taps, inputs * taps);
  });
}

struct PackedPlan : Operator {
  const Convolution p;
  const bool is_mirrored = p.planar_weights && p.mirrors_weights && p.finds_target;
  const bool copies_w = is_mirrored && Taps(p) * p.groups > 1;  // Otherwise they are in order.
  const bool copies_dw = p.planar_weights && p.finds_dw;
  Plan of_dw, of_target;

  PackedPlan(const Convolution& p, const Machine& machine, Planner dw, Planner target)
      : Operator(machine), p(p) {
    if (p.finds_dw || p.finds_dbias) of_dw = dw(ForDw(p), machine);
    Convolution own = ForDx(p);
    if (is_mirrored) own.planar_weights = own.mirrors_weights = false;
    if (p.finds_target) of_target = target(own, machine);
  }

  void Run(const Arrays& arrays, const Pool& pool) const override {
    const Index floats = (copies_w || copies_dw) * p.weight_batch * Weights(p);
    const SharedScratch copy(floats);
    AskForHugePages(copy, floats * sizeof(float));
    Arrays own = arrays;
    if (copies_dw) own.dw = copy;
    if (of_dw) of_dw->Run(own, pool);
    if (copies_dw) TransposeDw({p, arrays}, machine, pool, copy);
    if (copies_w) MirrorWeights({p, arrays}, machine, pool, copy), own.stored_weights = {copy};
    if (of_target) of_target->Run(own, pool);
  }

  Cost cost() const override {
    Cost copies;
    copies.loops = copies_w + copies_dw;
    copies.scalars = copies.loops * p.weight_batch * Weights(p);
    return copies + (of_dw ? of_dw->cost() : Cost()) + (of_target ? of_target->cost() : Cost());
  }
};

}  // namespace

Plan PlanPacked(const Convolution& p, const Machine& machine, Planner dw, Planner target) {
  return p.backward ? std::make_unique<PackedPlan>(p, machine, dw, target) : target(p, machine);
}

}  // namespace jk
