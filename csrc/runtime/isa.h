// The choice of instruction set (ISA).
#pragma once

#include <string_view>
#include <vector>

#include "ukernels/microkernels.h"

namespace jk {

using Isas = std::vector<const Microkernels*>;  // the fastest first

// Those that this processor can run.
const Isas& AvailableIsas();

// Those that have the tiles of an ISA and that this processor runs, the fastest first.
std::vector<const DotKernel*> AvailableDots(const Microkernels&);

// The named one, or else the first that is preferred for these weights. Integers always have one.
const DotKernel* FindDot(const Microkernels&, std::string_view name, Type of_w);

// The named one, or a narrower one if so many floats would not fill its vectors. A program that was
// saved on another processor takes the best that this one has.
const Microkernels& FindIsa(const Isas&, std::string_view name, Index floats);

}  // namespace jk
