#include "runtime/isa.h"

#define JK_DECLARE(isa)                    \
  namespace isa {                          \
  extern const Microkernels kMicrokernels; \
  }

namespace jk {

JK_DECLARE(avx512)
JK_DECLARE(avx2)
JK_DECLARE(neon)
JK_DECLARE(portable)

const Isas& AvailableIsas() {
  static const auto available = [] {
    Isas found;
#if defined(__x86_64__)
#ifndef JK_SKIPS_avx512
    if (Has(Feature::kAvx512)) found.push_back(&avx512::kMicrokernels);
#endif
    if (Has(Feature::kAvx2)) found.push_back(&avx2::kMicrokernels);
#elif defined(__aarch64__)
    found.push_back(&neon::kMicrokernels);
#endif
#ifndef JK_SKIPS_portable
    found.push_back(&portable::kMicrokernels);
#endif
    return found;
  }();
  return available;
}

const Microkernels& FindIsa(const Isas& isas, std::string_view name, Index floats) {
  const Microkernels* found = isas.front();
  for (const Microkernels* isa : isas) {
    if (name == isa->name) found = isa;
  }
  for (const Microkernels* isa : isas) {
    if (found->lanes > floats && isa->lanes < found->lanes) found = isa;
  }
  return *found;
}

}  // namespace jk
