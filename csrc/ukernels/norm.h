// The three passes of a normalisation over some rows. They fetch as many more rows as they go.
//
// The inner loop runs where the most coefficients stay in registers: down a vector of columns in
// kColumns, and otherwise along a row.
#pragma once

#include "ukernels/transfer.h"

namespace jk::JK_ISA {

enum class NormPass { kForward, kSums, kDx };

struct NormCoefficients {
  Vec mean, factor, offset, slope, scale, shift;
};

// For what is seldom needed, in loops of which there are many to compile.
__attribute__((noinline)) Vec LoadAny(Type type, const void* array, Index at, Index n) {
  Vec value;
  WithType(type, [&](auto own) JK_LAMBDA { value = LoadAs<decltype(own)::value>(array, at, n); });
  return value;
}

__attribute__((noinline)) void StoreAny(Type type, void* array, Index at, Vec value, Index n) {
  WithType(type, [&](auto own) JK_LAMBDA { StoreAs<decltype(own)::value>(array, at, value, n); });
}

// `type` is a constant or a variable.
template <NormPass kPass, class Function, class TypeOf>
class NormLoops {
 public:
  JK_INLINE NormLoops(const NormArgs& p, TypeOf type)
      : p_(p),
        type_(type),
        low_(Splat(p.clamp.low)),
        high_(Splat(p.clamp.high)),
        is_clamped_(IsClamped(p.clamp)),
        ahead_(p.at + p.rows * p.count) {}

  JK_INLINE void ByColumn() {
    Along(0, p_.count, [&](Index c, Index n) JK_LAMBDA {
      NormCoefficients k;
      SetStatistics(k, [&](const float* of) JK_LAMBDA { return Load(of + c); });
      SetParameters(k, [&](const float* of) JK_LAMBDA { return Load(of + c); });
      Vec sum{}, product{};
      for (Index at = p_.at + c, end = at + p_.rows * p_.count; at < end; at += p_.count) {
        Apply(k, at, n, [&](Vec dz, Vec u) JK_LAMBDA { sum += dz, product += dz * u; });
      }
      if (kPass == NormPass::kSums) AddToColumns(c, sum, product);
    });
  }

  JK_INLINE void ByRow() {
    constexpr Index kRun = 64 * kLanes;  // Summing in two levels keeps the rounding error small.
    const bool is_plane = p_.layout == NormLayout::kPlanes;
    for (Index row = 0, at = p_.at; row < p_.rows; ++row, at += p_.count) {
      const auto of_row = [&](const float* of) JK_LAMBDA { return Splat(of[row]); };
      NormCoefficients k = {};
      SetStatistics(k, of_row);
      if (is_plane) SetParameters(k, of_row);
      Vec row_sum{}, row_product{};
      for (Index first = 0; first < p_.count; first += kRun) {
        Vec sum{}, product{};
        Along(first, Min(first + kRun, p_.count), [&](Index c, Index n) JK_LAMBDA {
          if (!is_plane) SetParameters(k, [&](const float* of) JK_LAMBDA { return Load(of + c); });
          Apply(k, at + c, n, [&](Vec dz, Vec u) JK_LAMBDA {
            Vec times_u = dz * u;
            if (!is_plane) AddToColumns(c, dz, times_u), dz *= k.scale, times_u *= k.scale;
            if (n < kLanes) {
              const Bits is_real = LaneNumbers() < std::int32_t(n);
              dz = is_real ? dz : Vec{}, times_u = is_real ? times_u : Vec{};
            }
            sum += dz, product += times_u;
          });
        });
        row_sum += sum, row_product += product;
      }
      if (kPass != NormPass::kSums) continue;
      (is_plane ? p_.sums : p_.offsets)[row] = Total(row_sum) / (is_plane ? 1 : p_.count);
      (is_plane ? p_.products : p_.slopes)[row] = Total(row_product) / (is_plane ? 1 : p_.count);
    }
  }

 private:
  // Only the loops that have a constant type get a copy for whole vectors.
  template <class Use>
  JK_INLINE void Along(Index c, Index end, Use use) {
    if constexpr (!std::is_same_v<TypeOf, Type>) {
      for (; c + kLanes <= end; c += kLanes) use(c, kLanes);
    }
    for (; c < end; c += kLanes) use(c, Min(end - c, kLanes));
  }

  template <class Get>
  JK_INLINE void SetStatistics(NormCoefficients& k, Get get) const {
    k.mean = get(p_.means), k.factor = get(p_.factors);
    if (kPass == NormPass::kDx) k.offset = get(p_.offsets), k.slope = get(p_.slopes);
  }

  template <class Get>
  JK_INLINE void SetParameters(NormCoefficients& k, Get get) const {
    k.scale = p_.scale ? get(p_.scale) : Splat(1.0f), k.shift = p_.shift ? get(p_.shift) : -Vec{};
  }

  JK_INLINE void AddToColumns(Index c, Vec sum, Vec product) const {
    Store(p_.sums + c, Load(p_.sums + c) + sum);
    Store(p_.products + c, Load(p_.products + c) + product);
  }

  JK_INLINE void Fetch(const void* array) const {
    const std::uintptr_t bytes = ahead_ * (type_ == Type::kF32 ? 4 : 2);
    __builtin_prefetch(reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(array) + bytes), 0,
                       2);
  }

  JK_INLINE bool IsQuick(Type type, Index n) const {
    return kIsTuned && type_ == type && (kHasMasks || type == Type::kF32 || n == kLanes);
  }

  JK_INLINE Vec Get(const void* array, Index at, Index n) const {
    Fetch(array);
    if (IsQuick(Type::kF32, n)) return LoadAs<Type::kF32>(array, at, n);
    if (IsQuick(Type::kBF16, n)) return LoadAs<Type::kBF16>(array, at, n);
    return LoadAny(type_, array, at, n);
  }

  JK_INLINE void Put(void* array, Index at, Vec value, Index n) const {
    Fetch(array);
    if (IsQuick(Type::kF32, n)) return StoreAs<Type::kF32>(array, at, value, n);
    if (IsQuick(Type::kBF16, n)) return StoreAs<Type::kBF16>(array, at, value, n);
    StoreAny(type_, array, at, value, n);
  }

  // In kSums, it calls add(dz, u).
  template <class Add>
  JK_INLINE void Apply(const NormCoefficients& k, Index at, Index n, Add add) {
    const Vec u = (Get(p_.x, at, n) - k.mean) * k.factor;
    Vec z = RoundedTo(p_.activation.cast_before, u * k.scale + k.shift);
    if (p_.residual) z += Get(p_.residual, at, n);
    const Activated y = Function::At(z, p_.activation.alpha);
    if constexpr (kPass == NormPass::kForward) {
      Put(p_.to, at, AtMost(AtLeast(y.value, low_), high_), n);
    } else {
      Vec dz = Get(p_.dy, at, n);
      if (!std::is_same_v<Function, Identity>)
        dz = y.derivative == 0.0f ? Vec{} : dz * y.derivative;
      if (is_clamped_) dz = Inside(y.value, low_, high_, dz);
      if (p_.dz) Put(p_.dz, at, dz, n);
      if constexpr (kPass == NormPass::kSums) {
        add(dz, u);
      } else {
        Put(p_.to, at, (dz * k.scale - k.offset - u * k.slope) * k.factor, n);
      }
    }
    ahead_ += n;
  }

  const NormArgs p_;
  const TypeOf type_;
  const Vec low_, high_;
  const bool is_clamped_;
  Index ahead_;
};

template <NormPass kPass, class Function, class TypeOf>
__attribute__((noinline)) void RunNormLoops(const NormArgs& p, TypeOf type) {
  NormLoops<kPass, Function, TypeOf> loops(p, type);
  p.layout == NormLayout::kColumns ? loops.ByColumn() : loops.ByRow();
}

// An activation hides the cost of testing the type at each vector.
template <NormPass kPass, class... Functions>
JK_INLINE void RunNormPass(const NormArgs& p, List<Functions...>) {
  static constexpr void (*kFound[])(const NormArgs&, Type) = {RunNormLoops<kPass, Functions>...};
  if constexpr (kIsTuned) {
    if (!p.activation.index && p.type == Type::kF32) {
      return RunNormLoops<kPass, Identity>(p, std::integral_constant<Type, Type::kF32>());
    }
    if (!p.activation.index && p.type == Type::kBF16) {
      return RunNormLoops<kPass, Identity>(p, std::integral_constant<Type, Type::kBF16>());
    }
  }
  kFound[p.activation.index](p, p.type);
}

template <NormPass kPass>
void RunNormPass(const NormArgs& p) {
  RunNormPass<kPass>(p, Activations());
}

}  // namespace jk::JK_ISA
