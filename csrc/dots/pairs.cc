// Pairs of 16-bit integers, which hold 8-bit ones of either sign. Every processor has these.
//
// AVX2's own product of bytes is twice as fast again, but it saturates.
#include "dots/integers.h"
#include "dots/winograd.h"

namespace jk::JK_ISA {

struct Pairs {
  static constexpr Factors kFactors = Factors::kIntegers;
  using A = std::int16_t;
  using B = std::int16_t;

  static Support OnThisProcessor() { return Support::kPreferred; }

  static JK_INLINE void Add(Vec& sum, Vec a, Vec b) {
#if defined(JK_AVX512) || defined(JK_AVX2)
    Vec own = sum, products;
    asm volatile("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
                 : "+v"(own), "=&v"(products)
                 : "v"(a), "v"(b));
    sum = own;
#elif defined(JK_NEON)
    const int16x8_t left = BitCast<int16x8_t>(a), right = BitCast<int16x8_t>(b);
    const int32x4_t low = vmull_s16(vget_low_s16(left), vget_low_s16(right));
    sum = AddIntegers(sum, BitCast<Vec>(vpaddq_s32(low, vmull_high_s16(left, right))));
#else
    AddInPortableCode<Pairs>(sum, a, b);
#endif
  }
};

extern const DotKernel kDot = EntryOf<Pairs>("pairs", Igemm<Pairs>, 1, &kWinograd<IntegerPoints>);

}  // namespace jk::JK_ISA
