// The GEMM microkernel: tiles of a few rows by a few vectors whose sums stay in registers.
//
// Each step loads a row of b and broadcasts a column of a, so a may have any strides, and nothing
// needs packing. A ragged last vector moves back over its neighbour in the same tile.
#pragma once

#include "ukernels/transfer.h"

namespace jk::JK_ISA {

constexpr int kMaxVectors = JK_REGISTERS / 8;

constexpr int MaxRows(int vectors) { return vectors == kMaxVectors ? 6 : 8; }

template <int kRows, int kVectors>
void GemmTile(const GemmArgs& p, Index row, Index column, Index count) {
  const Index last = count < kLanes ? 0 : count - kLanes;
  const auto offset = [=](int v) JK_LAMBDA { return v + 1 < kVectors ? v * kLanes : last; };
  const auto of_column = [&](const float* values, int v) JK_LAMBDA {
    return LoadLanes<Vec>(values + column + offset(v), kVectors > 1 ? kLanes : count);
  };
  Vec sums[kRows][kVectors] = {};

  Index rows[kRows];
  JK_UNROLL for (int r = 0; r < kRows; ++r) {
    rows[r] = p.a_rows ? p.a_rows[row + r] - p.a_rows[row] : r * p.a_row;
  }
  const Index a_column = p.a_column, b_row = p.b_row;
  const float *const corner = p.a + (p.a_rows ? p.a_rows[row] : row * p.a_row), *b = p.b + column;
  const KSlice whole = {0, p.depth}, *const end = p.k_slices ? p.k_slices_end : &whole + 1;
  for (const KSlice* slice = p.k_slices ? p.k_slices : &whole; slice < end; ++slice) {
    const float* a = corner + slice->at;
    for (const float* const stop = b + slice->depth * b_row; b != stop; a += a_column, b += b_row) {
      Opaque(a), Opaque(b);
      Vec from_b[kVectors];
      JK_UNROLL for (int v = 0; v < kVectors; ++v) from_b[v] = Held(Load(b + offset(v)));
      JK_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec from_a = Splat(a[r ? rows[r] : 0]);
        JK_UNROLL for (int v = 0; v < kVectors; ++v) sums[r][v] += from_a * from_b[v];
      }
    }
  }

  // Sets each sum to step(sum, get), where get(values) picks out the sum's channel.
  const auto by_channel = [&](auto step) JK_LAMBDA {
    const auto each = [&](auto of_sum) JK_LAMBDA {
      JK_UNROLL for (int v = 0; v < kVectors; ++v) {
        JK_UNROLL for (int r = 0; r < kRows; ++r) {
          sums[r][v] =
              step(sums[r][v], [&](const float* of) JK_LAMBDA { return of_sum(of, r, v); });
        }
      }
    };
    if (p.rows_are_channels) {
      each([&](const float* values, int r, int) JK_LAMBDA { return Splat(values[row + r]); });
    } else {
      each([&](const float* values, int, int v) JK_LAMBDA { return of_column(values, v); });
    }
  };
  if (p.bias) by_channel([&](Vec sum, auto get) JK_LAMBDA { return sum + get(p.bias); });
  ForEachAffine(p.affine, [&](Index i, auto apply) JK_LAMBDA {
    const float* const scales = p.affine.scale + i * p.affine.step;
    const float* const shifts = p.affine.shift + i * p.affine.step;
    by_channel([&](Vec sum, auto get) JK_LAMBDA { return apply(sum, get(scales), get(shifts)); });
  });

  const Rows c = {p.c.at + row * p.c.step + column, kRows, count, p.c.step};
  const auto for_each_sum = [&](float* to, Index step, auto use) JK_LAMBDA {
    JK_UNROLL for (int r = 0; r < kRows; ++r, to += step) {
      Opaque(to);
      JK_UNROLL for (int v = 0; v < kVectors; ++v) use(to + offset(v), sums[r][v]);
    }
  };
  constexpr Index kPitch = kVectors * kLanes;
  alignas(Vec) float spilled[kRows * kPitch];
  float* const target = static_cast<float*>(p.target.data);
  const bool direct = IsPlain(p.target) && count >= kLanes;
  if (direct && p.accumulates) {
    for_each_sum(target + c.at, c.step, [](float* at, Vec& sum) JK_LAMBDA { sum += Load(at); });
  } else if (direct && IsClamped(p.target.clamp)) {
    const Vec low = Splat(p.target.clamp.low), high = Splat(p.target.clamp.high);
    JK_UNROLL for (int r = 0; r < kRows; ++r) {
      JK_UNROLL for (Vec& sum : sums[r]) sum = AtMost(AtLeast(sum, low), high);
    }
  }
  for_each_sum(direct ? target + c.at : spilled, direct ? c.step : kPitch,
               [](float* at, Vec sum) JK_LAMBDA { Store(at, sum); });
  if (direct) return;
  p.accumulates ? Add(spilled, kPitch, target, c) : Write(spilled, kPitch, p.target, c);
}

using TileFunction = void (*)(const GemmArgs&, Index, Index, Index);

template <int kVectors = kMaxVectors, int kRows = MaxRows(kVectors)>
JK_INLINE TileFunction FindTile(Index vectors, Index rows) {
  if constexpr (kVectors > 1 && kRows == MaxRows(kVectors)) {
    if (vectors < kVectors) return FindTile<kVectors - 1>(vectors, rows);
  }
  if constexpr (kRows > 1) {
    if (rows < kRows) return FindTile<kVectors, kRows - 1>(vectors, rows);
  }
  return GemmTile<kRows, kVectors>;
}

// Rows and vectors are both cut into even parts, so that no tile is thin. The wider come last.
void Gemm(const GemmArgs& p) {
  const Index vectors = (p.c.count + kLanes - 1) / kLanes;
  const Index panels = (vectors + kMaxVectors - 1) / kMaxVectors;
  const Index narrow = vectors / panels, narrow_panels = panels - vectors % panels;
  const Index most = MaxRows(narrow + (narrow_panels < panels));
  const Index bands = (p.c.rows + most - 1) / most;
  const Index few = p.c.rows / bands, low_bands = bands - p.c.rows % bands;
  for (Index band = 0, row = 0; band < bands; ++band) {
    const Index rows = few + (band >= low_bands);
    const TileFunction tiles[] = {FindTile(narrow, rows), FindTile(narrow + 1, rows)};
    for (Index panel = 0, column = 0; panel < panels; ++panel) {
      const bool wide = panel >= narrow_panels;
      const Index count = Min((narrow + wide) * kLanes, p.c.count - column);
      if (p.prefetch) PrefetchShare(*p.prefetch);
      tiles[wide](p, row, column, count);
      column += count;
    }
    row += rows;
  }
}

}  // namespace jk::JK_ISA
