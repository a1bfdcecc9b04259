// Many threads on one core, for the benchmarks.
//
// A kernel plans for `threads`. Its tasks run one after another, and each is charged to the worker
// that would have claimed it: the one whose clock is earliest. A helper starts one wake-up late,
// unless it would still be lingering after its last loop. Nothing is charged for sharing memory,
// and the workers share one core's cache.
#pragma once

#include <vector>

#include "runtime/pool.h"

namespace jk {

class Simulation {
 public:
  // In seconds: of whole calls, of the tasks in their parallel loops, and what those loops would
  // take.
  struct Totals {
    double in_calls, in_tasks, in_loops;
  };

  Index threads = 0;  // 0 while nothing is simulated
  double wake_seconds = 0;
  Totals totals = {};

  // Starts afresh, and returns the totals until now.
  Totals Restart(Index count, double wake) {
    threads = count, wake_seconds = wake, helpers_.resize(count);
    for (Helper& helper : helpers_) helper.leaves = 0;
    return std::exchange(totals, {});
  }

  // As Pool::Loop: a worker takes its own share of the tasks, and then its neighbours'.
  void Loop(Index count, Index tasks, const MakeWorker& make) {
    const double start = Now(), simulated = start - saved_;
    std::vector<double> clocks(count);
    std::vector<Range> shares(count);
    std::vector<std::unique_ptr<Worker>> workers(count);
    for (Index i = 0; i < count; ++i) {
      const bool is_awake = simulated < helpers_[i].leaves;
      clocks[i] = i == 0 ? 0 : is_awake ? kHandSeconds : wake_seconds;
      if (!is_awake) helpers_[i].tenure_ends = simulated + clocks[i] + kTenureSeconds;
      shares[i] = Range{0, tasks}.Share(i, count);
    }
    double end = 0, busy = 0;
    for (Index done = 0; done < tasks; ++done) {
      const Index i = std::min_element(clocks.begin(), clocks.end()) - clocks.begin();
      Index owner = i;
      while (shares[owner].size() == 0) owner = (owner + 1) % count;
      const double before = Now();
      Workspace workspace(helpers_[i].arena);
      if (!workers[i]) workers[i] = make(workspace);
      workers[i]->Run(shares[owner].first++);
      const double seconds = Now() - before;
 busy += seconds, end = max(end, clocks[i] += seconds);
    }
    for (Index i = 0; i < count; ++i) {
      const double idle = simulated + clocks[i];
      helpers_[i].leaves = workers[i] && idle < helpers_[i].tenure_ends ? idle + kLingerSeconds : 0;
    }
    workers.clear();
    const double real = Now() - start;
 totals.in_calls -= real - busy;  // The simulation's own time does not count.
 totals.in_tasks += busy, totals.in_loops += end, saved_ += real - end;
  }

 private:
  static constexpr double kHandSeconds = 2e-6;  // a dozen cache lines that move between cores

  struct Helper {
    Arena arena;
    double leaves = 0, tenure_ends = 0;
  };
  std::deque<Helper> helpers_;
  double saved_ = 0;  // how far the simulated clock is behind the real one
};

}  // namespace jk
