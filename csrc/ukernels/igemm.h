// The packed GEMM in float32.
#pragma once

#include "ukernels/tile.h"
#include "ukernels/transfer.h"

namespace jk::JK_ISA {

struct MultiplyAdd {
  static constexpr Factors kFactors = Factors::kFloats;
  static JK_INLINE void Add(Vec& sum, Vec a, Vec b) { AddProduct(sum, a, b); }

#ifdef JK_NEON
  template <int kLane>
  static JK_INLINE void AddByLane(Vec& sum, Vec a, Vec b) {
    Vec own = sum;
    asm volatile("fmla %0.4s, %2.4s, %1.s[%3]" : "+w"(own) : "w"(a), "w"(b), "n"(kLane));
    sum = own;
  }
#endif
};

void Pack(const Input& from, const Rows& r, float* to, Index panel_step) {
  const Index whole = r.count / kPanel * kPanel;
  WithWeights(from, [&](auto load, Index bytes) JK_LAMBDA {
    // Rows are short and far apart, so the hardware is slow to find each.
    const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(from.data) + 6 * r.step * bytes;
    for (Index row = 0, at = r.at; row < r.rows; ++row, at += r.step) {
      float* own = to + row * kPanel;
      for (Index c = 0; c < whole; c += kPanel, own += panel_step) {
        JK_UNROLL for (Index i = 0; i < kPanel; i += kLanes) {
          if (i * bytes % kLineBytes == 0) {
            __builtin_prefetch(reinterpret_cast<void*>(ahead + (at + c + i) * bytes));
          }
          Store(own + i, load(at + c + i, kLanes));
        }
      }
      ForEachVector(r.count - whole, [&](Index c, Index lanes) JK_LAMBDA {
        Store(own + c, load(at + whole + c, lanes));
      });
    }
  });
}

}  // namespace jk::JK_ISA
