// The microkernels of a normalisation. They read plain floats in rows of whole vectors.
#pragma once

#include "ukernels/transfer.h"

namespace jk::JK_ISA {

// The sum of f(vector) over a row, whose last vector may be ragged.
template <class F>
JK_INLINE float RowTotal(const float* from, Index count, F f) {
  constexpr Index kRun = 64 * kLanes;  // Summing in two levels keeps the rounding error small.
  Vec total{};
  Index c = 0;
  while (c + 4 * kLanes <= count) {
    Vec sums[4] = {};
    for (const Index end = Min(c + kRun, count); c + 4 * kLanes <= end; c += 4 * kLanes) {
      JK_UNROLL for (int i = 0; i < 4; ++i) sums[i] += f(Load(from + c + i * kLanes));
    }
    total += (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
  for (; c + kLanes <= count; c += kLanes) total += f(Load(from + c));
  if (c < count) total += LaneNumbers() < std::int32_t(count - c) ? f(Load(from + c)) : Vec{};
  return Total(total);
}

void RowMoments(const float* from, const Rows& r, float* means, float* squares) {
  const float share = 1.0f / r.count;
  for (Index i = 0; i < r.rows; ++i) {
    means[i] =
        RowTotal(from + r.at + i * r.step, r.count, [](Vec x) JK_LAMBDA { return x; }) * share;
  }
  for (Index i = 0; i < r.rows; ++i) {
    const Vec mean = Splat(means[i]);
    squares[i] = RowTotal(from + r.at + i * r.step, r.count,
                          [&](Vec x) JK_LAMBDA { return (x - mean) * (x - mean); });
  }
}

void ColumnMoments(const float* from, const Rows& r, float* means, float* squares) {
  const float share = 1.0f / r.rows;
  for (Index c = 0; c < r.count; c += kLanes) {
    const auto total = [&](auto f) JK_LAMBDA {
      const float* at = from + r.at + c;
      Vec even{}, odd{};
      for (Index i = 1; i < r.rows; i += 2, at += 2 * r.step)
        even += f(Load(at)), odd += f(Load(at + r.step));
      return (r.rows % 2 ? even + f(Load(at)) : even) + odd;
    };
    const Vec mean = total([](Vec x) JK_LAMBDA { return x; }) * share;
    Store(means + c, mean);
    Store(squares + c, total([&](Vec x) JK_LAMBDA { return (x - mean) * (x - mean); }));
  }
}

void MergeMoments(const float* from, Index parts, Index pitch, Index size, Index all, float* to) {
  const auto count = [&](Index i) JK_LAMBDA { return float(Min(size, all - i * size)); };
  for (Index c = 0; c < pitch; c += kLanes) {
    const auto mean_of = [&](Index i) JK_LAMBDA { return Load(from + 2 * i * pitch + c); };
    Vec distance{}, squares{};
    for (Index i = 1; i < parts; ++i) distance += (mean_of(i) - mean_of(0)) * count(i);
    const Vec mean = mean_of(0) + distance / float(all);
    for (Index i = 0; i < parts; ++i) {
      squares += Load(from + (2 * i + 1) * pitch + c) +
                 (mean_of(i) - mean) * (mean_of(i) - mean) * count(i);
    }
    Store(to + c, mean), Store(to + pitch + c, squares);
  }
}

void Normalise(const NormArgs& p) {
  const Rows r = p.rows;
  const Affine affine = p.affine;
  const float *const bias = p.bias, *const means = p.means, *const factors = p.factors;
  const auto run = [&](auto statistic) JK_LAMBDA {
    for (Index i = 0; i < r.rows; ++i) {
      const float* const from = p.from + r.at + i * r.step;
      float* const to = p.to + i * p.pitch;
      for (Index c = 0; c < r.count; c += kLanes) {
        Vec z = (Load(from + c) - statistic(means, i, c)) * statistic(factors, i, c);
        if (bias) z += Load(bias + c);
        for (Index n = 0, pair = c; n < affine.count; ++n, pair += affine.step) {
          z = z * Load(affine.scale + pair) + Load(affine.shift + pair);
        }
        Store(to + c, z);
      }
    }
  };
  if (p.by_row)
    return run([](const float* own, Index i, Index) JK_LAMBDA { return Splat(own[i]); });
  run([](const float* own, Index, Index c) JK_LAMBDA { return Load(own + c); });
}

}  // namespace jk::JK_ISA
