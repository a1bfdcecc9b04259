// The transforms of Winograd's F(4x4, 3x3), on vectors of channels.
//
// The points are 0, a, -a, b, -b and infinity. With a b near 1, the error is several times smaller
// than at 1 and 2. The output's transform takes the Lagrange denominators, where they cost least.
#pragma once

#include "ukernels/igemm.h"

namespace jk::JK_ISA {

constexpr float kA = 0.625f, kB = 1.5f, kA2 = kA * kA, kB2 = kB * kB;

// Calls put(i, value) for each of the six.
template <class Get, class Put>
JK_INLINE void TransformInputs(Get get, Put put) {
  const Vec d1 = get(1), d2 = get(2), d3 = get(3), d4 = get(4);
  put(0, get(0) * (kA2 * kB2) + (d4 - d2 * (kA2 + kB2)));
  const Vec even_a = d4 - d2 * kB2, odd_a = d3 - d1 * kB2;
  put(1, even_a + odd_a * kA), put(2, even_a - odd_a * kA);
  const Vec even_b = d4 - d2 * kA2, odd_b = d3 - d1 * kA2;
  put(3, even_b + odd_b * kB), put(4, even_b - odd_b * kB);
  put(5, d1 * (kA2 * kB2) + (get(5) - d3 * (kA2 + kB2)));
}

template <class Put>
JK_INLINE void TransformTaps(Vec g0, Vec g1, Vec g2, Put put) {
  const Vec even_a = g0 + g2 * kA2, even_b = g0 + g2 * kB2;
  put(0, g0), put(1, even_a + g1 * kA), put(2, even_a - g1 * kA);
  put(3, even_b + g1 * kB), put(4, even_b - g1 * kB), put(5, g2);
}

constexpr double kAt0 = 1 / (double(kA2) * kB2), kAtA = 0.5 / (double(kA2) * (kA2 - kB2)),
                 kAtB = 0.5 / (double(kB2) * (kB2 - kA2));

template <class Get, class Put>
JK_INLINE void TransformSums(Get get, Put put) {
  const Vec m1 = get(1), m2 = get(2), m3 = get(3), m4 = get(4);
  const Vec even_a = m1 + m2, odd_a = m1 - m2, even_b = m3 + m4, odd_b = m3 - m4;
  put(0, get(0) * float(kAt0) + (even_a * float(kAtA) + even_b * float(kAtB)));
  put(1, odd_a * float(kAtA * kA) + odd_b * float(kAtB * kB));
  put(2, even_a * float(kAtA * kA2) + even_b * float(kAtB * kB2));
  put(3, odd_a * float(kAtA * kA2 * kA) + (odd_b * float(kAtB * kB2 * kB) + get(5)));
}

// The transposes of TransformSums and of TransformTaps, which give dw.
template <class Put>
JK_INLINE void TransformDy(Vec d0, Vec d1, Vec d2, Vec d3, Put put) {
  const Vec even_a = (d0 + d2 * kA2) * float(kAtA), odd_a = d1 + d3 * kA2;
  const Vec even_b = (d0 + d2 * kB2) * float(kAtB), odd_b = d1 + d3 * kB2;
  put(0, d0 * float(kAt0));
  put(1, even_a + odd_a * float(kAtA * kA)), put(2, even_a - odd_a * float(kAtA * kA));
  put(3, even_b + odd_b * float(kAtB * kB)), put(4, even_b - odd_b * float(kAtB * kB));
  put(5, d3);
}

template <class Get, class Put>
JK_INLINE void TransformTapSums(Get get, Put put) {
  const Vec m1 = get(1), m2 = get(2), m3 = get(3), m4 = get(4);
  const Vec even_a = m1 + m2, even_b = m3 + m4;
  put(0, get(0) + (even_a + even_b));
  put(1, (m1 - m2) * kA + (m3 - m4) * kB);
  put(2, even_a * kA2 + (even_b * kB2 + get(5)));
}

// Keeps an array in memory, where the compiler would spill it in a worse order.
JK_INLINE void InMemory(void* array) { asm volatile("" : : "r"(array) : "memory"); }

void WinogradInput(const float* const* pixels, Index first, Index count, float* to,
                   Index plane_step) {
  for (Index c = 0; c < count; c += kLanes) {
    Vec half[6][6];
    JK_UNROLL for (int j = 0; j < 6; ++j) {
      TransformInputs([&](int i) JK_LAMBDA { return Load(pixels[6 * i + j] + first + c); },
                      [&](int i, Vec value) JK_LAMBDA { half[i][j] = value; });
      InMemory(half);
    }
    float* own = to + c;
    JK_UNROLL for (int i = 0; i < 6; ++i) {
      TransformInputs([&](int j) JK_LAMBDA { return half[i][j]; },
                      [&](int, Vec value) JK_LAMBDA {
                        Store(own, value), own += plane_step;
                        Opaque(own);
                      });
    }
  }
}

void WinogradWeights(const WinogradWeightArgs& p) {
  const Index tap_step = p.tap_step, plane_step = p.plane_step;
  for (Index row = 0; row < p.rows; ++row) {
    for (Index c = 0; c < p.columns; c += kLanes) {
      const float* from = p.w + row * p.row_step + c;
      const auto tap = [&](int k) JK_LAMBDA { return Load(from + k * tap_step); };
      Vec half[6][3];
      JK_UNROLL for (int j = 0; j < 3; ++j) {
        TransformTaps(tap(j), tap(3 + j), tap(6 + j),
                      [&](int i, Vec value) JK_LAMBDA { half[i][j] = value; });
      }
      float* to = p.to + row * kPanel + c;
      JK_UNROLL for (int i = 0; i < 6; ++i) {
        TransformTaps(half[i][0], half[i][1], half[i][2], [&](int, Vec value) JK_LAMBDA {
          Store(to, value), to += plane_step;
          Opaque(to);
        });
      }
    }
  }
}

bool WinogradOutput(const WinogradOutputArgs& p) {
  const Index plane_step = p.plane_step, pixel_step = p.pixel_step;
  const Vec low = Splat(p.clamp.low), high = Splat(p.clamp.high);
  Vec probe{};
  for (Index c = 0; c < p.columns; c += kLanes) {
    Vec half[6][4];
    const float* from = p.sums + c;
    JK_UNROLL for (int i = 0; i < 6; ++i, from += 6 * plane_step) {
      Opaque(from);
      TransformSums([&](int j) JK_LAMBDA { return Load(from + j * plane_step); },
                    [&](int j, Vec value) JK_LAMBDA { half[i][j] = value; });
    }
    InMemory(half);
    const Vec bias = p.bias ? Load(p.bias + c) : Vec{};
    for (Index j = 0; j < p.width; ++j) {
      Vec y[4];
      TransformSums([&](int i) JK_LAMBDA { return half[i][j]; },
                    [&](int i, Vec value) JK_LAMBDA { y[i] = value + bias; });
      // The first and the last take in all six between them.
      probe += (y[0] + y[3]) * 0.0f;
      for (Index n = 0, pair = c; n < p.affine.count; ++n, pair += p.affine.step) {
        const Vec scale = Load(p.affine.scale + pair), shift = Load(p.affine.shift + pair);
        JK_UNROLL for (Vec& value : y) value = value * scale + shift;
      }
      Index at = j * pixel_step + c;
      JK_UNROLL for (int i = 0; i < 4; ++i, at += p.row_step) {
        if (i >= p.height) break;
        if (p.residual) y[i] += Load(p.residual + at);
        Store(p.to + at, AtMost(AtLeast(y[i], low), high));
      }
    }
  }
  return Total(probe) == 0;
}

void WinogradDy(const float* const* pixels, Index first, Index count, float* to, Index plane_step,
                float* sums) {
  for (Index c = 0; c < count; c += kLanes) {
    Vec half[6][4], total{};
    JK_UNROLL for (int j = 0; j < 4; ++j) {
      Vec d[4];
      JK_UNROLL for (int i = 0; i < 4; ++i) d[i] = Load(pixels[4 * i + j] + first + c);
      total += (d[0] + d[1]) + (d[2] + d[3]);
      TransformDy(d[0], d[1], d[2], d[3], [&](int i, Vec value) JK_LAMBDA { half[i][j] = value; });
    }
    if (sums) Store(sums + c, Load(sums + c) + total);
    float* own = to + c;
    JK_UNROLL for (int i = 0; i < 6; ++i) {
      TransformDy(half[i][0], half[i][1], half[i][2], half[i][3], [&](int, Vec value) JK_LAMBDA {
        Store(own, value), own += plane_step;
        Opaque(own);
      });
    }
  }
}

bool WinogradTaps(const WinogradTapArgs& p) {
  const Index plane_step = p.plane_step, tap_step = p.tap_step;
  const bool accumulates = p.accumulates;
  Vec probe{};
  for (Index row = 0; row < p.rows; ++row) {
    ForEachVector(p.columns, [&](Index c, Index n) JK_LAMBDA {
      Vec half[6][3];
      const float* from = p.sums + row * p.pitch + c;
      JK_UNROLL for (int i = 0; i < 6; ++i, from += 6 * plane_step) {
        Opaque(from);
        TransformTapSums([&](int j) JK_LAMBDA { return Load(from + j * plane_step); },
                         [&](int j, Vec value) JK_LAMBDA { half[i][j] = value; });
      }
      float* const dw = p.dw + row * p.row_step + c;
      JK_UNROLL for (int j = 0; j < 3; ++j) {
        TransformTapSums([&](int i) JK_LAMBDA { return half[i][j]; },
                         [&](int i, Vec value) JK_LAMBDA {
                           float* const to = dw + (3 * i + j) * tap_step;
                           probe += value * 0.0f;
                           StoreLanes(to, accumulates ? LoadLanes<Vec>(to, n) + value : value, n);
                         });
      }
    });
  }
  return Total(probe) == 0;
}

}  // namespace jk::JK_ISA
