// The kernels' planners, and the descriptors of the ops that are not convolutions.
//
// No size is zero. A planner refuses what its kernel cannot run.
#pragma once

#include <vector>

#include "runtime/convolution.h"

namespace jk {

// The maximum or the sum of each window, channels-last.
struct Pooling {
  bool is_max, backward;
  Index images, channels;
  Axis axes[3];  // of the forward pass
};

// x is [weight batch, batch, pixels, channels], and if it has a width, [..., channels, width].
struct Normalisation {
  bool backward, is_centred;  // or else it divides by the root mean square
  bool has_moments;           // or else it finds those of each image, which is one pixel
  Index weight_batch, batch, pixels, groups, per_group, width;
  float epsilon;
  int arrays;  // like x, that it reads or writes
};

// A sparse matrix from the pixels along one axis of x to those of y.
struct Sampling {
  Index source = 1, target = 1;
  std::vector<Index> starts = {0, 1};  // of each target's taps, and then their end
  std::vector<Tap> taps = {{0, 1}};
  bool is_dense = false;  // whether its zeros, too, multiply a number that is not finite
};

// x times a matrix along each axis, channels-last.
struct Resampling {
  Index images, channels;
  Sampling axes[3];
};

// Each array is [weight batch, batch, its length, heads, its width]. The keys' and the values'
// gradients are float32.
struct Attention {
  bool backward;
  Index weight_batch, batch, heads, queries, keys, width, value_width;
  std::vector<ScoreStep> steps;  // One is the softmax, and only masks come after it.
  Type type = Type::kF32;
  const DotKernel* dot = nullptr;  // for the products whose factors are both bfloat16
};

using Planner = Plan (*)(const Convolution&, const Machine&);

template <class Kind>
Plan Make(const Convolution& p, const Machine& machine) {
  return std::make_unique<Kind>(p, machine);
}

Plan PlanDwconvNhwc(const Convolution&, const Machine&);
Plan PlanDwconvNchw(const Convolution&, const Machine&);
Plan PlanFir(const Convolution&, const Machine&);
Plan PlanFft(const Convolution&, const Machine&);
Plan PlanIgemm(const Convolution&, const Machine&);
Plan PlanWinograd(const Convolution&, const Machine&);
Plan PlanPool(const Pooling&, const Machine&);
Plan PlanResample(const Resampling&, const Machine&);
Plan PlanMoments(const Normalisation&, const Machine&);
Plan PlanNorm(const Normalisation&, const Machine&);
Plan PlanAttention(const Attention&, const Machine&);
// Each layer reads the one before. Only the first has a source, and only the last a target.
Plan PlanBlock(const std::vector<Convolution>&, bool finds_sums, const Machine&);

// The parts of those.
Plan PlanWgrad(const Convolution&, const Machine&);
Plan PlanWinogradWgrad(const Convolution&, const Machine&);
Plan PlanPoolBackward(const Pooling&, const Machine&);
// A pass of the packed GEMM: one operator for dw and dbias, and one for the target.
Plan PlanPacked(const Convolution&, const Machine&, Planner dw, Planner target);
// For a kernel whose vectors lie along the pixels. `is_as_w` says how its dw is ordered.
Plan PlanRepaired(const Convolution&, const Machine&, Planner kernel, bool is_as_w);

}  // namespace jk
