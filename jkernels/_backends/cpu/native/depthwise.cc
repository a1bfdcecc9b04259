// One whole depthwise pass: plan it, find scratch, and share out the tasks.
#include "depthwise.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>

#include "plan.h"

namespace jk {
namespace {

// The allocator maps a large result afresh on each call, and faulting it in 4 KiB at a time costs
// more than computing it.
void AskForHugePages([[maybe_unused]] float* array, [[maybe_unused]] Index floats) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHuge = 2 << 20;
  if (!array || floats * sizeof(float) < 2 * kHuge) return;
  const auto first = (reinterpret_cast<std::uintptr_t>(array) + kHuge - 1) / kHuge * kHuge;
  const auto end = reinterpret_cast<std::uintptr_t>(array + floats) / kHuge * kHuge;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

}  // namespace

Axis Transposed(const Axis& a) {
  return {a.target, a.source, a.taps, a.spread, a.stride, a.taps - 1 - a.pad};
}

bool RunDepthwise(const Problem& p, const Build& build, const Pool& pool) {
  const Plan plan = MakePlan(p, build);
  const Index groups = p.sets * plan.groups, tasks = groups * plan.runs;
  const Index workers = std::clamp<Index>(pool.threads, 1, plan.useful_threads);

  const Index floats = workers * plan.scratch_floats + tasks * plan.partial_floats;
  const std::unique_ptr<void, void (*)(void*)> memory(
      std::aligned_alloc(kLineFloats * sizeof(float), floats * sizeof(float)), std::free);
  if (!memory) return false;
  float* const scratch = static_cast<float*>(memory.get());
  float* const partials = scratch + workers * plan.scratch_floats;

  for (float* result : {p.target, p.slope}) {
    AskForHugePages(result, p.sets * p.batch * p.down.target * p.across.target * p.channels);
  }
  ParallelFor(pool, workers, tasks, [&](Index task, Index worker) {
    build.run_task(p, plan, task, scratch + worker * plan.scratch_floats, partials);
  });
  if (plan.partial_floats) {
    const Index useful = std::min(groups, tasks * plan.partial_floats >> 16);
    ParallelFor(pool, std::min(workers, useful), groups,
                [&](Index group, Index) { build.sum_partials(p, plan, group, partials); });
  }
  return true;
}

}  // namespace jk
