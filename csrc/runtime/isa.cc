#include "runtime/isa.h"

#include "runtime/geometry.h"

#define JK_DECLARE(isa)                    \
  namespace isa {                          \
  extern const Microkernels kMicrokernels; \
  }

namespace jk {

JK_DECLARE(avx512)
JK_DECLARE(avx2)
JK_DECLARE(neon)
JK_DECLARE(portable)

const std::vector<const Microkernels*>& AvailableIsas() {
  static const auto available = [] {
    std::vector<const Microkernels*> found;
#if defined(__x86_64__)
    // Every processor with these also has F16C.
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
#ifndef JK_SKIPS_avx512
      if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl")) {
        found.push_back(&avx512::kMicrokernels);
      }
#endif
      found.push_back(&avx2::kMicrokernels);
    }
#elif defined(__aarch64__)
    found.push_back(&neon::kMicrokernels);
#endif
    found.push_back(&portable::kMicrokernels);
    return found;
  }();
  return available;
}

const Microkernels* FindMicrokernels(std::string_view name, const Problem& p) {
  const Index floats = p.kernel == Kernel::kDwconvNhwc ? TargetChannels(p) : kMaxLanes;
  // A program that was saved on another processor takes the best that this one has.
  const auto& isas = AvailableIsas();
  const bool is_absent =
      std::none_of(isas.begin(), isas.end(), [&](auto* own) { return name == own->name; });
  if (is_absent && (name == "avx512" || name == "avx2" || name == "neon")) name = isas[0]->name;
  const Microkernels* found = nullptr;
  for (const Microkernels* isa : isas) {
    const bool is_too_wide = found && found->lanes > floats && isa->lanes < found->lanes;
    if (is_too_wide || name == isa->name) found = isa;
  }
  return found;
}

}  // namespace jk
