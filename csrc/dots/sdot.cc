// Arm's dot product: four signed bytes by four signed ones.
#include "dots/integers.h"

namespace jk::JK_ISA {

struct Sdot {
  static constexpr Factors kFactors = Factors::kIntegers;
  using A = std::int8_t;
  using B = std::int8_t;

  static Support OnThisProcessor() { return SupportIf(Has(Feature::kArmDot)); }

  static JK_INLINE void Add(Vec& sum, Vec a, Vec b) {
    sum = BitCast<Vec>(
        vdotq_s32(BitCast<int32x4_t>(sum), BitCast<int8x16_t>(b), BitCast<int8x16_t>(a)));
  }

  template <int kLane>
  static JK_INLINE void AddByLane(Vec& sum, Vec a, Vec b) {
    Vec own = sum;
    asm volatile("sdot %0.4s, %2.16b, %1.4b[%3]" : "+w"(own) : "w"(a), "w"(b), "n"(kLane));
    sum = own;
  }
};

extern const DotKernel kDot = EntryOf<Sdot>("sdot");

}  // namespace jk::JK_ISA
