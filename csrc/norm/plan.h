// A normalisation's arrays as dense matrices, and the tasks that take runs of their rows.
//
// x is [image, pixel, channel], or channels-first [image, depth, channel, width]. A batch
// normalisation has one image, whose pixels, or whose depth, take in the batch.
#pragma once

#include "runtime/workspace.h"

namespace jk {

constexpr Index kBatchFloats = 4096;  // that are read at once
constexpr Index kMaxBatches = 32;     // of a run

// An image's statistics are summed from parts: its runs, or channels-first its matrices.
struct NormPlan {
  const Problem& p;
  const Microkernels& uk;
  const NormLayout layout;
  const Index channels, pitch;
  Index images, matrices, rows, count;  // In kRows, an image is a whole index of the weight batch.
  Index batch, run, runs, parts, threads, tasks;

  NormPlan(const Problem& p, const Microkernels& uk, const Pool& pool)
      : p(p),
        uk(uk),
        layout(p.channels_first ? NormLayout::kPlanes
               : p.moments      ? NormLayout::kColumns
                                : NormLayout::kRows),
        channels(TargetChannels(p)),
        pitch(RoundUp(channels, uk.lanes)),
        images(p.weight_batch * p.batch),
        matrices(1),
        rows(TargetPixels(p)),
        count(channels) {
    if (layout == NormLayout::kRows) images = p.weight_batch, rows = p.batch;
    if (p.channels_first) count = p.axes[2].target, matrices = rows / count, rows = channels;
    batch = clamp<Index>(kBatchFloats / count, layout == NormLayout::kColumns ? 8 : 1, 64);
    run = batch * clamp<Index>(rows * matrices * images / (batch * 16), 1, kMaxBatches);
    runs = CeilDiv(rows, run), parts = p.channels_first ? matrices : runs;
    threads = UsefulThreads(pool, kWorkPerFloat * FloatsMoved(p)), tasks = images * matrices * runs;
  }

  Index Image(Index task) const { return task / (matrices * runs); }
  Range Run(Index task) const { return Range{0, rows}.Part(task % runs, run); }
  Index Part(Index task) const { return p.channels_first ? task / runs : task; }
  // Some rows of a task's matrix.
  Rows Locate(Index task, Range own) const {
    return {(task / runs * rows + own.first) * count, own.size(), count, count};
  }
};

}  // namespace jk
