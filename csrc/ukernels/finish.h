// The end of a tile of the packed GEMM: from its sums, in registers, to its results.
#pragma once

#include "ukernels/quantiser.h"
#include "ukernels/steps.h"
#include "ukernels/storage.h"

namespace jk::JK_ISA {

// The lanes of a Dot hold these.
enum class Factors { kFloats, kBfloat16, kIntegers };

// They wrap round, as XLA's do.
JK_INLINE Vec AddIntegers(Vec a, Vec b) {
  return BitCast<Vec>(BitCast<Words>(a) + BitCast<Words>(b));
}

// One instruction rounds, where there is one to multiply.
template <class Dot>
JK_INLINE Halves NarrowedBy(Vec value) {
  const Vec both = Dot::Narrowed(value, value);
  return *reinterpret_cast<const Halves*>(&both);
}

template <class Dot>
JK_INLINE Vec RoundedBy(Vec value) {
  return BitCast<Vec>(Widened(NarrowedBy<Dot>(value)) << 16);
}

template <class Dot, int kRows, int kVectors>
JK_INLINE void StoreNarrow(const IgemmArgs& p, Index first, Vec (&sums)[kRows][kVectors]) {
  const Output& out = *p.narrow;
  const Index step = p.narrow_row;
  const auto for_each_sum = [&](auto use) JK_LAMBDA {
    Index at = first;
    JK_UNROLL for (int r = 0; r < kRows; ++r, at += step) {
      Opaque(at);
      JK_UNROLL for (int v = 0; v < kVectors; ++v) use(at + v * kLanes, sums[r][v]);
    }
  };
  constexpr bool kIsInteger = Dot::kFactors == Factors::kIntegers;
  if (const void* const residual = out.residual) {
    const bool casts = out.activation.cast_before == Type::kBF16;
    for_each_sum([&](Index at, Vec& sum) JK_LAMBDA {
      if constexpr (!kIsInteger) sum = casts ? RoundedBy<Dot>(sum) : sum;
      sum += LoadAs < kIsInteger ? Type::kF32 : Type::kBF16 > (residual, at, kLanes);
    });
  }
  const Vec low = Splat(out.clamp.low), high = Splat(out.clamp.high);
  const Quantiser quantiser = out.quantiser;
  void* const data = out.data;
  for_each_sum([&](Index at, Vec sum) JK_LAMBDA {
    sum = AtMost(AtLeast(sum, low), high);
    if constexpr (kIsInteger) {
      StoreBytes(static_cast<std::uint8_t*>(data) + at, Quantised(quantiser, sum), kLanes);
    } else {
      StoreLanes(static_cast<std::uint16_t*>(data) + at, NarrowedBy<Dot>(sum), kLanes);
    }
  });
}

// `at` is the tile's place in c.
template <class Dot, int kRows, int kVectors>
JK_INLINE void Finish(const IgemmArgs& p, Index row, Index column, Index at,
                      Vec (&sums)[kRows][kVectors]) {
  constexpr bool kIsInteger = Dot::kFactors == Factors::kIntegers;
  const auto for_each_sum = [&](auto* array, auto use) JK_LAMBDA {
    array += at;
    JK_UNROLL for (int r = 0; r < kRows; ++r, array += p.c_row) {
      Opaque(array);
      JK_UNROLL for (int v = 0; v < kVectors; ++v) use(array + v * kLanes, sums[r][v]);
    }
  };

  // Each chunk is summed from zero, or the rounding error would grow with the whole depth.
  if (p.accumulates) {
    for_each_sum(p.c, [](const float* c, Vec& sum) JK_LAMBDA {
      sum = kIsInteger ? AddIntegers(sum, Load(c)) : sum + Load(c);
    });
  }
  if constexpr (kIsInteger) {
    JK_UNROLL for (int v = 0; v < kVectors; ++v) {
      const Words offset =
          p.offsets ? BitCast<Words>(Load(p.offsets + column + v * kLanes)) : Words{};
      JK_UNROLL for (int r = 0; r < kRows; ++r) sums[r][v] =
          BitCast<Vec>(BitCast<Words>(sums[r][v]) - offset);
    }
    if (!p.converts) return for_each_sum(p.c, [](float* to, Vec sum) JK_LAMBDA { Store(to, sum); });
    JK_UNROLL for (int r = 0; r < kRows; ++r) {
      JK_UNROLL for (Vec& sum : sums[r]) sum = __builtin_convertvector(BitCast<Bits>(sum), Vec);
    }
  }
  ApplySteps(p.steps, [&](auto use) JK_LAMBDA {
    JK_UNROLL for (int v = 0; v < kVectors; ++v) {
      const auto load = [&](const float* row) JK_LAMBDA { return Load(row + column + v * kLanes); };
      JK_UNROLL for (int r = 0; r < kRows; ++r) use(sums[r][v], load);
    }
  });
  if constexpr (Dot::kFactors != Factors::kFloats) {
    if (p.narrow) return StoreNarrow<Dot>(p, p.narrow_at + row * p.narrow_row + column, sums);
  }
  if (p.residual) {
    for_each_sum(p.residual, [](const float* from, Vec& sum) JK_LAMBDA { sum += Load(from); });
  }
  const auto bound = [&](float limit, auto apply) JK_LAMBDA {
    if (limit != limit) return;
    JK_UNROLL for (int r = 0; r < kRows; ++r) {
      JK_UNROLL for (Vec& sum : sums[r]) sum = apply(sum, Splat(limit));
    }
  };
  bound(p.clamp.low, [](Vec sum, Vec low) JK_LAMBDA { return AtLeast(sum, low); });
  bound(p.clamp.high, [](Vec sum, Vec high) JK_LAMBDA { return AtMost(sum, high); });
  if constexpr (Dot::kFactors == Factors::kBfloat16) {
    if (p.rounds)
      return for_each_sum(p.c,
                          [](float* to, Vec sum) JK_LAMBDA { Store(to, RoundedBy<Dot>(sum)); });
  }
  for_each_sum(p.c, [](float* to, Vec sum) JK_LAMBDA { Store(to, sum); });
}

}  // namespace jk::JK_ISA
