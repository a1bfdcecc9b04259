// The choice of block and task sizes.
#include "plan.h"

#include <algorithm>
#include <numeric>

namespace jk {
namespace {

using std::clamp, std::max, std::min;

// Work is counted in multiply-adds, and a float moved to or from an array counts as several.
constexpr Index kWorkPerFloat = 6;
constexpr Index kWorkPerThread = 600'000;  // some 15 microseconds: about the cost of waking one
constexpr Index kWorkPerTask = 300'000;
constexpr Index kMaxTasks = 256;
constexpr Index kCachedFloats = 3 << 20;  // about what a shared last-level cache keeps for us
constexpr Index kMaxStageFloats = 96 << 10;

Index CeilDiv(Index a, Index b) { return (a + b - 1) / b; }
Index RoundUp(Index a, Index b) { return CeilDiv(a, b) * b; }

// The size of equal parts of `total` that are at most `limit`.
Index EvenPart(Index total, Index limit) {
  return CeilDiv(total, CeilDiv(total, max<Index>(limit, 1)));
}

Index Reach(const Axis& a, Index targets) {
  return min(a.source, ((targets - 1) * a.stride + a.taps - 1) / a.spread + 1);
}

// Tiles start one target early when the first target's first tap meets no source.
Index Width(const Axis& across) { return across.target + (across.pad & (across.spread - 1)); }

Index FloatsMoved(const Problem& p) {
  const Index sources = p.down.source * p.across.source * (1 + !!p.gate);
  const Index targets = p.down.target * p.across.target * (!!p.target + !!p.slope + !!p.partner);
  return p.sets * p.batch * p.channels * (sources + targets);
}

Index Work(const Problem& p) {
  const Index targets = p.sets * p.batch * p.channels * p.down.target * p.across.target;
  const Index products = targets * p.down.taps * p.across.taps / (p.down.spread * p.across.spread);
  return products * (!!p.target + !!p.partner) + kWorkPerFloat * FloatsMoved(p);
}

// The tasks that the work is worth, for one set of weights.
Index Tasks(const Problem& p) { return min(Work(p) / kWorkPerTask, kMaxTasks) / p.sets; }

// A task packs its own taps and keeps its own sums, which only enough pixels repay.
Index MaxRuns(const Problem& p) {
  return max<Index>(p.batch * p.down.target * p.across.target / (p.backward ? 256 : 128), 1);
}

// Pixels whose distance has a large power of two in it fall into few sets of the first-level
// cache, so that a tile evicts its own sources.
bool Aliases(const Problem& p, const Build& build) {
  constexpr Index kWayFloats = 1024, kWays = 8;
  const Index sets = kWayFloats / max<Index>(std::gcd(p.channels, kWayFloats), kLineFloats);
  return Reach(p.down, 1) * Reach(p.across, build.tile) > sets * kWays;
}

Blocking ChooseBlocking(const Problem& p, const Build& build) {
  const Index vectors = p.channels / build.lanes, taps = p.down.taps * p.across.taps;
  const bool reuses_much = taps > 9 * p.down.stride * p.across.stride * p.down.spread;
  const bool few_pixels = p.batch * p.down.target * p.across.target < 256;
  Blocking b;
  b.staged = p.gate || (reuses_much && Aliases(p, build));
  b.prefetch = FloatsMoved(p) > kCachedFloats;

  // From memory, a block takes whole pixels, so that it reads one long stretch. From cache, it
  // takes few enough channels for its sources to stay in the first level.
  const Index channels = b.prefetch ? 8192 : reuses_much || few_pixels ? 32 : 256;
  b.vectors = EvenPart(vectors, channels / build.lanes);
  b.prefetch &= b.vectors == vectors;

  // A tile walks down its block. Where memory is the limit, a short walk keeps accesses in order.
  const bool in_order = !b.staged && !reuses_much && p.across.target > 2 * build.tile;
  Index rows = in_order ? 4 * p.down.spread : 16, columns = p.down.target == 1 ? 256 : 128;
  if (b.prefetch && !b.staged && !p.backward) rows = 2;
  const auto staged_floats = [&] {
    return Reach(p.down, rows) * Reach(p.across, columns) * b.vectors * build.lanes;
  };
  while (b.staged && staged_floats() > kMaxStageFloats && (rows > 8 || columns > 16)) {
    (rows > 8 ? rows : columns) /= 2;
  }
  b.columns = RoundUp(EvenPart(Width(p.across), columns), build.tile);

  // Where the pixels give too few tasks, divide the channels, and after them the rows. Threads that
  // share a pixel slow each other down, so a layer that memory limits avoids the first.
  const auto runs = [&] {
    const Index blocks = CeilDiv(p.down.target, rows) * CeilDiv(Width(p.across), b.columns);
    return min(p.batch * blocks, MaxRuns(p));
  };
  const Index tasks = clamp<Index>(Tasks(p), 1, 32);
  const bool divide = !b.prefetch && (reuses_much || MaxRuns(p) < 4);
  const Index group_channels = divide ? clamp<Index>(p.channels * runs() / tasks, 64, 1024) : 1024;
  const Index parts = max<Index>(group_channels / build.lanes / b.vectors, 1);
  b.group_vectors = b.vectors * EvenPart(CeilDiv(vectors, b.vectors), parts);
  const Index wanted = min(tasks / CeilDiv(vectors, b.group_vectors), MaxRuns(p));
  while (rows > (b.staged || reuses_much ? 8 : 4) && runs() < wanted) rows /= 2;
  b.rows = EvenPart(p.down.target, rows);
  return b;
}

}  // namespace

Plan MakePlan(const Problem& p, const Build& build) {
  Plan plan;
  static_cast<Blocking&>(plan) = ChooseBlocking(p, build);
  plan.bands = CeilDiv(p.down.target, plan.rows);
  plan.strips = CeilDiv(Width(p.across), plan.columns);
  plan.groups = CeilDiv(p.channels / build.lanes, plan.group_vectors);
  const Index blocks = p.batch * plan.bands * plan.strips;
  plan.runs = clamp<Index>(Tasks(p) / plan.groups, 1, min(blocks, MaxRuns(p)));
  plan.useful_threads = clamp<Index>(Work(p) / kWorkPerThread, 1, p.sets * plan.groups * plan.runs);

  // A ragged last vector makes a block or group one vector wider, and a staged pixel is padded.
  const Index staged_pixels = Reach(p.down, plan.rows) * Reach(p.across, plan.columns);
  const Index staged_pixel = (plan.vectors + 1) * build.lanes + kLineFloats;
  const Index packed = (plan.group_vectors + 1) * (p.down.taps * p.across.taps + 1) * build.lanes;
  plan.stage_floats = plan.staged ? RoundUp(staged_pixels * staged_pixel, kLineFloats) : 0;
  plan.scratch_floats = plan.stage_floats + RoundUp(2 * packed, kLineFloats);
  plan.partial_floats = p.dw || p.dbias ? RoundUp(packed, kLineFloats) : 0;
  return plan;
}

}  // namespace jk
