// dw and dbias by Winograd: the transpose of F(4x4, 3x3) in its weights, with as few products.
//
// A task takes a slice of dw through a run of blocks of tiles. It transforms a block's x, and then
// its dy one panel at a time. The 36 products of a few inputs are transformed back at once, so only
// the nine taps are kept from block to block.
//
// The microkernel sums a block's taps directly where the transforms' rounding would show. The
// direct product does it all again if that proves slow, if any tap is not finite, or if x and dy
// both have whole numbers.
#include "igemm/tiles.h"
#include "runtime/kernels.h"

namespace jk {
namespace {

constexpr Index kChunk = kMaxTapRows;  // inputs
constexpr Index kBlockTiles = kMaxTapTiles, kSliceChunks = 16, kTilesPerRun = 96;
// A step of the guard takes as long as several multiply-adds of the direct product. These are
// shares of those: what the guard may take anywhere, and what it may take beyond that in all.
constexpr double kLocalSteps = 0.06, kExtraSteps = 0.003;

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
  mutable std::atomic<Index> extra_steps = 0;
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

  // `products` counts those of the direct product for the same taps.
  void Spend(Index steps, Index products) const {
    const Index extra = steps - Index(kLocalSteps * products / uk.lanes);
    const double all = 16.0 * tiles * Weights(p) * p.weight_batch / uk.lanes;
    if (steps == kNotFinite || (extra > 0 && (extra_steps += extra) > kExtraSteps * all)) {
      is_spoilt = true;
    }
  }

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
        x_typical_(workspace.Next().Get(plan.chunks * kChunk)),
        dy_typical_(workspace.Next().Get(uk_.panel)),
        nonzeros_(workspace.Next().Get<Nonzeros>(kSliceChunks)),
        x_pixels_(workspace.Next().Get<const float*>(kBlockTiles * kPlanes)),
        dy_pixels_(workspace.Next().Get<const float*>(kBlockTiles * 16)),
        sums_(workspace.Next().Get(kPlanes * PaddedPlane(kChunk * uk_.panel))),
        biases_(workspace.Next().Get(uk_.panel)) {}

  void Run(Index number) {
    task_ = plan_.sums[number];
    const Index slice = task_.part % (plan_.chunk_parts * plan_.panel_parts);
    group_ = task_.part / (plan_.chunk_parts * plan_.panel_parts);
    chunks_ = Range{0, plan_.chunks}.Share(slice % plan_.chunk_parts, plan_.chunk_parts);
    const Range panels = Range{0, plan_.panels}.Share(slice / plan_.chunk_parts, plan_.panel_parts);
    const Range run = Range{0, plan_.blocks.count()}.Share(task_.run, plan_.split.runs);
    for (Index n = run.first; n < run.end && !plan_.is_spoilt; ++n) {
      block_ = plan_.blocks[n];
      TransformInputs();
      for (Index panel = panels.first; panel < panels.end && !plan_.is_spoilt; ++panel) {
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
      std::copy_n(pixels, kPlanes, x_pixels_ + tile * kPlanes);
      for (Index n = chunks_.first; n < chunks_.end; ++n, to += kPlanes * input_plane_) {
        uk_.winograd_input(pixels, Inputs(n).first, Inputs(n).size(), to, input_plane_);
      }
    };
    x_tiles_.ForEach(block_, task_.weight_index * p_.batch, group_, all, transform);
    for (Index n = 0; n < chunks_.size(); ++n) nonzeros_[n].are_marked = false;

    const float* centres[kBlockTiles * 16];
    for (Index row = 0; row < 4 * block_.size(); ++row) {
      std::copy_n(x_pixels_ + row / 4 * kPlanes + (row % 4 + 1) * 6 + 1, 4, centres + 4 * row);
    }
    uk_.find_typical(centres, 16 * block_.size(), all.first, all.size(), x_typical_ + all.first);
  }

  void RunPanel(Range outputs, bool accumulates) {
    const Index pitch = RoundUp(outputs.size(), uk_.lanes), all = TargetChannels(p_);
    const Index plane = PaddedPlane(block_.size() * pitch), sum_plane = PaddedPlane(kChunk * pitch);
    const Index channel = group_ * p_.target_per_group + outputs.first;
    float* const panel = panel_.Get(kPlanes * plane);
    float* const biases = task_.dbias && chunks_.first == 0 ? biases_ : nullptr;
    Zero(biases_, pitch);
    const auto transform = [&](Index tile, const float* const* pixels) {
      std::copy_n(pixels, 16, dy_pixels_ + tile * 16);
      uk_.winograd_dy(pixels, outputs.first, outputs.size(), panel + tile * pitch, plane, biases);
    };
    dy_tiles_.ForEach(block_, task_.weight_index * p_.batch, group_, outputs, transform);
    if (biases && !accumulates) Zero(task_.dbias + channel, outputs.size());
    if (biases) uk_.add(biases, 0, task_.dbias, {channel, 1, outputs.size(), 0});

    const Index tiles = block_.size();
    uk_.find_typical(dy_pixels_, 16 * tiles, outputs.first, outputs.size(), dy_typical_);
    const bool is_coarse = uk_.are_coarse(dy_pixels_, 16 * tiles, outputs.first, outputs.size());
    for (Index n = chunks_.first; n < chunks_.end && !plan_.is_spoilt; ++n) {
      const Range inputs = Inputs(n);
      if (is_coarse && uk_.are_coarse(x_pixels_, kPlanes * tiles, inputs.first, inputs.size())) {
        plan_.is_spoilt = true;
        return;
      }
      for (Index i = 0; i < kPlanes; ++i) {
        uk_.wgrad({rows_, ((n - chunks_.first) * kPlanes + i) * input_plane_, block_.size(),
                   panel + i * plane, sums_ + i * sum_plane, inputs.size(), pitch, false});
      }
      const Index steps = uk_.winograd_taps(
          {sums_, sum_plane, pitch, inputs.size(), outputs.size(),
           task_.dw + inputs.first * all + channel, p_.source_per_group * all, all, accumulates,
           x_pixels_, dy_pixels_, tiles, inputs.first, outputs.first, x_typical_ + inputs.first,
           dy_typical_, nonzeros_ + (n - chunks_.first)});
      plan_.Spend(steps, 16 * tiles * 9 * inputs.size() * pitch);
    }
  }

  const WinogradWgradPlan& plan_;
  const Problem& p_;
  const Microkernels& uk_;
  Tiles x_tiles_, dy_tiles_;
  Reusable &inputs_, &table_, &panel_;
  float *const x_typical_, *const dy_typical_;
  Nonzeros* const nonzeros_;                          // of each of the task's chunks
  const float **const x_pixels_, **const dy_pixels_;  // [tile][pixel]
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
