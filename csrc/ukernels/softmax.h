// The steps of attention on one row of scores, which may be read and written to the end of a
// vector.
#pragma once

#include "ukernels/transfer.h"

namespace jk::JK_ISA {

// Shifted by the largest score, as `jax.nn.softmax` is. So a NaN or an infinite one spoils its row.
JK_INLINE void Softmax(float* row, Index count) {
  constexpr Index kBatch = 32;  // vectors that are summed on their own, to keep the error small
  const Index end = (count + kLanes - 1) / kLanes * kLanes;
  for (Index c = count; c < end; ++c) row[c] = -__builtin_inff();
  Vec even = Load(row), odd = Load(row + end - kLanes);
  for (Index c = 0; c + kLanes < end; c += 2 * kLanes) {
    even = AtLeast(even, Load(row + c)), odd = AtLeast(odd, Load(row + c + kLanes));
  }
  even = AtLeast(even, odd);
  float most = even[0];
  JK_UNROLL for (int i = 1; i < kLanes; ++i) most = even[i] > most ? even[i] : most;

  Vec total{};
  for (Index first = 0; first < end; first += kBatch * kLanes) {
    Vec sum{};
    for (Index c = first, last = Min(first + kBatch * kLanes, end); c < last; c += kLanes) {
      const Vec below = most - Load(row + c), power = below > 87.0f ? Vec{} : ExpOfMinus(below);
      Store(row + c, power), sum += power;
    }
    total += sum;
  }
  const float share = 1 / Total(total);
  for (Index c = 0; c < end; c += kLanes) Store(row + c, Load(row + c) * share);
}

void ScoreStepOf(const ScoreStep& step, const void* operand, float* row, Index count) {
  const Vec number = Splat(step.number);
  const auto update = [&](auto with) JK_LAMBDA {
    ForEachVector(count,
                  [&](Index c, Index n) JK_LAMBDA { Store(row + c, with(Load(row + c), c, n)); });
  };
  switch (step.kind) {
    case ScoreStep::kScale:
      return update([&](Vec s, Index, Index) JK_LAMBDA { return s * number; });
    case ScoreStep::kDivisor:
      return update([&](Vec s, Index, Index) JK_LAMBDA { return s / number; });
    case ScoreStep::kBias:
      return update([&](Vec s, Index c, Index n)
                        JK_LAMBDA { return s + LoadAs<Type::kF32>(operand, c, n); });
    case ScoreStep::kMask:
      return update([&](Vec s, Index c, Index n) JK_LAMBDA {
        return LoadBytes(static_cast<const std::uint8_t*>(operand) + c, n, false) != 0 ? s : number;
      });
    case ScoreStep::kSoftmax:
      return Softmax(row, count);
    case ScoreStep::kCast:
      return update([](Vec s, Index, Index) JK_LAMBDA { return RoundedTo(Type::kBF16, s); });
  }
}

void SoftmaxGradient(const float* weights, float* row, Index count) {
  constexpr Index kBatch = 256;
  Vec total{};
  for (Index first = 0; first < count; first += kBatch) {
    Vec sum{};
    ForEachVector(Min(kBatch, count - first), [&](Index c, Index n) JK_LAMBDA {
      sum += LoadLanes<Vec>(weights + first + c, n) * LoadLanes<Vec>(row + first + c, n);
    });
    total += sum;
  }
  const float mean = Total(total);
  for (Index c = 0; c < count; c += kLanes)
    Store(row + c, Load(weights + c) * (Load(row + c) - mean));
}

}  // namespace jk::JK_ISA
