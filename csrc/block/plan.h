// How a fused block is cut into tasks, slices and steps.
#pragma once

#include "block/depthwise.h"
#include "igemm/product.h"

namespace jk {

struct Block {
  std::optional<Convolution> expand, depthwise, project;
  bool finds_sums;  // of the target over its pixels, if there is no projection
};

// Rows are counted through the batch. Without a depthwise layer, a row is one pixel.
//
// A task is a band of rows, and if there is no projection, a part of the hidden channels. It takes
// one slice of those at a time down the band, a step of rows at a time. The slices fix the order of
// the projection's sums, so they depend on the shape alone.
struct BandPlan : Operator {
  const Block b;
  const Convolution& last = b.project ? *b.project : *b.depthwise;
  const Type hidden_type = last.dot ? Type::kBF16 : Type::kF32;  // as the projection reads it
  const Index hidden = last.groups * StoredInputs(last),
              outputs = b.project ? TargetChannels(last) : 0;
  const Index width = b.depthwise ? b.depthwise->axes[2].target : 1;
  const Index rows = last.batch * TargetPixels(last) / width;
  const Index inputs = b.expand ? Weights(*b.expand) / hidden : 0;
  const Index ends = inputs + outputs / PerLane(last);  // the lanes of one hidden channel's weights
  Index step, slice, pitch, threads, tasks;
  Cut bands, parts;
  std::optional<Phase> phase;
  std::optional<RingTiles> tiles;

  BandPlan(const Block& b, const Machine& machine) : Operator(machine), b(b) {
    double all = 0;
    for (const auto& layer : {b.expand, b.depthwise, b.project}) all += layer ? Work(*layer) : 0;
    threads = machine.ThreadsFor(all);
    ChooseSlices(), ChooseTasks(all);
    step = min(step, bands.largest()), slice = min(slice, RoundUp(parts.largest(), uk.lanes));
    pitch = slice % 64 ? slice : slice + 16;
    if (b.expand) phase.emplace(*b.expand, 0);
    if (b.depthwise) tiles.emplace(b.depthwise->axes[2], uk, pitch);
  }

  void Run(const Arrays&, const Pool&) const override;

 private:
  // A slice's weights, and the hidden rows of a step, share the second-level cache. Where the
  // weights are too many for that, a step is a whole band, so that they are read only once.
  void ChooseSlices() {
    constexpr Index kStepPixels = 96, kLeastSlice = 64, kBandSlice = 128;
    Index widest = ChunkFloats() / max<Index>(ends, 1);
    if (widest < kLeastSlice) {
      widest = kBandSlice, step = rows;
    } else {
      step = min(CeilDiv(kStepPixels, width), rows);
      const Axis* const axes = b.depthwise ? b.depthwise->axes : nullptr;
      const Index held = step * width + (axes ? Reach(axes[1], step) * axes[2].source : 0);
      widest = min(widest, KeptFloats() / held);
    }
    slice = EvenPart(CeilDiv(hidden, uk.panel), widest / uk.panel) * uk.panel;
  }

  // A band's sources and sums are visited once for each slice, so they should stay in cache. But it
  // must be worth its halo, and the reading or packing of the weights.
  void ChooseTasks(double all) {
    constexpr Index kHalos = 6;
    const Axis* const axes = b.depthwise ? b.depthwise->axes : nullptr;
    const Index cached = KeptFloats() * (slice >= hidden ? 4 : 1) / max<Index>(ends * width, 1);
    const Index worthwhile =
        max(RowsPerFetch(b.expand ? *b.expand : last) / width, axes ? kHalos * Extent(axes[1]) : 1);
    const Index halo = axes ? max<Index>(Extent(axes[1]) - axes[1].stride, 0) * axes[2].source : 0;
    const double fetch = WorkPerWeight(last) * ends + halo * (inputs + kWorkPerFloat);
    const Index whole = RoundUp(hidden, uk.panel);
    const Schedule found =
        ScheduleProduct({rows, 1, CeilDiv(kTileRows, width), max(cached, worthwhile),
                         kWorkPerFloat * width * inputs},
                        b.project ? Side{hidden, whole, whole, whole, fetch}
                                  : PanelSide(uk, hidden, whole, fetch, 0),
                        all / rows / hidden, 1, threads);
    bands = found.rows, parts = found.columns, work = found.work, tasks = bands.parts * parts.parts;
  }
};

}  // namespace jk
