// Reads each op's descriptor from its words, and plans it. A buffer that no reader takes is
// refused.
#pragma once

#include "ffi/operands.h"
#include "runtime/isa.h"
#include "runtime/kernels.h"

namespace jk {

constexpr char kMissing[] = "a buffer is missing";

// One convolution, or those of a block.
Plan ReadConvolutions(std::vector<Words>&, std::vector<Operands>&, const Isas&, Index threads);

Plan ReadIntegers(Words&, Operands&, const Machine&);

// That of any other op than a convolution of floats, or null.
using Reader = Plan (*)(Words&, Operands&, const Machine&);
Reader ReaderOf(std::string_view kernel);

inline Index Elements(const Axis (&axes)[3], Index Axis::*field, Index each) {
  return Count({axes[0].*field, axes[1].*field, axes[2].*field, each});
}

// The buffers of a forward pass's epilogue that are like y.
inline void TakeTarget(Words& w, Operands& o, Index count) {
  o.Take(w, kResidual, "residual", count, o.Take(w, kTarget, "y", count).type);
  o.TakeNonlinearity(w);
}

}  // namespace jk
