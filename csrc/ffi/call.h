// From the description and buffers of a call to a checked Problem, and then to its kernel.
#pragma once

#include <string_view>
#include <vector>

#include "runtime/parallel.h"
#include "runtime/scratch.h"
#include "ukernels/microkernels.h"

namespace jk {

// An empty buffer stands for an operand that is absent, or a result that nobody wants.
struct Buffer {
  void* data = nullptr;
  Index count = 0;
  Type type = Type::kF32;
};

// Tap k of output o reads input o * stride + k * dilation - low.
struct AxisDescription {
  Index size, out_size, taps, stride, dilation, low;
};

// The steps that have no operand. An absent bound is NaN.
struct EpilogueDescription {
  // A name. The name of a 16-bit type before it, or after it, is a cast as in Activation.
  std::string_view activation;
  float alpha, low, high;
  bool saves_output;  // whether the backward pass gets y, and not the derivative
};

// The attributes of a custom call. They describe the forward pass, in either direction.
// Saved programs hold them, so a change of meaning needs a new version in the targets' names.
struct Description {
  // A name. "weights_first" may follow that of a packed GEMM, whose w and dw are then
  // channels-first though the other arrays are not.
  std::string_view kernel;
  std::string_view isa;
  std::string_view buffers;  // the names of the operands and then the results, with spaces between
  bool channels_first;
  bool mirrors_weights;  // as in Problem
  Index weight_batch, batch, groups, in_per_group, out_per_group;
  float epsilon;    // of a normalisation
  bool is_centred;  // or else it divides by the root mean square
  Index panel;      // the width of the panels, if the weights are prepared
  AxisDescription depth, height, width;
  EpilogueDescription epilogue;
  // Whether the call is repeated along the leading axis of its buffers. One of size 1 is shared.
  bool has_parts = false;
};

struct Call {
  Description description;
  bool backward = false;
  Buffer source, weights, segment_positions, target, bias, scale, shift, residual, moments;
  Buffer panels, gate, sums, derivative, divides;     // forward
  Buffer saved, forward_input, dw, dbias, dresidual;  // backward
};

// Puts each buffer in the field that the first call's description names. In a block, a name starts
// with its layer's number and a dot. Returns what is wrong, or null.
const char* Assign(const std::vector<Buffer>& buffers, std::size_t operands,
                   std::vector<Call>& calls);

// Returns what is wrong with the call, or null after filling in the problem, but for its weights.
const char* Check(const Call& call, Problem& problem);

// A call's small operands in float32, to which it points the problem.
class Parameters {
 public:
  Parameters(const Call& call, Problem& problem, const Microkernels& microkernels);

 private:
  const float* Widened(const Buffer& buffer, const Microkernels& microkernels, bool padded);

  std::vector<Scratch> copies_;
};

// Runs one checked layer, or throws bad_alloc.
void Run(const Problem& problem, const Microkernels& microkernels, const Pool& pool);

}  // namespace jk
