// The pooling microkernels.
#pragma once

#include "ukernels/transfer.h"

namespace jk::JK_ISA {

void PoolWindows(const PoolArgs& p) {
  const void* const data = p.source->data;
  const Index *const first = p.taps, *const end = p.taps_end;
  float* const to = p.to;
  WithType(p.source->type, [&](auto type) JK_LAMBDA {
    const auto reduce = [&](float start, auto combine) JK_LAMBDA {
      ForEachVector(p.rows, p.pitch, [&](Index at, Index own, Index n) JK_LAMBDA {
        Vec found = Splat(start);
        for (const Index* tap = first; tap < end; ++tap) {
          found = combine(found, LoadAs<decltype(type)::value>(data, at + *tap, n));
        }
        Store(to + own, found);
      });
    };
    if (!p.is_max) return reduce(0, [](Vec a, Vec b) JK_LAMBDA { return a + b; });
    // A NaN in `a` stays, and one in `b` sets every bit, which is a NaN too.
    reduce(-__builtin_inff(), [](Vec a, Vec b) JK_LAMBDA {
      return BitCast<Vec>(BitCast<Bits>(AtLeast(a, b)) | (b != b));
    });
  });
}

// As in JAX, a maximum gives way only to a later input that it is not at least as large as, and
// the padding takes part as minus infinity.
void PoolGradient(const PoolGradientArgs& p) {
  const void *const dy = p.dy->data, *const x = p.x ? p.x->data : nullptr;
  const Index *const taps = p.taps, count = p.taps_end - taps, dy_at = p.dy_at, origin = p.origin;
  float* const dx = p.dx;
  WithType(p.dy->type, [&](auto type) JK_LAMBDA {
    constexpr Type kType = decltype(type)::value;
    ForEachVector(p.rows, p.rows.count, [&](Index at, Index own, Index n) JK_LAMBDA {
      const auto load = [&](Index k) JK_LAMBDA {
        return taps[k] < 0 ? Splat(-__builtin_inff()) : LoadAs<kType>(x, at + taps[k], n);
      };
      Bits chosen{};
      Vec most = x ? load(0) : Vec{};
      for (std::int32_t k = 1; x && k < count; ++k) {
        const Vec value = load(k);
        chosen = most >= value ? chosen : k - Bits{}, most = most >= value ? most : value;
      }
      const Vec given = LoadAs<kType>(dy, dy_at + own, n);
      if (x && count > kLanes) {
        for (Index i = 0; i < n; ++i) {
          if (const Index tap = taps[chosen[i]]; tap >= 0) dx[at + tap - origin + i] += given[i];
        }
        return;
      }
      for (std::int32_t k = 0; k < count; ++k) {
        if (taps[k] < 0) continue;
        float* const to = dx + (at + taps[k] - origin);
        StoreLanes(to, LoadLanes<Vec>(to, n) + (!x ? given : chosen == k ? given : Vec{}), n);
      }
    });
  });
}

}  // namespace jk::JK_ISA
