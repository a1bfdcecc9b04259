// Sums that cross tasks. Each run of pixels has its own copy, and the copies are added in a fixed
// order. The runs depend on the shape alone, so the number of threads never changes a result.
#pragma once

#include "runtime/convolution.h"

namespace jk {

// Adds to `total` so many copies of it, which lie `step` apart and are overwritten. It goes by
// halves, which keeps the rounding error small. The copies may be read to the end of a vector.
template <class T>
void AddCopies(const Microkernels& uk, T* total, Index width, T* copies, Index count, Index step) {
  const auto add = [&](const T* from, T* to, Index rows) {
    if constexpr (sizeof(T) == 4) return uk.add(from, step, to, {0, rows, width, step});
    for (; rows > 0; --rows, from += step, to += step) {
      for (Index i = 0; i < width; ++i) to[i] += from[i];
    }
  };
  for (; count > 1; count -= count / 2) add(copies + (count - count / 2) * step, copies, count / 2);
  add(copies, total, count);
}

// The same, shared among threads.
template <class T>
void AddCopies(const Machine& machine, const Pool& pool, T* total, Index width, T* copies,
               Index count, Index step) {
  constexpr Index kPiece = 512;
  const Range all = {0, width};
  if (width == 0 || count == 0) return;
  const Index threads = machine.ThreadsFor(3 * kWorkPerFloat * width * count);
  ParallelFor(pool, threads, all.Parts(kPiece), [&](Index task, Workspace&) {
    const Range own = all.Part(task, kPiece);
    AddCopies(machine.uk, total + own.first, own.size(), copies + own.first, count, step);
  });
}

// A task is one part of the channels in one run of pixels.
struct Split {
  Index parts, runs;
};

constexpr double kWorkPerTask = 150'000;
constexpr Index kMaxTasks = 256;
constexpr Index kMaxPartialFloats = 4 << 20;

// How many tasks to make for each index of the weight batch.
inline Index WantedTasks(const Convolution& p) {
  return max<Index>(Index(min<double>(Work(p) / kWorkPerTask, kMaxTasks)) / p.weight_batch, 1);
}

// As many runs as make up the wanted tasks, up to `most`.
inline Split WithRuns(const Convolution& p, Index parts, Index most) {
  if (p.finds_dw) most = min(most, kMaxPartialFloats / (p.weight_batch * Weights(p)));
  return {parts, max<Index>(min(CeilDiv(WantedTasks(p), parts), most), 1)};
}

// For a kernel that cuts dw itself: a few runs, up to `most`, and a power of two so that threads
// share them evenly.
inline Index FewRuns(const Convolution& p, Index most) {
  most = min({most, Index{32}, (kMaxPartialFloats / 4) / (p.weight_batch * Weights(p))});
  Index runs = 1;
  while (2 * runs <= most) runs *= 2;
  return runs;
}

struct Task {
  Index weight_index, part, run;
  float *dw, *dbias;  // of this weight index and run; the task overwrites its part of them
};

// Each run's copy of dw and dbias. The first run's is the result itself.
class PartialSums {
 public:
  PartialSums(const Problem& p, Split split)
      : p_(p),
        split_(split),
        weights_(p.dw ? Weights(p) : 0),
        biases_(p.dbias ? SourceChannels(p) : 0),
        copy_(RoundUp(p.weight_batch * (weights_ + biases_), kMaxLanes)),
        copies_(copy_ * (split.runs - 1)) {}

  Task operator[](Index number) const {
    const Index run = number % split_.runs, rest = number / split_.runs;
    const Index index = rest / split_.parts;
    float* const dw = run ? copies_ + (run - 1) * copy_ : p_.dw;
    float* const dbias = run ? dw + p_.weight_batch * weights_ : p_.dbias;
    return {index, rest % split_.parts, run, p_.dw ? dw + index * weights_ : nullptr,
            p_.dbias ? dbias + index * biases_ : nullptr};
  }

  void AddUp(const Machine& machine, const Pool& pool) const {
    const Index weights = p_.weight_batch * weights_, others = split_.runs - 1;
    AddCopies(machine, pool, p_.dw, weights, +copies_, others, copy_);
    AddCopies(machine, pool, p_.dbias, p_.weight_batch * biases_, copies_ + weights, others, copy_);
  }

 private:
  const Problem& p_;
  const Split split_;
  const Index weights_, biases_, copy_;
  const SharedScratch<> copies_;
};

// Runs a plan that has a `split`, with a Kind(plan, problem, sums, workspace) on each thread.
template <class Kind, class Tasks>
void RunSplit(const Pool& pool, const Tasks& plan, const Arrays& arrays) {
  const Problem p(plan.p, arrays);
  const PartialSums sums(p, plan.split);
  RunTasks<Kind>(pool, plan, p, sums);
  sums.AddUp(plan.machine, pool);
}

}  // namespace jk
