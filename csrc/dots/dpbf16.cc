// The entry for AVX512-BF16. That for AMX shares its rounding.
#include "dots/dpbf16.h"

namespace jk::JK_ISA {

extern const DotKernel kDot = EntryOf<Dpbf16>("dpbf16");

}  // namespace jk::JK_ISA
