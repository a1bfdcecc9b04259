// Arm's BF16: two exact products, which are added with rounding to odd. Subnormal numbers count as
// zero, as they do in all of XLA's threads.
#include "dots/bfloat16.h"

namespace jk::JK_ISA {

struct Bfdot {
  static constexpr Factors kFactors = Factors::kBfloat16;

  // Arm's own cores issue it as often as a multiply-add. Other makers' need not.
  static Support OnThisProcessor() {
    std::uint64_t identity = 0;
    if (getauxval(AT_HWCAP) & HWCAP_CPUID) asm volatile("mrs %0, midr_el1" : "=r"(identity));
    return SupportIf(getauxval(AT_HWCAP2) & HWCAP2_BF16, (identity >> 24 & 255) == 'A');
  }

  static JK_INLINE void Add(Vec& sum, Vec a, Vec b) {
    sum = vbfdotq_f32(sum, BitCast<bfloat16x8_t>(b), BitCast<bfloat16x8_t>(a));
  }

  static JK_INLINE Vec Narrowed(Vec low, Vec high) {
    return BitCast<Vec>(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high));
  }
};

extern const DotKernel kDot = EntryOf<Bfdot>("bfdot");

}  // namespace jk::JK_ISA
