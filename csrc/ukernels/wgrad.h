// The packed GEMM's microkernel for dw, which sums over pixels: tiles of some inputs by one panel.
//
// Each step loads a pixel of the panel and broadcasts adjacent channels of x. The panel stays in
// the first-level cache while x streams past, so the multiply-add units bound its speed.
#pragma once

#include "ukernels/tile.h"

namespace jk::JK_ISA {

constexpr int WgradRows(int vectors) {
  return vectors * 2 > kPanelVectors ? kTileRows * kPanelVectors / vectors : 2 * kTileRows;
}

JK_INLINE void PrefetchRows(RowsAhead& next) {
  for (Index n = Min(next.share, next.rows); n > 0; --n, --next.rows, next.first += next.step) {
    for (Index line = 0; line < next.width; line += kLineBytes) {
      __builtin_prefetch(reinterpret_cast<void*>(next.first + line), 0, 2);
    }
  }
}

// The last vector of a moves back over its neighbour, so that nothing past the rows is read.
template <class Dot, int kRows, int kVectors>
JK_INLINE void StepByLane(const float* a, const Vec (&b)[kVectors], Vec (&sums)[kRows][kVectors]) {
  JK_UNROLL for (int next = 0; next < kRows; next += 4) {
    const int first = Min(next, kRows - 4);
    const Vec from_a = Load(a + first);
    ForEachLane([&](auto lane) JK_LAMBDA {
      if (first + lane < next) return;
      JK_UNROLL for (int v = 0; v < kVectors; ++v) {
        Dot::template AddByLane<decltype(lane)::value>(sums[first + lane][v], from_a, b[v]);
      }
    });
  }
}

template <class Dot, int kVectors, int kRows = WgradRows(kVectors)>
__attribute__((noinline)) void WgradBands(const WgradArgs& p, Index row, Index rows, Index bands) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return WgradBands<Dot, kVectors, kRows - 1>(p, row, rows, bands);
  }
  constexpr Index kPitch = kVectors * kLanes, kAhead = kLineBytes / sizeof(float) + kRows;
  for (; bands > 0; --bands, row += kRows) {
    float* const c = p.c + row * kPitch;
    JK_UNROLL for (Index i = 0; i < kRows * kPitch; i += kLineBytes / sizeof(float)) {
      __builtin_prefetch(c + i);
    }
    if (p.ahead) PrefetchRows(*p.ahead);

    Vec sums[kRows][kVectors] = {};
    const Index offset = (p.offset + row) * sizeof(float);
    const float* panel = p.b;
    const auto step = [&](const float* pixel) JK_LAMBDA {
      auto a = reinterpret_cast<const float*>(reinterpret_cast<const char*>(pixel) + offset);
      Opaque(a);
      __builtin_prefetch(a + kAhead, 0, 2);
      Vec b[kVectors];
      JK_UNROLL for (int v = 0; v < kVectors; ++v) b[v] = Load(panel + v * kLanes);
      panel += kPitch;
      if constexpr (kIsByLane<Dot> && kRows >= 4) return StepByLane<Dot>(a, b, sums);
      JK_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec from_a = SplatLane(a + r);
        JK_UNROLL for (int v = 0; v < kVectors; ++v) Dot::Add(sums[r][v], from_a, b[v]);
      }
    };
    const float *const *pixel = p.a, *const *const end = p.a + p.depth;
    for (; kIsTuned && pixel + 1 < end; pixel += 2) Opaque(panel), step(pixel[0]), step(pixel[1]);
    for (; pixel < end; ++pixel) Opaque(panel), step(*pixel);

    const auto for_each_sum = [&](auto use) JK_LAMBDA {
      JK_UNROLL for (int r = 0; r < kRows; ++r) {
        JK_UNROLL for (int v = 0; v < kVectors; ++v) use(c + r * kPitch + v * kLanes, sums[r][v]);
      }
    };
    if (p.accumulates) for_each_sum([](float* at, Vec& sum) JK_LAMBDA { sum += Load(at); });
    for_each_sum([](float* at, Vec sum) JK_LAMBDA { Store(at, sum); });
  }
}

// The rows are cut into even bands, so that none is thin.
template <class Dot, int kVectors = kPanelVectors>
void Wgrad(const WgradArgs& p) {
  if constexpr (kVectors > 1) {
    if (p.columns < kVectors * kLanes) return Wgrad<Dot, kVectors - 1>(p);
  }
  constexpr std::uint32_t kMost = WgradRows(kVectors);
  const std::uint32_t rows = p.rows, bands = (rows + kMost - 1) / kMost;
  const Index few = rows / bands, taller = rows % bands;
  if (taller) WgradBands<Dot, kVectors>(p, 0, few + 1, taller);
  WgradBands<Dot, kVectors>(p, taller * (few + 1), few, bands - taller);
}

}  // namespace jk::JK_ISA
