// The choice of instruction set.
#include "builds.h"

namespace jk {

namespace builds {
extern const Build avx512, avx2, neon, portable, scalar;
}

const std::vector<const Build*>& RunnableBuilds() {
  static const auto runnable = [] {
    std::vector<const Build*> found;
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
      if (__builtin_cpu_supports("avx512f")) found.push_back(&builds::avx512);
      found.push_back(&builds::avx2);
    }
#elif defined(__aarch64__)
    found.push_back(&builds::neon);
#endif
    found.push_back(&builds::portable);
    found.push_back(&builds::scalar);
    return found;
  }();
  return runnable;
}

const Build* FindBuild(std::string_view name, Index channels) {
  bool reached = false;
  for (const Build* build : RunnableBuilds()) {
    reached |= name == build->name;
    if (reached && build->lanes <= channels) return build;
  }
  return nullptr;
}

}  // namespace jk
