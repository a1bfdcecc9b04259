// The microkernels of a normalisation. They read plain floats.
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
  if (const std::int32_t n = (count - c) & (kLanes - 1)) {
    total += LaneNumbers() < n ? f(LoadLanes<Vec>(from + c, n)) : Vec{};
  }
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

// It fetches as many more rows as it goes, which the hardware would not foresee.
void ColumnMoments(const float* from, const Rows& r, float* means, float* squares) {
  const float share = 1.0f / r.rows;
  const Index rows = r.rows, step = r.step;
  std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(from + r.at + rows * step);
  ForEachVector(r.count, [&](Index c, Index n) JK_LAMBDA {
    const auto total = [&](auto f) JK_LAMBDA {
      const float* at = from + r.at + c;
      Vec even{}, odd{};
      for (Index i = 1; i < rows; i += 2, at += 2 * step) {
        __builtin_prefetch(reinterpret_cast<void*>(ahead), 0, 2), ahead += n * sizeof(float);
        even += f(LoadLanes<Vec>(at, n)), odd += f(LoadLanes<Vec>(at + step, n));
      }
      return (rows % 2 ? even + f(LoadLanes<Vec>(at, n)) : even) + odd;
    };
    const Vec mean = total([](Vec x) JK_LAMBDA { return x; }) * share;
    Store(means + c, mean);
    Store(squares + c, total([&](Vec x) JK_LAMBDA { return (x - mean) * (x - mean); }));
  });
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

enum class NormPass { kForward, kSums, kDx };

template <NormPass kPass, NormLayout kLayout, class Function>
void NormRows(const NormArgs& given) {
  const NormArgs p = given;
  constexpr bool kByColumn = kLayout == NormLayout::kColumns, kByRow = kLayout == NormLayout::kPlanes;
  constexpr Index kRun = 64 * kLanes;  // Summing in two levels keeps the rounding error small.
  const Vec low = Splat(p.clamp.low), high = Splat(p.clamp.high);
  const bool clamped = IsClamped(p.clamp);
  for (Index row = 0, at = 0; row < p.rows; ++row) {
    Vec row_sum{}, row_product{};
    for (Index first = 0; first < p.count; first += kRun) {
      Vec sum{}, product{};
      ForEachVector(Min(kRun, p.count - first), [&](Index own, Index n) JK_LAMBDA {
        const Index c = first + own;
        const auto statistic = [&](const float* of) JK_LAMBDA {
          return kByColumn ? Load(of + c) : Splat(of[row]);
        };
        const auto parameter = [&](const float* of) JK_LAMBDA {
          return kByRow ? Splat(of[row]) : Load(of + c);
        };
        const Vec factor = statistic(p.factors);
        const Vec u = (LoadLanes<Vec>(p.x + at, n) - statistic(p.means)) * factor;
        Vec z = p.bias ? u + parameter(p.bias) : u, scale = Splat(1.0f);
        if (p.affine.count) scale = parameter(p.affine.scale), z = z * scale + parameter(p.affine.shift);
        for (Index i = 1; kPass == NormPass::kForward && i < p.affine.count; ++i) {
          z = z * parameter(p.affine.scale + i * p.affine.step) +
              parameter(p.affine.shift + i * p.affine.step);
        }
        if (p.residual) z += LoadLanes<Vec>(p.residual + at, n);
        const Activated y = Function::At(z, p.activation.alpha);
        if constexpr (kPass == NormPass::kForward) {
          StoreLanes(p.to + at, AtMost(AtLeast(y.value, low), high), n);
        } else {
          Vec dz = LoadLanes<Vec>(p.dy + at, n);
          if (!std::is_same_v<Function, Identity>) dz = y.derivative == 0.0f ? Vec{} : dz * y.derivative;
          if (clamped) dz = Inside(y.value, low, high, dz);
          if constexpr (kPass == NormPass::kDx) {
            if (p.dresidual) StoreLanes(p.dresidual + at, dz, n);
            const Vec dx = (dz * scale - statistic(p.offsets) - u * statistic(p.slopes)) * factor;
            StoreLanes(p.to + at, dx, n);
          } else {
            Vec times_u = dz * u;
            if (n < kLanes) {
              const Bits is_real = LaneNumbers() < std::int32_t(n);
              dz = is_real ? dz : Vec{}, times_u = is_real ? times_u : Vec{};
            }
            if (!kByRow) {
              Store(p.sums + c, Load(p.sums + c) + dz);
              Store(p.products + c, Load(p.products + c) + times_u);
            }
            sum += kByRow ? dz : dz * scale, product += kByRow ? times_u : times_u * scale;
          }
        }
        at += n;
      });
      row_sum += sum, row_product += product;
    }
    if (kPass != NormPass::kSums || kByColumn) continue;
    (kByRow ? p.sums : p.offsets)[row] = Total(row_sum) / (kByRow ? 1 : p.count);
    (kByRow ? p.products : p.slopes)[row] = Total(row_product) / (kByRow ? 1 : p.count);
  }
}

template <NormPass kPass, class... Functions>
JK_INLINE auto FindNormRows(const NormArgs& p, List<Functions...>) {
  static constexpr void (*kFound[][3])(const NormArgs&) = {
      {NormRows<kPass, NormLayout::kRows, Functions>, NormRows<kPass, NormLayout::kColumns, Functions>,
       NormRows<kPass, NormLayout::kPlanes, Functions>}...};
  return kFound[p.activation.index][int(p.layout)];
}

template <NormPass kPass>
void RunNormPass(const NormArgs& p) {
  FindNormRows<kPass>(p, Activations())(p);
}

}  // namespace jk::JK_ISA
