// AMX-INT8: signed bytes by signed ones.
#include "dots/amx.h"
#include "dots/integers.h"

namespace jk::JK_ISA {

struct AmxInt8 {
  static constexpr Factors kFactors = Factors::kIntegers;
  using A = std::int8_t;
  using B = std::int8_t;

  static Support OnThisProcessor() { return TileSupport(Feature::kAmxInt8); }
  static JK_INLINE void Add(Vec& sum, Vec a, Vec b) { AddInPortableCode<AmxInt8>(sum, a, b); }
};

extern const DotKernel kDot = EntryOf<AmxInt8>("amx_int8", IgemmOnTiles<AmxInt8>, kTileSpeed);

}  // namespace jk::JK_ISA
