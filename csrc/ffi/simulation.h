// The one simulation that the handlers follow, while it has any threads.
#pragma once

#include "runtime/simulation.h"

namespace jk {

inline Simulation simulation;

}  // namespace jk
