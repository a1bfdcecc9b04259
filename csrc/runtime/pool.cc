// The caller may itself be a thread of the pool, so it never waits for a helper to start. It claims
// tasks like any helper, and then waits only for those that others have claimed.
#include "runtime/pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <vector>

#include "runtime/platform.h"
#include "runtime/simulation.h"

namespace jk {
namespace {

thread_local Arena arena;
// A thread asks for the same share as before, since its cache holds that part of the last result.
thread_local Index last_share = 0;

template <class Holds>
bool SpinUntil(Holds holds, double seconds) {
  for (const double end = Now() + seconds; Now() < end;) {
    for (int i = 0; i < 16; ++i, Pause()) {
      if (holds()) return true;
    }
  }
  return false;
}

// It outlives the call, for helpers that start late. They find no task, and touch nothing else.
class SharedLoop {
 public:
  // The caller and each helper must call Release.
  SharedLoop(Index workers, Index tasks, const MakeWorker& make)
      : tasks_(tasks), make_(make), shares_(workers), users_(workers) {}

  // Returns how many tasks it ran, which the thread must then Report.
  Index Work() {
    const Index workers = shares_.size();
    Index own = last_share % workers, finished = 0;
    while (shares_[own].has_owner.exchange(true)) own = (own + 1) % workers;
    last_share = own;
    Workspace workspace(arena);
    std::unique_ptr<Worker> worker;
    // Neighbouring tasks share data, so each worker finishes its own share before it steals.
    for (Index i = 0; i < workers; ++i) {
      const Index owner = (own + i) % workers;
      const Range share = Range{0, tasks_}.Share(owner, workers);
      std::atomic<Index>& claimed = shares_[owner].claimed;
      for (Index n; claimed < share.size() && (n = claimed++) < share.size(); ++finished) {
        try {
          if (!worker) worker = make_(workspace);
          worker->Run(share.first + n);
        } catch (const std::bad_alloc&) {
          worker.reset(), workspace = Workspace(arena), has_failed_ = true;
        }
      }
    }
    return finished;
  }

  void Report(Index finished) {
    if (finished && (done_ += finished) == tasks_ && is_awaited_) {
      const std::lock_guard lock(mutex_);
      ended_.notify_one();
    }
  }

  // Returns whether every task had its memory.
  bool Wait() {
    const auto has_ended = [&] { return done_ == tasks_; };
    if (!SpinUntil(has_ended, kTenureSeconds)) {
      std::unique_lock lock(mutex_);
      is_awaited_ = true;
      ended_.wait(lock, has_ended);
    }
    return !has_failed_;
  }

  void Release() {
    if (--users_ == 0) delete this;
  }

 private:
  struct alignas(kLineBytes) Share {
    std::atomic<Index> claimed = 0;
    std::atomic<bool> has_owner = false;
  };

  const Index tasks_;
  const MakeWorker& make_;
  std::vector<Share> shares_;
  alignas(kLineBytes) std::atomic<Index> done_ = 0;
  std::atomic<Index> users_;
  std::atomic<bool> has_failed_ = false, is_awaited_ = false;
  std::mutex mutex_;
  std::condition_variable ended_;
};

// Where a helper lingers, and any caller may hand it a loop.
class alignas(2 * kLineBytes) Seat {
 public:
  bool Take() { return Change(nullptr, this); }
  bool Hand(SharedLoop* loop) { return Change(this, loop); }

  // Leaves the seat, with a loop or with null.
  SharedLoop* Await() {
    SpinUntil([&] { return state_ != this; }, kLingerSeconds);
    void* const last = state_.exchange(nullptr);
    return last == this ? nullptr : static_cast<SharedLoop*>(last);
  }

 private:
  bool Change(void* from, void* to) {
    return state_ == from && state_.compare_exchange_strong(from, to);
  }

  std::atomic<void*> state_ = nullptr;  // null if it is free, and itself while the helper waits
};

constexpr Index kMaxSeats = 256;
Seat seats[kMaxSeats];

Seat* FreeSeat(Index seat_count) {
  for (Index i = 0; i < seat_count; ++i) {
    if (Seat& seat = seats[(last_share + i) % seat_count]; seat.Take()) return &seat;
  }
  return nullptr;
}

// A helper sits down before it reports, and one that came too late does not linger. Otherwise the
// caller's next loop would miss it, and wake a thread that has no core.
void Help(SharedLoop* loop, Index seat_count) {
  for (const double end = Now() + kTenureSeconds; loop;) {
    const Index finished = loop->Work();
    Seat* const seat = finished && Now() < end ? FreeSeat(seat_count) : nullptr;
    loop->Report(finished);
    loop->Release();
    loop = seat ? seat->Await() : nullptr;
  }
}

}  // namespace

double Now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

void Pool::Loop(Index workers, Index tasks, const MakeWorker& make) const {
  workers = min(workers, tasks);
  if (workers <= 1) {
    Workspace workspace(arena);
    const std::unique_ptr<Worker> worker = tasks ? make(workspace) : nullptr;
    for (Index task = 0; task < tasks; ++task) worker->Run(task);
    return;
  }
  if (simulation) return simulation->Loop(workers, tasks, make);
  auto* const loop = new SharedLoop(workers, tasks, make);
  // XLA's pool keeps one idle thread spinning, so one helper does better without a seat.
  const Index seat_count = min(threads - 2, kMaxSeats);
  Index wanted = workers - 1;
  for (Index i = 0; i < seat_count && wanted; ++i) wanted -= seats[i].Hand(loop);
  for (; wanted; --wanted) schedule([loop, seat_count] { Help(loop, seat_count); });
  loop->Report(loop->Work());
  const bool has_memory = loop->Wait();
  loop->Release();
  if (!has_memory) throw std::bad_alloc();
}

}  // namespace jk
