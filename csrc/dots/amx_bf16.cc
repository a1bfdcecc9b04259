// AMX-BF16: exact products, with float32 sums. Subnormal numbers count as zero.
#include "dots/amx.h"
#include "dots/dpbf16.h"

namespace jk::JK_ISA {

struct AmxBf16 : Dpbf16 {
  static Support OnThisProcessor() {
    return Dpbf16::OnThisProcessor() == Support::kAbsent ? Support::kAbsent
                                                         : TileSupport(Feature::kAmxBf16);
  }
};

extern const DotKernel kDot =
    EntryOf<AmxBf16>("amx_bf16", IgemmOnTiles<AmxBf16>, WgradOnTiles<AmxBf16>, kTileSpeed);

}  // namespace jk::JK_ISA
