// The table of dot products. The build lists its entries in dots.inc.
#include <string_view>

#include "runtime/isa.h"

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

#define JK_DOT(name, isa)        \
  namespace name##_##isa {       \
    extern const DotKernel kDot; \
  }

namespace jk {

#include "dots.inc"

namespace {

// Whether the processor has an entry's instruction, given that it has the ISA.
bool Runs([[maybe_unused]] std::string_view entry) {
#if defined(__x86_64__)
  if (entry == "vnni_avx512") return __builtin_cpu_supports("avx512vnni");
#elif defined(__aarch64__) && defined(__linux__)
  if (entry == "sdot_neon") return getauxval(AT_HWCAP) & HWCAP_ASIMDDP;
#endif
  return true;
}

}  // namespace

std::vector<const DotKernel*> AvailableDots(const Microkernels& uk) {
  std::vector<const DotKernel*> found;
#undef JK_DOT
#define JK_DOT(entry, isa)                                        \
  if (uk.name == std::string_view(#isa) && Runs(#entry "_" #isa)) \
    found.push_back(&entry##_##isa::kDot);
#include "dots.inc"
  return found;
}

}  // namespace jk
