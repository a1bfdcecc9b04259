// The vector type of one ISA. JK_ISA, JK_LANES and the tile sizes come from the command line.
#pragma once

#include <cstdint>
#include <type_traits>
#include <utility>

#include "ukernels/microkernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#if defined(__AVX512BW__) && JK_LANES == 16
#define JK_AVX512
#elif defined(__AVX2__) && defined(__F16C__) && JK_LANES == 8
#define JK_AVX2
#elif defined(__aarch64__) && JK_LANES == 4 && JK_REGISTERS == 32
#define JK_NEON
#endif

#define JK_INLINE inline __attribute__((always_inline))
#define JK_LAMBDA __attribute__((always_inline))
#ifdef __clang__
#define JK_UNROLL _Pragma("clang loop unroll(full)")
#else
#define JK_UNROLL _Pragma("GCC unroll 64")
#endif

namespace jk::JK_ISA {

constexpr Index kLanes = JK_LANES;

// The portable ISA has only the general loops, since it is seldom run.
#if defined(JK_AVX512) || defined(JK_AVX2) || defined(JK_NEON)
constexpr bool kIsTuned = true;
#else
constexpr bool kIsTuned = false;
#endif

typedef float Vec __attribute__((vector_size(4 * JK_LANES)));
typedef std::int32_t Bits __attribute__((vector_size(4 * JK_LANES)));
typedef std::uint32_t Words __attribute__((vector_size(4 * JK_LANES)));
typedef Vec UnalignedVec __attribute__((aligned(4)));
typedef double Doubles __attribute__((vector_size(4 * JK_LANES)));
typedef Doubles UnalignedDoubles __attribute__((aligned(8)));

template <class T>
using VectorOf = std::conditional_t<sizeof(T) == 4, Vec, Doubles>;
template <class V>
constexpr int kLanesOf = sizeof(V) / sizeof(V{}[0]);

JK_INLINE Vec Load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
JK_INLINE void Store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }
JK_INLINE Vec Splat(float value) { return value - Vec{}; }
JK_INLINE Doubles Load(const double* from) {
  return *reinterpret_cast<const UnalignedDoubles*>(from);
}
JK_INLINE void Store(double* to, Doubles value) {
  *reinterpret_cast<UnalignedDoubles*>(to) = value;
}

template <class To, class From>
JK_INLINE To BitCast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  __builtin_memcpy(&to, &from, sizeof to);
  return to;
}

// Both return `value` when either operand is NaN.
JK_INLINE Vec AtLeast(Vec value, Vec low) {
#if defined(JK_AVX512)
  return _mm512_max_ps(low, value);
#elif defined(JK_AVX2)
  return _mm256_max_ps(low, value);
#else
  return low > value ? low : value;
#endif
}

JK_INLINE Vec AtMost(Vec value, Vec high) {
#if defined(JK_AVX512)
  return _mm512_min_ps(high, value);
#elif defined(JK_AVX2)
  return _mm256_min_ps(high, value);
#else
  return high < value ? high : value;
#endif
}

JK_INLINE Vec Magnitude(Vec value) { return BitCast<Vec>(BitCast<Bits>(value) & 0x7fffffff); }

JK_INLINE Index Min(Index a, Index b) { return a < b ? a : b; }

// Calls use(i) for each i under the count, unrolled. Clang would not unroll a loop with two bounds.
template <int kMost, int kAt = 0, class Use>
JK_INLINE void ForEachUnder(Index count, Use use) {
  if (kAt >= count) return;
  use(kAt);
  if constexpr (kAt + 1 < kMost) ForEachUnder<kMost, kAt + 1>(count, use);
}

JK_INLINE Bits LoadBits(const std::int32_t* from) {
  return BitCast<Bits>(Load(reinterpret_cast<const float*>(from)));
}

JK_INLINE Bits LaneNumbers() {
  static constexpr std::int32_t kLane[kMaxLanes] = {0, 1, 2,  3,  4,  5,  6,  7,
                                                    8, 9, 10, 11, 12, 13, 14, 15};
  return LoadBits(kLane);
}

template <class V, class Lane, int... kI>
JK_INLINE V Shuffle(V a, V b, [[maybe_unused]] Lane lane, std::integer_sequence<int, kI...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, lane(kI)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){lane(kI)...});
#endif
}

// Lane i of the result is lane(i) of a and b laid end to end.
template <class V, class Lane>
JK_INLINE V Shuffle(V a, V b, Lane lane) {
  return Shuffle(a, b, lane, std::make_integer_sequence<int, kLanesOf<V>>());
}

inline Vec Picked(const float* from, const Bits& lanes) {
  Vec value{};
  for (int i = 0; i < kLanes; ++i) value[i] = from[lanes[i]];
  return value;
}

// Lane i of the result is lanes[i] of the value.
JK_INLINE Vec Permuted(Vec value, Bits lanes) {
#if defined(JK_AVX512)
  return _mm512_permutexvar_ps(BitCast<__m512i>(lanes), value);
#elif defined(JK_AVX2)
  return _mm256_permutevar8x32_ps(value, BitCast<__m256i>(lanes));
#elif defined(JK_NEON)
  const auto bytes = BitCast<uint8x16_t>(lanes * 0x04040404 + 0x03020100);
  return BitCast<Vec>(vqtbl1q_u8(BitCast<uint8x16_t>(value), bytes));
#else
  return Picked(reinterpret_cast<const float*>(&value), lanes);
#endif
}

template <class V, int kHalf = kLanesOf<V> / 2>
JK_INLINE auto Total(V value) {
  value += Shuffle(value, value, [](int i) { return i ^ kHalf; });
  if constexpr (kHalf > 1) return Total<V, kHalf / 2>(value);
  return value[0];
}

// Whether a comparison holds in any lane.
JK_INLINE bool Any(Bits holds) {
#if defined(JK_AVX512)
  return _mm512_test_epi32_mask(BitCast<__m512i>(holds), BitCast<__m512i>(holds));
#elif defined(JK_AVX2)
  return _mm256_movemask_ps(BitCast<__m256>(holds));
#else
  return Total(holds);
#endif
}

// Hides a value from the optimiser, which would otherwise precompute every address and mask bit
// of an unrolled tile, and spill them.
template <class T>
JK_INLINE void Opaque(T& value) {
  asm volatile("" : "+r"(value));
}

// Keeps a loaded vector in a register, where the compiler would load it again for each use.
template <class V>
JK_INLINE V Held(V value) {
#if defined(JK_AVX512) || defined(JK_AVX2)
  asm("" : "+v"(value));
#endif
  return value;
}

// Keeps a sum in its own register, where the compiler would move the sums about and spill one.
JK_INLINE void AddProduct(Vec& sum, Vec a, Vec b) {
#if defined(JK_AVX512) || defined(JK_AVX2)
  Vec own = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(own) : "v"(a), "v"(b));
  sum = own;
#else
  sum += a * b;
#endif
}

// Tiles visit memory in an order that hardware prefetchers cannot follow.
JK_INLINE void PrefetchShare(Prefetch& prefetch) {
  for (Stream *s = prefetch.streams, *end = s + prefetch.count; s < end; ++s) {
    std::uintptr_t at = s->at;
    const std::uintptr_t stop = Min(at + s->share * kLineBytes, s->end);
    for (; at < stop; at += kLineBytes) __builtin_prefetch(reinterpret_cast<void*>(at), 0, 2);
    s->at = at;
  }
}

}  // namespace jk::JK_ISA
