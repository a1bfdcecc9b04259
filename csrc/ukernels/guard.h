// Tests of Winograd's operands, for data that its transforms would round more than a direct sum.
#pragma once

#include "ukernels/transfer.h"

namespace jk::JK_ISA {

template <int kHalf = kLanes / 2>
JK_INLINE float LargestLane(Vec value) {
  value = AtLeast(value, Shuffle(value, value, [](int i) { return i ^ kHalf; }));
  if constexpr (kHalf > 1) return LargestLane<kHalf / 2>(value);
  return value[0];
}

// Whether the lanes of any of the vectors sum to less than `least`. Each step folds two into one.
template <int kCount, int kHalf = kLanes / 2>
JK_INLINE bool AnyTotalUnder(const Vec (&values)[kCount], float least) {
  if constexpr (kHalf == 0) {
    Bits is_under = {};
    JK_UNROLL for (const Vec& totals : values) is_under |= totals < least;
    return Any(is_under);
  } else {
    Vec folded[(kCount + 1) / 2];
    JK_UNROLL for (int n = 0; n < kCount; n += 2) {
      const Vec a = values[n], b = values[n + 1 < kCount ? n + 1 : n];
      folded[n / 2] = Shuffle(a, b, [](int i) { return i & kHalf ? kLanes + i : i; }) +
                      Shuffle(a, b, [](int i) { return (i & kHalf ? kLanes + i : i) ^ kHalf; });
    }
    return AnyTotalUnder<(kCount + 1) / 2, kHalf / 2>(folded, least);
  }
}

// Each 3x3 window holds one whole cell, so a tile with no quiet cell has no quiet window. If a few
// values make up most of a tile, a window's sum may be one product, and that may be tiny.
int QuietCells(const float* const* squares, Index count, Index units) {
  constexpr float kQuiet = 0x1p-7f;  // of the tile's total, which is 14 times under a mean cell
  constexpr float kLeastValues = 20;
  constexpr float kHuge = 0x1p120f;  // A transform may overflow.
  // A value is a cell's sum of every kMaxLanes-th channel, whatever the vector's width.
  Vec cells[9] = {}, sum = {}, largest = {};
  for (Index first = 0; first < kMaxLanes; first += kLanes) {
    Vec values[9] = {};
    for (const float* const* pixels = squares; pixels < squares + 36 * units; pixels += 36) {
      const auto add = [&](Index c, Index lanes) JK_LAMBDA {
        JK_UNROLL for (int i = 0; i < 36; ++i) {
          values[i / 12 * 3 + i % 6 / 2] += Magnitude(LoadLanes<Vec>(pixels[i] + c, lanes));
        }
      };
      Index c = first;
      for (; c + kLanes <= count; c += kMaxLanes) add(c, kLanes);
      if (c < count) add(c, count - c);
    }
    JK_UNROLL for (int i = 0; i < 9; ++i) {
      cells[i] += values[i], sum += values[i], largest = AtLeast(largest, values[i]);
    }
  }
  const float total = Total(sum);
  if (!(total < kHuge)) return kNotFinite;
  if (Any(largest * kLeastValues > total)) return (1 << 9) - 1;
  if (!AnyTotalUnder(cells, total * kQuiet)) return 0;
  int quiet = 0;
  JK_UNROLL for (int i = 0; i < 9; ++i) quiet |= (Total(cells[i]) < total * kQuiet) << i;
  return quiet;
}

void FindTypical(const float* const* rows, Index count, Index first, Index columns, float* to) {
  constexpr int kFewValues = 16;
  constexpr float kHeavyTail = 12;  // the largest value over the mean of those that are not zero
  ForEachVector(columns, [&](Index c, Index lanes) JK_LAMBDA {
    Vec sums[4] = {}, largest[4] = {};
    Bits nonzeros = {};
    for (Index row = 0; row < count; row += 4) {
      JK_UNROLL for (int i = 0; i < 4; ++i) {
        const Vec magnitude = Magnitude(LoadLanes<Vec>(rows[row + i] + first + c, lanes));
        sums[i] += magnitude, largest[i] = AtLeast(largest[i], magnitude);
        nonzeros -= magnitude > 0.0f;
      }
    }
    const Vec top = AtLeast(AtLeast(largest[0], largest[1]), AtLeast(largest[2], largest[3]));
    const Vec sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    // If most columns have heavy tails, a few pixels are on a larger scale than the rest.
    const Bits is_heavy = top * __builtin_convertvector(nonzeros, Vec) > sum * kHeavyTail;
    const bool has_scales = -4 * Total(is_heavy & (sum < top * 32)) > 3 * lanes;
    const Bits is_spread = (nonzeros > kFewValues) & (sum > top * 2);
    Store(to + c, has_scales ? Vec{} : is_spread ? sum * (1.0f / count) : Vec{});
  });
}

// The value of the lowest bit that is set, or for a zero the largest float.
JK_INLINE Vec LowestBit(Vec magnitude) {
  const Bits bits = BitCast<Bits>(magnitude);
  const Vec lowest =
      (bits & 0x7fffff) == 0 ? magnitude : magnitude - BitCast<Vec>(bits & (bits - 1));
  return bits == 0 ? Splat(__FLT_MAX__) : lowest;
}

// Ordinary numbers show what they are at once, so this seldom reads more than a few rows.
bool AreCoarse(const float* const* rows, Index count, Index first, Index columns) {
  constexpr float kSteps = 256;  // of a fixed-point type of eight bits
  bool are_coarse = false;
  ForEachVector(columns, [&](Index c, Index lanes) JK_LAMBDA {
    const Bits is_real = LaneNumbers() < std::int32_t(lanes);
    Vec largest = {}, finest = Splat(__FLT_MAX__);
    const auto is_fixed_point = [&] { return !Any(finest * kSteps <= LargestLane(largest)); };
    for (Index row = 0; row < count && !are_coarse; ++row) {
      const Vec magnitude = Magnitude(LoadLanes<Vec>(rows[row] + first + c, lanes));
      largest = AtLeast(largest, magnitude), finest = AtMost(finest, LowestBit(magnitude));
      if (row % 4 == 3 && !Any(is_real & (finest >= 1.0f)) && !is_fixed_point()) return;
    }
    const Bits is_used = largest > 0.0f;
    are_coarse |= Any(is_used & (finest >= 1.0f)) || (Any(is_used) && is_fixed_point());
  });
  return are_coarse;
}

}  // namespace jk::JK_ISA
