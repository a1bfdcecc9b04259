// What the benchmarks call to simulate many cores. They run one handler at a time meanwhile.
#include "ffi/simulation.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "runtime/platform.h"

// Starts afresh with so many threads, or with 0 stops. Returns the totals until now.
JK_EXPORT jk::Simulation::Totals jkernels_simulate(jk::Index threads, double wake_seconds) {
  return jk::simulation.Restart(threads, wake_seconds);
}

// The median time that a thread takes to start work, if it sleeps as those of XLA's pool do.
JK_EXPORT double jkernels_wake_seconds() {
  std::vector<double> delays(101);
  for (double& delay : delays) {
    std::mutex mutex;
    std::condition_variable changed;
    double asked = 0;
    std::atomic<bool> has_woken = false;
    std::thread helper([&] {
      std::unique_lock lock(mutex);
      changed.wait(lock, [&] { return asked > 0; });
      delay = jk::Now() - asked;
      has_woken = true;
    });
    std::this_thread::sleep_for(std::chrono::microseconds(300));
    {
      const std::lock_guard lock(mutex);
      asked = jk::Now();
    }
    changed.notify_one();
    while (!has_woken) std::this_thread::yield();  // A caller is busy with its own tasks.
    helper.join();
  }
  std::sort(delays.begin(), delays.end());
  return delays[delays.size() / 2];
}
