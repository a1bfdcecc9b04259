// AVX512-VNNI: four unsigned bytes by four signed ones.
#include "dots/dot.h"

namespace jk::JK_ISA {

struct Vnni {
  static constexpr bool kIsInteger = true;
  using A = std::uint8_t;
  using B = std::int8_t;

  static JK_INLINE void Add(Vec& sum, Vec a, Vec b) {
#ifdef __AVX512VNNI__
    Vec own = sum;  // GCC would copy the intrinsic's sums.
    asm volatile("vpdpbusd %2, %1, %0" : "+v"(own) : "v"(a), "v"(b));
    sum = own;
#else  // for the sanitizer, on any processor
    for (int shift = 0; shift < 32; shift += 8) {
      const Bits weight = BitCast<Bits>(BitCast<Words>(b) << (24 - shift)) >> 24;
      sum = AddIntegers(sum, BitCast<Vec>((BitCast<Bits>(a) >> shift & 255) * weight));
    }
#endif
  }
};

extern const DotKernel kDot = EntryOf<Vnni>("vnni");

}  // namespace jk::JK_ISA
