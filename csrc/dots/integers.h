// Makes an entry of the table of dot products from an instruction for integers.
//
// A Dot has Add(sum, a, b), as in ukernels/tile.h; OnThisProcessor(); and `A` and `B`: the integers
// that its operands' lanes hold. An x of the other sign is moved by 128 to fit a byte.
// In wider integers, it is moved by its zero point.
#pragma once

#include "ukernels/tile.h"

namespace jk::JK_ISA {

template <class Dot>
constexpr Index kDepthOf = 4 / sizeof(typename Dot::A);

// What any entry's instruction does.
template <class Dot>
JK_INLINE void AddInPortableCode(Vec& sum, Vec a, Vec b) {
  constexpr int kBits = 32 / kDepthOf<Dot>;
  const auto integer = [](Vec lanes, int shift, bool is_signed) JK_LAMBDA {
    const Words top = BitCast<Words>(lanes) << shift;
    return is_signed ? BitCast<Bits>(top) >> (32 - kBits) : BitCast<Bits>(top >> (32 - kBits));
  };
  JK_UNROLL for (int shift = 0; shift < 32; shift += kBits) {
    sum = AddIntegers(sum, BitCast<Vec>(integer(a, shift, std::is_signed_v<typename Dot::A>) *
                                        integer(b, shift, true)));
  }
}

// As many bytes as fill a vector of a.
template <class Dot>
JK_INLINE Vec FromBytes(const std::uint8_t* from, bool is_signed, std::int16_t zero_point) {
  using A = typename Dot::A;
  if constexpr (sizeof(A) == 1) {
    const std::int32_t flips = is_signed == std::is_signed_v<A> ? 0 : 0x80808080;
    return BitCast<Vec>(LoadBits(reinterpret_cast<const std::int32_t*>(from)) ^ flips);
  } else {
    typedef std::int16_t Shorts __attribute__((vector_size(4 * JK_LANES)));
    const std::int16_t sign = is_signed ? 128 : 0;
    return BitCast<Vec>((BitCast<Shorts>(LoadBytePairs(from)) ^ sign) -
                        std::int16_t(sign + zero_point));
  }
}

template <class Dot>
void PackInputs(const Input& x, const Rows& r, float* to, Index pitch) {
  constexpr Index kDepth = kDepthOf<Dot>, kBytes = kDepth * kLanes;
  const bool is_signed = x.type == Type::kS8;
  const std::int16_t zero_point = x.zero_point;
  const Index count = r.count, step = r.step;
  const std::uint8_t* from = static_cast<const std::uint8_t*>(x.data) + r.at;
  const std::uint8_t* const end = from + (r.rows - 1) * step + count;
  for (Index row = r.rows; row > 0; --row, from += step, to += pitch) {
    for (Index c = 0; c < count; c += kBytes) {
      std::uint8_t last[kBytes];
      const bool is_whole = from + c + kBytes <= end;
      if (!is_whole)
        __builtin_memset(last, 0, kBytes), __builtin_memcpy(last, from + c, end - from - c);
      Store(to + c / kDepth, FromBytes<Dot>(is_whole ? from + c : last, is_signed, zero_point));
    }
  }
}

template <class Dot>
void PackWeights(const Input& w, const Rows& r, float* panels, Index panel_step) {
  constexpr Index kDepth = kDepthOf<Dot>, kBits = 32 / kDepth;
  const bool is_signed = w.type == Type::kS8;
  const Index step = r.step, count = r.count;
  const std::uint8_t* from = static_cast<const std::uint8_t*>(w.data) + r.at;
  for (Index left = r.rows; left > 0; left -= kDepth, from += kDepth * step, panels += kPanel) {
    for (Index c = 0; c < count; c += kLanes) {
      Words lanes{};
      ForEachUnder<kDepth>(left, [&](int i) JK_LAMBDA {
        __builtin_prefetch(
            reinterpret_cast<void*>(std::uintptr_t(from) + (i + 8 * kDepth) * step + c));
        const Bits own = LoadBytes(from + i * step + c, Min(count - c, kLanes), is_signed);
        lanes |= (BitCast<Words>(own) & ((1 << kBits) - 1)) << (i * kBits);
      });
      Store(panels + c / kPanel * panel_step + c % kPanel, BitCast<Vec>(lanes));
    }
  }
}

template <class Dot>
constexpr DotKernel EntryOf(const char* name, void (*igemm)(const IgemmArgs&) = Igemm<Dot>,
                            Index speed = 1, const WinogradKernels* winograd = nullptr) {
  using A = typename Dot::A;
  constexpr Type kInputs = sizeof(A) > 1         ? Type::kOther
                           : std::is_signed_v<A> ? Type::kS8
                                                 : Type::kU8;
  return {name,
          kDepthOf<Dot>,
          kInputs,
          sizeof(typename Dot::B) > 1,
          Dot::OnThisProcessor,
          speed,
          PackInputs<Dot>,
          PackWeights<Dot>,
          igemm,
          winograd};
}

}  // namespace jk::JK_ISA
