#include "runtime/schedule.h"

#include <cmath>
#include <vector>

namespace jk {
namespace {

constexpr double kWorkToStartTask = 20'000;
// Threads start late, and run unevenly. So others wait for one, through this much of its last task.
constexpr double kLateShare = 0.25;
constexpr Index kMostTasksEach = 8;  // for each thread, beyond those that the caches call for

std::vector<Cut> Cuts(const Side& side, Index threads) {
  const Index units = CeilDiv(side.size, side.unit);
  const Index most = max<Index>(side.least > side.unit ? side.size / side.least : units, 1);
  const Index fewest = min(CeilDiv(units, max<Index>(side.most / side.unit, 1)), most);
  std::vector<Cut> cuts;
  for (Index parts = fewest; parts <= min(fewest + kMostTasksEach * threads, most); ++parts) {
    cuts.push_back({side.size, side.unit, parts});
  }
  if (side.least < side.unit)
    cuts.push_back({side.size, side.least, CeilDiv(side.size, side.least)});
  return cuts;
}

}  // namespace

Schedule ScheduleProduct(const Side& rows, const Side& columns, double cell, Index products,
                         Index threads) {
  Schedule best = {{}, {}, INFINITY};
  const std::vector<Cut> across = Cuts(columns, threads);
  for (const Cut& r : Cuts(rows, threads)) {
    for (const Cut& c : across) {
      const double waves = std::ceil(double(products) * r.parts * c.parts / threads);
      const double fetches = c.largest() <= columns.kept ? std::ceil(waves / r.parts) : waves;
      const auto task = [&](double height, double width) {
        return kWorkToStartTask + height * (rows.fetch + width * cell);
      };
      const double width = double(c.size) / c.parts, last = task(r.largest(), c.largest());
      const double work = (waves - 1) * task(double(r.size) / r.parts, width) +
                          last * (threads > 1 ? 1 + kLateShare : 1) +
                          ((fetches - 1) * width + c.largest()) * columns.fetch;
      if (work < best.work) best = {r, c, work};
    }
  }
  return best;
}

}  // namespace jk
