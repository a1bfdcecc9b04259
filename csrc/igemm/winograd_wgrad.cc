// dw and dbias by Winograd: the transpose of F(4x4, 3x3) in its weights, with as few products.
//
// A task takes a slice of dw through a run of blocks of tiles. It transforms a block's x, and then
// its dy one panel at a time. The 36 products of a few inputs are transformed back at once, so only
// the nine taps are kept from block to block. If any is not finite, the direct product does it all
// again.
#include "igemm/tiles.h"
#include "runtime/kernels.h"

namespace jk {
namespace {

constexpr Index kChunk = 16;  // inputs
constexpr Index kBlockTiles = 48, kSliceChunks = 16, kTilesPerRun = 96;

// dy as the source of a layer that has no window.
Problem OfDy(Problem p) {
  for (Axis& a : p.axes) a = {a.source, a.source, 1, 1, 1, 1, 0};
  return p;
}

// Blocks and runs fix the order of the sums, so they depend on the shape alone. Slices do not.
struct WinogradWgradPlan {
  const Problem p, dy;
  const Microkernels& uk;
  const Index tiles, chunks, panels, threads;
  const Blocks blocks;
  Index chunk_parts, panel_parts = 1;
  Split split;
  const PartialSums sums;
  const Index tasks;
  mutable std::atomic<bool> is_spoilt = false;

  WinogradWgradPlan(const Problem& back, const Microkernels& uk, const Pool& pool)
      : p(ForwardOf(back)),
        dy(OfDy(back)),
        uk(uk),
        tiles(TileGrid(p).count()),
        chunks(CeilDiv(p.source_per_group, kChunk)),
        panels(CeilDiv(p.target_per_group, uk.panel)),
        threads(UsefulThreads(pool, Work(back) / 3)),
        blocks(TileGrid(p), CeilDiv(tiles, kBlockTiles),
               Tiles::IsStaged(p, uk) || Tiles::IsStaged(dy, uk)),
        sums(back, Divide()),
        tasks(sums.tasks()) {}

 private:
  Split Divide() {
    split.runs = FewRuns(p, min(tiles / kTilesPerRun, blocks.count()));
    chunk_parts = CeilDiv(chunks, kSliceChunks);
    const Index others = p.weight_batch * p.groups * split.runs;
    for (Index count;
         (count = others * chunk_parts * panel_parts) < 4 * threads && count % threads;) {
      const bool cuts_inputs = chunk_parts < chunks, cuts_outputs = panel_parts < panels;
      if (!cuts_inputs && !cuts_outputs) break;
      const bool is_tall = p.source_per_group / chunk_parts >= p.target_per_group / panel_parts;
      ++(cuts_inputs && (is_tall || !cuts_outputs) ? chunk_parts : panel_parts);
    }
    split.parts = p.groups * chunk_parts * panel_parts;
    return split;
  }
};

class WinogradWgradWorker {
 public:
  WinogradWgradWorker(const WinogradWgradPlan& plan, Workspace& workspace)
      : plan_(plan),
        p_(plan.p),
        uk_(plan.uk),
        x_tiles_(p_, uk_, workspace),
        dy_tiles_(plan.dy, uk_, workspace),
        inputs_(workspace.Next()),
        table_(workspace.Next()),
        panel_(workspace.Next()),
        sums_(workspace.Next().Get(kPlanes * PaddedPlane(kChunk * uk_.panel))),
        biases_(workspace.Next().Get(uk_.panel)) {}

  void Run(Index number) {
    task_ = plan_.sums[number];
    const Index slice = task_.part % (plan_.chunk_parts * plan_.panel_parts);
    group_ = task_.part / (plan_.chunk_parts * plan_.panel_parts);
    chunks_ = Range{0, plan_.chunks}.Share(slice % plan_.chunk_parts, plan_.chunk_parts);
    const Range panels = Range{0, plan_.panels}.Share(slice / plan_.chunk_parts, plan_.panel_parts);
    const Range run = Range{0, plan_.blocks.count()}.Share(task_.run, plan_.split.runs);
    for (Index n = run.first; n < run.end; ++n) {
      block_ = plan_.blocks[n];
      TransformInputs();
      for (Index panel = panels.first; panel < panels.end; ++panel) {
        RunPanel(Range{0, p_.target_per_group}.Part(panel, uk_.panel), n > run.first);
      }
    }
  }

 private:
  Range Inputs(Index chunk) const { return Range{0, p_.source_per_group}.Part(chunk, kChunk); }

  // To [chunk][plane][tile][input].
  void TransformInputs() {
    input_plane_ = PaddedPlane(block_.size() * kChunk);
    float* const inputs = inputs_.Get(chunks_.size() * kPlanes * input_plane_);
    rows_ = table_.Get<const float*>(block_.size());
    const Range all = {Inputs(chunks_.first).first, Inputs(chunks_.end - 1).end};
    const auto transform = [&](Index tile, const float* const* pixels) {
      float* to = inputs + tile * kChunk;
      rows_[tile] = to;
      for (Index n = chunks_.first; n < chunks_.end; ++n, to += kPlanes * input_plane_) {
        uk_.winograd_input(pixels, Inputs(n).first, Inputs(n).size(), to, input_plane_);
      }
    };
    x_tiles_.ForEach(block_, task_.weight_index * p_.batch, group_, all, transform);
  }

  void RunPanel(Range outputs, bool accumulates) {
    const Index pitch = RoundUp(outputs.size(), uk_.lanes), all = TargetChannels(p_);
    const Index plane = PaddedPlane(block_.size() * pitch), sum_plane = PaddedPlane(kChunk * pitch);
    const Index channel = group_ * p_.target_per_group + outputs.first;
    float* const panel = panel_.Get(kPlanes * plane);
    float* const biases = task_.dbias && chunks_.first == 0 ? biases_ : nullptr;
    Zero(biases_, pitch);
    const auto transform = [&](Index tile, const float* const* pixels) {
      uk_.winograd_dy(pixels, outputs.first, outputs.size(), panel + tile * pitch, plane, biases);
    };
    dy_tiles_.ForEach(block_, task_.weight_index * p_.batch, group_, outputs, transform);
    if (biases && !accumulates) Zero(task_.dbias + channel, outputs.size());
    if (biases) uk_.add(biases, 0, task_.dbias, {channel, 1, outputs.size(), 0});

    for (Index n = chunks_.first; n < chunks_.end; ++n) {
      const Range inputs = Inputs(n);
      for (Index i = 0; i < kPlanes; ++i) {
        uk_.wgrad({rows_, ((n - chunks_.first) * kPlanes + i) * input_plane_, block_.size(),
                   panel + i * plane, sums_ + i * sum_plane, inputs.size(), pitch, false});
      }
      if (!uk_.winograd_taps({sums_, sum_plane, pitch, inputs.size(), outputs.size(),
                              task_.dw + inputs.first * all + channel, p_.source_per_group * all,
                              all, accumulates})) {
        plan_.is_spoilt = true;
      }
    }
  }

  const WinogradWgradPlan& plan_;
  const Problem& p_;
  const Microkernels& uk_;
  Tiles x_tiles_, dy_tiles_;
  Reusable &inputs_, &table_, &panel_;
  float *const sums_, *const biases_;
  Task task_;
  Index group_, input_plane_;
  Range chunks_, block_;
  const float** rows_;
};

}  // namespace

void RunWinogradWgrad(const Problem& p, const Microkernels& uk, const Pool& pool) {
  const WinogradWgradPlan plan(p, uk, pool);
  RunWorkers<WinogradWgradWorker>(pool, plan);
  plan.is_spoilt ? RunWgrad(p, uk, pool) : plan.sums.AddUp(uk, pool, plan.threads);
}

}  // namespace jk
