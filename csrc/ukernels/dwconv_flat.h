// The microkernels of the flat nchw kernel.
//
// For each tap along a row, a tile sums that tap's column of the kernel over unshifted vectors.
// Shifting those few sums sideways, and dropping what would cross the end of a row, gives the
// result. So a 3x3 kernel takes three loads and two shuffles for nine multiply-adds, and every lane
// is in use whatever the width.
#pragma once

#include "ukernels/transfer.h"

namespace jk::JK_ISA {

// The value, in the lanes whose column is still in the row after the shift.
template <int kShift>
JK_INLINE Vec InRow(Vec value, Bits columns, std::int32_t width) {
  if constexpr (kShift == 0) return value;
  return (kShift < 0 ? columns >= -kShift : columns < width - kShift) ? value : Vec{};
}

// Calls use(k, k - kTaps / 2) for each tap, with constants.
template <int kTaps, int k = 0, class Use>
JK_INLINE void ForEachShift(Use use) {
  use(k, std::integral_constant<int, k - kTaps / 2>());
  if constexpr (k + 1 < kTaps) ForEachShift<kTaps, k + 1>(use);
}

// Calls use(plane, its source).
template <class Use>
JK_INLINE void ForEachPlane(const FlatArgs& f, Use use) {
  const float* source = f.source;
  for (Index plane = 0, in_group = f.first_in_group; plane < f.planes; ++plane) {
    use(plane, source);
    if (++in_group == f.per_group) in_group = 0, source += f.source_step;
  }
}

template <int kTaps>
void DwconvFlat(const FlatArgs& f) {
  constexpr int kTile = JK_REGISTERS == 32 ? (kTaps < 7 ? 4 : 2) : 9 / kTaps + (kTaps == 5);
  const Vec low = Splat(f.clamp.low), high = Splat(f.clamp.high);
  const bool clamped = IsClamped(f.clamp);
  const Index pixels = f.pixels, tap_step = f.tap_step;
  const Affine affine = f.affine;
  const std::int32_t width = f.width, *const all_columns = f.columns;
  ForEachPlane(f, [&](Index plane, const float* source) JK_LAMBDA {
    const float* const weights = f.weights + plane * f.slots;
    float* const target = f.target + plane * f.target_step;
    const Vec bias = f.bias ? Splat(f.bias[plane]) : Vec{};

    // A vector of results needs the sums on both sides of it, and so trails them by one.
    Vec before[kTaps] = {}, last[kTaps] = {};
    const auto finish = [&](Index at, const Vec(&next)[kTaps], Index lanes) JK_LAMBDA {
      if (at >= 0) {
        const Bits columns = LoadBits(all_columns + at);
        Vec sum = {};
        ForEachShift<kTaps>([&](int k, auto shift) JK_LAMBDA {
          constexpr int kShift = shift.value, kFirst = kShift < 0 ? kLanes + kShift : kShift;
          const Vec moved =
              Shuffle(kShift < 0 ? before[k] : last[k], kShift < 0 ? last[k] : next[k],
                      [](int i) { return kFirst + i; });
          sum += InRow<kShift>(moved, columns, width);
        });
        sum += bias;
        ForEachAffine(affine, [&](Index i, auto apply) JK_LAMBDA {
          const Index pair = i * affine.step + plane;
          sum = apply(sum, affine.scale[pair], affine.shift[pair]);
        });
        StoreLanes(target + at, clamped ? AtMost(AtLeast(sum, low), high) : sum, lanes);
      }
      JK_UNROLL for (int k = 0; k < kTaps; ++k) before[k] = last[k], last[k] = next[k];
    };
    const auto tile = [&](Index at, auto vectors) JK_LAMBDA {
      Vec sums[vectors.value][kTaps] = {};
      for (const Line* line = f.lines; line < f.lines_end; ++line) {
        Vec values[vectors.value];
        JK_UNROLL for (int v = 0; v < vectors.value; ++v) {
          values[v] = Held(Load(source + line->source + at + v * kLanes));
        }
        const float* tap = weights + line->tap;
        JK_UNROLL for (int k = 0; k < kTaps; ++k, tap += tap_step) {
          const Vec weight = Splat(*tap);
          JK_UNROLL for (int v = 0; v < vectors.value; ++v) sums[v][k] += values[v] * weight;
        }
      }
      JK_UNROLL for (int v = 0; v < vectors.value; ++v)
          finish(at + (v - 1) * kLanes, sums[v], kLanes);
    };

    Index at = 0;
    for (; at + (kTile - 1) * kLanes < pixels; at += kTile * kLanes) {
      if (f.prefetch) PrefetchShare(*f.prefetch);
      tile(at, std::integral_constant<int, kTile>());
    }
    for (; kTile > 1 && at < pixels; at += kLanes) tile(at, std::integral_constant<int, 1>());
    const Vec none[kTaps] = {};
    finish(at - kLanes, none, pixels - at + kLanes);
  });
}

// Some lines' sums stay in registers for a whole plane. Here the forward input is shifted.
template <int kTaps, int kLines>
JK_INLINE void WgradLines(const FlatArgs& f, const Line* lines, const float* source,
                          const float* forward_input, Vec* to) {
  Vec sums[kLines][kTaps] = {};
  const float* from[kLines];
  JK_UNROLL for (int i = 0; i < kLines; ++i) from[i] = source + lines[i].source;
  const std::int32_t width = f.width, *const all_columns = f.columns;
  for (Index at = 0, pixels = f.pixels; at < pixels; at += kLanes) {
    const Bits columns = LoadBits(all_columns + at);
    Vec values[kLines];
    JK_UNROLL for (int i = 0; i < kLines; ++i) values[i] = Held(Load(from[i] + at));
    ForEachShift<kTaps>([&](int k, auto shift) JK_LAMBDA {
      const Vec x = InRow<-shift.value>(Load(forward_input + at - shift.value), columns, width);
      JK_UNROLL for (int i = 0; i < kLines; ++i) sums[i][k] += values[i] * x;
    });
  }
  JK_UNROLL for (int i = 0; i < kLines; ++i) {
    JK_UNROLL for (int k = 0; k < kTaps; ++k) to[lines[i].tap + k * f.tap_step] += sums[i][k];
  }
}

template <int kTaps>
void DwconvFlatWgrad(const FlatArgs& f) {
  constexpr int kLines = JK_REGISTERS == 32 ? 3 : 9 / kTaps + (kTaps == 5);
  ForEachPlane(f, [&](Index plane, const float* source) JK_LAMBDA {
    const float* forward_input = f.forward_input + plane * f.input_step;
    Vec* sums = reinterpret_cast<Vec*>(f.sums) + plane * f.slots;
    const Line* line = f.lines;
    for (; f.lines_end - line >= kLines && f.lines_end - line != 4; line += kLines) {
      WgradLines<kTaps, kLines>(f, line, source, forward_input, sums);
    }
    for (; kLines > 1 && f.lines_end - line >= 2; line += 2)
      WgradLines<kTaps, 2>(f, line, source, forward_input, sums);
    for (; line < f.lines_end; ++line) WgradLines<kTaps, 1>(f, line, source, forward_input, sums);
  });
}

void DwconvFlat(const FlatArgs& f) {
  f.taps == 3 ? DwconvFlat<3>(f) : f.taps == 5 ? DwconvFlat<5>(f) : DwconvFlat<7>(f);
}

void DwconvFlatWgrad(const FlatArgs& f) {
  f.taps == 3 ? DwconvFlatWgrad<3>(f) : f.taps == 5 ? DwconvFlatWgrad<5>(f) : DwconvFlatWgrad<7>(f);
}

}  // namespace jk::JK_ISA
