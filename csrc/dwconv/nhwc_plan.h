// The sizes of the nhwc kernel's blocks and tasks.
#pragma once

#include <numeric>

#include "dwconv/prefetch.h"
#include "runtime/sums.h"

namespace jk {

// A block is one region by `block_channels`. A task takes `task_channels` through a run of regions.
struct NhwcPlan : Operator {
  const Convolution p;
  Split split;
  Index threads, tasks;
  Regions regions;
  Index gap;  // between a tile's targets
  Index block_channels, task_channels;
  Index reach;          // the most source pixels of a block
  bool staged;          // whether a block's source is first gathered into scratch
  bool expands_groups;  // in scratch; a vector that holds whole groups is permuted as it is read
  bool prefetches;

  NhwcPlan(const Convolution& p, const Machine& machine) : Operator(machine), p(p) {
    const auto& [d_axis, h_axis, w_axis] = p.axes;
    const Index channels = TargetChannels(p), pixels = p.batch * TargetPixels(p);
    const Index steps = Volume(Along(p.axes, &Axis::stride)) * h_axis.input_dilation;
    const bool reuses_much = Taps(p) * p.source_per_group > 9 * steps;
    const bool is_sequence = TargetPixels(p) == w_axis.target;

    // The targets of one phase of a dilation share their sources, as if there were none.
    const Index phases =
        w_axis.dilation / std::gcd(w_axis.dilation, w_axis.stride * w_axis.input_dilation);
    const bool takes_phases = w_axis.target >= 2 * phases * w_axis.input_dilation && phases <= 32;
    gap = w_axis.input_dilation * (takes_phases ? phases : 1);
    const bool is_square =
        p.source_per_group == p.target_per_group && uk.lanes % p.source_per_group == 0;
    expands_groups = !is_square;
    staged = !HasPlainSource(p) || p.channels_first || expands_groups || channels < uk.lanes ||
             (reuses_much && Aliases());

    // A block takes few enough channels for its sources to last in the first-level cache from one
    // row to the next. But a pixel that fills a page is a stream that the hardware can follow.
    const bool is_wide = is_sequence ? channels >= 256
                                     : channels >= 1024 && pixels >= 512 && !reuses_much && !staged;
    const bool streams = is_wide && !p.channels_first;
    const Index widest = [&]() -> Index {
      if (p.channels_first) return 32;
      if (is_sequence) return !streams ? 256 : staged ? 1024 : 4096;
      if (streams) return gap < 4 ? 256 : 1024;
      return Taps(p) > 25 || TargetPixels(p) >= 256 ? 32 : 64;
    }();
    const Index vectors = max<Index>(channels / uk.lanes, 1);
    block_channels = uk.lanes * EvenPart(vectors, widest / uk.lanes);
    prefetches = IsFromMemory(p) && !(streams && !staged);

    Sizes size = {4, p.channels_first ? 32 : 16, is_sequence ? 256 : 128}, least = {1, 8, uk.tile};
    for (int i = 0; i < 3; ++i) {
      // A staged halo is copied twice, and the rows of a dilated one are far apart.
      const Index halo = Extent(p.axes[i]) / p.axes[i].stride;
      if (staged || (i == 1 && h_axis.dilation > 1)) {
        least[i] = max(least[i], halo), size[i] = max(size[i], 4 * halo);
      }
    }
    const auto shrink = [&](Index floats_each, Index most, const Sizes& least) {
      for (int i = 0; i < 3; ++i) {
        while (Reaches(size) * floats_each > most && size[i] >= 2 * least[i]) size[i] /= 2;
      }
    };
    if (staged) shrink(block_channels * (is_square ? 1 : p.source_per_group), 64 << 10, least);
    // What is prefetched must stay in the second-level cache.
    if (prefetches && !p.channels_first) {
      shrink(channels, 48 << 10, {1, staged ? least[1] : 4, is_sequence ? least[2] : size[2]});
    }
    size[2] = min(RoundUp(EvenPart(w_axis.target, size[2]), uk.tile * gap), w_axis.target);

    // A task packs its own taps and keeps its own sums, which pays off only over enough pixels. If
    // they give too few tasks, divide the channels, and after them the rows. Threads that share a
    // pixel slow each other down, so a layer that memory limits avoids the first.
    const Index most_runs = max<Index>(pixels / (p.backward ? 256 : 128), 1);
    const auto runs = [&] { return min(p.batch * Regions(p.axes, size).count(), most_runs); };
    const Index wanted_tasks = min<Index>(WantedTasks(p), 128);
    const bool divides = p.channels_first || most_runs < (reuses_much && !is_sequence ? 12 : 4);
    const Index most = clamp<Index>((64 << 10) / (Taps(p) * p.source_per_group), 32,
                                    streams && gap >= 4 ? 1024 : 4096);
    const Index wanted = divides ? clamp<Index>(channels * runs() / wanted_tasks, 32, most) : most;
    if (streams) block_channels = min(block_channels, RoundUp(max<Index>(wanted, 256), uk.lanes));
    const Index blocks = Range{0, channels}.Parts(block_channels, uk.lanes);
    task_channels = block_channels * EvenPart(blocks, wanted / block_channels);
    const Index parts = Range{0, channels}.Parts(task_channels, uk.lanes);
    if (!staged && !reuses_much) least[1] = 4 * h_axis.dilation;
    while (size[1] >= 2 * least[1] && runs() < min(wanted_tasks / parts, most_runs)) size[1] /= 2;
    for (int i = 0; i < 2; ++i) size[i] = EvenPart(p.axes[i].target, size[i]);

    regions = Regions(p.axes, size);
    reach = Reaches(size);
    split = WithRuns(p, parts, runs());
    threads = machine.ThreadsFor(Work(p));
    // The runs fix the order of the sums, so only the channels are divided further for more
    // threads.
    if (const Index needed = CeilDiv(threads, p.weight_batch * split.runs); needed > parts) {
      task_channels = block_channels * max<Index>(blocks / (2 * needed), 1);
      split.parts = Range{0, channels}.Parts(task_channels, uk.lanes);
    }
    tasks = p.weight_batch * split.parts * split.runs;
  }

  void Run(const Arrays&, const Pool&) const override;

  Cost cost() const override {
    const Axis& row = p.axes[2];
    const Index channels = TargetChannels(p), inputs = p.source_per_group;
    const double vectors = Images(p) * CeilDiv(channels, uk.lanes);
    const double lines = Passes(p) * vectors * inputs * RealPairs(p.axes[0]) * RealPairs(p.axes[1]);
    const double sources = vectors * min<double>(regions.count() * reach, 2 * SourcePixels(p));
    Cost c = ArrayCost(p, uk.lanes);
    c.products = lines * RealPairs(row);
    c.loads = c.products / 2 * (inputs > 1 || (row.dilation > 1 && gap == row.input_dilation));
    c.steps = lines * CeilDiv(row.target, uk.tile * gap) * gap * min(row.taps, row.stride) +
              vectors * TargetPixels(p) / row.target;
    c.moves +=
        Passes(p) * vectors * TargetPixels(p) + staged * sources * (expands_groups ? inputs : 1);
    c.scalars =
        Passes(p) * (1 + p.finds_dw + expands_groups) * double(p.weight_batch) * Weights(p) +
        expands_groups * (inputs > 2 * p.target_per_group) * sources * inputs;
    c.transposes = Images(p) * (SourceView(p).Transposes(SourceChannels(p), uk.lanes) +
                                Passes(p) * TargetView(p).Transposes(channels, uk.lanes));
    return c;
  }

 private:
  Index Reaches(const Sizes& size) const {
    return Reach(p.axes[0], size[0]) * Reach(p.axes[1], size[1]) * Reach(p.axes[2], size[2]);
  }

  // Pixels whose distance has a large power of two in it fall into few sets of the first-level
  // cache, so that a tile evicts its own sources.
  bool Aliases() const {
    constexpr Index kWayFloats = 1024, kWays = 8;
    const Index sets = kWayFloats / max<Index>(std::gcd(SourceChannels(p), kWayFloats), 16);
    return Reaches({1, 1, uk.tile}) > sets * kWays;
  }
};

}  // namespace jk
