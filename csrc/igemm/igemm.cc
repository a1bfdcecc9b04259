// The indirect GEMM kernel: the forward pass or dx of a pointwise or dense layer, or of wide
// groups.
//
// A task is a block of pixels by a slice of output channels. Its windows are read where they lie,
// through a table of pointers, and its weights in packed panels. The multiply-add units bound it,
// unless there are so few pixels that reading the weights does.
#include "igemm/planar.h"
#include "igemm/product.h"

namespace jk {
namespace {

struct IgemmPlan {
  const Problem p;
  const Microkernels& uk;
  Index threads, phases, blocks, panels, slices, tasks;
  Index wanted_blocks;
  bool slices_outermost;  // whether a thread keeps its slice and changes its block

  IgemmPlan(const Problem& given, const Microkernels& uk, const Pool& pool)
      : p(Flattened(given)), uk(uk), threads(UsefulThreads(pool, Work(p))) {
    phases = Volume(Phase::Counts(p)), panels = CeilDiv(p.target_per_group, uk.panel);
    const Phase phase(p, 0);
    const Index rows = phase.grid.count(), segments = CeilDiv(Taps(p), phases * phase.merged);
    const Index depth = segments * phase.merged * p.source_per_group;
    const Index weights = depth * panels * uk.panel, chunk = min(depth, kChunkDepth) * uk.panel;

    // A block must be worth the reading, or the packing, of weights that do not stay in cache.
    const bool is_kept = weights <= kKeptFloats;
    slices = is_kept ? 1 : CeilDiv(panels, max<Index>(kChunkFloats / chunk, 1));
    const Index most = is_kept         ? clamp<Index>((2 << 20) / weights, 48, 384)
                       : p.is_prepared ? 200
                                       : 400;
    const Index listed = phase.merged > 1 ? (1 << 20) / depth : (64 << 10) / segments;
    wanted_blocks = CeilDiv(rows, max<Index>(min(most, listed), 6));

    // For more tasks, cut the longer side, so that threads share the smaller operand. Few weights
    // cost less to share than the rows of the target do.
    const Index others = p.weight_batch * p.groups * phases;
    const Index enough = threads == 1 ? 1 : min<double>(Work(p) / kWorkPerTask, 8 * threads);
    while (others * wanted_blocks * slices < max(enough, threads)) {
      const Index height = rows / wanted_blocks, width = p.target_per_group / slices;
      const bool cuts_rows = rows >= 12 * (wanted_blocks + 1), cuts_columns = slices < panels;
      if (!cuts_rows && !cuts_columns) break;
      const bool is_tall = is_kept ? rows >= 24 * threads : height > 2 * width;
      ++(cuts_rows && (is_tall || !cuts_columns) ? wanted_blocks : slices);
    }
    blocks = BlocksOf(phase).count(), tasks = others * blocks * slices;
    slices_outermost = weights > rows * p.source_per_group;
  }

  Blocks BlocksOf(const Phase& phase) const {
    return {phase.grid, wanted_blocks, Source::IsStaged(p)};
  }
};

class IgemmWorker {
 public:
  IgemmWorker(const IgemmPlan& plan, Workspace& workspace)
      : plan_(plan), product_(plan.p, plan.uk, workspace) {}

  void Run(Index task) {
    const Index outer = task / (plan_.blocks * plan_.slices);
    const Index block =
        plan_.slices_outermost ? task % plan_.blocks : task / plan_.slices % plan_.blocks;
    const Slice slice = SliceOf(task);
    const Blocks blocks = plan_.BlocksOf(product_.SetPhase(outer % plan_.phases));
    // A later phase may have a smaller grid, and so another number of blocks.
    for (Index own = block; own < blocks.count(); own += plan_.blocks) {
      if (listed_ != std::pair(outer, own)) {
        product_.SetBlock(blocks[own], slice.weight_index, slice.group), listed_ = {outer, own};
      }
      const Slice next = SliceOf(min(task + 1, plan_.tasks - 1));
      product_.Run(slice, next == slice ? Lookahead() : product_.Ahead(next));
    }
  }

 private:
  Slice SliceOf(Index task) const {
    const Index number = (plan_.slices_outermost ? task / plan_.blocks : task) % plan_.slices;
    const Index group = task / (plan_.blocks * plan_.slices * plan_.phases), panel = plan_.uk.panel;
    const Range own = Range{0, plan_.panels}.Share(number, plan_.slices);
    return {group / plan_.p.groups,
            group % plan_.p.groups,
            {own.first * panel, min(own.end * panel, plan_.p.target_per_group)}};
  }

  const IgemmPlan& plan_;
  Product product_;
  std::pair<Index, Index> listed_ = {-1, -1};
};

void FindTarget(const Problem& p, const Microkernels& uk, const Pool& pool) {
  RunWorkers<IgemmWorker>(pool, IgemmPlan(p, uk, pool));
}

}  // namespace

void RunIgemm(const Problem& p, const Microkernels& uk, const Pool& pool) {
  RunPacked(p, uk, pool, RunWgrad, FindTarget);
}

}  // namespace jk
