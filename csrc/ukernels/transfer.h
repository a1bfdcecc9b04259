// Moves rows between arrays and scratch, converting types and applying the epilogue.
#pragma once

#include "ukernels/quantiser.h"
#include "ukernels/rows.h"

namespace jk::JK_ISA {

JK_INLINE bool IsClamped(const Clamp& c) { return c.low == c.low || c.high == c.high; }

// Whether a tile can clamp its sums and store them straight from its registers.
JK_INLINE bool IsPlain(const Output& o) {
  return o.type == Type::kF32 && o.activation.does_nothing && !o.residual && !o.derivative;
}

__attribute__((noinline)) void ReadBytes(const Input& from, const Rows& r, float* to, Index pitch) {
  const std::uint8_t* const data = static_cast<const std::uint8_t*>(from.data);
  const bool is_signed = from.type == Type::kS8;
  const std::int32_t zero = from.zero_point;
  ForEachVector(r, pitch, [&](Index at, Index own, Index n) JK_LAMBDA {
    Store(to + own, __builtin_convertvector(LoadBytes(data + at, n, is_signed) - zero, Vec));
  });
}

void Read(const Input& from, const Rows& r, float* to, Index pitch) {
  if (from.type == Type::kS8 || from.type == Type::kU8) return ReadBytes(from, r, to, pitch);
  WithLoader(from, [&](auto load) JK_LAMBDA {
    ForEachVector(r, pitch,
                  [&](Index at, Index own, Index n) JK_LAMBDA { Store(to + own, load(at, n)); });
  });
}

void ReadScaled(const Input& from, const Rows& r, const float* factors, float* to, Index pitch) {
  WithType(from.type, [&](auto type) JK_LAMBDA {
    for (Index row = 0, at = r.at; row < r.rows; ++row, at += r.step, to += pitch) {
      ForEachVector(r.count, [&](Index c, Index n) JK_LAMBDA {
        Store(to + c,
              LoadAs<decltype(type)::value>(from.data, at + c, n) * LoadLanes<Vec>(factors + c, n));
      });
    }
  });
}

void SumColumns(const Input& from, const Rows& r, float* to) {
  constexpr Index kRows = 16;  // few enough for their cache lines to last from vector to vector
  WithLoader(from, [&](auto load) JK_LAMBDA {
    for (Index first = 0; first < r.rows; first += kRows) {
      const Index end = Min(first + kRows, r.rows);
      ForEachVector(r.count, [&](Index c, Index n) JK_LAMBDA {
        Vec sum{};
        for (Index row = first; row < end; ++row) sum += load(r.at + row * r.step + c, n);
        Store(to + c, Load(to + c) + sum);
      });
    }
  });
}

void SumRows(const Input& from, const Rows& r, float* to) {
  WithLoader(from, [&](auto load) JK_LAMBDA {
    for (Index row = 0, at = r.at; row < r.rows; ++row, at += r.step) {
      Vec sum{};
      ForEachVector(r.count, [&](Index c, Index n) JK_LAMBDA { sum += load(at + c, n); });
      to[row] += Total(sum);
    }
  });
}

// Calls put(offset in the array, value, lanes) with the activation of each get(offset in the array,
// offset in scratch, lanes). These are three loops, as a processor cannot overlap the steps of one
// so long.
template <class Function, class Get, class Put>
JK_INLINE void ForEachActivated(const Rows& r, Index pitch, float alpha, Get get, Put put) {
  if constexpr (std::is_same_v<Function, Identity>) {
    ForEachVector(r, pitch,
                  [&](Index at, Index own, Index n) JK_LAMBDA { put(at, get(at, own, n), n); });
  } else {
    constexpr std::uint32_t kHeld = 64;
    Vec held[kHeld];
    for (Index c = 0; c < r.count; c += kHeld * kLanes) {
      const std::uint32_t count = Min(r.count - c, kHeld * kLanes);
      const Index rows = kHeld / ((count + std::uint32_t(kLanes) - 1) / std::uint32_t(kLanes));
      for (Index row = 0; row < r.rows; row += rows) {
        const Rows piece = {r.at + row * r.step + c, Min(rows, r.rows - row), count, r.step};
        Vec *next = held, *end = held;
        ForEachVector(piece, pitch, [&](Index at, Index own, Index n) JK_LAMBDA {
          *end++ = get(at, row * pitch + c + own, n);
        });
        for (Vec* z = held; z < end; ++z) *z = Function::At(*z, alpha).value;
        ForEachVector(piece, pitch,
                      [&](Index at, Index, Index n) JK_LAMBDA { put(at, *next++, n); });
      }
    }
  }
}

template <Type kType, class Function>
void WriteAs(const float* from, Index pitch, const Output& out, const Rows& r) {
  const Vec low = Splat(out.clamp.low), high = Splat(out.clamp.high);
  const bool clamped = IsClamped(out.clamp);
  const float alpha = out.activation.alpha;
  const Type cast_before = out.activation.cast_before, cast_after = out.activation.cast_after;
  const void* const residual = out.residual;
  void *const values = out.data, *const derivatives = out.derivative;
  // An activation alone is the usual case, and a quarter faster without the tests for the rest.
  const bool has_cast = cast_before != Type::kF32 || cast_after != Type::kF32;
  if (kIsTuned && kType == Type::kF32 && !(has_cast || residual || clamped || derivatives)) {
    return ForEachVector(r, pitch, [&](Index at, Index own, Index n) JK_LAMBDA {
      StoreAs<kType>(values, at, Function::At(Load(from + own), alpha).value, n);
    });
  }
  // So is a result in bfloat16, or one that is rounded to that between the layers of a block.
  const bool is_narrow = kType == Type::kBF16 || (kType == Type::kF32 && cast_after == Type::kBF16);
  if (kIsTuned && is_narrow && cast_before != Type::kF16 && !(residual || derivatives)) {
    const auto get = [&](Index, Index own, Index) JK_LAMBDA {
      const Vec z = Load(from + own);
      return cast_before == Type::kBF16 ? RoundedTo(Type::kBF16, z) : z;
    };
    return ForEachActivated<Function>(
        r, pitch, alpha, get, [&](Index at, Vec y, Index n) JK_LAMBDA {
          y = AtMost(AtLeast(y, low), high);
          StoreAs<kType>(values, at, kType == Type::kF32 ? RoundedTo(Type::kBF16, y) : y, n);
        });
  }
  ForEachVector(r, pitch, [&](Index at, Index own, Index n) JK_LAMBDA {
    Vec z = RoundedTo(cast_before, Load(from + own));
    if (residual) z += LoadAs<kType>(residual, at, n);
    const Activated y = Function::At(z, alpha);
    const Vec value = clamped ? AtMost(AtLeast(y.value, low), high) : y.value;
    StoreAs<kType>(values, at, kType == Type::kF32 ? RoundedTo(cast_after, value) : value, n);
    if (!derivatives) return;
    StoreAs<kType>(derivatives, at,
                   clamped ? Inside(y.value, low, high, y.derivative) : y.derivative, n);
  });
}

template <Type kType, class... Functions>
JK_INLINE auto FindWriter(int activation, List<Functions...>) {
  static constexpr decltype(&WriteAs<kType, Identity>) kWriters[] = {WriteAs<kType, Functions>...};
  return kWriters[activation];
}

template <class Function>
void Quantise(const float* from, Index pitch, const Output& out, const Rows& r) {
  const Vec low = Splat(out.clamp.low), high = Splat(out.clamp.high);
  const Quantiser q = out.quantiser;
  const float alpha = out.activation.alpha;
  const void* const residual = out.residual;
  std::uint8_t* const to = static_cast<std::uint8_t*>(out.data);
  const auto get = [&](Index at, Index own, Index n) JK_LAMBDA {
    return residual ? Load(from + own) + LoadAs<Type::kF32>(residual, at, n) : Load(from + own);
  };
  ForEachActivated<Function>(r, pitch, alpha, get, [&](Index at, Vec y, Index n) JK_LAMBDA {
    StoreBytes(to + at, Quantised(q, AtMost(AtLeast(y, low), high)), n);
  });
}

// Into int32, the floats are whole numbers already.
template <class... Functions>
__attribute__((noinline)) void WriteIntegers(const float* from, Index pitch, const Output& out,
                                             const Rows& r, List<Functions...>) {
  static constexpr decltype(&Quantise<Identity>) kWriters[] = {Quantise<Functions>...};
  if (out.type != Type::kS32) return kWriters[out.activation.index](from, pitch, out, r);
  ForEachVector(r, pitch, [&](Index at, Index own, Index n) JK_LAMBDA {
    StoreAs<Type::kF32>(out.data, at, BitCast<Vec>(__builtin_convertvector(Load(from + own), Bits)),
                        n);
  });
}

void Write(const float* from, Index pitch, const Output& to, const Rows& r) {
  if (to.type > Type::kF16) return WriteIntegers(from, pitch, to, r, Activations());
  WithType(to.type, [&](auto type) JK_LAMBDA {
    FindWriter<decltype(type)::value>(to.activation.index, Activations())(from, pitch, to, r);
  });
}

void Add(const float* from, Index pitch, float* to, const Rows& r) {
  ForEachVector(r, pitch, [&](Index at, Index own, Index n) JK_LAMBDA {
    StoreLanes(to + at, LoadLanes<Vec>(to + at, n) + LoadLanes<Vec>(from + own, n), n);
  });
}

}  // namespace jk::JK_ISA
