// Arm's dot product: four signed bytes by four signed ones.
#include "dots/integers.h"

namespace jk::JK_ISA {

struct Sdot {
  static constexpr Factors kFactors = Factors::kIntegers;
  using A = std::int8_t;
  using B = std::int8_t;

  static Support OnThisProcessor() { return SupportIf(getauxval(AT_HWCAP) & HWCAP_ASIMDDP); }

  static JK_INLINE void Add(Vec& sum, Vec a, Vec b) {
    sum = BitCast<Vec>(
        vdotq_s32(BitCast<int32x4_t>(sum), BitCast<int8x16_t>(b), BitCast<int8x16_t>(a)));
  }
};

extern const DotKernel kDot = EntryOf<Sdot>("sdot");

}  // namespace jk::JK_ISA
