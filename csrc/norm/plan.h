// A normalisation's arrays as dense matrices, and the tasks that take runs of their rows.
//
// x is [image, pixel, channel], or channels-first [image, depth, channel, width]. A batch
// normalisation has one image, whose pixels, or whose depth, take in the batch.
#pragma once

#include "runtime/gather.h"
#include "runtime/kernels.h"
#include "runtime/sums.h"

namespace jk {

constexpr Index kBatchFloats = 4096;  // that are read at once
constexpr Index kMaxBatches = 32;     // of a run
constexpr Index kWantedTasks = 64;
constexpr Index kMostFolded = 128;  // floats of a row of several pixels

// An image's statistics are summed from parts: its runs, or channels-first its matrices. They
// depend on the shape alone.
struct NormPlan : Operator {
  const Normalisation p;
  const bool channels_first = p.width > 1;
  const NormLayout layout = channels_first  ? NormLayout::kPlanes
                            : p.has_moments ? NormLayout::kColumns
                                            : NormLayout::kRows;
  const Index channels = p.groups * p.per_group;
  const Index fold = layout == NormLayout::kColumns ? Fold() : 1;  // the pixels of a row
  const Index pitch = RoundUp(fold * channels, uk.lanes);
  Index images = p.weight_batch * p.batch;  // In kRows, one is a whole index of the weight batch.
  Index matrices = 1, rows = p.pixels / fold, count = fold * channels;
  Index batch, run, runs, parts, threads, tasks;

  NormPlan(const Normalisation& p, const Machine& machine) : Operator(machine), p(p) {
    if (layout == NormLayout::kRows) images = p.weight_batch, rows = p.batch;
    if (channels_first) count = p.width, matrices = p.pixels, rows = channels;
    const Index all = rows * matrices * images;
    batch = clamp<Index>(kBatchFloats / count, layout == NormLayout::kColumns ? 8 : 1, 64);
    run = batch * clamp<Index>(all / (batch * kWantedTasks), 1, kMaxBatches);
    runs = CeilDiv(rows, run), parts = channels_first ? matrices : runs;
    // Finding moments takes as long as moving the floats again.
    threads = machine.ThreadsFor(kWorkPerFloat * all * count * (p.arrays + 1));
    tasks = images * matrices * runs;
  }

  Index Image(Index task) const { return task / (matrices * runs); }
  Range RunOf(Index task) const { return Range{0, rows}.Part(task % runs, run); }
  Index Part(Index task) const { return channels_first ? task / runs : task; }
  // x, with these rows in place. If it is gathered, they are in scratch and no others are there.
  Input Stored(const Input& x, const Rows& r, Reusable& scratch) const {
    if (!x.gathered) return x;
    const Index floats = r.rows * count, first = r.at / channels;
    float* const own = scratch.Get(batch * count + uk.lanes);
    x.gathered->Read(uk, {first, first + r.rows * fold}, {0, channels}, own, channels);
    if (x.type != Type::kF32) uk.write(own, 0, {own, x.type}, {0, 1, floats, 0});
    return {reinterpret_cast<void*>(std::uintptr_t(own) - r.at * Bytes(x.type)), x.type};
  }
  // Some rows of a task's matrix.
  Rows Locate(Index task, Range own) const {
    return {(task / runs * rows + own.first) * count, own.size(), count, count};
  }

  // Copies a number for each channel to the other pixels of a row.
  void Repeat(float* row) const {
    for (Index pixel = 1; pixel < fold; ++pixel) std::copy_n(row, channels, row + pixel * channels);
  }

 private:
  // Few channels fill the vectors only together with the next pixels'.
  Index Fold() const {
    const auto vectors = [&](Index n) { return p.pixels / n * CeilDiv(n * channels, uk.lanes); };
    Index best = 1;
    for (Index n = 2; n * channels <= kMostFolded; ++n) {
      if (p.pixels % n == 0 && vectors(n) < vectors(best)) best = n;
    }
    return best;
  }
};

}  // namespace jk
