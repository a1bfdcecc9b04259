// dw and dbias by Winograd: the transpose of F(4x4, 3x3) in its weights, with as few products.
//
// A task takes a slice of dw through a run of blocks of tiles. It transforms a block's x, and then
// its dy one panel at a time. The 36 products of a few inputs are transformed back at once, so only
// the nine taps are kept from block to block.
//
// The microkernel sums a block's taps directly where the transforms' rounding would show. The
// direct product does it all again if that proves slow, if any tap is not finite, or if x and dy
// both have whole numbers.
#include <atomic>

#include "igemm/tiles.h"
#include "runtime/kernels.h"
#include "runtime/schedule.h"
#include "runtime/sums.h"

namespace jk {
namespace {

constexpr Index kChunk = kMaxTapRows;  // inputs
constexpr Index kBlockTiles = kMaxTapTiles, kSliceChunks = 16, kTilesPerRun = 96;
// A step of the guard takes as long as several multiply-adds of the direct product. These are
// shares of those: what the guard may take anywhere, and what it may take beyond that in all.
constexpr double kLocalSteps = 0.06, kExtraSteps = 0.003;

// The guard needs all of a pixel's channels together.
Convolution OfX(const Convolution& back) {
  Convolution p = ForwardOf(back);
  if (p.part_unit < p.source_per_group) p.part_unit = 0;
  return p;
}

// dy as the source of a layer that has no window.
Convolution OfDy(Convolution p) {
  for (Axis& a : p.axes) a = {a.source, a.source};
  return p;
}

// Blocks and runs fix the order of the sums, so they depend on the shape alone. Slices do not.
struct WinogradWgradPlan : Operator {
  const Convolution p, of_x = OfX(p), of_dy = OfDy(p);
  const Index tiles = TileGrid(of_x).count(), threads = machine.ThreadsFor(Work(p) / 3);
  const Blocks blocks{TileGrid(of_x), CeilDiv(tiles, kBlockTiles),
                      Tiles::IsStaged(of_x, uk) || Tiles::IsStaged(of_dy, uk)};
  Cut inputs, outputs;
  Split split;
  Index tasks;

  WinogradWgradPlan(const Convolution& p, const Machine& machine) : Operator(machine), p(p) {
    split.runs = FewRuns(p, min(tiles / kTilesPerRun, blocks.count()));
    const double each = double(tiles) / split.runs, transform = each * kWorkPerTransform;
    const Index columns = of_x.target_per_group, others = p.weight_batch * p.groups * split.runs;
    const Schedule found =
        ScheduleProduct({of_x.source_per_group, kChunk, kChunk, kChunk * kSliceChunks, transform},
                        {columns, uk.panel, uk.panel, RoundUp(columns, uk.panel), transform},
                        each * kPlanes, others, threads);
    inputs = found.rows, outputs = found.columns;
    split.parts = p.groups * inputs.parts * outputs.parts,
    tasks = others * inputs.parts * outputs.parts;
  }

  void Run(const Arrays&, const Pool&) const override;

  Cost cost() const override {
    const double rows = double(p.weight_batch) * SourceChannels(of_x) * kPlanes;
    Cost c = TileCost(of_x, uk.lanes);
    c.moves += rows * CeilDiv(of_x.target_per_group, uk.lanes) * blocks.count();
    return c;
  }
};

// Whether the direct product must do it all again.
struct Budget {
  const WinogradWgradPlan& plan;
  std::atomic<Index> extra_steps = 0;
  std::atomic<bool> is_spoilt = false;

  // `products` counts those of the direct product for the same taps.
  void Spend(Index steps, Index products) {
    const Index extra = steps - Index(kLocalSteps * products / plan.uk.lanes);
    const double all = 16.0 * plan.tiles * Weights(plan.p) * plan.p.weight_batch / plan.uk.lanes;
    if (steps == kNotFinite || (extra > 0 && (extra_steps += extra) > kExtraSteps * all)) {
      is_spoilt = true;
    }
  }
};

class WinogradWgradWorker : public Worker {
 public:
  WinogradWgradWorker(const WinogradWgradPlan& plan, const Problem& back, const PartialSums& sums,
                      Budget& budget, Workspace& workspace)
      : plan_(plan),
        p_(plan.of_x, {back.forward_input}),
        of_dy_(plan.of_dy, {back.source}),
        tasks_(sums),
        budget_(budget),
        uk_(plan.uk),
        x_tiles_(p_, uk_, workspace),
        dy_tiles_(of_dy_, uk_, workspace),
        inputs_(workspace.Next()),
        table_(workspace.Next()),
        panel_(workspace.Next()),
        x_typical_(workspace.Next().Get(RoundUp(p_.source_per_group, kChunk))),
        dy_typical_(workspace.Next().Get(uk_.panel)),
        nonzeros_(workspace.Next().Get<Nonzeros>(kSliceChunks)),
        x_pixels_(workspace.Next().Get<const float*>(kBlockTiles * kPlanes)),
        dy_pixels_(workspace.Next().Get<const float*>(kBlockTiles * 16)),
        sums_(workspace.Next().Get(kPlanes * PaddedPlane(kChunk * uk_.panel))),
        biases_(workspace.Next().Get(uk_.panel)) {}

  void Run(Index number) override {
    task_ = tasks_[number];
    const Index slice = task_.part / plan_.inputs.parts;
    const Range inputs = plan_.inputs[task_.part % plan_.inputs.parts];
    const Range outputs = plan_.outputs[slice % plan_.outputs.parts];
    group_ = slice / plan_.outputs.parts;
    chunks_ = {inputs.first / kChunk, CeilDiv(inputs.end, kChunk)};
    const Range run = Range{0, plan_.blocks.count()}.Share(task_.run, plan_.split.runs);
    for (Index n = run.first; n < run.end && !budget_.is_spoilt; ++n) {
      block_ = plan_.blocks[n];
      TransformInputs();
      for (Index panel = 0; panel < outputs.Parts(uk_.panel) && !budget_.is_spoilt; ++panel) {
        RunPanel(outputs.Part(panel, uk_.panel), n > run.first);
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
        uk_.winograd.input(pixels, Inputs(n).first, Inputs(n).size(), to, input_plane_);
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
    for (Index n = chunks_.first; n < chunks_.end && !budget_.is_spoilt; ++n) {
      const Range inputs = Inputs(n);
      if (is_coarse && uk_.are_coarse(x_pixels_, kPlanes * tiles, inputs.first, inputs.size())) {
        budget_.is_spoilt = true;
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
      budget_.Spend(steps, 16 * tiles * 9 * inputs.size() * pitch);
    }
  }

  const WinogradWgradPlan& plan_;
  const Problem p_, of_dy_;
  const PartialSums& tasks_;
  Budget& budget_;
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

void WinogradWgradPlan::Run(const Arrays& arrays, const Pool& pool) const {
  const Problem back(p, arrays);
  const PartialSums sums(back, split);
  Budget budget = {*this};
  RunTasks<WinogradWgradWorker>(pool, *this, back, sums, budget);
  budget.is_spoilt ? PlanWgrad(p, machine)->Run(arrays, pool) : sums.AddUp(machine, pool);
}

}  // namespace

Plan PlanWinogradWgrad(const Convolution& p, const Machine& machine) {
  return p.finds_dw ? Make<WinogradWgradPlan>(p, machine) : PlanWgrad(p, machine);
}

}  // namespace jk
