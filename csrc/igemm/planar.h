// A channels-first backward pass, which works on channels-last copies of w and of dw.
//
// Every phase of a stride would otherwise read all of w, for the few taps that it needs.
#pragma once

#include "runtime/kernels.h"
#include "runtime/transposer.h"
#include "runtime/workspace.h"

namespace jk {

// From the forward pass's [source, target, tap] to [mirrored tap, source, group, target].
inline void MirrorWeights(const Problem& p, const Microkernels& uk, const Pool& pool, float* to) {
  const Index taps = Taps(p), sources = p.source_per_group, targets = p.target_per_group;
  const Index all = TargetChannels(p), rows = p.weight_batch * p.groups * sources;
  const Index tasks = min(rows, Index{16});
  std::deque<Transposer> transposers;
  const Index threads = min(UsefulThreads(pool, kWorkPerFloat * rows * targets * taps), tasks);
  for (Index i = 0; i < threads; ++i) transposers.emplace_back(uk);
  ParallelFor(pool, threads, tasks, [&](Index task, Index thread) {
    const Range own = Range{0, rows}.Share(task, tasks);
    for (Index row = own.first; row < own.end; ++row) {
      const Index group = row / sources, last_tap = (taps - 1) * sources + row % sources;
      float* const first =
          to + group / p.groups * Weights(p) + last_tap * all + group % p.groups * targets;
      transposers[thread].Read(p.stored_weights, {row * targets * taps, targets, taps, taps}, first,
                               -sources * all);
    }
  });
}

// From [tap, input, output] to dw, which is [output, input, tap].
inline void TransposeDw(const Problem& p, const Microkernels& uk, const Pool& pool,
                        const float* from) {
  constexpr Index kOutputs = 64;
  const Index taps = Taps(p), inputs = p.target_per_group, outputs = SourceChannels(p);
  const Range all = {0, outputs}, depth = {0, inputs};
  const Index together = kMaxLanes * max<Index>(8 / taps, 1), parts = all.Parts(kOutputs);
  const Index tasks = p.weight_batch * parts, floats = min(together, inputs) * taps * kOutputs;
  const Index threads =
      min(UsefulThreads(pool, kWorkPerFloat * p.weight_batch * Weights(p)), tasks);
  const Scratch gathered(threads * floats);
  ParallelFor(pool, threads, tasks, [&](Index task, Index thread) {
    const Index first = task / parts * Weights(p);
    const Range columns = all.Part(task % parts, kOutputs);
    float* const rows = gathered + thread * floats;
    for (Index n = 0; n < depth.Parts(together); ++n) {
      const Range own = depth.Part(n, together);
      for (Index tap = 0; tap < taps; ++tap) {
        const Index at = first + (tap * inputs + own.first) * outputs + columns.first;
        uk.read({from}, {at, own.size(), columns.size(), outputs}, rows + tap * kOutputs,
                taps * kOutputs);
      }
      uk.transpose(rows, {0, own.size() * taps, columns.size(), kOutputs},
                   p.dw + first + (columns.first * inputs + own.first) * taps, inputs * taps);
    }
  });
}

// Runs a pass of the packed GEMM as one call for dw and dbias, and one for the target.
inline void RunPacked(const Problem& p, const Microkernels& uk, const Pool& pool, KernelFunction dw,
                      KernelFunction target) {
  const bool mirrors = p.planar_weights && p.mirrors_weights && p.target.data;
  const bool is_in_order = Taps(p) == 1 && p.groups == 1;
  const bool copies = (p.planar_weights && p.dw) || (mirrors && !is_in_order);
  const Scratch copy(copies ? p.weight_batch * Weights(p) : 0);
  if (copies) AskForHugePages(copy, p.weight_batch * Weights(p) * sizeof(float));
  if (Problem own = ForDw(p); p.dw) {
    if (p.planar_weights) own.dw = copy;
    dw(own, uk, pool);
    if (p.planar_weights) TransposeDw(p, uk, pool, copy);
  }
  Problem own = ForDx(p);
  if (mirrors) own.planar_weights = own.mirrors_weights = false;
  if (mirrors && !is_in_order) MirrorWeights(p, uk, pool, copy), own.stored_weights = {copy};
  if (p.target.data) target(own, uk, pool);
}

}  // namespace jk
