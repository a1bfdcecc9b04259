// Winograd's F(4x4, 3x3) on pairs of 16-bit integers, which is exact.
//
// The points are 0, 1, -1, 2, -1/2 and infinity, since no denominator then has a factor of 4. The
// taps' transform multiplies by 30 over each, so the sums come out 900 times too large, modulo
// 2^32. The inverse of 225 undoes the odd factors, and a shift the rest, for any sum under 2^29.
//
// A transformed input is at most 100 times 255, and a transformed tap 225 times 128.
#pragma once

#include "ukernels/winograd.h"

namespace jk::JK_ISA {

struct IntegerPoints {
  typedef std::uint16_t Pairs __attribute__((vector_size(4 * JK_LANES)));
  static constexpr bool kIsExact = true;

  template <class Get, class Put>
  static JK_INLINE void Inputs(Get get, Put put) {
    const auto d = [&](int i) JK_LAMBDA { return BitCast<Pairs>(get(i)); };
    const auto give = [&](int i, Pairs value) JK_LAMBDA { put(i, BitCast<Vec>(value)); };
    const Pairs d1 = d(1), d2 = d(2), d3 = d(3), odd = d3 - d1, even = d(4) - d2;
    give(0, 2 * (d(0) - d2 + even) - 3 * odd);
    give(1, 3 * (d2 + d3) - 2 * (even + odd));
    give(2, 3 * (d2 - d3) + 2 * (even - odd));
    give(3, odd + 2 * even), give(4, 2 * odd - even);
    give(5, 2 * (d(5) - d3 - odd) - 3 * even);
  }

  template <class Put>
  static JK_INLINE void Taps(Vec first, Vec second, Vec third, Put put) {
    const auto give = [&](int i, Pairs value) JK_LAMBDA { put(i, BitCast<Vec>(value)); };
    const Pairs g0 = BitCast<Pairs>(first), g1 = BitCast<Pairs>(second), g2 = BitCast<Pairs>(third);
    give(0, 15 * g0), give(1, 5 * (g0 + g2 + g1)), give(2, 5 * (g0 + g2 - g1));
    give(3, g0 + 2 * g1 + 4 * g2), give(4, 4 * g0 - 2 * g1 + g2), give(5, 15 * g2);
  }

  template <class Get, class Put>
  static JK_INLINE void Sums(Get get, Put put) {
    const auto m = [&](int i) JK_LAMBDA { return BitCast<Words>(get(i)); };
    const auto give = [&](int i, Words value) JK_LAMBDA { put(i, BitCast<Vec>(value)); };
    const Words m1 = m(1), m2 = m(2), m3 = m(3), m4 = m(4), even = m1 + m2, odd = m1 - m2;
    give(0, m(0) + even + m3 + 8 * m4), give(1, odd + 2 * m3 - 4 * m4);
    give(2, even + 4 * m3 + 2 * m4), give(3, odd + 8 * m3 - m4 + m(5));
  }

  static JK_INLINE Vec Unscaled(Vec scaled, bool converts) {
    constexpr std::uint32_t kInverse = 0x87654321;
    static_assert(225 * kInverse == 1);
    const Bits sum = BitCast<Bits>(BitCast<Words>(scaled) * kInverse) >> 2;
    return converts ? __builtin_convertvector(sum, Vec) : BitCast<Vec>(sum);
  }
};

}  // namespace jk::JK_ISA
