// The packed GEMM microkernel: tiles of up to six rows by one panel, whose sums stay in registers.
//
// Each step loads a row of the panel and broadcasts a column of a. A tile's rows of a stay in the
// first-level cache while the panels stream past, so the multiply-add units bound its speed.
//
// A lane holds four bytes of the depth: one float, two bfloat16 or several integers. So the types
// differ only in their Dot, whose Add(sum, a, b) takes each as the bits of a Vec. Where an
// instruction can multiply by one lane of a, the Dot also has AddByLane<lane>(sum, a, b), and no
// unit is spent on broadcasting.
#pragma once

#include "ukernels/finish.h"

namespace jk::JK_ISA {

JK_INLINE Support SupportIf(bool is_present, bool is_faster = true) {
  return !is_present ? Support::kAbsent : is_faster ? Support::kPreferred : Support::kPresent;
}

// No arithmetic touches the bits.
JK_INLINE Vec SplatLane(const float* from) {
  return BitCast<Vec>(*reinterpret_cast<const std::int32_t*>(from) - Bits{});
}

template <class Dot, class = void>
constexpr bool kIsByLane = false;
template <class Dot>
constexpr bool kIsByLane<Dot, std::void_t<decltype(&Dot::template AddByLane<0>)>> = true;

// Calls use(lane) for each of four, whose value is a constant.
template <int kLane = 0, class Use>
JK_INLINE void ForEachLane(Use use) {
  use(std::integral_constant<int, kLane>());
  if constexpr (kLane < 3) ForEachLane<kLane + 1>(use);
}

constexpr int kPanelVectors = JK_REGISTERS / 8;
constexpr Index kPanel = kPanelVectors * kLanes;

JK_INLINE bool IsPadding(const float* const* rows, int count) {
  JK_UNROLL for (int r = 1; r < count; ++r) {
    if (rows[r] != rows[0]) return false;
  }
  return true;
}

// Four steps, from one vector of each row. With 24 sums, that leaves two registers for the panel.
template <class Dot, int kRows, int kVectors>
JK_INLINE void StepsByLane(const float* const (&rows)[kRows], Index k, const float*& panel,
                           Vec (&sums)[kRows][kVectors]) {
  Vec a[kRows];
  JK_UNROLL for (int r = 0; r < kRows; ++r) a[r] = Load(rows[r] + k);
  ForEachLane([&](auto lane) JK_LAMBDA {
    JK_UNROLL for (int v = 0; v < kVectors; ++v) {
      if (v % 2 == 0) Opaque(panel);
      const Vec b = Load(panel + lane * kPanel + v * kLanes);
      JK_UNROLL for (int r = 0; r < kRows; ++r) {
        Dot::template AddByLane<decltype(lane)::value>(sums[r][v], a[r], b);
      }
    }
  });
  panel += 4 * kPanel;
}

template <class Dot, int kRows, int kVectors>
JK_INLINE void IgemmTile(const IgemmArgs& p, Index row, Index column, const float* panel,
                         Index at) {
  Vec sums[kRows][kVectors] = {};
  // Four steps fetch one row of a panel that comes later.
  constexpr Index kRowBytes = kPanel * sizeof(float);
  std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(panel);
  Index ahead_step = 0;
  if (Lookahead* const next = p.lookahead; next && next->runs > 0) {
    ahead = next->first + next->done * next->step, ahead_step = next->step;
    next->done += p.segments * (p.depth / 4);
    if (next->done >= next->rows) next->first += next->run_step, next->done = 0, --next->runs;
  }

  const float* const* table = p.a + row;
  for (Index left = p.segments; left > 0; --left, table += p.a_segment) {
    if (__builtin_expect(table[0] == p.padding, 0) && IsPadding(table, kRows)) {
      panel += p.depth * kPanel;
      continue;
    }
    const float* a[kRows];
    JK_UNROLL for (int r = 0; r < kRows; ++r) a[r] = table[r] + p.offset + p.depth;
    const auto step = [&](Index k) JK_LAMBDA {
      Vec b[kVectors];
      JK_UNROLL for (int v = 0; v < kVectors; ++v) b[v] = Load(panel + v * kLanes);
      panel += kPanel;
      JK_UNROLL for (int r = 0; r < kRows; ++r) {
        const Vec from_a = SplatLane(a[r] + k);
        JK_UNROLL for (int v = 0; v < kVectors; ++v) Dot::Add(sums[r][v], from_a, b[v]);
      }
    };
    Index k = -p.depth;
    for (; k <= -4; k += 4, ahead += ahead_step) {
      Opaque(k), Opaque(panel);
      JK_UNROLL for (Index line = 0; line < kRowBytes; line += kLineBytes) {
        __builtin_prefetch(reinterpret_cast<void*>(ahead + line), 0, 2);
      }
      if constexpr (kIsByLane<Dot>) {
        StepsByLane<Dot>(a, k, panel, sums);
      } else {
        JK_UNROLL for (int i = 0; i < 4; ++i) step(k + i);
      }
    }
    for (; k < 0; ++k) Opaque(k), step(k);
  }

  Finish<Dot>(p, row, column, at, sums);
}

// The last panel of a band, if it is not whole.
template <class Dot, int kRows, int kVectors = kPanelVectors - 1>
__attribute__((noinline)) void NarrowTile(const IgemmArgs& p, Index row, Index column,
                                          const float* panel, Index at) {
  if constexpr (kVectors > 1) {
    if (p.columns - column < kVectors * kLanes) {
      return NarrowTile<Dot, kRows, kVectors - 1>(p, row, column, panel, at);
    }
  }
  IgemmTile<Dot, kRows, kVectors>(p, row, column, panel, at);
}

// So many bands of `rows` rows each, across all the panels.
template <class Dot, int kRows = kTileRows>
__attribute__((noinline)) void IgemmBands(const IgemmArgs& p, Index row, Index rows, Index bands) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return IgemmBands<Dot, kRows - 1>(p, row, rows, bands);
  }
  for (; bands > 0; --bands, row += kRows) {
    const float* panel = p.b;
    Index column = 0, at = row * p.c_row;
    for (; column + kPanel <= p.columns; column += kPanel, panel += p.b_panel, at += kPanel) {
      IgemmTile<Dot, kRows, kPanelVectors>(p, row, column, panel, at);
    }
    if (column < p.columns) NarrowTile<Dot, kRows>(p, row, column, panel, at);
  }
}

// With one vector of columns, six rows have too few sums to keep the units busy. Returns how many
// rows it took.
template <class Dot>
__attribute__((noinline)) Index TallBands(const IgemmArgs& p) {
  constexpr Index kRows = 2 * kTileRows;
  Index row = 0;
  for (; row + kRows <= p.rows; row += kRows)
    IgemmTile<Dot, kRows, 1>(p, row, 0, p.b, row * p.c_row);
  return row;
}

// The rows are cut into even bands, so that none is thin.
template <class Dot>
void Igemm(const IgemmArgs& p) {
  const Index first = kIsTuned && p.columns == kLanes ? TallBands<Dot>(p) : 0;
  if (first == p.rows) return;
  const std::uint32_t rows = p.rows - first, bands = (rows + kTileRows - 1) / kTileRows;
  const Index few = rows / bands, taller = rows % bands;
  if (taller) IgemmBands<Dot>(p, first, few + 1, taller);
  IgemmBands<Dot>(p, first + taller * (few + 1), few, bands - taller);
}

}  // namespace jk::JK_ISA
