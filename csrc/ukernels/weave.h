// Between interleaved elements and planes, in float or double.
#pragma once

#include "ukernels/shuffle.h"

namespace jk::JK_ISA {

// Where lane i of vector `n` comes from, counted through the given vectors.
template <int kWays, int kSize, bool kSplits>
constexpr int WovenFrom(int n, int i) {
  const int at = n * kSize + i;
  return kSplits ? i * kWays + n : at % kWays * kSize + at / kWays;
}

// Vector kN, by shuffling in one of the given vectors after another.
template <bool kSplits, int kN, int kNext = 1, class V, int kWays>
JK_INLINE V Woven(const V (&v)[kWays], V found) {
  found = Shuffle(found, v[kNext], [](int i) {
    constexpr int kSize = kLanesOf<V>;
    const int from = WovenFrom<kWays, kSize, kSplits>(kN, i);
    return from / kSize == kNext ? kSize + from % kSize : kNext == 1 ? from % kSize : i;
  });
  if constexpr (kNext + 1 < kWays) return Woven<kSplits, kN, kNext + 1>(v, found);
  return found;
}

template <bool kSplits, class T, int... kN>
void WeaveFew(const T* from, T* to, Index cells, Index pitch, std::integer_sequence<int, kN...>) {
  constexpr Index kSize = kLanesOf<VectorOf<T>>, kWays = sizeof...(kN);
  for (; cells > 0; cells -= kSize) {
    const VectorOf<T> v[] = {Load(from + kN * (kSplits ? kSize : pitch))...};
    (Store(to + kN * (kSplits ? pitch : kSize), Woven<kSplits, kN>(v, v[0])), ...);
    from += kSplits ? kWays * kSize : kSize, to += kSplits ? kSize : kWays * kSize;
  }
}

// More ways go by squares. A ragged one comes first, since its stores run into the next cell.
template <bool kSplits, class T>
void Weave(const T* from, T* to, Index ways, Index cells, Index pitch) {
  if (ways == 2)
    return WeaveFew<kSplits>(from, to, cells, pitch, std::make_integer_sequence<int, 2>());
  if (ways == 3)
    return WeaveFew<kSplits>(from, to, cells, pitch, std::make_integer_sequence<int, 3>());
  if (ways == 4)
    return WeaveFew<kSplits>(from, to, cells, pitch, std::make_integer_sequence<int, 4>());
  constexpr int kSize = kLanesOf<VectorOf<T>>;
  for (Index cell = 0; cell < cells; cell += kSize) {
    for (Index way = (ways - 1) / kSize * kSize; way >= 0; way -= kSize) {
      const Index woven = cell * ways + way, apart = way * pitch + cell, count = ways - way;
      const T* own = from + (kSplits ? woven : apart);
      VectorOf<T> v[kSize];
      JK_UNROLL for (int i = 0; i < kSize; ++i) {
        v[i] = Load(own);
        own += kSplits ? ways : i + 1 < count ? pitch : 0, Opaque(own);
      }
      TransposeSquare(v);
      T* at = to + (kSplits ? apart : woven);
      JK_UNROLL for (int i = 0; i < kSize; ++i) {
        if (kSplits && i >= count) break;
        Store(at, v[i]);
        at += kSplits ? pitch : ways, Opaque(at);
      }
    }
  }
}

template <class T>
void Deinterleave(const T* from, Index ways, Index cells, T* planes, Index pitch) {
  Weave<true>(from, planes, ways, cells, pitch);
}

template <class T>
void Interleave(const T* planes, Index pitch, Index ways, Index cells, T* to) {
  Weave<false>(planes, to, ways, cells, pitch);
}

void CopyDoubles(const double* from, Index step, Index rows, Index count, double* to, Index pitch) {
  for (; rows > 0; --rows, from += step, to += pitch) {
    Index i = 0;
    for (; i + kLanes / 2 <= count; i += kLanes / 2) Store(to + i, Load(from + i));
    for (; i < count; ++i) Opaque(i), to[i] = from[i];
  }
}

}  // namespace jk::JK_ISA
