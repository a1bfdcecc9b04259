// The transforms of Winograd's dw, and the direct sums for the taps that they would spoil.
//
// A tap's error is relative to the largest of its filter's 36 sums, and a direct sum's is relative
// to the magnitudes of the tap's own products. So a tap is kept if those add up to enough of that
// sum. Most taps are large enough to show it themselves, and for most others a few products do.
#pragma once

#include "ukernels/winograd.h"

namespace jk::JK_ISA {

// The transposes of FloatPoints::Sums and of FloatPoints::Taps, which give dw.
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

// What a tap's magnitudes must add up to. The transforms err by up to some 15 roundings of the
// filter's largest sum. `estimate` is what they would add up to if x and dy were independent: the
// more that is, the less it pays to look at the taps that are small by chance.
JK_INLINE Vec LeastMagnitudes(Vec largest, Vec estimate) {
  const Vec if_few = estimate * 16 > largest ? Splat(0x1p-7f) : Splat(0x1p-2f);
  return largest * (estimate > largest ? Splat(0x1p-10f) : if_few);
}

// Of a vector of filters. Returns the largest of their sums.
JK_INLINE Vec FindTaps(const float* from, Index plane_step, Vec (&taps)[9]) {
  Vec half[6][3], largest[2] = {};
  JK_UNROLL for (int i = 0; i < 6; ++i, from += 6 * plane_step) {
    Opaque(from);
    const auto get = [&](int j) JK_LAMBDA {
      const Vec sum = Held(Load(from + j * plane_step));
      largest[j % 2] = AtLeast(largest[j % 2], Magnitude(sum));
      return sum;
    };
    TransformTapSums(get, [&](int j, Vec value) JK_LAMBDA { half[i][j] = value; });
    InMemory(half);
  }
  JK_UNROLL for (int j = 0; j < 3; ++j) {
    TransformTapSums([&](int i) JK_LAMBDA { return half[i][j]; },
                     [&](int i, Vec value) JK_LAMBDA { taps[3 * i + j] = value; });
  }
  return AtLeast(largest[0], largest[1]);
}

// Few products count where an input is mostly zeros, and then these marks let a sum skip the rest.
// Bit 6y + x of a mark for row i of the taps stands for pixel (y + i, x) of a tile.
inline void MarkNonzeros(const WinogradTapArgs& p) {
  for (Index tile = 0; tile < p.tiles; ++tile) {
    for (Index row = 0; row < p.rows; row += kLanes) {
      Bits mark = {};
      JK_UNROLL for (int y = 0; y < 6; ++y) {
        mark >>= 6;
        JK_UNROLL for (int x = 0; x < 6; ++x) {
          const Vec value = Load(p.x[36 * tile + 6 * y + x] + p.first_input + row);
          mark = value != 0.0f ? mark | 1 << (18 + x) : mark;
        }
        if (y >= 3) __builtin_memcpy(&p.nonzeros->marks[y - 3][tile][row], &mark, sizeof mark);
      }
    }
  }
  p.nonzeros->are_marked = true;
}

// Sums one tap of a vector of filters directly, unless its magnitudes reach `enough` on the way.
// Returns how many tiles and products it went through.
__attribute__((noinline)) Index CheckTap(const WinogradTapArgs& p, Index row, Index c, int tap,
                                         Vec enough, Vec& result) {
  constexpr std::uint32_t kWindow = 0b001111'001111'001111'001111;
  if (!p.nonzeros->are_marked) MarkNonzeros(p);
  const Index input = p.first_input + row, output = p.first_output + c;
  const auto& marks = p.nonzeros->marks[tap / 3];
  const float *const *x = p.x + tap / 3 * 6 + tap % 3, *const *dy = p.dy;
  Vec sum = {}, magnitudes = {};
  Index products = 0;
  for (Index tile = 0; tile < p.tiles; ++tile, x += 36, dy += 16) {
    for (std::uint32_t left = marks[tile][row] >> tap % 3 & kWindow; left; left &= left - 1) {
      const unsigned bit = __builtin_ctz(left);
      const Vec product = x[bit][input] * Load(dy[bit - bit / 6 * 2] + output);
      sum += product, magnitudes += Magnitude(product), ++products;
      if (!Any(magnitudes < enough)) return tile + products;
    }
  }
  result = sum;
  return p.tiles + products;
}

template <int kHalf = kLanes / 2>
JK_INLINE unsigned BitsOfAnyLane(Bits bits) {
  bits |= Shuffle(bits, bits, [](int i) { return i ^ kHalf; });
  if constexpr (kHalf > 1) return BitsOfAnyLane<kHalf / 2>(bits);
  return bits[0];
}

Index WinogradTaps(const WinogradTapArgs& p) {
  const Index plane_step = p.plane_step, tap_step = p.tap_step;
  const bool accumulates = p.accumulates;
  Index steps = 0;
  Vec probe{};
  for (Index row = 0; row < p.rows; ++row) {
    const float x_total = p.x_typical[row] * (16 * p.tiles);
    ForEachVector(p.columns, [&](Index c, Index lanes) JK_LAMBDA {
      float* const dw = p.dw + row * p.row_step + c;
      Vec taps[9], earlier[9];
      const Vec largest = FindTaps(p.sums + row * p.pitch + c, plane_step, taps);
      const Vec estimate = Load(p.dy_typical + c) * x_total;
      const Bits is_real = LaneNumbers() < std::int32_t(lanes);
      const Vec least = is_real ? LeastMagnitudes(largest, estimate) : Vec{};
      // What earlier blocks added counts towards a tap's magnitudes too.
      Bits doubts = {};
      JK_UNROLL for (int k = 0; k < 9; ++k) {
        earlier[k] = accumulates ? LoadLanes<Vec>(dw + k * tap_step, lanes) : Vec{};
        const Vec total = earlier[k] + taps[k];
        StoreLanes(dw + k * tap_step, total, lanes), probe += total * 0.0f;
        doubts |= (Magnitude(total) < least) & 1 << k;
      }
      for (unsigned left = BitsOfAnyLane(doubts); left; left &= left - 1) {
        const int k = __builtin_ctz(left);
        steps += CheckTap(p, row, c, k, (doubts & 1 << k) != 0 ? least : Vec{}, taps[k]);
        StoreLanes(dw + k * tap_step, earlier[k] + taps[k], lanes);
      }
    });
  }
  return Any(probe != 0.0f) ? kNotFinite : steps;
}

}  // namespace jk::JK_ISA
