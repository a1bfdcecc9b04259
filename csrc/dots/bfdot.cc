// Arm's BF16: two exact products, which are added with rounding to odd. Subnormal numbers count as
// zero, as they do in all of XLA's threads.
#include "dots/bfloat16.h"

namespace jk::JK_ISA {

struct Bfdot {
  static constexpr Factors kFactors = Factors::kBfloat16;

  // Arm's own cores issue it as often as a multiply-add. Other makers' need not.
  static Support OnThisProcessor() {
    return SupportIf(Has(Feature::kArmBf16), Has(Feature::kMadeByArm));
  }

  static JK_INLINE void Add(Vec& sum, Vec a, Vec b) {
    sum = vbfdotq_f32(sum, BitCast<bfloat16x8_t>(b), BitCast<bfloat16x8_t>(a));
  }

  template <int kLane>
  static JK_INLINE void AddByLane(Vec& sum, Vec a, Vec b) {
    Vec own = sum;
    asm volatile("bfdot %0.4s, %2.8h, %1.2h[%3]" : "+w"(own) : "w"(a), "w"(b), "n"(kLane));
    sum = own;
  }

  static JK_INLINE Vec Narrowed(Vec low, Vec high) {
    return BitCast<Vec>(vcvtq_high_bf16_f32(vcvtq_low_bf16_f32(low), high));
  }
};

extern const DotKernel kDot = EntryOf<Bfdot>("bfdot");

}  // namespace jk::JK_ISA
