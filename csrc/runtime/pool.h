// The task runtime: a parallel loop on somebody else's thread pool.
#pragma once

#include <functional>
#include <memory>

#include "runtime/scratch.h"

namespace jk {

// What one thread keeps through its tasks of a loop. Its destructor may outlast the loop.
struct Worker {
  virtual ~Worker() = default;
  virtual void Run(Index task) = 0;
};

using MakeWorker = std::function<std::unique_ptr<Worker>(Workspace&)>;

class Simulation;

struct Pool {
  Index threads;
  std::function<void(std::function<void()>)> schedule;
  Simulation* simulation = nullptr;  // which then runs the loops instead

  // Runs each task once, on up to so many threads. Each thread makes its own worker.
  void Loop(Index workers, Index tasks, const MakeWorker& make) const;
};

// A helper that has finished a loop waits so long for the next, since waking one takes about as
// long as a small layer does. After its tenure it returns to the pool, which has other users.
constexpr double kLingerSeconds = 50e-6, kTenureSeconds = 2e-3;

double Now();  // in seconds

// Runs a plan's tasks on its threads, each with a Kind(plan, shared..., workspace).
template <class Kind, class Tasks, class... Shared>
void RunTasks(const Pool& pool, const Tasks& plan, Shared&... shared) {
  const auto make = [&](Workspace& own) { return std::make_unique<Kind>(plan, shared..., own); };
  pool.Loop(plan.threads, plan.tasks, std::cref(make));
}

// Calls run(task, workspace), for tasks that keep nothing from one to the next.
template <class Body>
void ParallelFor(const Pool& pool, Index threads, Index tasks, const Body& run) {
  struct Each : Worker {
    const Body& body;
    const Workspace start;
    Each(const Body& body, Workspace& workspace) : body(body), start(workspace) {}
    void Run(Index task) override {
      Workspace own = start;
      body(task, own);
    }
  };
  pool.Loop(threads, tasks, [&](Workspace& own) { return std::make_unique<Each>(run, own); });
}

}  // namespace jk
