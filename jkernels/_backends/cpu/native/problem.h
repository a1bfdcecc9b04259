// What a call asks for, and how its work is cut up.
//
// Plain data only: every instruction set's build includes this file, and the linker would merge
// their copies of an inline function into one that not every processor can run.
#pragma once

#include <cstdint>

namespace jk {

using Index = std::int64_t;

constexpr int kMaxTaps = 7;
constexpr int kMaxStride = 2;
constexpr int kLineFloats = 16;  // in one cache line

// Tap k of target t reads source (t * stride + k - pad) / spread, where that is whole and inside
// the source. The forward pass has spread 1. The backward pass is the same stencil from dy to dx,
// with stride and spread exchanged and the taps reversed.
struct Axis {
  Index source, target;
  Index taps, stride, spread, pad;
};

enum class Curve { kNone, kSilu, kGelu, kHardSwish };

// A curve, then bounds. An absent bound is NaN, which no comparison triggers.
struct Epilogue {
  Curve curve;
  float low, high;
};

// Activations are [sets, batch, rows, columns, channels], and weights [sets, taps, channels].
// A null pointer is an operand that is absent, or a result that nobody wants.
struct Problem {
  Index sets, batch, channels;
  Axis down, across;
  bool backward;
  const float* source;  // x, or dy
  const float* weights;
  float* target;  // y, or dx

  // Forward only.
  const float* bias;
  Epilogue epilogue;  // the backward pass reads its bounds
  float* slope;       // receives the epilogue's derivative

  // Backward only.
  const float* gate;  // the forward pass's slope, or its output
  bool gate_is_output;
  const float* partner;  // x, when dw is wanted
  float* dw;
  float* dbias;
};

// A block is `rows` by `columns` targets by `vectors` channel vectors. A task owns one group of
// channels in one run of blocks.
struct Blocking {
  Index rows, columns, vectors, group_vectors;
  bool staged;    // whether a block's source is first gathered into scratch
  bool prefetch;  // only for blocks that span all channels
};

// None of this depends on the number of threads, so neither does the order of any sum.
struct Plan : Blocking {
  Index bands, strips;  // blocks down and across one image
  Index groups, runs;
  Index useful_threads;
  Index stage_floats, scratch_floats;
  Index partial_floats;  // one task's sums for dw and dbias
};

// The kernels, compiled for one instruction set. They need `lanes` channels or more.
struct Build {
  const char* name;
  Index lanes, tile;
  void (*run_task)(const Problem&, const Plan&, Index task, float* scratch, float* partials);
  void (*sum_partials)(const Problem&, const Plan&, Index set_and_group, float* partials);
};

}  // namespace jk
