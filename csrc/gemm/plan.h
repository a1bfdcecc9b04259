// A layer as a GEMM, and the sizes of its blocks and tasks.
#pragma once

#include "runtime/tasks.h"

namespace jk {

// For each group, y = x w, where x is `pixels` by `depth` and w is `depth` by `outputs`.
//
// A task takes one slice of one group's w through a run of units. The forward pass slices the
// outputs, and the backward pass the depth, so that tasks share no results. A unit is a block of
// pixels, or, where windows overlap in dx, a band of x along its outermost axis.
struct GemmPlan {
  Axis axes[3];  // of the forward pass
  Index inputs, outputs, depth;
  bool windowed;         // whether it is more than pointwise
  bool is_indirect;      // whether x is then read through Indirection, and not copied by Im2col
  Index images, pixels;  // of y; a plain channels-last batch is one image
  Index block;           // pixels
  Regions regions;       // the blocks of the forward pass, for windows
  Index slice, slices;
  int outer = 0;
  Index band = 0, units;  // in each image
  Split split;

  GemmPlan(const Problem& p, const Microkernels& uk) {
    for (int i = 0; i < 3; ++i) axes[i] = p.backward ? Transposed(p.axes[i]) : p.axes[i];
    inputs = p.backward ? p.target_per_group : p.source_per_group;
    outputs = p.backward ? p.source_per_group : p.target_per_group;
    depth = inputs * Taps(p);
    windowed = std::any_of(axes, axes + 3, [](const Axis& a) {
      return a.taps > 1 || a.stride > 1 || a.pad != 0 || a.source != a.target;
    });
    images = windowed || p.channels_first ? p.batch : 1;
    const Index all_pixels = p.batch * Volume(Along(axes, &Axis::target));
    pixels = all_pixels / images;

    // A block's operands and a slice of w share the second-level cache.
    const Index panel = 4 * uk.lanes, tasks = CeilDiv(WantedTasks(p), p.groups);
    const Index cut = p.backward ? depth : outputs, whole = p.backward ? outputs : depth;
    const Index fitting =
        (32 << 10) / (whole + p.backward * (windowed ? depth : min<Index>(depth, 256)));
    const Index most = clamp<Index>(fitting, 64, p.channels_first ? 512 : 192);
    block = p.channels_first ? min(RoundUp(EvenPart(pixels, most), panel), pixels)
                             : min(RoundUp(EvenPart(pixels, most), 24), pixels);
    units = CeilDiv(pixels, block);
    is_indirect = windowed && !p.channels_first;
    if (is_indirect) {
      const Index width = axes[2].target, rows = EvenPart(axes[1].target, 256 / width);
      block = rows * EvenPart(width, 256);
      regions = Regions(p, {1, rows, block / rows}), units = regions.count();
    }
    if (p.backward && windowed) {
      while (outer < 2 && axes[outer].source == 1 && axes[outer].target == 1) ++outer;
      const Axis& a = axes[outer];
      band = EvenPart(a.source, max(6 * Extent(a), block * a.stride * a.target / pixels));
      units = CeilDiv(a.source, band);
    }

    // Each run has its own dw, or packs its own w, which pays off only over enough pixels.
    const Index most_runs = clamp<Index>(all_pixels / (p.backward ? 384 : 96), 1, images * units);
    const Index cached = (48 << 10) / whole;
    const Index wanted = min(cached, cut * most_runs / min<Index>(tasks, 128));
    slice = RoundUp(EvenPart(cut, max(wanted / panel, Index{1}) * panel), uk.lanes);
    if (slice > cut || (p.backward && windowed) || wanted >= cut) slice = cut;
    slices = Range{0, cut}.Parts(slice, uk.lanes);
    split = WithRuns(p, p.groups * slices, most_runs);
  }

  // The first pixel of a unit of the forward pass, or of a backward pass without windows.
  Index Start(Index unit) const {
    if (!is_indirect) return unit * block;
    const Box b = regions[unit];
    return (b[0].first * axes[1].target + b[1].first) * axes[2].target + b[2].first;
  }

  // The block that starts some pixels. In an indirect GEMM, it stays in its plane, or its row.
  Range Block(Range r) const {
    const Index row = axes[2].target;
    const Index within = !is_indirect ? pixels : block < row ? row : row * axes[1].target;
    return {r.first, min({r.first + block, r.end, RoundUp(r.first + 1, within)})};
  }
};

}  // namespace jk
