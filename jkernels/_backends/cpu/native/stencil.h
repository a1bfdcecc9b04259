// The inner loops: a tile of adjacent targets, for one vector of channels at a time.
//
// The tile's sums and one kernel row's taps stay in registers, so each source vector is loaded
// once for each kernel row and feeds up to a row of multiply-adds. The weight gradient is the
// mirror image: the tile's x and one row of dw stay in registers. Padding is skipped, never
// multiplied. Kernels of 5 and 7 are bound by the multiply-add units, and 3x3 by memory.
#pragma once

#include "epilogue.h"
#include "vector.h"

namespace jk {
namespace {

constexpr int kTile = JK_TILE;

// One tile's columns, over the rows and channels of a block. The offsets are those of row 0 and
// the tile's first column, which may lie in the padding.
struct Sweep {
  const Problem* problem;
  const float* source;
  Index source_offset, source_row, source_pixel;
  Index target_offset;
  Index first_row, end_row, channels;
  std::uint64_t sources;  // bit j is set when the tile's source column j is needed and exists
  int first, end;         // the tile's targets that exist; first is 0 or 1
  const Vec* taps;        // for each vector: the taps, then the bias
  Vec* sums;              // for each vector: dw, then dbias
  Index source_ahead, target_ahead;  // how far ahead to prefetch; 0 for not at all
};

// A tile's pixels are one stretch of memory, but it visits them a channel vector at a time, an
// order that hardware prefetchers cannot follow. So each vector fetches its share of a later tile.
template <int kPixels, bool kWrite>
JK_INLINE void Prefetch(const float* tile, Index channel) {
  JK_UNROLL for (int i = 0; i < kPixels * kLanes; i += kLineFloats) {
    __builtin_prefetch(tile + channel * kPixels + i, kWrite);
  }
}

template <int kTaps, int kStride, int kSpread, bool kEdge>
struct Stencil {
  static constexpr int kSources = ((kTile - 1) * kStride + kTaps - 1) / kSpread + 1;
  static constexpr int kSpan = kTile * kStride / kSpread;  // sources from one tile to the next

  // Calls use(source vector, target, tap) for each product of one kernel row.
  template <class Use>
  static JK_INLINE void ForEachProduct(const float* from, Index step, std::uint64_t sources,
                                       Use use) {
    if (kEdge) Opaque(sources);
    JK_UNROLL for (int j = 0; j < kSources; ++j) {
      if (!kEdge || __builtin_expect(sources >> j & 1, 1)) {
        const Vec value = Held(Load(from));
        JK_UNROLL for (int k = 0; k < kTaps; ++k) {
          const int at = j * kSpread - k;
          if (at >= 0 && at % kStride == 0 && at / kStride < kTile) use(value, at / kStride, k);
        }
      } else if (j >= kTaps && !(sources >> j)) {
        break;
      }
      from += step;
      Opaque(from);
    }
  }

  // Calls use(target, its address) for each target that exists.
  template <class T, class Use>
  static JK_INLINE void ForEachTarget(T* at, Index step, int first, int end, Use use) {
    if (kEdge) Opaque(end);
    JK_UNROLL for (int t = 0; t < kTile; ++t) {
      if (kEdge && t >= end) break;
      if (!kEdge || t > 0 || first == 0) use(t, at);
      at += step;
      Opaque(at);
    }
  }

  // The kernel rows that meet the source at one target row.
  struct Rows {
    Index count, source, tap, tap_step;

    JK_INLINE Rows(const Sweep& s, Index row) {
      const Axis& down = s.problem->down;
      const Index at = row * down.stride - down.pad, halve = down.spread - 1;
      const Index first = at < 0 ? -at : at & halve;
      const Index end = Min(down.taps, ((down.source - 1) << halve) + 1 - at);
      count = (end - first + halve) >> halve;
      source = s.source_offset + ((at + first) >> halve) * s.source_row;
      tap = first * kTaps;
      tap_step = down.spread * kTaps;
    }
  };

  static void Convolve(const Sweep& sweep) {
    const Sweep s = sweep;
    const Problem& p = *s.problem;
    const Index step = p.channels, bias = p.down.taps * kTaps;
    const bool curved = !p.backward && p.epilogue.curve != Curve::kNone;
    const bool bounded = !p.backward && IsBounded(p.epilogue);
    for (Index row = s.first_row; row < s.end_row; ++row) {
      const Rows rows(s, row);
      const Index target = s.target_offset + row * p.across.target * step;
      const Vec* taps = s.taps;
      for (Index next = 0; next < s.channels; next += kLanes, taps += bias + 1) {
        const Index c = Min(next, s.channels - kLanes);
        Vec sums[kTile];
        JK_UNROLL for (int t = 0; t < kTile; ++t) sums[t] = taps[bias];
        const float* from = s.source + rows.source + c;
        const Vec* tap = taps + rows.tap;
        if (s.source_ahead) {
          const float* last_row = s.source + rows.source + (rows.count - 1) * s.source_row;
          Prefetch<kSpan, false>(last_row + s.source_ahead, next);
          if (kStride == 2) Prefetch<kSpan, false>(last_row + s.source_ahead - s.source_row, next);
        }
        if (s.target_ahead) Prefetch<kTile, true>(p.target + target + s.target_ahead, next);
        for (Index n = rows.count; n > 0; --n, from += s.source_row, tap += rows.tap_step) {
          Vec w[kTaps];
          JK_UNROLL for (int k = 0; k < kTaps; ++k) w[k] = Held(tap[k]);
          ForEachProduct(from, s.source_pixel, s.sources,
                         [&](Vec value, int t, int k) { sums[t] += value * w[k]; });
        }
        if (curved) {
          Vec spilled[kTile];
          JK_UNROLL for (int t = 0; t < kTile; ++t) spilled[t] = sums[t];
          StoreCurve(p.epilogue, spilled, s.end, step, p.target + target + c,
                     p.slope ? p.slope + target + c : nullptr);
          continue;
        }
        if (bounded) {
          const Vec low = Splat(p.epilogue.low), high = Splat(p.epilogue.high);
          JK_UNROLL for (int t = 0; t < kTile; ++t) sums[t] = AtMost(AtLeast(sums[t], low), high);
        }
        ForEachTarget(p.target + target + c, step, s.first, s.end,
                      [&](int t, float* to) { Store(to, sums[t]); });
      }
    }
  }

  static void Correlate(const Sweep& sweep) {
    const Sweep s = sweep;
    const Problem& p = *s.problem;
    const Index step = p.channels, bias = p.down.taps * kTaps;
    for (Index row = s.first_row; row < s.end_row; ++row) {
      const Rows rows(s, row);
      const float* partner = p.partner + s.target_offset + row * p.across.target * step;
      Vec* sums = s.sums;
      for (Index next = 0; next < s.channels; next += kLanes, sums += bias + 1) {
        const Index c = Min(next, s.channels - kLanes);
        Vec x[kTile];
        JK_UNROLL for (int t = 0; t < kTile; ++t) x[t] = Vec{};
        ForEachTarget(partner + c, step, s.first, s.end,
                      [&](int t, const float* at) { x[t] = Load(at); });
        if (s.target_ahead) Prefetch<kTile, false>(partner + s.target_ahead, next);
        const float* from = s.source + rows.source + c;
        Vec* sum = sums + rows.tap;
        for (Index n = rows.count; n > 0; --n, from += s.source_row, sum += rows.tap_step) {
          Vec dw[kTaps];
          JK_UNROLL for (int k = 0; k < kTaps; ++k) dw[k] = sum[k];
          ForEachProduct(from, s.source_pixel, s.sources,
                         [&](Vec value, int t, int k) { dw[k] += value * x[t]; });
          JK_UNROLL for (int k = 0; k < kTaps; ++k) sum[k] = dw[k];
        }
      }
    }
  }

  static void Run(const Sweep& s) {
    if (s.problem->target) Convolve(s);
    if constexpr (kStride == 1) {
      if (s.problem->partner) Correlate(s);
    }
  }
};

template <int kTaps, int kStride, int kSpread>
void RunTile(const Sweep& s) {
  using Interior = Stencil<kTaps, kStride, kSpread, false>;
  constexpr std::uint64_t kAll = (std::uint64_t{1} << Interior::kSources) - 1;
  if (s.sources == kAll && s.end - s.first == kTile) return Interior::Run(s);
  Stencil<kTaps, kStride, kSpread, true>::Run(s);
}

using TileFunction = void (*)(const Sweep&);

template <int kTaps = kMaxTaps>
TileFunction FindTileFunction(const Axis& across) {
  if constexpr (kTaps > 1) {
    if (across.taps < kTaps) return FindTileFunction<kTaps - 1>(across);
  }
  if (across.stride == 2) return RunTile<kTaps, 2, 1>;
  return across.spread == 2 ? RunTile<kTaps, 1, 2> : RunTile<kTaps, 1, 1>;
}

}  // namespace
}  // namespace jk
