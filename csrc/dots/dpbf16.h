// AVX512-BF16: two exact products, each added with float32's rounding. Subnormal numbers count as
// zero, as they do in all of XLA's threads.
#pragma once

#include "dots/bfloat16.h"

namespace jk::JK_ISA {

struct Dpbf16 {
  static constexpr Factors kFactors = Factors::kBfloat16;

#ifdef JK_AVX512
  // AMD's cores issue it as often as a multiply-add, and Intel's at most half as often.
  static Support OnThisProcessor() {
    return SupportIf(Has(Feature::kAvx512Bf16), Has(Feature::kMadeByAmd));
  }

  static JK_INLINE void Add(Vec& sum, Vec a, Vec b) {
    Vec own = sum;  // GCC would copy the intrinsic's sums.
    asm volatile("vdpbf16ps %2, %1, %0" : "+v"(own) : "v"(a), "v"(b));
    sum = own;
  }

  static JK_INLINE Vec Narrowed(Vec low, Vec high) {
    return BitCast<Vec>(_mm512_cvtne2ps_pbh(high, low));
  }
#else  // for the sanitizer, on any processor
  static Support OnThisProcessor() { return Support::kPreferred; }

  static JK_INLINE void Add(Vec& sum, Vec a, Vec b) {
    sum +=
        BitCast<Vec>(BitCast<Words>(a) & 0xffff0000) * BitCast<Vec>(BitCast<Words>(b) & 0xffff0000);
    sum += BitCast<Vec>(BitCast<Words>(a) << 16) * BitCast<Vec>(BitCast<Words>(b) << 16);
  }

  static JK_INLINE Vec Narrowed(Vec low, Vec high) {
    const Halves both[] = {ToBfloat16(low), ToBfloat16(high)};
    return Load(reinterpret_cast<const float*>(both));
  }
#endif
};

}  // namespace jk::JK_ISA
