// An x that is never stored: steps(some parts, joined along the channels), channels-last.
//
// A kernel reads a block of it at a time, into scratch that stays in cache.
#pragma once

#include <vector>

#include "runtime/scratch.h"

namespace jk {

// Some of x's channels, which lie in an array of their own.
struct Part {
  Range channels;
  Index image_floats, first, channel_step;  // in that array
  // If its pixels are not x's own: for each axis, what each of x's adds to an element's place.
  std::vector<Index> offsets[3];
};

struct Gather {
  Sizes sizes;
  Index batch;  // the images that share the steps' operands
  std::vector<Part> parts;

  Index channels() const { return parts.back().channels.end; }
};

// The same with the arrays of one run.
class Gathered {
 public:
  const Gather* plan = nullptr;
  Type type;
  std::vector<const void*> arrays;
  ChannelSteps steps;
  Activation activation;
  Clamp clamp;

  // As View::Read.
  void Read(const Microkernels&, Range pixels, Range channels, float* to, Index pitch) const;

 private:
  void ReadPart(const Microkernels&, std::size_t index, Range pixels, Range channels,
                GatherArgs) const;
};

}  // namespace jk
