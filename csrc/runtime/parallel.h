// A parallel loop on somebody else's thread pool.
//
// The caller may itself be a thread of that pool, so it never waits for a helper to start. It
// claims tasks like any helper, and then waits only for those that others have claimed.
#pragma once

#include <atomic>
#include <functional>
#include <memory>
#include <thread>
#include <vector>

#include "runtime/problem.h"
#include "runtime/simulation.h"

namespace jk {

struct Pool {
  Index threads;
  std::function<void(std::function<void()>)> schedule;
  Simulation* simulation = nullptr;  // which then runs the loops instead
};

// A thread asks for the same share as before, since its cache holds that part of the last result.
inline Index& LastShare() {
  static thread_local Index share = 0;
  return share;
}

// Calls run(task, worker) once for each task, with worker < workers.
template <class Run>
void ParallelFor(const Pool& pool, Index workers, Index tasks, const Run& run) {
  if (workers <= 1) {
    for (Index task = 0; task < tasks; ++task) run(task, 0);
    return;
  }
  if (pool.simulation) return pool.simulation->Loop(workers, tasks, std::cref(run));
  struct alignas(64) Share {
    std::atomic<Index> claimed{0};
    std::atomic<bool> has_owner{false};
  };
  struct Progress {
    explicit Progress(Index workers) : shares(workers) {}
    std::vector<Share> shares;
    std::atomic<Index> done{0};
  };
  // A helper that starts after the call has returned finds no task, and touches only `progress`.
  const auto progress = std::make_shared<Progress>(workers);
  const auto work = [progress, workers, tasks, run = &run] {
    Index worker = LastShare() % workers;
    while (progress->shares[worker].has_owner.exchange(true)) worker = (worker + 1) % workers;
    LastShare() = worker;
    // Neighbouring tasks share data, so each worker finishes its own share before it steals.
    for (Index i = 0; i < workers; ++i) {
      const Index owner = (worker + i) % workers;
      const Index first = tasks * owner / workers, end = tasks * (owner + 1) / workers;
      for (Index task; (task = first + progress->shares[owner].claimed++) < end;) {
        (*run)(task, worker);
        ++progress->done;
      }
    }
  };
  for (Index worker = 1; worker < workers; ++worker) pool.schedule(work);
  work();
  while (progress->done < tasks) std::this_thread::yield();
}

}  // namespace jk
