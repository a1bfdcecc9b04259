// Activations and their derivatives, on vectors. A new one is a struct and a place in the list.
#pragma once

#include "ukernels/vector.h"

namespace jk::JK_ISA {

// exp(-t) for |t| <= 87, as 2^n exp(r) with |r| <= ln(2) / 2. The series is summed in pairs, since
// its latency limits the speed.
JK_INLINE Vec ExpOfMinus(Vec t) {
  constexpr float kRound = 12582912.0f + 127;  // adding it leaves 2^n's exponent in the low bits
  const Vec rounded = t * -1.44269504f + kRound;
  const Vec n = rounded - kRound;
  const Vec r = n * -0.693359375f - t + n * 2.12194440e-4f;  // ln(2) in two parts
  const Vec square = r * r;
  const Vec high = square * (1.0f / 720) + (r * (1.0f / 120) + 1.0f / 24);
  const Vec series = (high * square + (r * (1.0f / 6) + 0.5f)) * square + (r + 1.0f);
  return series * BitCast<Vec>(BitCast<Words>(rounded) << 23);
}

JK_INLINE Vec Logistic(Vec u) {
  return u < -87.0f ? Vec{} : 1.0f / (ExpOfMinus(AtMost(u, Splat(87.0f))) + 1.0f);
}

JK_INLINE Vec Abs(Vec z) { return BitCast<Vec>(BitCast<Words>(z) & 0x7fffffff); }

// `value` where low < y < high, and 0 elsewhere, a NaN y included. A NaN bound is absent.
JK_INLINE Vec Inside(Vec y, Vec low, Vec high, Vec value) {
#if defined(JK_AVX512)
  const __mmask16 above =
      _mm512_mask_cmp_ps_mask(_mm512_cmp_ps_mask(y, y, _CMP_ORD_Q), y, low, _CMP_NLE_UQ);
  return _mm512_maskz_mov_ps(_mm512_mask_cmp_ps_mask(above, y, high, _CMP_NGE_UQ), value);
#else
  return ((y <= low) | (y >= high) | (y != y)) ? Vec{} : value;
#endif
}

struct Activated {
  Vec value, derivative;
};

// z * f(z), given f and its derivative.
JK_INLINE Activated TimesZ(Vec z, Vec f, Vec df) { return {z * f, f + z * df}; }

struct Identity {
  static constexpr char kName[] = "identity";
  static JK_INLINE Activated At(Vec z, float) { return {z, Splat(1.0f)}; }
};

struct Silu {
  static constexpr char kName[] = "silu";
  static JK_INLINE Activated At(Vec z, float) {
    const Vec f = Logistic(z);
    return TimesZ(z, f, f * (1.0f - f));
  }
};

struct Gelu {
  static constexpr char kName[] = "gelu";
  static JK_INLINE Activated At(Vec z, float) {
    constexpr float kLinear = 1.59576912f, kCubic = kLinear * 0.044715f;  // 2 sqrt(2 / pi)
    const Vec f = Logistic(z * (z * z * kCubic + kLinear));
    return TimesZ(z, f, f * (1.0f - f) * (AtMost(z * z, Splat(1e4f)) * (3 * kCubic) + kLinear));
  }
};

// The normal distribution's tail is exp(-z^2 / 2) times a polynomial in 1 / (1 + 0.3 |z|), which is
// a minimax fit with a relative error of 1.2e-7 up to |z| = 13.2.
struct GeluExact {
  static constexpr char kName[] = "gelu_exact";
  static JK_INLINE Activated At(Vec z, float) {
    const Vec half_square = z * z * 0.5f;
    const Vec bell = half_square > 87.0f ? Vec{} : ExpOfMinus(half_square);
    const Vec t = 1.0f / (Abs(z) * 0.3f + 1.0f), t2 = t * t;
    const Vec low = (t * 0.130040079f + 0.0994627481f) * t2 + (t * 0.120826694f + 0.119624516f);
    const Vec high = (t * 0.036090727f - 0.158941884f) * t2 + (t * 0.209360896f - 0.0564638365f);
    const Vec tail = (high * (t2 * t2) + low) * (t * bell);
    return TimesZ(z, z < 0.0f ? tail : 1.0f - tail, bell * 0.398942280f);
  }
};

struct HardSwish {
  static constexpr char kName[] = "hard_swish";
  static JK_INLINE Activated At(Vec z, float) {
    const Vec shifted = z + 3.0f;
    return TimesZ(z, AtMost(AtLeast(shifted, Vec{}), Splat(6.0f)) * (1.0f / 6),
                  Inside(shifted, Vec{}, Splat(6.0f), Splat(1.0f / 6)));
  }
};

struct LeakyRelu {
  static constexpr char kName[] = "leaky_relu";
  static JK_INLINE Activated At(Vec z, float alpha) {
    const Vec derivative = z >= 0.0f ? Splat(1.0f) : Splat(alpha);
    return {z * derivative, derivative};
  }
};

struct Sigmoid {
  static constexpr char kName[] = "sigmoid";
  static JK_INLINE Activated At(Vec z, float) {
    const Vec y = Logistic(z);
    return {y, y * (1.0f - y)};
  }
};

// 2 sigmoid(2 z) - 1 cancels near 0, so there it is the Taylor series.
struct Tanh {
  static constexpr char kName[] = "tanh";
  static JK_INLINE Activated At(Vec z, float) {
    const Vec s = z * z;
    const Vec series = ((s * (62.0f / 2835) - 17.0f / 315) * s + 2.0f / 15) * s - 1.0f / 3;
    const Vec y = s < 0.0625f ? z * s * series + z : Logistic(z + z) * 2.0f - 1.0f;
    return {y, (1.0f - y) * (1.0f + y)};
  }
};

template <class... Each>
struct List {
  static constexpr const char* kNames[] = {Each::kName..., nullptr};
};

using Activations = List<Identity, Silu, Gelu, GeluExact, HardSwish, LeakyRelu, Sigmoid, Tanh>;

}  // namespace jk::JK_ISA
