// The pooling microkernel.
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

}  // namespace jk::JK_ISA
