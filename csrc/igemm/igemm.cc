// The indirect GEMM kernel: the forward pass or dx of a pointwise or dense layer, or of wide
// groups.
//
// A task is a block of pixels by a slice of output channels. Its windows are read where they lie,
// through a table of pointers, and its weights in packed panels. The multiply-add units bound it,
// unless there are so few pixels that reading the weights does.
#include <cmath>

#include "igemm/product.h"
#include "runtime/kernels.h"

namespace jk {
namespace {

constexpr double kWorkPerPointer = 40;
constexpr Index kBlockWork = 2 << 20, kLeastRows = 48, kMostRows = 384;  // if the weights are kept
constexpr Index kMostPointers = 64 << 10, kMostBorderFloats = 1 << 20;

struct IgemmPlan : Operator {
  const Convolution p;
  const Index threads = machine.ThreadsFor(Work(p));
  std::vector<Phase> phases;
  std::vector<Blocks> blocks;  // of each phase
  Cut slices;
  Index tasks;
  bool slices_outermost;  // whether a thread keeps its slice and changes its block

  IgemmPlan(const Convolution& given, const Machine& machine)
      : Operator(machine), p(Flattened(InLanes(given))) {
    const Index count = Volume(Phase::Counts(p)), others = p.weight_batch * p.groups * count;
    for (Index number = 0; number < count; ++number) phases.emplace_back(p, number);
    const Index rows = phases[0].grid.count(), merged = phases[0].merged;
    const Index segments = CeilDiv(Taps(p), count * merged) * phases[0].units,
                inputs = p.source_per_group;
    const Index depth = segments * phases[0].length,
                weights = depth * RoundUp(p.target_per_group, uk.panel);
    const bool is_kept = weights <= KeptFloats(), is_staged = Source::IsStaged(p);
    slices_outermost = weights > rows * inputs;

    const Index tallest =
        is_kept ? clamp(kBlockWork / weights, kLeastRows, kMostRows) : RowsPerFetch(p);
    const Index listed = merged > 1 ? kMostBorderFloats / depth : kMostPointers / segments;
    const Index kept = is_kept || slices_outermost ? KeptFloats() / depth : 0;
    const Index widest = is_kept ? kept : ChunkFloats() / min(depth, kChunkDepth);
    const double fetch = kWorkPerFloat * inputs * (1 + is_staged) + kWorkPerPointer * segments;
    const Schedule found =
        ScheduleProduct({rows, 1, kTileRows, max(min(tallest, listed), kTileRows), fetch},
                        PanelSide(uk, p.target_per_group, widest, WorkPerWeight(p) * depth, kept),
                        depth + kWorkPerFloat, others, threads);
    for (const Phase& phase : phases) blocks.emplace_back(phase.grid, found.rows.parts, is_staged);
    slices = found.columns, tasks = others * blocks[0].count() * slices.parts, work = found.work;
  }

  void Run(const Arrays&, const Pool&) const override;

  Cost cost() const override {
    const Index vectors = CeilDiv(p.target_per_group, uk.lanes), groups = p.weight_batch * p.groups;
    const double targets = Images(p) * p.groups * TargetPixels(p);
    Cost c = ArrayCost(p, uk.lanes) + WeightCost(p, uk.lanes);
    double depth = 0;
    for (const Phase& phase : phases) {
      const double rows = double(groups) * phase.grid.count();
      depth += rows * phase.depth;
      c.steps += rows * phase.starts.size() * (0.4 + 3.0 / phase.grid.sizes[2]);
      c.steps += (phases.size() > 1) * rows * (1 + 8.0 / phase.grid.sizes[2]);
      c.transposes +=
          !!phase.depth * Images(p) * SourceView(p).Transposes(p.source_per_group, uk.lanes);
    }
    // A tile skips a tap if all its rows read padding, which holds for about half of those that do.
    const double real = Images(p) * SourceChannels(p) * RealPairs(p.axes[0]) *
                        RealPairs(p.axes[1]) * RealPairs(p.axes[2]);
    depth = std::sqrt(depth * real) / (p.dot ? p.dot->speed : 1);
    c.products = depth * vectors, c.loads = depth * (vectors * uk.lanes % uk.panel > 0);
    c.moves += 1.5 * targets * vectors;
    if (p.channels_first && phases.size() > 1) {
      c.scalars = targets * p.target_per_group;
    } else {
      c.transposes += Images(p) * TargetView(p).Transposes(p.target_per_group, uk.lanes);
    }
    return c;
  }
};

class IgemmWorker : public Worker {
 public:
  IgemmWorker(const IgemmPlan& plan, const Problem& p, Workspace& workspace)
      : plan_(plan), product_(p, plan.uk, workspace) {}

  void Run(Index task) override {
    const Index outer = task / (blocks_ * slices_), phase = outer % plan_.phases.size();
    const Index block = plan_.slices_outermost ? task % blocks_ : task / slices_ % blocks_;
    const Slice slice = SliceOf(task), next = SliceOf(min(task + 1, plan_.tasks - 1));
    product_.SetPhase(plan_.phases[phase]);
    // A later phase may have a smaller grid, and so another number of blocks.
    for (Index own = block; own < plan_.blocks[phase].count(); own += blocks_) {
      if (std::exchange(listed_, {outer, own}) != std::pair(outer, own)) {
        product_.SetBlock(plan_.blocks[phase][own], slice.weight_index, slice.group);
      }
      product_.Run(slice, next == slice ? Lookahead() : product_.Ahead(next));
    }
  }

 private:
  Slice SliceOf(Index task) const {
    const Index number = (plan_.slices_outermost ? task / blocks_ : task) % slices_;
    const Index group = task / (blocks_ * slices_ * plan_.phases.size());
    return {group / plan_.p.groups, group % plan_.p.groups, plan_.slices[number]};
  }

  const IgemmPlan& plan_;
  const Index blocks_ = plan_.blocks[0].count(), slices_ = plan_.slices.parts;
  Product product_;
  std::pair<Index, Index> listed_ = {-1, -1};
};

void IgemmPlan::Run(const Arrays& arrays, const Pool& pool) const {
  const Problem problem(p, arrays);
  RunTasks<IgemmWorker>(pool, *this, problem);
}

}  // namespace

Plan PlanIgemm(const Convolution& p, const Machine& machine) {
  return PlanPacked(p, machine, PlanWgrad, Make<IgemmPlan>);
}

}  // namespace jk
