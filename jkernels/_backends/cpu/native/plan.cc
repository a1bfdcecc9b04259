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
Index EvenPart(Index total, Index limit) { return CeilDiv(total, CeilDiv(total, max<Index>(limit, 1))); }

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

Index Tasks(const Problem& p) { return min(Work(p) / kWorkPerTask, kMaxTasks); }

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
  Blocking b;
  b.staged = p.gate || (reuses_much && Aliases(p, build));
  b.prefetch = FloatsMoved(p) > kCachedFloats;

  // From memory, a block takes whole pixels, so that it reads one long stretch. From cache, it
  // takes few enough channels for its sources to stay in the first level.
  const Index channels = b.prefetch ? 8192 : reuses_much ? 32 : 96;
  b.vectors = EvenPart(vectors, channels / build.lanes);
  b.prefetch &= b.vectors == vectors;

  // With few pixels, tasks divide the channels, so that no two pack the same taps.
  const bool few_pixels = p.batch * p.down.target * p.across.target < 1024;
  const Index group_channels = few_pixels ? 64 : 1024;
  b.group_vectors = min(vectors, b.vectors * max<Index>(group_channels / build.lanes / b.vectors, 1));

  // A tile walks down its block. Where memory is the limit, a short walk keeps accesses in order.
  Index rows = b.staged || reuses_much || p.across.target <= 2 * build.tile ? 16 : 4;
  if (b.prefetch && !b.staged && !p.backward) rows = 2;
  Index columns = p.down.target == 1 ? 256 : 128;
  const auto staged_floats = [&] {
    return Reach(p.down, rows) * Reach(p.across, columns) * b.vectors * build.lanes;
  };
  while (b.staged && staged_floats() > kMaxStageFloats && (rows > 8 || columns > 16)) {
    (rows > 8 ? rows : columns) /= 2;
  }
  const Index strips = CeilDiv(Width(p.across), columns);
  const Index planes = p.sets * p.batch * strips * CeilDiv(vectors, b.group_vectors);
  while (rows > (b.staged ? 8 : 4) && planes * CeilDiv(p.down.target, rows) < Tasks(p)) rows /= 2;
  b.rows = EvenPart(p.down.target, rows);
  b.columns = RoundUp(EvenPart(Width(p.across), columns), build.tile);
  return b;
}

}  // namespace

Plan MakePlan(const Problem& p, const Build& build) {
  Plan plan;
  static_cast<Blocking&>(plan) = ChooseBlocking(p, build);
  plan.bands = CeilDiv(p.down.target, plan.rows);
  plan.strips = CeilDiv(Width(p.across), plan.columns);
  plan.groups = CeilDiv(p.channels / build.lanes, plan.group_vectors);

  // Each task packs its own taps and keeps its own sums, which only enough pixels repay.
  const Index work = Work(p), pixels = p.batch * p.down.target * p.across.target;
  const Index runs = min(Tasks(p) / (p.sets * plan.groups), pixels / (p.backward ? 192 : 96));
  plan.runs = clamp<Index>(runs, 1, p.batch * plan.bands * plan.strips);
  plan.useful_threads = clamp<Index>(work / kWorkPerThread, 1, p.sets * plan.groups * plan.runs);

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
