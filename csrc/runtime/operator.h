// An operator is one op's plan for one machine. It is made once, and holds no array, so any number
// of runs may share it.
#pragma once

#include <memory>
#include <stdexcept>

#include "runtime/cost.h"
#include "runtime/pool.h"
#include "ukernels/microkernels.h"

namespace jk {

// Planners count work in multiply-adds. These are what other things count as.
constexpr double kWorkPerFloat = 6;         // that is moved to or from an array
constexpr double kWorkPerThread = 150'000;  // the least that repays asking one more

struct Machine {
  const Microkernels& uk;
  Index threads;

  Index ThreadsFor(double work) const {
    return max<Index>(min<double>(work / kWorkPerThread, threads), 1);
  }
};

// Refuses a call, for a reason that users read.
inline void Require(bool holds, const char* reason) {
  if (!holds) throw std::invalid_argument(reason);
}

struct Operator {
  const Machine machine;
  const Microkernels& uk = machine.uk;

  double work = 0;  // of the thread that ends last, where a planner compares it

  explicit Operator(const Machine& machine) : machine(machine) {}
  Operator(const Operator&) = delete;
  virtual ~Operator() = default;

  // It may throw bad_alloc.
  virtual void Run(const Arrays&, const Pool&) const = 0;
  // Only those that compete for a layer count theirs.
  virtual Cost cost() const { return {}; }
};

using Plan = std::unique_ptr<const Operator>;

}  // namespace jk
