// Many threads on one core, for the benchmarks.
//
// A kernel plans for `threads`. Its tasks run one after another, and each is charged to the worker
// that would have claimed it: the one whose clock is earliest. A helper starts one wake-up late.
// Nothing is charged for sharing memory, and the workers share one core's cache.
#pragma once

#include <algorithm>
#include <chrono>
#include <functional>
#include <vector>

#include "runtime/problem.h"

namespace jk {

inline double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

struct Simulation {
  // In seconds: of whole calls, of the tasks in their parallel loops, and what those loops would
  // take.
  struct Totals {
    double in_calls, in_tasks, in_loops;
  };

  Index threads = 0;  // 0 while nothing is simulated
  double wake_seconds = 0;
  Totals totals = {};

  // As ParallelFor: a worker takes its own share of the tasks, and then its neighbours'.
  void Loop(Index workers, Index tasks, const std::function<void(Index, Index)>& run) {
    std::vector<double> clocks(workers, wake_seconds);
    std::vector<Index> next(workers);
    for (Index owner = 0; owner < workers; ++owner) next[owner] = tasks * owner / workers;
    clocks[0] = 0;
    double end = 0;
    for (Index done = 0; done < tasks; ++done) {
      const Index worker = std::min_element(clocks.begin(), clocks.end()) - clocks.begin();
      Index owner = worker;
      while (next[owner] == tasks * (owner + 1) / workers) owner = (owner + 1) % workers;
      const double start = Now();
      run(next[owner]++, worker);
      const double seconds = Now() - start;
      totals.in_tasks += seconds;
      end = std::max(end, clocks[worker] += seconds);
    }
    totals.in_loops += end;
  }
};

}  // namespace jk
