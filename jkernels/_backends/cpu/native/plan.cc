// The choice of block and task sizes.
#include "plan.h"

#include <algorithm>

namespace jk {
namespace {

using std::clamp, std::max, std::min;

// Work is counted in multiply-adds, and a float moved to or from an array counts as several.
constexpr Index kWorkPerFloat = 6;
constexpr Index kWorkPerThread = 600'000;  // some 15 microseconds: about the cost of waking one
constexpr Index kWorkPerTask = 300'000;
constexpr Index kMaxTasks = 256;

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

Blocking ChooseBlocking(const Problem& p, const Build& build) {
  const Index vectors = p.channels / build.lanes;
  Blocking b;
  b.staged = p.gate != nullptr;
  b.vectors = b.group_vectors = EvenPart(vectors, 2048 / build.lanes);
  b.prefetch = b.vectors == vectors && FloatsMoved(p) > (2 << 20);
  b.columns = RoundUp(EvenPart(Width(p.across), 128), build.tile);
  b.rows = 2;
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
  const Index tasks = min(work / kWorkPerTask, kMaxTasks);
  const Index runs = min(tasks / (p.sets * plan.groups), pixels / (p.backward ? 192 : 96));
  plan.runs = clamp<Index>(runs, 1, p.batch * plan.bands * plan.strips);
  if (plan.runs > 2) plan.runs -= plan.runs % 2;
  plan.useful_threads = clamp<Index>(work / kWorkPerThread, 1, p.sets * plan.groups * plan.runs);

  // A ragged last vector makes a block or group one vector wider.
  const Index staged_pixels = Reach(p.down, plan.rows) * Reach(p.across, plan.columns);
  const Index staged_floats = plan.staged ? staged_pixels * (plan.vectors + 1) * build.lanes : 0;
  const Index packed = (plan.group_vectors + 1) * (p.down.taps * p.across.taps + 1) * build.lanes;
  plan.stage_floats = RoundUp(staged_floats, kLineFloats);
  plan.scratch_floats = plan.stage_floats + RoundUp(2 * packed, kLineFloats);
  plan.partial_floats = p.dw || p.dbias ? RoundUp(packed, kLineFloats) : 0;
  return plan;
}

}  // namespace jk
