// Loads and stores of each type of array, as floats: a whole vector, or its first lanes.
#pragma once

#include "ukernels/vector.h"

namespace jk::JK_ISA {

typedef std::uint16_t Halves __attribute__((vector_size(2 * JK_LANES)));

template <class V, class T>
JK_INLINE V LoadLanes(const T* from, Index count) {
  V value{};
  if (!kIsTuned || count == kLanes) {
    __builtin_memcpy(&value, from, count * sizeof(T));
    return value;
  }
#if defined(JK_AVX512)
  if constexpr (sizeof(T) == 4) {
    return BitCast<V>(_mm512_maskz_loadu_epi32((1 << count) - 1, from));
  } else {
    return BitCast<V>(_mm256_maskz_loadu_epi16((1 << count) - 1, from));
  }
#elif defined(JK_AVX2)
  if constexpr (sizeof(T) == 4) {
    return _mm256_maskload_ps(from, BitCast<__m256i>(Bits{0, 1, 2, 3, 4, 5, 6, 7} < int(count)));
  }
#endif
  JK_UNROLL for (int i = 0; i < kLanes - 1; ++i) {
    if (i < count) value[i] = from[i];
  }
  return value;
}

template <class V, class T>
JK_INLINE void StoreLanes(T* to, V value, Index count) {
  if (!kIsTuned || count == kLanes) {
    __builtin_memcpy(to, &value, count * sizeof(T));
    return;
  }
#if defined(JK_AVX512)
  if constexpr (sizeof(T) == 4) {
    _mm512_mask_storeu_ps(to, (1 << count) - 1, value);
  } else {
    _mm256_mask_storeu_epi16(to, (1 << count) - 1, BitCast<__m256i>(value));
  }
#else
  const T* from = reinterpret_cast<const T*>(&value);
  JK_UNROLL for (int part = kLanes / 2; part > 0; part /= 2) {
    if (count & part) __builtin_memcpy(to, from, part * sizeof(T)), to += part, from += part;
  }
#endif
}

// Where there are masks, these take any number of lanes at no cost. Elsewhere they take all.
#if defined(JK_AVX512)
constexpr bool kHasMasks = true;
JK_INLINE Vec LoadMasked(const float* from, Index count) {
  return _mm512_maskz_loadu_ps((1 << count) - 1, from);
}
JK_INLINE void StoreMasked(float* to, Vec value, Index count) {
  _mm512_mask_storeu_ps(to, (1 << count) - 1, value);
}
#else
constexpr bool kHasMasks = false;
JK_INLINE Vec LoadMasked(const float* from, Index) { return Load(from); }
JK_INLINE void StoreMasked(float* to, Vec value, Index) { Store(to, value); }
#endif

JK_INLINE Words Widened(Halves value) {
#if defined(JK_AVX512)
  return BitCast<Words>(_mm512_cvtepu16_epi32(BitCast<__m256i>(value)));
#elif defined(JK_AVX2)
  return BitCast<Words>(_mm256_cvtepu16_epi32(BitCast<__m128i>(value)));
#else
  return __builtin_convertvector(value, Words);
#endif
}

JK_INLINE Halves Narrowed(Words value) {
#if defined(JK_AVX512)
  return BitCast<Halves>(_mm512_cvtepi32_epi16(BitCast<__m512i>(value)));
#else
  return __builtin_convertvector(value, Halves);
#endif
}

// Their upper halves are the nearest bfloat16.
JK_INLINE Words RoundedBits(Vec value) {
  const Words bits = BitCast<Words>(value);
  return value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
}

JK_INLINE Halves ToBfloat16(Vec value) { return Narrowed(RoundedBits(value) >> 16); }

// In software, a subnormal float16 counts steps of 2^-24, which are the last bits of 0.5f. No
// float32 here is subnormal, since XLA's threads flush those to zero.
JK_INLINE Vec FromFloat16(Halves value) {
#if defined(JK_AVX512)
  return _mm512_cvtph_ps(BitCast<__m256i>(value));
#elif defined(JK_AVX2)
  return _mm256_cvtph_ps(BitCast<__m128i>(value));
#elif defined(JK_NEON)
  return vcvt_f32_f16(BitCast<float16x4_t>(value));
#else
  const Words bits = Widened(value), size = bits & 0x7fff;
  const Words tiny = BitCast<Words>(BitCast<Vec>(size | 0x3f000000) - 0.5f);
  const Words other = size >= 0x7c00 ? size << 13 | 0x7f800000 : (size << 13) + (112 << 23);
  return BitCast<Vec>((size < 0x400 ? tiny : other) | (bits & 0x8000) << 16);
#endif
}

JK_INLINE Halves ToFloat16(Vec value) {
#if defined(JK_AVX512)
  return BitCast<Halves>(_mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(JK_AVX2)
  return BitCast<Halves>(_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
#elif defined(JK_NEON)
  return BitCast<Halves>(vcvt_f16_f32(value));
#else
  const Words bits = BitCast<Words>(value), size = bits & 0x7fffffff;
  const Words tiny = BitCast<Words>(BitCast<Vec>(size) + 0.5f) - 0x3f000000;
  const Words normal = (size - (112 << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words huge = value != value ? Words{} + 0x7e00 : Words{} + 0x7c00;
  return Narrowed((size < 113u << 23   ? tiny
                   : size < 143u << 23 ? normal
                                       : huge) |
                  (bits >> 16 & 0x8000));
#endif
}

template <Type kType>
JK_INLINE Vec LoadAs(const void* array, Index at, Index count) {
  if constexpr (kType == Type::kF32) {
    return LoadLanes<Vec>(static_cast<const float*>(array) + at, count);
  } else {
    const auto value = LoadLanes<Halves>(static_cast<const std::uint16_t*>(array) + at, count);
    return kType == Type::kF16 ? FromFloat16(value) : BitCast<Vec>(Widened(value) << 16);
  }
}

template <Type kType>
JK_INLINE void StoreAs(void* array, Index at, Vec value, Index count) {
  if constexpr (kType == Type::kF32) {
    StoreLanes(static_cast<float*>(array) + at, value, count);
  } else {
    StoreLanes(static_cast<std::uint16_t*>(array) + at,
               kType == Type::kF16 ? ToFloat16(value) : ToBfloat16(value), count);
  }
}

// Each in a lane of its own.
JK_INLINE Bits LoadBytes(const std::uint8_t* from, Index count, bool is_signed) {
  std::uint8_t bytes[16] = {};
  if (count < kLanes) __builtin_memcpy(bytes, from, count), from = bytes;
#if defined(JK_AVX512)
  const Bits lanes = BitCast<Bits>(_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from)));
#elif defined(JK_AVX2)
  const Bits lanes = BitCast<Bits>(_mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)from)));
#else
  Bits lanes{};
  JK_UNROLL for (int i = 0; i < kLanes; ++i) lanes[i] = from[i];
#endif
  const std::int32_t sign = is_signed ? 128 : 0;
  return (lanes ^ sign) - sign;
}

// Two to a lane, as unsigned 16-bit integers.
JK_INLINE Bits LoadBytePairs(const std::uint8_t* from) {
#if defined(JK_AVX512)
  return BitCast<Bits>(_mm512_cvtepu8_epi16(_mm256_loadu_si256((const __m256i*)from)));
#elif defined(JK_AVX2)
  return BitCast<Bits>(_mm256_cvtepu8_epi16(_mm_loadu_si128((const __m128i*)from)));
#elif defined(JK_NEON)
  return BitCast<Bits>(vmovl_u8(vld1_u8(from)));
#else
  Bits lanes{};
  for (int i = 0; i < kLanes; ++i) lanes[i] = from[2 * i] | from[2 * i + 1] << 16;
  return lanes;
#endif
}

// The lowest byte of each lane.
JK_INLINE void StoreBytes(std::uint8_t* to, Bits lanes, Index count) {
#if defined(JK_AVX512)
  _mm_mask_storeu_epi8(to, (1 << count) - 1, _mm512_cvtepi32_epi8(BitCast<__m512i>(lanes)));
#else
#if defined(JK_AVX2)
  const __m256i halves =
      _mm256_shuffle_epi8(BitCast<__m256i>(lanes), _mm256_set1_epi32(0x0c080400));
  const __m128i bytes =
      _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1));
#else
  typedef std::uint8_t Bytes __attribute__((vector_size(JK_LANES)));
  const Bytes bytes = __builtin_convertvector(lanes, Bytes);
#endif
  count == kLanes ? __builtin_memcpy(to, &bytes, kLanes) : __builtin_memcpy(to, &bytes, count);
#endif
}

JK_INLINE Vec RoundedTo(Type type, Vec value) {
  if (__builtin_expect(type == Type::kF32, 1)) return value;
  if (type == Type::kF16) return FromFloat16(ToFloat16(value));
  return BitCast<Vec>(RoundedBits(value) & 0xffff0000);
}

// Calls use(type), whose value is a constant.
template <class Use>
JK_INLINE void WithType(Type type, Use use) {
  if (type == Type::kF32) return use(std::integral_constant<Type, Type::kF32>());
  if (type == Type::kBF16) return use(std::integral_constant<Type, Type::kBF16>());
  use(std::integral_constant<Type, Type::kF16>());
}

// Calls use(load, the bytes of an element), where load(offset, lanes) gives weights as floats.
template <class Use>
JK_INLINE void WithWeights(const Input& w, Use use) {
  const void* const data = w.data;
  if (w.rounds && w.type == Type::kF32) {
    const auto load = [=](Index at, Index n) JK_LAMBDA {
      return RoundedTo(Type::kBF16, LoadAs<Type::kF32>(data, at, n));
    };
    return use(load, 4);
  }
  WithType(w.type, [&](auto type) JK_LAMBDA {
    constexpr Type kType = decltype(type)::value;
    use([=](Index at, Index n) JK_LAMBDA { return LoadAs<kType>(data, at, n); },
        kType == Type::kF32 ? 4 : 2);
  });
}

}  // namespace jk::JK_ISA
