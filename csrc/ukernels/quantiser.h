// The rounding of floats to 8 bits.
#pragma once

#include "ukernels/vector.h"

namespace jk::JK_ISA {

// Each lane's lowest byte is its level. As in XLA, a NaN becomes 0.
JK_INLINE Bits Quantised(const Quantiser& q, Vec z) {
  constexpr float kShift = 0x1.8p23f;  // The sum with it has the nearest integer in its last bits.
  z = (q.divides ? z / q.scale : z * q.scale) + q.zero_point;
  return BitCast<Bits>(AtMost(AtLeast(z, Splat(q.low)), Splat(q.high)) + kShift) & (z == z);
}

}  // namespace jk::JK_ISA
