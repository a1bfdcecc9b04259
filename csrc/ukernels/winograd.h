// The transforms of Winograd's F(4x4, 3x3), on vectors of channels.
//
// Points has the three transforms along one axis. Each calls put(i, value) for its results.
#pragma once

#include "ukernels/rows.h"
#include "ukernels/tile.h"

namespace jk::JK_ISA {

// For floats, the points are 0, a, -a, b, -b and infinity. With a b near 1, the error is several
// times smaller than at 1 and 2. The sums' transform takes the Lagrange denominators, where they
// cost least.
constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;
constexpr double kAt0 = 1 / (double(kA2) * kB2), kAtA = 0.5 / (double(kA2) * (kA2 - kB2)),
                 kAtB = 0.5 / (double(kB2) * (kB2 - kA2));

struct FloatPoints {
  static constexpr bool kIsExact = false;

  template <class Get, class Put>
  static JK_INLINE void Inputs(Get get, Put put) {
    const Vec d1 = get(1), d2 = get(2), d3 = get(3), d4 = get(4);
    put(0, get(0) * (kA2 * kB2) + (d4 - d2 * (kA2 + kB2)));
    const Vec even_a = d4 - d2 * kB2, odd_a = d3 - d1 * kB2;
    put(1, even_a + odd_a * kA), put(2, even_a - odd_a * kA);
    const Vec even_b = d4 - d2 * kA2, odd_b = d3 - d1 * kA2;
    put(3, even_b + odd_b * kB), put(4, even_b - odd_b * kB);
    put(5, d1 * (kA2 * kB2) + (get(5) - d3 * (kA2 + kB2)));
  }

  template <class Put>
  static JK_INLINE void Taps(Vec g0, Vec g1, Vec g2, Put put) {
    const Vec even_a = g0 + g2 * kA2, even_b = g0 + g2 * kB2;
    put(0, g0), put(1, even_a + g1 * kA), put(2, even_a - g1 * kA);
    put(3, even_b + g1 * kB), put(4, even_b - g1 * kB), put(5, g2);
  }

  template <class Get, class Put>
  static JK_INLINE void Sums(Get get, Put put) {
    const Vec m1 = get(1), m2 = get(2), m3 = get(3), m4 = get(4);
    const Vec even_a = m1 + m2, odd_a = m1 - m2, even_b = m3 + m4, odd_b = m3 - m4;
    put(0, get(0) * float(kAt0) + (even_a * float(kAtA) + even_b * float(kAtB)));
    put(1, odd_a * float(kAtA * kA) + odd_b * float(kAtB * kB));
    put(2, even_a * float(kAtA * kA2) + even_b * float(kAtB * kB2));
    put(3, odd_a * float(kAtA * kA2 * kA) + (odd_b * float(kAtB * kB2 * kB) + get(5)));
  }
};

// Keeps an array in memory, where the compiler would spill it in a worse order.
JK_INLINE void InMemory(void* array) { asm volatile("" : : "r"(array) : "memory"); }

template <class Points>
void WinogradInput(const float* const* pixels, Index first, Index count, float* to,
                   Index plane_step) {
  for (Index c = 0; c < count; c += kLanes) {
    Vec half[6][6];
    JK_UNROLL for (int j = 0; j < 6; ++j) {
      Points::Inputs([&](int i) JK_LAMBDA { return Load(pixels[6 * i + j] + first + c); },
                     [&](int i, Vec value) JK_LAMBDA { half[i][j] = value; });
      InMemory(half);
    }
    float* own = to + c;
    JK_UNROLL for (int i = 0; i < 6; ++i) {
      Points::Inputs([&](int j) JK_LAMBDA { return half[i][j]; },
                     [&](int, Vec value) JK_LAMBDA {
                       Store(own, value), own += plane_step;
                       Opaque(own);
                     });
    }
  }
}

template <class Points>
Index WinogradWeights(const WinogradWeightArgs& p) {
  const Index tap_step = p.tap_step, plane_step = p.plane_step;
  Bits zeros = {};
  for (Index row = 0; row < p.rows; ++row) {
    for (Index c = 0; c < p.columns; c += kLanes) {
      const float* from = p.w + row * p.row_step + c;
      const auto tap = [&](int k) JK_LAMBDA {
        const Vec value = Load(from + k * tap_step);
        if constexpr (!Points::kIsExact) zeros = value == 0.0f ? zeros + 1 : zeros;
        return value;
      };
      Vec half[6][3];
      JK_UNROLL for (int j = 0; j < 3; ++j) {
        Points::Taps(tap(j), tap(3 + j), tap(6 + j),
                     [&](int i, Vec value) JK_LAMBDA { half[i][j] = value; });
      }
      float* to = p.to + row * kPanel + c;
      JK_UNROLL for (int i = 0; i < 6; ++i) {
        Points::Taps(half[i][0], half[i][1], half[i][2], [&](int, Vec value) JK_LAMBDA {
          Store(to, value), to += plane_step;
          Opaque(to);
        });
      }
    }
  }
  const Index spare_lanes = -p.columns & (kLanes - 1);  // They are packed as zeros.
  return Points::kIsExact ? 0 : Total(zeros) - 9 * p.rows * spare_lanes;
}

// The rounding of a tile's sums, or of a filter's, is relative to the largest of them. One that is
// this much smaller turns up by chance in about one channel of ten.
constexpr float kLopsided = 0x1p-8f;

template <class Points>
int WinogradOutput(const WinogradOutputArgs& p) {
  const Index plane_step = p.plane_step, pixel_step = p.pixel_step;
  const Vec low = Splat(p.clamp.low), high = Splat(p.clamp.high);
  const bool is_float = !Points::kIsExact || p.converts;
  Vec probe{};
  Bits lopsided = {};
  for (Index c = 0; c < p.columns; c += kLanes) {
    Vec half[6][4];
    const float* from = p.sums + c;
    JK_UNROLL for (int i = 0; i < 6; ++i, from += 6 * plane_step) {
      Opaque(from);
      Points::Sums([&](int j) JK_LAMBDA { return Load(from + j * plane_step); },
                   [&](int j, Vec value) JK_LAMBDA { half[i][j] = value; });
    }
    InMemory(half);
    Vec largest = {}, least = Splat(__FLT_MAX__);
    for (Index j = 0; j < p.width; ++j) {
      Vec y[4];
      Points::Sums([&](int i) JK_LAMBDA { return half[i][j]; },
                   [&](int i, Vec value) JK_LAMBDA { y[i] = value; });
      if constexpr (Points::kIsExact) {
        JK_UNROLL for (Vec& sum : y) sum = Points::Unscaled(sum, p.converts);
      } else {
        // The first and the last take in all six between them.
        probe += (y[0] + y[3]) * 0.0f;
        JK_UNROLL for (int i = 0; i < 4; ++i) {
          if (i >= p.height) break;
          largest = AtLeast(largest, Magnitude(y[i])), least = AtMost(least, Magnitude(y[i]));
        }
      }
      ApplySteps(p.steps, c, y);
      Index at = j * pixel_step + c;
      JK_UNROLL for (int i = 0; i < 4; ++i, at += p.row_step) {
        if (i >= p.height) break;
        if (p.residual) y[i] += Load(p.residual + at);
        Store(p.to + at, is_float ? AtMost(AtLeast(y[i], low), high) : y[i]);
      }
    }
    lopsided -= least < largest * kLopsided;
  }
  return Any(probe != 0.0f) ? kNotFinite : Total(lopsided);
}

template <class Points>
constexpr WinogradKernels kWinograd = {WinogradInput<Points>, WinogradWeights<Points>,
                                       WinogradOutput<Points>};

}  // namespace jk::JK_ISA
