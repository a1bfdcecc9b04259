// The microkernels that find means, and sums of squared distances from them.
#pragma once

#include "ukernels/transfer.h"

namespace jk::JK_ISA {

// The sum of f(vector) over a row, whose last vector may be ragged.
template <Type kType, class F>
JK_INLINE float RowTotal(const void* array, Index at, Index count, F f) {
  constexpr Index kRun = 64 * kLanes;  // Summing in two levels keeps the rounding error small.
  Vec total{};
  Index c = 0;
  while (c + 4 * kLanes <= count) {
    Vec sums[4] = {};
    for (const Index end = Min(c + kRun, count); c + 4 * kLanes <= end; c += 4 * kLanes) {
      JK_UNROLL for (int i = 0; i < 4; ++i) sums[i] +=
          f(LoadAs<kType>(array, at + c + i * kLanes, kLanes));
    }
    total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  for (; c + kLanes <= count; c += kLanes) total += f(LoadAs<kType>(array, at + c, kLanes));
  if (const std::int32_t n = (count - c) & (kLanes - 1)) {
    total += LaneNumbers() < n ? f(LoadAs<kType>(array, at + c, n)) : Vec{};
  }
  return Total(total);
}

void RowMoments(const Input& x, const Rows& r, bool is_centred, float* means, float* squares) {
  WithType(x.type, [&](auto type) JK_LAMBDA {
    const auto total = [&](Index i, auto f) JK_LAMBDA {
      return RowTotal<decltype(type)::value>(x.data, r.at + i * r.step, r.count, f);
    };
    for (Index i = 0; i < r.rows; ++i)
      means[i] = is_centred ? total(i, [](Vec x) JK_LAMBDA { return x; }) / r.count : 0;
    for (Index i = 0; i < r.rows; ++i) {
      const Vec mean = Splat(means[i]);
      squares[i] = total(i, [&](Vec x) JK_LAMBDA { return (x - mean) * (x - mean); });
      // Far from zero, the sum's rounding is large beside the deviation. The distances show it.
      if (means[i] * means[i] * r.count > 64 * squares[i]) {
        const float error = total(i, [&](Vec x) JK_LAMBDA { return x - mean; }) / r.count;
        const float less = squares[i] - error * error * r.count;
        means[i] += error, squares[i] = less < 0 ? 0 : less;
      }
    }
  });
}

// It fetches as many more rows as it goes, which the hardware would not foresee.
void ColumnMoments(const Input& x, const Rows& r, bool is_centred, float* means, float* squares) {
  const Index rows = r.rows, step = r.step;
  const void* const array = x.data;
  WithType(x.type, [&](auto type) JK_LAMBDA {
    constexpr Type kType = decltype(type)::value;
    constexpr Index kBytes = kType == Type::kF32 ? 4 : 2;
    std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(array) + (r.at + rows * step) * kBytes;
    ForEachVector(r.count, [&](Index c, Index n) JK_LAMBDA {
      const auto total = [&](auto f) JK_LAMBDA {
        Index at = r.at + c;
        Vec even{}, odd{};
        for (Index i = 1; i < rows; i += 2, at += 2 * step) {
          __builtin_prefetch(reinterpret_cast<void*>(ahead), 0, 2), ahead += n * kBytes;
          even += f(LoadAs<kType>(array, at, n)), odd += f(LoadAs<kType>(array, at + step, n));
        }
        return (rows % 2 ? even + f(LoadAs<kType>(array, at, n)) : even) + odd;
      };
      const Vec mean = is_centred ? total([](Vec x) JK_LAMBDA { return x; }) / float(rows) : Vec{};
      Store(means + c, mean);
      Store(squares + c, total([&](Vec x) JK_LAMBDA { return (x - mean) * (x - mean); }));
    });
  });
}

void MergeMoments(const float* from, const Rows& r, Index size, Index all, float* to) {
  const Index parts = r.rows, pitch = r.step;
  const auto count = [&](Index i) JK_LAMBDA { return float(Min(size, all - i * size)); };
  for (Index c = r.at; c < r.at + r.count; c += kLanes) {
    const auto mean_of = [&](Index i) JK_LAMBDA { return Load(from + 2 * i * pitch + c); };
    Vec distance{}, squares{};
    const Vec origin = mean_of(0) * 0.0f == 0.0f ? mean_of(0) : Vec{};  // An infinity would cancel.
    for (Index i = 0; i < parts; ++i) distance += (mean_of(i) - origin) * count(i);
    const Vec mean = origin + distance / float(all);
    for (Index i = 0; i < parts; ++i) {
      squares += Load(from + (2 * i + 1) * pitch + c) +
                 (mean_of(i) - mean) * (mean_of(i) - mean) * count(i);
    }
    Store(to + c, mean), Store(to + pitch + c, squares);
  }
}

}  // namespace jk::JK_ISA
