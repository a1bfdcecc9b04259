// The vector type of one build. JK_LANES comes from the command line.
#pragma once

#include <cstdint>

#include "problem.h"

#define JK_INLINE inline __attribute__((always_inline))
#define JK_UNROLL _Pragma("GCC unroll 64")

namespace jk {
namespace {

constexpr Index kLanes = JK_LANES;

#if JK_LANES == 1
using Vec = float;
using Bits = std::int32_t;
#else
typedef float Vec __attribute__((vector_size(4 * JK_LANES)));
typedef std::int32_t Bits __attribute__((vector_size(4 * JK_LANES)));
#endif
typedef Vec UnalignedVec __attribute__((aligned(4)));

JK_INLINE Vec Load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
JK_INLINE void Store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }
JK_INLINE Vec Splat(float value) { return value - Vec{}; }

template <class To, class From>
JK_INLINE To BitCast(From from) {
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// Both return `value` when either operand is NaN.
JK_INLINE Vec AtLeast(Vec value, Vec low) { return low > value ? low : value; }
JK_INLINE Vec AtMost(Vec value, Vec high) { return high < value ? high : value; }

JK_INLINE Index Min(Index a, Index b) { return a < b ? a : b; }
JK_INLINE Index Max(Index a, Index b) { return a > b ? a : b; }
JK_INLINE Index Clip(Index value, Index low, Index high) { return Min(Max(value, low), high); }

// Hides a value from the optimiser, which would otherwise precompute every address and mask bit
// of an unrolled tile, and spill them.
template <class T>
JK_INLINE void Opaque(T& value) {
  asm volatile("" : "+r"(value));
}

// Keeps a loaded vector in a register, where the compiler would load it again for each use.
JK_INLINE Vec Held(Vec value) {
#if (JK_LANES == 8 && defined(__AVX2__)) || (JK_LANES == 16 && defined(__AVX512F__))
  asm("" : "+v"(value));
#endif
  return value;
}

}  // namespace
}  // namespace jk
