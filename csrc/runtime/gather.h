// An x that is never stored: steps(some parts, joined along the channels), channels-last.
//
// A kernel reads the parts where they lie, or a block of x at a time into scratch that stays in
// cache.
#pragma once

#include <vector>

#include "runtime/scratch.h"

namespace jk {

// Some of x's channels, which lie in an array of their own.
struct Part {
  Range channels;
  Index image_floats, first, channel_step;  // in that array
  // Its pixels are x's own, and so far apart. Or else that is 0, and for each axis there is a table
  // of what each of x's pixels adds to an element's place.
  Index pixel_step = 0;
  std::vector<Index> offsets[3];
};

struct Gather {
  Sizes sizes;
  Index batch;  // the images that share the steps' operands
  std::vector<Part> parts;

  Index channels() const { return parts.back().channels.end; }
  bool moves_pixels() const {
    return std::any_of(parts.begin(), parts.end(), [](const Part& own) { return !own.pixel_step; });
  }
};

// Where the pixels of a row lie: so far apart, or as a table says.
struct PixelRow {
  const float* first;
  Index step;
  const Index* offsets = nullptr;

  const float* operator[](Index x) const { return first + (offsets ? offsets[x] : x * step); }

  void List(Index x, Index stride, Index count, const float** to) const {
    Index i = 0;
    if (!offsets) {
      typedef std::uintptr_t Pair __attribute__((vector_size(2 * sizeof(void*))));
      const std::uintptr_t bytes = stride * step * sizeof(float);
      Pair pair = Pair{0, bytes} + reinterpret_cast<std::uintptr_t>((*this)[x]);
      for (; i + 2 <= count; i += 2, pair += 2 * bytes) std::memcpy(to + i, &pair, sizeof pair);
    }
    for (; i < count; ++i) to[i] = (*this)[x + i * stride];
  }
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

  // Of a channel, in float32 parts. The row is the one that starts at this pixel.
  PixelRow RowAt(Index pixel, Index channel) const;
  // As View::Read.
  void Read(const Microkernels&, Range pixels, Range channels, float* to, Index pitch) const;

 private:
  void ReadPart(const Microkernels&, std::size_t index, Range pixels, Range channels,
                GatherArgs) const;
};

}  // namespace jk
