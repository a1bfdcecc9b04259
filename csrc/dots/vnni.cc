// AVX512-VNNI and AVX-VNNI: four unsigned bytes by four signed ones.
#include "dots/integers.h"

namespace jk::JK_ISA {

struct Vnni {
  static constexpr Factors kFactors = Factors::kIntegers;
  using A = std::uint8_t;
  using B = std::int8_t;

  static Support OnThisProcessor() {
#if defined(JK_AVX512)
    return SupportIf(Has(Feature::kAvx512Vnni));
#elif defined(JK_AVX2)
    return SupportIf(Has(Feature::kAvxVnni));
#else
    return Support::kPreferred;
#endif
  }

  static JK_INLINE void Add(Vec& sum, Vec a, Vec b) {
    Vec own = sum;  // GCC would copy the intrinsic's sums.
#if defined(JK_AVX512)
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(own) : "v"(a), "v"(b));
#elif defined(JK_AVX2)
    asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(own) : "x"(a), "x"(b));
#else  // for the sanitizer, on any processor
    AddInPortableCode<Vnni>(own, a, b);
#endif
    sum = own;
  }
};

extern const DotKernel kDot = EntryOf<Vnni>("vnni");

}  // namespace jk::JK_ISA
