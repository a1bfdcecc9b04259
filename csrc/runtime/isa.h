// The choice of instruction set (ISA).
#pragma once

#include <string_view>
#include <vector>

#include "ukernels/microkernels.h"

namespace jk {

// The microkernels that this processor can run, the fastest first.
const std::vector<const Microkernels*>& AvailableIsas();

// Those of the named ISA, or of a narrower one if the problem has too few channels to fill its
// vectors. Null if the processor lacks the ISA.
const Microkernels* FindMicrokernels(std::string_view isa, const Problem& problem);

}  // namespace jk
