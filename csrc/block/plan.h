// How a fused block is cut into tasks, slices and steps.
#pragma once

#include "igemm/product.h"
#include "runtime/kernels.h"

namespace jk {

// Rows are counted through the batch. Without a depthwise layer, a row is one pixel.
//
// A task is a band of rows by a part of the hidden channels. It takes one slice of those at a time
// down the band, a step of rows at a time. Only the bands depend on the number of threads, and no
// sum crosses from one band to another.
struct BlockPlan {
  const Block& block;
  const Microkernels& uk;
  const std::optional<Problem> expand;
  Index hidden, outputs;  // channels; the outputs are the projection's
  Index rows, width;
  Index step, slice, slices, parts, bands, threads, tasks;

  BlockPlan(const Block& b, const Microkernels& uk, const Pool& pool)
      : block(b), uk(uk), expand(b.expand ? std::optional(Flattened(*b.expand)) : std::nullopt) {
    const Problem& last = b.project ? *b.project : *b.depthwise;
    hidden = SourceChannels(last), outputs = b.project ? TargetChannels(last) : 0;
    width = b.depthwise ? last.axes[2].target : 1, rows = last.batch * TargetPixels(last) / width;
    const Index ends = outputs + (expand ? Weights(*expand) / hidden : 0);
    ChooseSlices(ends);

    double work = 0;
    for (const Problem* p : {b.expand, b.depthwise, b.project}) work += p ? Work(*p) : 0;
    threads = UsefulThreads(pool, work);
    ChooseBands(ends, last.is_prepared);

    if (parts > 1 && b.project) {
      partials = Scratch(parts * rows * width * RoundUp(outputs, uk.lanes));
      parts_done = std::vector<std::atomic<Index>>(bands);
    }
    if (b.sums) row_sums = Scratch(rows * RoundUp(hidden, uk.lanes));
  }

  Range Channels(Index number) const {
    const Range own = Range{0, CeilDiv(hidden, uk.panel)}.Share(number, slices);
    return {own.first * uk.panel, min(own.end * uk.panel, hidden)};
  }

  // What the tasks share.
  Scratch partials{0};                                 // [part][pixel][output]
  Scratch row_sums{0};                                 // [row][hidden channel]
  mutable std::vector<std::atomic<Index>> parts_done;  // of each band

 private:
  // A slice's weights, and the hidden rows of a step, share the second-level cache. Where the
  // weights are too many for that, a step is a whole band, so that they are read only once.
  // `ends` counts the weights of one hidden channel.
  void ChooseSlices(Index ends) {
    constexpr Index kStepPixels = 96, kHiddenFloats = 64 << 10;
    const Index pixels = rows * width, panels = CeilDiv(hidden, uk.panel);
    Index widest = kChunkFloats / ends;
    if (widest < 64) {
      widest = 128, step = rows;
    } else {
      step = min(CeilDiv(kStepPixels, width), rows);
      const Axis* const axes = block.depthwise ? block.depthwise->axes : nullptr;
      const Index held = step * width + (axes ? Reach(axes[1], step) * axes[2].source : 0);
      widest = min(widest, kHiddenFloats / held);
    }
    // Threads that shared a small plane's rows would each read every weight, and find many twice.
    parts = min<Index>(pixels <= 64 ? 4 : pixels <= 256 ? 2 : 1, CeilDiv(panels, 2));
    slices = min(RoundUp(CeilDiv(panels, max<Index>(widest / uk.panel, 1)), parts), panels);
    slice = CeilDiv(panels, slices) * uk.panel;
  }

  // A band's sources and sums are visited once for each slice, so they should stay in cache. But it
  // must be worth its halo, and the reading or packing of the weights.
  void ChooseBands(Index ends, bool is_prepared) {
    const Index cached = (slices == parts ? 256 << 10 : 64 << 10) / (ends * width);
    const Index least = max((is_prepared ? 200 : 400) / width,
                            block.depthwise ? 6 * Extent(block.depthwise->axes[1]) : 1);
    const Index shares = CeilDiv(threads, parts);
    const Index balanced = threads == 1 ? 1 : min(4 * shares, rows / least);
    bands = min(RoundUp(max(CeilDiv(rows, max(cached, least)), balanced), shares), rows);
    tasks = bands * parts, step = min(step, CeilDiv(rows, bands));
  }
};

}  // namespace jk
