// The dwconv microkernels: a tile of targets, one vector wide.
//
// The tile's sums and one segment's taps stay in registers, so each source vector is loaded once
// and feeds up to seven multiply-adds. The weight gradient is the mirror image: the tile's x and
// one segment of dw stay in registers. Padding along the tile is skipped, never multiplied. Kernels
// from 5x5 are bound by the multiply-add units, and 3x3 by memory.
#pragma once

#include "ukernels/transfer.h"

namespace jk::JK_ISA {

// A segment's size, as a constant. If it is `kWhole`, sources are missing only at its rims.
template <int kTile, int kSize, bool kWhole>
struct Shape {
  static constexpr int kTaps = kSize;

  static JK_INLINE bool MayLack(int j) { return !kWhole || j < kTaps - 1 || j >= kTile - 1; }

  static JK_INLINE bool Fits(const TapSegment& s) {
    constexpr std::uint32_t kCore = ((1u << (kTile - 1)) - 1) >> (kTaps - 1) << (kTaps - 1);
    return s.taps == kTaps && (!kWhole || (s.sources & kCore) == kCore);
  }

  // Calls use(source vector, target, tap) for each product.
  template <class Choose, class Use>
  static JK_INLINE void ForEachProduct(const float* from, Index step, std::uint32_t sources,
                                       Choose choose, Use use) {
    JK_UNROLL for (int j = 0; j < kTile + kTaps - 1; ++j) {
      if (MayLack(j)) Opaque(sources);
      if (!MayLack(j) || __builtin_expect(sources & 1u << j, 1)) {
        const Vec value = Held(choose(Load(from)));
        JK_UNROLL for (int k = 0; k < kTaps; ++k) {
          if (j >= k && j - k < kTile) use(value, j - k, k);
        }
      } else if (j >= kTaps && ((kWhole && kTaps < kTile) || sources < 1u << j)) {
        break;
      }
      from += step;
      Opaque(from);
    }
  }
};

// Calls use(shape) with the segment's Shape.
template <int kTile, int kTaps = kSegmentTaps, class Use>
JK_INLINE void WithShape(const TapSegment& segment, Use use) {
  if constexpr (kTaps > 1) {
    if (segment.taps != kTaps) return WithShape<kTile, kTaps - 1>(segment, use);
  }
  if constexpr (kTile == JK_TILE && kIsTuned) {
    using Whole = Shape<kTile, kTaps, true>;
    if (Whole::Fits(segment)) return use(Whole());
  }
  use(Shape<kTile, kTaps, false>());
}

JK_INLINE TapSegment Copy(const TapSegment& s) { return {s.source, s.tap, s.sources, s.taps}; }

// The segments of a call. ForEach calls use(shape, segment, line) for each pair in a row.
template <int kTile, bool kHasGroups>
struct AnySegments {
  static constexpr bool kGrouped = kHasGroups;
  const TapSegment *first, *end;

  JK_INLINE explicit AnySegments(const DwconvArgs& s) : first(s.segments), end(s.segments_end) {}

  template <class Use>
  JK_INLINE void ForEach(const TargetRow& row, Use use) const {
    for (const TapSegment* at = first; at < end; ++at) {
      const TapSegment segment = Copy(*at);
      WithShape<kTile>(segment, [&](auto shape) JK_LAMBDA {
        for (const Line* line = row.first; line < row.end; ++line) use(shape, segment, *line);
      });
    }
  }
};

// The common kernels have one or two, whose shapes are settled once for the whole call.
template <int kTile, int kFirst, int kSecond>
struct KnownSegments {
  static constexpr bool kGrouped = false;
  TapSegment first, second;

  JK_INLINE explicit KnownSegments(const DwconvArgs& s)
      : first(Copy(s.segments[0])), second(Copy(s.segments[kSecond > 0])) {}

  template <class Use>
  JK_INLINE void ForEach(const TargetRow& row, Use use) const {
    for (const Line* line = row.first; line < row.end; ++line) {
      use(Shape<kTile, kFirst, true>(), first, *line);
      if constexpr (kSecond > 0) use(Shape<kTile, kSecond, true>(), second, *line);
    }
  }
};

template <int kTile, int kFirst, int kSecond = 0, class Use>
JK_INLINE bool TryKnown(const DwconvArgs& s, Use use) {
  const TapSegment* const at = s.segments;
  if (s.segments_end - at != 1 + !!kSecond || !Shape<kTile, kFirst, true>::Fits(at[0]))
    return false;
  if constexpr (kSecond > 0) {
    if (!Shape<kTile, kSecond, true>::Fits(at[1])) return false;
  }
  use(KnownSegments<kTile, kFirst, kSecond>(s));
  return true;
}

// Calls use(segments). Stride 2 splits 3 and 5 taps, into two segments forward, and backward into
// two calls.
template <int kTile, bool kStrides, class Use>
JK_INLINE void WithSegments(const DwconvArgs& s, Use use) {
  if (s.group > 1) return use(AnySegments<kTile, true>(s));
  if constexpr (kIsTuned) {
    if (TryKnown<kTile, 3>(s, use) || TryKnown<kTile, 2>(s, use) || TryKnown<kTile, 1>(s, use) ||
        TryKnown<kTile, 4>(s, use) || TryKnown<kTile, 5>(s, use) || TryKnown<kTile, 7>(s, use)) {
      return;
    }
    if constexpr (kStrides) {
      if (TryKnown<kTile, 2, 1>(s, use) || TryKnown<kTile, 3, 2>(s, use)) return;
    }
  }
  use(AnySegments<kTile, false>(s));
}

// Calls use(tile, segments), with half a tile if that holds the targets.
template <bool kStrides, class Use>
JK_INLINE void WithTile(const DwconvArgs& s, Use use) {
  const auto with = [&](auto tile) JK_LAMBDA {
    WithSegments<tile.value, kStrides>(s, [&](auto segments) JK_LAMBDA { use(tile, segments); });
  };
  s.targets > JK_TILE / 2 ? with(std::integral_constant<int, JK_TILE>())
                          : with(std::integral_constant<int, JK_TILE / 2>());
}

template <int kTaps, class T, class Use>
JK_INLINE void ForEachTap(T* at, Index step, Use use) {
  JK_UNROLL for (int k = 0; k < kTaps; ++k) {
    use(k, at);
    at += step;
    Opaque(at);
  }
}

// Calls use(target, its address) for the first `count` targets.
template <int kTile, class T, class Use>
JK_INLINE void ForEachTarget(T* at, Index step, Index count, Use use) {
  Opaque(count);
  ForEachUnder<kTile>(count, [&](int t) JK_LAMBDA {
    use(t, at);
    at += step;
    Opaque(at);
  });
}

JK_INLINE Bits FirstsOfGroups(const DwconvArgs& s) { return LaneNumbers() & -s.group; }

// The function from a source vector to what each lane reads of it.
template <class Segments>
JK_INLINE auto Choosing(Bits groups, const Line& line) {
  const Bits lanes = groups + line.channel;
  return [=](Vec value) JK_LAMBDA { return Segments::kGrouped ? Permuted(value, lanes) : value; };
}

// Calls use(row, first float, lanes, first slot) for each position of the tile.
template <class Use>
JK_INLINE void ForEachTilePosition(const DwconvArgs& s, Use use) {
  const Index last = s.overlaps && s.width >= kLanes ? s.width - kLanes : s.width;
  for (const TargetRow* row = s.rows; row < s.rows_end; ++row) {
    for (Index next = 0, slot = 0; next < s.width; next += kLanes, slot += s.slots) {
      const Index c = Min(next, last);
      if (s.prefetch) PrefetchShare(*s.prefetch);
      use(*row, c, Min(s.width - c, kLanes), slot);
    }
  }
}

template <int kTile, class Segments>
__attribute__((noinline)) void DwconvTile(const DwconvArgs& s) {
  const Segments segments(s);
  const Index step = s.source_step, tap_step = s.tap_step;
  const Bits groups = FirstsOfGroups(s);
  const Output& out = *s.target;
  float* const plain = IsPlain(out) ? static_cast<float*>(out.data) : nullptr;
  const bool clamped = IsClamped(out.clamp);
  ForEachTilePosition(s, [&](const TargetRow row, Index c, Index lanes, Index slot) JK_LAMBDA {
    const Vec* taps = reinterpret_cast<const Vec*>(s.taps) + slot;
    const float* source = s.source + c;
    Vec sums[kTile] = {};
    segments.ForEach(row, [&](auto shape, const TapSegment& segment, const Line& line) JK_LAMBDA {
      Vec w[shape.kTaps];
      ForEachTap<shape.kTaps>(taps + segment.tap + line.tap, tap_step,
                              [&](int k, const Vec* at) JK_LAMBDA { w[k] = Held(*at); });
      shape.ForEachProduct(source + segment.source + line.source, step, segment.sources,
                           Choosing<Segments>(groups, line),
                           [&](Vec value, int t, int k) JK_LAMBDA { sums[t] += value * w[k]; });
    });
    ApplySteps(s.steps, c * s.channel_step, sums);
    const Index at = s.target_at + row.target + c;
    if (!plain || (lanes < kLanes && !kHasMasks)) {
      Vec spilled[kTile];
      JK_UNROLL for (int t = 0; t < kTile; ++t) spilled[t] = sums[t];
      return Write(reinterpret_cast<float*>(spilled), kLanes, out,
                   {at, s.targets, lanes, s.target_step});
    }
    if (clamped) {
      const Vec low = Splat(out.clamp.low), high = Splat(out.clamp.high);
      JK_UNROLL for (int t = 0; t < kTile; ++t) sums[t] = AtMost(AtLeast(sums[t], low), high);
    }
    ForEachTarget<kTile>(plain + at, s.target_step, s.targets,
                         [&](int t, float* to) JK_LAMBDA { StoreMasked(to, sums[t], lanes); });
  });
}

template <int kTile, class Segments>
__attribute__((noinline)) void DwconvWgradTile(const DwconvArgs& s) {
  const Segments segments(s);
  const Index step = s.source_step, tap_step = s.tap_step;
  const Bits groups = FirstsOfGroups(s);
  const Input& in = *s.forward_input;
  ForEachTilePosition(s, [&](const TargetRow row, Index c, Index lanes, Index slot) JK_LAMBDA {
    Index at = s.target_at + row.target + c, x_step = s.target_step;
    const float* forward_input = static_cast<const float*>(in.data) + at;
    Vec converted[kTile], x[kTile];
    if (in.type != Type::kF32 || (lanes < kLanes && !kHasMasks)) {
      Read(in, {at, s.targets, lanes, x_step}, reinterpret_cast<float*>(converted), kLanes);
      forward_input = reinterpret_cast<float*>(converted), x_step = kLanes;
    }
    JK_UNROLL for (int t = 0; t < kTile; ++t) x[t] = Vec{};
    ForEachTarget<kTile>(forward_input, x_step, s.targets, [&](int t, const float* from) JK_LAMBDA {
      x[t] = LoadMasked(from, lanes);
    });
    Vec* const sums = reinterpret_cast<Vec*>(s.sums) + slot;
    const float* source = s.source + c;
    segments.ForEach(row, [&](auto shape, const TapSegment& segment, const Line& line) JK_LAMBDA {
      Vec dw[shape.kTaps];
      JK_UNROLL for (Vec& sum : dw) sum = Vec{};
      shape.ForEachProduct(source + segment.source + line.source, step, segment.sources,
                           Choosing<Segments>(groups, line),
                           [&](Vec value, int t, int k) JK_LAMBDA { dw[k] += value * x[t]; });
      ForEachTap<shape.kTaps>(sums + segment.tap + line.tap, tap_step,
                              [&](int k, Vec* sum) JK_LAMBDA { *sum += dw[k]; });
    });
  });
}

void Dwconv(const DwconvArgs& s) {
  WithTile<true>(s, [&](auto tile, auto segments)
                        JK_LAMBDA { DwconvTile<tile.value, decltype(segments)>(s); });
}

void DwconvWgrad(const DwconvArgs& s) {
  WithTile<false>(s, [&](auto tile, auto segments)
                         JK_LAMBDA { DwconvWgradTile<tile.value, decltype(segments)>(s); });
}

}  // namespace jk::JK_ISA
