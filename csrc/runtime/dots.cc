// The table of dot products. The build lists its entries in dots.inc.
#include "runtime/isa.h"

#define JK_DOT(name, isa)        \
  namespace name##_##isa {       \
    extern const DotKernel kDot; \
  }

namespace jk {

#include "dots.inc"

std::vector<const DotKernel*> AvailableDots(const Microkernels& uk) {
  std::vector<const DotKernel*> found;
  for (const Support wanted : {Support::kPreferred, Support::kPresent}) {
#undef JK_DOT
#define JK_DOT(entry, isa)                                                          \
  if (uk.name == std::string_view(#isa) && entry##_##isa::kDot.support() == wanted) \
    found.push_back(&entry##_##isa::kDot);
#include "dots.inc"
  }
  return found;
}

const DotKernel* FindDot(const Microkernels& uk, std::string_view name, Type of_w) {
  const DotKernel* found = nullptr;
  for (const DotKernel* dot : AvailableDots(uk)) {
    const bool is_able =
        dot->inputs == Type::kBF16
            ? of_w == Type::kBF16
            : of_w == Type::kS8 || (of_w == Type::kU8 && dot->takes_unsigned_weights);
    if (is_able && name == dot->name) return dot;
    if (is_able && !found && dot->support() == Support::kPreferred) found = dot;
  }
  return found;
}

}  // namespace jk
