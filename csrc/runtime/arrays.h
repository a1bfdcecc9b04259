// The arrays of one run of an operator, and the steps that are applied as they are read or written.
//
// Plain data only. Each instruction set's microkernels include this file, and the linker would
// merge their copies of an inline function into one that not every processor can run.
#pragma once

#include <cstdint>

namespace jk {

using Index = std::int64_t;

enum class Type { kF32, kBF16, kF16, kF64, kS32, kBool, kS8, kU8, kOther };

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

class Gathered;

// An array that is read as floats. With `saved`, it is dy, and is multiplied as it is read by the
// derivative of the activation and the clamp.
struct Input {
  const void* data = nullptr;
  Type type = Type::kF32;
  const void* saved = nullptr;  // that derivative, or the forward pass's output
  bool saved_is_output = false;
  Clamp clamp;
  const Gathered* gathered = nullptr;  // in place of the data. Only a View reads it.
  Index first_pixel = 0;               // of that
  std::int32_t zero_point = 0;         // of 8-bit integers, which is taken from them
  bool rounds = false;                 // weights to bfloat16, as they are packed
};

// To 8 bits: the nearest integer to value / scale + zero_point, within the bounds.
struct Quantiser {
  float scale = 1, zero_point = 0, low = 0, high = 0;
  bool divides = false;  // or else it multiplies
};

// An array that is written as clamp(activation(value + residual)).
struct Output {
  void* data = nullptr;
  Type type = Type::kF32;
  Clamp clamp;
  Activation activation;
  const void* residual = nullptr;  // of the same shape and type
  void* derivative = nullptr;      // receives that of the activation and the clamp
  const float* embedding =
      nullptr;          // [image, channel]. Only the packed GEMM adds it, to the value.
  Quantiser quantiser;  // follows the clamp, if the type has 8 bits. The residual is then float32.
};

// z += bias, and then for each of so many pairs, z = z * scale + shift. Each row has a number for
// each channel, and may be read to the end of a vector.
struct ChannelSteps {
  const float *bias = nullptr, *scale = nullptr, *shift = nullptr;
  Index pairs = 0, pair_step = 0;
  const float* divides = nullptr;  // nonzero for each pair with z / scale + shift in its place
};

constexpr int kMaxScoreSteps = 6;

// A null pointer is an absent operand, or an unwanted result.
struct Arrays {
  Input source;         // x, or dy
  Output target;        // y or dx, or moments
  Input forward_input;  // x, in a backward pass
  Input stored_weights;
  const float* weights = nullptr;  // the same in float32, unless the kernel packs them itself
  ChannelSteps steps;
  const float* gate = nullptr;                      // multiplies the source: [batch, channels]
  const std::int32_t* segment_positions = nullptr;  // of each token of y in its packed sequence
  float *dw = nullptr, *dbias = nullptr;            // dw is of doubles if the source is
  float* sums = nullptr;                            // of a block's target over its pixels

  // A normalisation's backward pass finds the forward pass's z again, and its dw is the scale's.
  const float* moments = nullptr;  // [batch, means and variances, groups]
  Output epilogue;  // of the forward pass; its `derivative` receives the residual's gradient

  // Attention's x is the queries, its weights the keys, and its dw their gradient.
  const void* values = nullptr;
  float* dvalues = nullptr;
  const void* step_operands[kMaxScoreSteps] = {};
  float* step_gradients[kMaxScoreSteps] = {};  // of a bias, with every axis of the scores

  const Arrays* next = nullptr;  // those of the next layer, in a block
};

}  // namespace jk
