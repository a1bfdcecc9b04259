// How any kernel's work is shared among threads, and its sums added in a fixed order.
#pragma once

#include <deque>

#include "runtime/geometry.h"
#include "runtime/parallel.h"
#include "runtime/scratch.h"

namespace jk {

// Work is counted in multiply-adds, and a float moved to or from an array counts as several.
constexpr double kWorkPerFloat = 6;
constexpr double kWorkPerThread = 250'000;  // about the cost of waking one
constexpr double kWorkPerTask = 300'000;
constexpr Index kMaxTasks = 256;
constexpr Index kMaxPartialFloats = 4 << 20;

inline double FloatsMoved(const Problem& p) {
  const int sources = 1 + !!p.source.saved;
  const int targets =
      !!p.target.data + !!p.target.residual + !!p.target.derivative + !!p.forward_input.data;
  return double(p.weight_batch * p.batch) * (double(SourcePixels(p)) * SourceChannels(p) * sources +
                                             double(TargetPixels(p)) * TargetChannels(p) * targets);
}

inline double Work(const Problem& p) {
  const double products = double(p.weight_batch * p.batch * TargetPixels(p)) * Weights(p) /
                          Volume(Along(p.axes, &Axis::input_dilation));
  return products * (!!p.target.data + !!p.forward_input.data) + kWorkPerFloat * FloatsMoved(p);
}

// Whether to prefetch. That costs up to a quarter if the arrays are in the last-level cache, and
// saves up to half if not. A pass with more arithmetic hides the cost, and so starts sooner.
inline bool IsFromMemory(const Problem& p) {
  const bool is_busy = p.backward || Work(p) > 2 * kWorkPerFloat * FloatsMoved(p);
  return FloatsMoved(p) > (is_busy ? 2.3e6 : 4e6);
}

// How many tasks to make for each index of the weight batch.
inline Index WantedTasks(const Problem& p) {
  return max<Index>(Index(min<double>(Work(p) / kWorkPerTask, kMaxTasks)) / p.weight_batch, 1);
}

// A task is one part of the channels in one run of pixels. Each run has its own copy of dw and
// dbias. None of this depends on the number of threads, so neither does the order of any sum.
struct Split {
  Index parts, runs;
};

// As many runs as make up the wanted tasks, up to `most`.
inline Split WithRuns(const Problem& p, Index parts, Index most) {
  if (p.dw) most = min(most, kMaxPartialFloats / (p.weight_batch * Weights(p)));
  return {parts, max<Index>(min(CeilDiv(WantedTasks(p), parts), most), 1)};
}

// For a kernel that cuts dw itself: a few runs, up to `most`, and a power of two so that threads
// share them evenly.
inline Index FewRuns(const Problem& p, Index most) {
  most = min({most, Index{16}, (kMaxPartialFloats / 8) / (p.weight_batch * Weights(p))});
  Index runs = 1;
  while (2 * runs <= most) runs *= 2;
  return runs;
}

struct Task {
  Index weight_index, part, run;
  float *dw, *dbias;  // of this weight index and run; the task overwrites its part of them
};

// Clears the dw and dbias of some channels-first target channels.
inline void ZeroSums(const Problem& p, const Task& task, Range channels) {
  const Index slots = Taps(p) * p.source_per_group;
  const Range own = OwnedSources(p, channels);
  if (p.dw) std::fill_n(task.dw + channels.first * slots, channels.size() * slots, 0.0f);
  if (p.dbias) std::fill_n(task.dbias + own.first, own.size(), 0.0f);
}

// Calls use(region, images) over a task's run of (region, image) pairs. A limit on the images keeps
// the rounding error of their sums small.
template <class Use>
void ForEachRegionOfRun(const Problem& p, Index regions, Split split, const Task& task, Use use) {
  const Range run = Range{0, regions * p.batch}.Share(task.run, split.runs);
  for (Index first = run.first, end; first < run.end; first = end) {
    const Index region = first / p.batch, shift = (task.weight_index - region) * p.batch;
    end = min({(region + 1) * p.batch, run.end, first + 64});
    use(region, Range{first + shift, end + shift});
  }
}

// Adds to `prefetch` some elements of an array, to be fetched over so many tiles.
inline void AddPrefetch(Prefetch& prefetch, const void* array, Type type, Range elements,
                        Index tiles) {
  if (!array || elements.size() <= 0) return;
  const std::uintptr_t at = reinterpret_cast<std::uintptr_t>(array) + elements.first * Bytes(type);
  const Index bytes = elements.size() * Bytes(type);
  prefetch.streams[prefetch.count++] = {at, at + bytes, CeilDiv(bytes, kLineBytes * tiles)};
}

// Sets `prefetch` to these elements of a problem's arrays.
inline void AddPrefetch(Prefetch& prefetch, const Problem& p, Range sources, Range targets,
                        Index tiles) {
  prefetch.count = 0;
  AddPrefetch(prefetch, p.source.data, p.source.type, sources, tiles);
  AddPrefetch(prefetch, p.source.saved, p.source.type, sources, tiles);
  AddPrefetch(prefetch, p.target.residual, p.target.type, targets, tiles);
  AddPrefetch(prefetch, p.target.data, p.target.type, targets, tiles);
  AddPrefetch(prefetch, p.backward ? p.forward_input.data : p.target.derivative,
              p.backward ? p.forward_input.type : p.target.type, targets, tiles);
}

// Each run's copy of dw and dbias. The first run's is the result itself.
class PartialSums {
 public:
  PartialSums(const Problem& p, Split split)
      : p_(p),
        split_(split),
        weights_(p.dw ? Weights(p) : 0),
        biases_(p.dbias ? SourceChannels(p) : 0),
        copy_(RoundUp(p.weight_batch * (weights_ + biases_), 16)),
        copies_(copy_ * (split.runs - 1)) {}

  Index tasks() const { return p_.weight_batch * split_.parts * split_.runs; }

  Task operator[](Index number) const {
    const Index run = number % split_.runs, rest = number / split_.runs,
                index = rest / split_.parts;
    float* const dw = run ? copies_ + (run - 1) * copy_ : p_.dw;
    float* const dbias = run ? dw + p_.weight_batch * weights_ : p_.dbias;
    return {index, rest % split_.parts, run, p_.dw ? dw + index * weights_ : nullptr,
            p_.dbias ? dbias + index * biases_ : nullptr};
  }

  void AddUp(const Microkernels& uk, const Pool& pool, Index threads) const {
    const auto add = [&](Index first, float* total, Index count) {
      constexpr Index kChunk = 1024;
      if (count == 0 || split_.runs == 1) return;
      const Index chunks = CeilDiv(count, kChunk);
      const Index useful = min({threads, chunks, count * split_.runs >> 16});
      ParallelFor(pool, useful, chunks, [&](Index chunk, Index) {
        const Range own = Range{0, count}.Part(chunk, kChunk);
        uk.add(copies_ + first + own.first, copy_, total,
               {own.first, split_.runs - 1, own.size(), 0});
      });
    };
    add(0, p_.dw, p_.weight_batch * weights_);
    add(p_.weight_batch * weights_, p_.dbias, p_.weight_batch * biases_);
  }

 private:
  const Problem& p_;
  const Split split_;
  const Index weights_, biases_, copy_;
  const Scratch copies_;
};

// Gives each thread a Worker(problem, microkernels, plan), which allocates all that it needs, and
// calls Run(task) on them.
template <class Worker, class Plan>
void RunTasks(const Problem& p, const Microkernels& uk, const Pool& pool, const Plan& plan) {
  const PartialSums sums(p, plan.split);
  const Index threads =
      max<Index>(min<double>(Work(p) / kWorkPerThread, min(pool.threads, sums.tasks())), 1);
  std::deque<Worker> workers;
  for (Index i = 0; i < threads; ++i) workers.emplace_back(p, uk, plan);
  ParallelFor(pool, threads, sums.tasks(),
              [&](Index number, Index worker) { workers[worker].Run(sums[number]); });
  sums.AddUp(uk, pool, threads);
}

}  // namespace jk
