// Rearranges floats across the lanes of vectors.
#pragma once

#include "ukernels/transfer.h"

namespace jk::JK_ISA {

// Exchanges the off-diagonal blocks of each size in turn.
template <class V, int kSize, int kBlock = kSize / 2>
JK_INLINE void TransposeSquare(V (&v)[kSize]) {
  JK_UNROLL for (int row = 0; row < kSize; ++row) {
    if (row & kBlock) continue;
    const V a = v[row], b = v[row + kBlock];
    v[row] = Shuffle(a, b, [](int i) { return i & kBlock ? kSize + i - kBlock : i; });
    v[row + kBlock] = Shuffle(a, b, [](int i) { return i & kBlock ? kSize + i : i + kBlock; });
  }
  if constexpr (kBlock > 1) TransposeSquare<V, kSize, kBlock / 2>(v);
}

template <bool kWhole>
JK_INLINE void TransposePart(const float* from, Index step, Index rows, Index count, float* to,
                             Index pitch) {
  Vec v[kLanes];
  JK_UNROLL for (int i = 0; i < kLanes; ++i, from += step) {
    v[i] = kWhole      ? Load(from)
           : i >= rows ? Vec{}
           : kHasMasks ? LoadMasked(from, count)
                       : LoadLanes<Vec>(from, count);
    Opaque(from);
  }
  TransposeSquare(v);
  ForEachUnder<kLanes>(kWhole ? kLanes : count, [&](int i) JK_LAMBDA {
    kWhole ? Store(to, v[i]) : kHasMasks ? StoreMasked(to, v[i], rows) : StoreLanes(to, v[i], rows);
    Opaque(to += pitch);
  });
}

// Without masks, a ragged last square moves back over its neighbour.
void Transpose(const float* from, const Rows& r, float* to, Index pitch) {
  const Index step = r.step, rows = r.rows, count = r.count;
  const bool overlaps = !kHasMasks && rows >= kLanes && count >= kLanes;
  for (Index next_row = 0; next_row < rows; next_row += kLanes) {
    for (Index next = 0; next < count; next += kLanes) {
      const Index row = overlaps ? Min(next_row, rows - kLanes) : next_row;
      const Index c = overlaps ? Min(next, count - kLanes) : next;
      const Index height = Min(rows - row, kLanes), width = Min(count - c, kLanes);
      const float* corner = from + r.at + row * step + c;
      if (height == kLanes && width == kLanes) {
        TransposePart<true>(corner, step, height, width, to + c * pitch + row, pitch);
      } else {
        TransposePart<false>(corner, step, height, width, to + c * pitch + row, pitch);
      }
    }
  }
}

template <class Choose>
JK_INLINE void PickWith(const Pick& p, Choose choose) {
  const Loop &a = p.loops[0], &b = p.loops[1];
  const Index count = p.loops[2].count, from_step = p.loops[2].from, to_step = p.loops[2].to;
  for (Index i = 0; i < a.count; ++i) {
    for (Index j = 0; j < b.count; ++j) {
      const float* from = p.from + i * a.from + j * b.from;
      float* to = p.to + i * a.to + j * b.to;
      for (Index k = 0; k < count; ++k, from += from_step, to += to_step) Store(to, choose(from));
    }
  }
}

void PickLanes(const Pick& p) {
  const Bits lanes = LoadBits(p.lanes);
#if defined(JK_AVX512) || !defined(__clang__)
  if (lanes[kLanes - 1] < 2 * kLanes) {
    return PickWith(p, [=](const float* from) JK_LAMBDA {
#if defined(JK_AVX512)
      return _mm512_permutex2var_ps(Load(from), BitCast<__m512i>(lanes), Load(from + kLanes));
#else
      return __builtin_shuffle(Load(from), Load(from + kLanes), lanes);
#endif
    });
  }
#endif
  PickWith(p, [=](const float* from) JK_LAMBDA { return Picked(from, lanes); });
}

// Calls use(offset in the array, offset in scratch, lanes, lanes) for each pair of vectors.
template <class Use>
JK_INLINE void ForEachPair(const Rows& r, Index pitch, Use use) {
  const Index count = r.count, step = r.step, rest = count & (2 * kLanes - 1), whole = count - rest;
  const Index first = Min(rest, kLanes), second = (rest - first) & (kLanes - 1);
  for (Index rows = r.rows, at = r.at, own = 0; rows > 0; --rows, at += step, own += pitch) {
    for (Index c = 0; c < whole; c += 2 * kLanes) use(at + c, own + c / 2, kLanes, kLanes);
    if (rest) use(at + whole, own + whole / 2, first, second);
  }
}

void Unzip(const Input& from, const Rows& r, float* to, Index pitch, Index apart) {
  WithLoader(from, [&](auto load) JK_LAMBDA {
    ForEachPair(r, pitch, [&](Index at, Index own, Index first, Index second) JK_LAMBDA {
      const Vec a = load(at, first), b = second ? load(at + kLanes, second) : Vec{};
      Store(to + own, Shuffle(a, b, [](int i) { return 2 * i; }));
      Store(to + own + apart, Shuffle(a, b, [](int i) { return 2 * i + 1; }));
    });
  });
}

void Zip(const float* from, Index pitch, Index apart, float* to, const Rows& r) {
  ForEachPair(r, pitch, [&](Index at, Index own, Index first, Index second) JK_LAMBDA {
    const Vec a = Load(from + own), b = Load(from + own + apart);
    StoreLanes(to + at, Shuffle(a, b, [](int i) { return i / 2 + i % 2 * JK_LANES; }), first);
    if (!second) return;
    const Vec high = Shuffle(a, b, [](int i) { return (JK_LANES + i) / 2 + i % 2 * JK_LANES; });
    StoreLanes(to + at + kLanes, high, second);
  });
}

void SplatEach(const float* from, Index count, float* to) {
  for (Index i = 0; i < count; ++i) Store(to + i * kLanes, Splat(from[i]));
}

}  // namespace jk::JK_ISA
