// The fir microkernels, in float or double: tiles of one plane, with a broadcast weight for each
// tap.
//
// A tile's sums and one segment's taps stay in registers, so each source vector that is loaded
// feeds up to six multiply-adds. For dw, a segment's sums stay there while all the tiles go by.
#pragma once

#include "ukernels/transfer.h"
#include "ukernels/weave.h"

namespace jk::JK_ISA {

// Calls use(taps), whose value is a constant.
template <int kTaps = kFirTaps, class Use>
JK_INLINE void WithTaps(int taps, Use use) {
  if constexpr (kTaps > 1) {
    if (taps != kTaps) return WithTaps<kTaps - 1>(taps, use);
  }
  use(std::integral_constant<int, kTaps>());
}

// Calls use(number, address) for so many vectors.
template <int kCount, class T, class Use>
JK_INLINE void ForEachStep(T* at, Index step, Use use) {
  JK_UNROLL for (int i = 0; i < kCount; ++i) {
    use(i, at);
    at += step, Opaque(at);
  }
}

// Calls use(source vector, target, tap) for each product of a segment.
template <int kTaps, class T, class Use>
JK_INLINE void ForEachFirProduct(const T* source, Index step, Use use) {
  ForEachStep<kFirTile + kTaps - 1>(source, step, [&](int j, const T* from) JK_LAMBDA {
    const auto value = Held(Load(from));
    JK_UNROLL for (int k = 0; k < kTaps; ++k) {
      if (j >= k && j - k < kFirTile) use(value, j - k, k);
    }
  });
}

template <class T>
void FirConvolve(const FirArgs<T>& p) {
  using V = VectorOf<T>;
  const Index step = p.step;
  for (const Index* tile = p.tiles; tile < p.tiles_end; ++tile) {
    for (Index c = 0; c < p.targets; ++c) {
      T* const target = p.target + c * p.plane + *tile;
      V sums[kFirTile] = {};
      if (p.accumulates) {
        ForEachStep<kFirTile>(target, step, [&](int t, T* at) JK_LAMBDA { sums[t] = Load(at); });
      }
      for (const FirSegments* s = p.segments; s < p.segments_end; ++s) {
        WithTaps(s->taps, [&](auto taps) JK_LAMBDA {
          const Index *const first = p.offsets + s->offsets, *const end = first + s->count;
          const T *source = p.source + *tile, *filter = p.weights + c * p.target_taps + s->weights;
          for (Index m = p.sources; m > 0; --m, source += p.plane, filter += p.source_taps) {
            const T* weights = filter;
            for (const Index* offset = first; offset < end; ++offset, weights += taps) {
              V w[taps.value];
              JK_UNROLL for (int k = 0; k < taps.value; ++k) w[k] = Held(weights[k] - V{});
              ForEachFirProduct<taps.value>(source + *offset, step,
                                            [&](V value, int t, int k)
                                                JK_LAMBDA { sums[t] += value * w[k]; });
            }
          }
        });
      }
      ApplySteps(p.steps, [&](auto use) JK_LAMBDA {
        JK_UNROLL for (V& sum : sums)
            use(sum, [&](const float* row) JK_LAMBDA { return T(row[c]); });
      });
      ForEachStep<kFirTile>(target, step, [&](int t, T* at) JK_LAMBDA { Store(at, sums[t]); });
    }
  }
}

// A short segment has several sums for each tap, which hide the latency of a multiply-add.
template <int kTaps, class T>
JK_INLINE void CorrelateSegment(const FirArgs<T>& p, const T* source, const T* x, double* to) {
  using V = VectorOf<T>;
  constexpr int kCopies = kTaps == 1 ? 4 : kTaps <= JK_REGISTERS / 5 ? 2 : 1;
  const Index step = p.step;
  V sums[kTaps][kCopies] = {};
  for (const Index* tile = p.tiles; tile < p.tiles_end; ++tile) {
    V own[kFirTile];
    ForEachStep<kFirTile>(x + *tile, step,
                          [&](int t, const T* at) JK_LAMBDA { own[t] = Load(at); });
    ForEachFirProduct<kTaps>(source + *tile, step, [&](V value, int t, int k) JK_LAMBDA {
      sums[k][t % kCopies] += value * own[t];
    });
  }
  JK_UNROLL for (int k = 0; k < kTaps; ++k) {
    JK_UNROLL for (int i = 1; i < kCopies; ++i) sums[k][0] += sums[k][i];
    to[k] += Total(sums[k][0]);
  }
}

template <class T>
void FirCorrelate(const FirArgs<T>& p) {
  for (Index m = 0; m < p.sources; ++m) {
    for (Index c = 0; c < p.targets; ++c) {
      for (const FirSegments* s = p.segments; s < p.segments_end; ++s) {
        double* const sums = p.sums + c * p.target_taps + m * p.source_taps + s->weights;
        WithTaps(s->taps, [&](auto taps) JK_LAMBDA {
          for (Index i = 0; i < s->count; ++i) {
            CorrelateSegment<taps.value>(p, p.source + m * p.plane + p.offsets[s->offsets + i],
                                         p.target + c * p.plane, sums + i * taps);
          }
        });
      }
    }
  }
}

}  // namespace jk::JK_ISA
