// The packed GEMM on AMX, whose eight registers each hold 16 rows of 16 lanes.
//
// Four hold the sums of a square, two its rows of a, and two its columns of b. A panel is laid out
// as they take it. The rows of a lie anywhere, so they are first copied together.
#pragma once

#include "ukernels/rows.h"
#include "ukernels/tile.h"

namespace jk::JK_ISA {

constexpr Index kSide = 2 * kLanes;  // of a square
// An estimate. The units are 8 times as fast as a vector's, and copying and loading bound them.
constexpr Index kTileSpeed = 3;
constexpr Index kMostDepth = 256, kBandPitch = kMostDepth + kLanes;

#ifdef JK_AVX512
inline Support TileSupport(Feature feature) { return SupportIf(Has(feature)); }

// Other libraries in the thread may have other shapes, so each call sets its own.
struct Registers {
  Registers() {
    alignas(64) static constexpr struct {
      std::uint8_t palette = 1, reserved[15] = {};
      std::uint16_t bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } kShapes;
    asm volatile("ldtilecfg %0" : : "m"(kShapes));
  }
  ~Registers() { asm volatile("tilerelease"); }

  template <int kNumber>
  JK_INLINE void Clear() {
    asm volatile("tilezero %%tmm%c0" : : "i"(kNumber));
  }
  template <int kNumber>
  JK_INLINE void Read(const float* from, Index pitch) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2"
                 :
                 : "r"(from), "r"(4 * pitch), "i"(kNumber)
                 : "memory");
  }
  template <int kNumber>
  JK_INLINE void Write(float* to, Index pitch) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)"
                 :
                 : "r"(to), "r"(4 * pitch), "i"(kNumber)
                 : "memory");
  }
  template <class Dot, int kSums, int kA, int kB>
  JK_INLINE void Multiply() {
    if constexpr (Dot::kFactors == Factors::kIntegers) {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
    } else {
      asm volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kA), "i"(kB));
    }
  }
};
#else  // for the sanitizer, on any processor
inline Support TileSupport(Feature) { return Support::kPresent; }

struct Registers {
  Vec rows[8][kLanes];

  template <int kNumber>
  void Clear() {
    for (Vec& row : rows[kNumber]) row = Vec{};
  }
  template <int kNumber>
  void Read(const float* from, Index pitch) {
    for (Index r = 0; r < kLanes; ++r) rows[kNumber][r] = Load(from + r * pitch);
  }
  template <int kNumber>
  void Write(float* to, Index pitch) {
    for (Index r = 0; r < kLanes; ++r) Store(to + r * pitch, rows[kNumber][r]);
  }
  template <class Dot, int kSums, int kA, int kB>
  void Multiply() {
    for (Index r = 0; r < kLanes; ++r) {
      const float* const a = reinterpret_cast<const float*>(&rows[kA][r]);
      for (Index k = 0; k < kLanes; ++k) Dot::Add(rows[kSums][r], SplatLane(a + k), rows[kB][k]);
    }
  }
};
#endif

// Rows of a, side by side. The rest of their last 16 lanes, and of the rows, is zero.
struct Band {
  alignas(kLineBytes) float lanes[kSide][kBandPitch];
  Index rows, depth;

  void Pad() {
    for (Index r = 0; r < rows; ++r) Store(lanes[r] + depth, Vec{});
    for (Index r = rows; r % kLanes; ++r) {
      for (Index k = 0; k < depth; k += kLanes) Store(lanes[r] + k, Vec{});
    }
  }
};

using Square = Vec[kSide][2];

// The band times one or two vectors of b, whose rows lie `pitch` apart.
template <class Dot>
void MultiplyBand(Registers& r, const Band& a, const float* b, Index pitch, bool is_wide,
                  Square& c) {
  const bool is_tall = a.rows > kLanes;
  r.Clear<0>(), r.Clear<1>(), r.Clear<2>(), r.Clear<3>();
  Vec last[kLanes][2];
  for (Index k = 0; k < a.depth; k += kLanes, b += kLanes * pitch) {
    if (const Index left = a.depth - k; left < kLanes) {
      for (Index i = 0; i < kLanes; ++i, b += pitch) {
        last[i][0] = i < left ? Load(b) : Vec{};
        last[i][1] = i < left && is_wide ? Load(b + kLanes) : Vec{};
      }
      b = reinterpret_cast<const float*>(last), pitch = kSide;
    }
    r.Read<4>(a.lanes[0] + k, kBandPitch), r.Read<6>(b, pitch), r.Multiply<Dot, 0, 4, 6>();
    if (is_wide) r.Read<7>(b + kLanes, pitch), r.Multiply<Dot, 1, 4, 7>();
    if (is_tall) r.Read<5>(a.lanes[kLanes] + k, kBandPitch), r.Multiply<Dot, 2, 5, 6>();
    if (is_tall && is_wide) r.Multiply<Dot, 3, 5, 7>();
  }
  const auto to = [&](Index row, Index column) {
    return reinterpret_cast<float*>(&c[row][column]);
  };
  r.Write<0>(to(0, 0), kSide);
  if (is_wide) r.Write<1>(to(0, 1), kSide);
  if (is_tall) r.Write<2>(to(kLanes, 0), kSide);
  if (is_tall && is_wide) r.Write<3>(to(kLanes, 1), kSide);
}

// From so many rows of one vector of a square.
template <class Dot, int kRows>
JK_INLINE void FinishRows(const IgemmArgs& p, Index row, Index column, const Vec* from) {
  Vec sums[kRows][1];
  JK_UNROLL for (int r = 0; r < kRows; ++r) sums[r][0] = from[2 * r];
  Finish<Dot>(p, row, column, row * p.c_row + column, sums);
}

// The segments are one sum, as they are in b. This copies a part of that.
inline void CopyBand(const IgemmArgs& p, Index row, Index first, Band& a) {
  for (Index done = 0, count; done < a.depth; done += count) {
    const Index segment = (first + done) / p.depth, k = (first + done) % p.depth;
    count = Min(p.depth - k, a.depth - done);
    for (Index r = 0; r < a.rows; ++r) {
      const float* const from = p.a[segment * p.a_segment + row + r] + p.offset + k;
      ForEachVector(count, [&](Index c, Index n) JK_LAMBDA {
        Store(a.lanes[r] + done + c, LoadLanes<Vec>(from + c, n));
      });
    }
  }
  a.Pad();
}

template <class Dot>
void IgemmOnTiles(const IgemmArgs& p) {
  constexpr Index kTogether = 8;
  const Index depth = p.segments * p.depth;
  IgemmArgs early;  // All but the last part of the depth only add to c.
  early.c = p.c, early.c_row = p.c_row;
  Registers registers;
  Band a;
  Square c;
  for (Index row = 0; row < p.rows; row += kSide) {
    for (Index first = 0; first == 0 || first < depth; first += kMostDepth) {
      a.rows = Min(kSide, p.rows - row), a.depth = Min(kMostDepth, depth - first);
      CopyBand(p, row, first, a);
      IgemmArgs own = first + kMostDepth < depth ? early : p;
      own.accumulates = p.accumulates || first > 0;
      for (Index column = 0; column < p.columns; column += kSide) {
        const float* const b = p.b + column / kPanel * p.b_panel + first * kPanel + column % kPanel;
        const bool is_wide = column + kLanes < p.columns;
        MultiplyBand<Dot>(registers, a, b, kPanel, is_wide, c);
        for (Index v = 0; v < 1 + is_wide; ++v) {
          Index r = 0;
          for (; r + kTogether <= a.rows; r += kTogether)
            FinishRows<Dot, kTogether>(own, row + r, column + v * kLanes, &c[r][v]);
          for (; r < a.rows; ++r) FinishRows<Dot, 1>(own, row + r, column + v * kLanes, &c[r][v]);
        }
      }
    }
  }
}

// The band is the transpose of a.
template <class Dot>
void WgradOnTiles(const WgradArgs& p) {
  Registers registers;
  Band a;
  Square c;
  for (Index row = 0; row < p.rows; row += kSide) {
    for (Index first = 0; first < p.depth; first += kMostDepth) {
      a.rows = Min(kSide, p.rows - row), a.depth = Min(kMostDepth, p.depth - first);
      for (Index k = 0; k < a.depth; ++k) {
        const float* const from = p.a[first + k] + p.offset + row;
        for (Index r = 0; r < a.rows; ++r)
          __builtin_memcpy(&a.lanes[r][k], from + r, sizeof(float));
      }
      a.Pad();
      for (Index column = 0; column < p.columns; column += kSide) {
        const bool is_wide = column + kLanes < p.columns;
        MultiplyBand<Dot>(registers, a, p.b + first * p.columns + column, p.columns, is_wide, c);
        for (Index r = 0; r < a.rows; ++r) {
          for (Index v = 0; v < 1 + is_wide; ++v) {
            float* const to = p.c + (row + r) * p.columns + column + v * kLanes;
            Store(to, p.accumulates || first > 0 ? Load(to) + c[r][v] : c[r][v]);
          }
        }
      }
    }
  }
}

}  // namespace jk::JK_ISA
