// Activations and their derivatives, on vectors.
#pragma once

#include "vector.h"

namespace jk {
namespace {

// 1 / (1 + exp(-u)), with exp(-u) = 2^n exp(r) and |r| <= ln(2) / 2.
JK_INLINE Vec Sigmoid(Vec u) {
  constexpr float kRound = 12582912.0f;  // 1.5 * 2^23: adding it leaves n in the low bits
  const Vec t = AtMost(AtLeast(-u, Splat(-87.0f)), Splat(87.0f));
  const Vec rounded = t * 1.44269504f + kRound;
  const Vec n = rounded - kRound;
  const Vec r = t - n * 0.693359375f + n * 2.12194440e-4f;  // ln(2) in two parts
  Vec series = r * (1.0f / 720) + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 0.5f;
  series = series * r + 1.0f;
  series = series * r + 1.0f;
  const Vec power = BitCast<Vec>(((BitCast<Bits>(rounded) + 127) & 255) << 23);
  return u < -87.0f ? Vec{} : 1.0f / (series * power + 1.0f);
}

// `value` where y lies strictly between the bounds, and 0 elsewhere, a NaN y included.
JK_INLINE Vec Inside(Vec y, Vec low, Vec high, Vec value) {
  return ((y <= low) | (y >= high) | (y != y)) ? Vec{} : value;
}

JK_INLINE bool IsBounded(const Epilogue& e) { return e.low == e.low || e.high == e.high; }

// Each curve is z * f(z), so its derivative is f + z * f'.
template <Curve kCurve>
JK_INLINE void Factor(Vec z, Vec& f, Vec& df) {
  if constexpr (kCurve == Curve::kSilu) {
    f = Sigmoid(z);
    df = f * (1.0f - f);
  } else if constexpr (kCurve == Curve::kGelu) {
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // 2 sqrt(2 / pi)
    f = Sigmoid(z * (z * z * kCubic + kLinear));
    df = f * (1.0f - f) * (AtMost(z * z, Splat(1e4f)) * (3 * kCubic) + kLinear);
  } else {
    const Vec shifted = z + 3.0f;
    f = AtMost(AtLeast(shifted, Vec{}), Splat(6.0f)) * (1.0f / 6);
    df = Inside(shifted, Vec{}, Splat(6.0f), Splat(1.0f / 6));
  }
}

template <Curve kCurve>
void StoreCurve(const Epilogue& e, const Vec* sums, Index count, Index step, float* y,
                float* slope) {
  const Vec low = Splat(e.low), high = Splat(e.high);
  const bool bounded = IsBounded(e);
  for (Index i = 0; i < count; ++i) {
    const Vec z = sums[i];
    Vec f, df;
    Factor<kCurve>(z, f, df);
    const Vec value = z * f;
    Store(y + i * step, bounded ? AtMost(AtLeast(value, low), high) : value);
    if (slope) Store(slope + i * step, bounded ? Inside(value, low, high, f + z * df) : f + z * df);
  }
}

// Out of line, so that the stencils stay small and keep their registers.
__attribute__((noinline)) void StoreCurve(const Epilogue& e, const Vec* sums, Index count,
                                          Index step, float* y, float* slope) {
  if (e.curve == Curve::kSilu) return StoreCurve<Curve::kSilu>(e, sums, count, step, y, slope);
  if (e.curve == Curve::kGelu) return StoreCurve<Curve::kGelu>(e, sums, count, step, y, slope);
  StoreCurve<Curve::kHardSwish>(e, sums, count, step, y, slope);
}

}  // namespace
}  // namespace jk
