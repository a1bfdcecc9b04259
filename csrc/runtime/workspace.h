// Scratch that a thread keeps from call to call, so that it is neither faulted in again nor in
// another core's cache; and the workers that use it.
#pragma once

#include <deque>
#include <map>
#include <optional>

#include "runtime/tasks.h"

namespace jk {

class Reusable {
 public:
  // Earlier contents last only if the count is the same.
  template <class T = float>
  T* Get(Index count) {
    const Index floats = count * sizeof(T) / sizeof(float);
#ifdef __SANITIZE_ADDRESS__
    const bool fits = floats == floats_;
#else
    const bool fits = floats <= floats_ && floats_ <= max<Index>(8 * floats, kSpareFloats);
#endif
    if (!fits) scratch_ = Scratch(floats), floats_ = floats;
    return reinterpret_cast<T*>(+scratch_);
  }

 private:
  static constexpr Index kSpareFloats = 2 << 20;  // More than this is not kept for a small need.
  Scratch scratch_{0};
  Index floats_ = 0;
};

// Hands out this thread's scratch. A thread uses one workspace at a time.
class Workspace {
 public:
  Reusable& Next() {
    static thread_local std::map<Index, std::deque<Reusable>> of_workers;
    std::deque<Reusable>& kept = of_workers[simulated_worker];
    return used_++ < kept.size() ? kept[used_ - 1] : kept.emplace_back();
  }

  Index simulated_worker = 0;  // Those all run on one thread, and each needs its own.

 private:
  std::size_t used_ = 0;
};

inline Index UsefulThreads(const Pool& pool, double work) {
  return max<Index>(min<double>(work / kWorkPerThread, pool.threads), 1);
}

// Calls Run(task) on a Worker(plan, workspace), which is made on the thread that uses it. Since no
// sum crosses from one task to another, the plan may depend on the number of threads.
template <class Worker, class Plan>
void RunWorkers(const Pool& pool, const Plan& plan) {
  struct alignas(2 * kLineBytes) Own {
    Workspace workspace;
    std::optional<Worker> worker;
  };
  std::vector<Own> all(min(plan.threads, plan.tasks));
  std::atomic<bool> failed = false;
  ParallelFor(pool, all.size(), plan.tasks, [&](Index task, Index thread) {
    auto& [workspace, worker] = all[thread];
    if (pool.simulation) workspace.simulated_worker = thread;
    try {
      if (!failed) (worker ? *worker : worker.emplace(plan, workspace)).Run(task);
    } catch (const std::bad_alloc&) {
      failed = true;
    }
  });
  if (failed) throw std::bad_alloc();
}

}  // namespace jk
