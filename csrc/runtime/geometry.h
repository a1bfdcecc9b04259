// Ranges and boxes of indices, and the windows along an axis.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "runtime/arrays.h"

namespace jk {

using std::clamp, std::max, std::min;

inline Index FloorDiv(Index a, Index b) {
  return b <= 2 ? a >> (b - 1) : (a >= 0 ? a : a - b + 1) / b;
}
inline Index CeilDiv(Index a, Index b) { return FloorDiv(a + b - 1, b); }
inline Index RoundUp(Index a, Index b) { return CeilDiv(a, b) * b; }

// The size of equal parts of `total` that are at most `limit`.
inline Index EvenPart(Index total, Index limit) {
  return CeilDiv(total, CeilDiv(total, max<Index>(limit, 1)));
}

struct Range {
  Index first, end;

  Index size() const { return end - first; }
  Range Within(Range r) const {
    const Index low = clamp(first, r.first, r.end);
    return {low, clamp(end, low, r.end)};
  }
  // Part `index` of `parts` that differ by at most 1.
  Range Share(Index index, Index parts) const {
    return {first + size() * index / parts, first + size() * (index + 1) / parts};
  }
  // Part `index` of those of this size. The last takes any rest of under `least`.
  Range Part(Index index, Index size, Index least = 1) const {
    const Index from = first + index * size;
    return {from, from + size + least > end ? end : from + size};
  }
  Index Parts(Index size, Index least = 1) const {
    return max<Index>(CeilDiv(this->size() - least + 1, size), 1);
  }
};

using Box = std::array<Range, 3>;
using Sizes = std::array<Index, 3>;

inline Sizes SizesOf(const Box& b) { return {b[0].size(), b[1].size(), b[2].size()}; }
inline Index Volume(const Sizes& s) { return s[0] * s[1] * s[2]; }

// Tap k of target t reads source (t * stride + k * dilation - pad) / input_dilation, where that is
// an integer inside the source. The forward pass has no input dilation. The backward pass is the
// same convolution from dy to dx, with stride and input dilation exchanged and the taps reversed.
struct Axis {
  Index source = 1, target = 1;
  Index taps = 1, stride = 1, input_dilation = 1, dilation = 1, pad = 0;
};

inline Sizes Along(const Axis (&axes)[3], Index Axis::*field) {
  return {axes[0].*field, axes[1].*field, axes[2].*field};
}

inline bool HasWindow(const Axis& a) {
  return max({a.taps, a.stride, a.input_dilation}) > 1 || a.pad != 0 || a.source != a.target;
}

inline bool IsUnit(const Axis& a) { return !HasWindow(a) && a.source == 1; }

inline Index Extent(const Axis& a) { return (a.taps - 1) * a.dilation + 1; }

// The axis from dy back to dx, or the other way.
inline Axis Transposed(const Axis& a) {
  return {
      a.target, a.source, a.taps, a.input_dilation, a.stride, a.dilation, Extent(a) - 1 - a.pad};
}

// The pairs of a target and a tap that reads no padding.
inline double RealPairs(const Axis& given) {
  const Axis a = given.input_dilation > 1 ? Transposed(given) : given;
  double pairs = 0;
  for (Index k = 0, at = -a.pad; k < a.taps; ++k, at += a.dilation) {
    pairs += Range{CeilDiv(-at, a.stride), CeilDiv(a.source - at, a.stride)}
                 .Within({0, a.target})
                 .size();
  }
  return pairs;
}

// The sources that some targets read, including those in the padding.
inline Range Reads(const Axis& a, Range targets) {
  return {CeilDiv(targets.first * a.stride - a.pad, a.input_dilation),
          FloorDiv((targets.end - 1) * a.stride + Extent(a) - 1 - a.pad, a.input_dilation) + 1};
}

inline Range RealReads(const Axis& a, Range targets) {
  return Reads(a, targets).Within({0, a.source});
}

// Calls use(tap, source) for each tap of a target that reads a source, or its padding.
template <class Use>
void ForEachTap(const Axis& a, Index target, Use use) {
  for (Index k = 0, at = target * a.stride - a.pad; k < a.taps; ++k, at += a.dilation) {
    const Index source = FloorDiv(at, a.input_dilation);
    if (source * a.input_dilation == at) use(k, source);
  }
}

// The most sources, padding excluded, that so many adjacent targets read.
inline Index Reach(const Axis& a, Index targets) {
  return min(a.source, ((targets - 1) * a.stride + Extent(a) - 1) / a.input_dilation + 1);
}

// Partitions the sources among blocks of targets. Each goes to a block that reads it or is near it.
inline Range Owned(const Axis& a, Range targets) {
  const auto edge = [&](Index t) {
    if (t <= 0 || t >= a.target) return t <= 0 ? 0 : a.source;
    return clamp<Index>(FloorDiv(t * a.stride + Extent(a) / 2 - a.pad, a.input_dilation), 0,
                        a.source);
  };
  return {edge(targets.first), edge(targets.end)};
}

inline Box ForEachAxis(const Axis (&axes)[3], Range (*f)(const Axis&, Range), const Box& b) {
  return {f(axes[0], b[0]), f(axes[1], b[1]), f(axes[2], b[2])};
}

// Calls use(pixel of the image, pixel of the box, count) for each contiguous range of a box.
template <class Use>
void ForEachContiguous(const Box& box, const Sizes& image, Use use) {
  auto [planes, rows, count] = SizesOf(box);
  if (planes * rows * count == 0) return;
  if (count == image[2]) {
    count *= rows;
    if (rows == image[1]) count *= planes, planes = 1;
    rows = 1;
  }
  for (Index z = 0; z < planes; ++z) {
    for (Index y = 0; y < rows; ++y) {
      use(((box[0].first + z) * image[1] + box[1].first + y) * image[2] + box[2].first,
          (z * rows + y) * count, count);
    }
  }
}

// An image's targets, cut into boxes of one size.
struct Regions {
  Sizes image, size, counts;

  Regions() = default;
  Regions(const Axis (&axes)[3], const Sizes& box) : image(Along(axes, &Axis::target)), size(box) {
    for (int i = 0; i < 3; ++i) counts[i] = CeilDiv(image[i], size[i]);
  }
  Index count() const { return Volume(counts); }
  Box operator[](Index number) const {
    Box box;
    for (int i = 2; i >= 0; number /= counts[i--]) {
      box[i] = Range{0, image[i]}.Part(number % counts[i], size[i]);
    }
    return box;
  }
};

}  // namespace jk
