// One pass of a convolution, checked and with its buffers.
//
// Plain data only. Each instruction set's microkernels include this file, and the linker would
// merge their copies of an inline function into one that not every processor can run.
#pragma once

#include <cstdint>

namespace jk {

using Index = std::int64_t;

enum class Type { kF32, kBF16, kF16, kF64, kS32, kOther };
enum class Kernel {
  kDwconvNhwc,
  kDwconvNchw,
  kDwconvNchwFlat,
  kFir,
  kFft,
  kGemm,
  kIgemm,
  kWinograd,
  kMaxPool,
  kSumPool,
  kMoments,
  kNorm
};

// An absent bound is NaN, for which every comparison is false.
struct Clamp {
  float low = __builtin_nanf(""), high = __builtin_nanf("");
};

struct Activation {
  int index = 0;  // in Microkernels::activations; 0 is the identity
  float alpha = 0;
  // The types that values are rounded to: before the residual, and in a block after the clamp.
  Type cast_before = Type::kF32, cast_after = Type::kF32;
  bool does_nothing = true;
};

// An array that is read as floats. With `saved`, it is dy, and is multiplied as it is read by the
// derivative of the activation and the clamp.
struct Input {
  const void* data = nullptr;
  Type type = Type::kF32;
  const void* saved = nullptr;  // that derivative, or the forward pass's output
  bool saved_is_output = false;
  Clamp clamp;
};

// An array that is written as clamp(activation(value + residual)).
struct Output {
  void* data = nullptr;
  Type type = Type::kF32;
  Clamp clamp;
  Activation activation;
  const void* residual = nullptr;  // of the same shape and type
  void* derivative = nullptr;      // receives that of the activation and the clamp
};

// `count` times over, z = z * scale + shift. Each pair has a number for each channel, and the next
// pair is `step` floats on.
struct Affine {
  const float *scale = nullptr, *shift = nullptr;
  Index count = 0, step = 0;
  const float* divides = nullptr;  // nonzero for each pair with z / scale + shift in its place
};

// Tap k of target t reads source (t * stride + k * dilation - pad) / input_dilation, where that is
// an integer inside the source. The forward pass has no input dilation. The backward pass is the
// same convolution from dy to dx, with stride and input dilation exchanged and the taps reversed.
struct Axis {
  Index source, target;
  Index taps, stride, input_dilation, dilation, pad;
};

// target = Output(Affine(conv(source, weights) + bias)), where the bias is added to the whole sum.
//
// Every array leads with the weight batch. Activations are then [batch, pixels, channels] and
// weights [taps, inputs per group, channels], or channels-first [batch, channels, pixels] and
// [channels, inputs per group, taps]. The weights' channels are the target's for the dwconv
// kernels, and y's for the GEMM. A null pointer is an absent operand or an unwanted result.
struct Problem {
  Kernel kernel;
  bool backward, channels_first;
  Index weight_batch, batch, groups;
  Index source_per_group, target_per_group;  // channels
  Axis axes[3];                              // depth, height and width

  Input source;         // x, or dy
  Output target;        // y, or dx
  Input forward_input;  // x, when dw is wanted
  Input stored_weights;
  bool mirrors_weights;         // whether those are the forward pass's, for a packed GEMM's dx
  bool planar_weights;          // whether they and dw are channels-first
  bool is_prepared;             // whether those are float32 panels, [panel, taps, inputs, channels]
  const float *weights, *bias;  // in float32; the weights only for a kernel that does not pack them
  const float* gate;            // multiplies the source: [batch, channels]
  Affine affine;
  const std::int32_t* segment_positions;  // of each token of y in its packed sequence
  float *dw, *dbias;                      // dw is of doubles if the source is

  // A normalisation's backward pass finds the forward pass's z again, and its dw is the scale's.
  float epsilon;
  bool is_centred;
  float* moments;   // [batch, means and variances, groups]
  Output epilogue;  // of the forward pass; its `derivative` receives the residual's gradient
};

// Layers of which each reads the one before. Only the first has a source, and only the last a
// target. They are channels-last and have no weight batch.
struct Block {
  const Problem *expand = nullptr, *depthwise = nullptr, *project = nullptr;
  float* sums = nullptr;  // of the target over its pixels, if there is no projection
};

}  // namespace jk
