// Sizes, ranges and boxes of a problem's arrays.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "ukernels/microkernels.h"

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

inline Sizes Along(const Axis (&axes)[3], Index Axis::*field) {
  return {axes[0].*field, axes[1].*field, axes[2].*field};
}

inline Index Taps(const Problem& p) { return Volume(Along(p.axes, &Axis::taps)); }
inline Index SourcePixels(const Problem& p) { return Volume(Along(p.axes, &Axis::source)); }
inline Index TargetPixels(const Problem& p) { return Volume(Along(p.axes, &Axis::target)); }
inline Index SourceChannels(const Problem& p) { return p.groups * p.source_per_group; }
inline Index TargetChannels(const Problem& p) { return p.groups * p.target_per_group; }
inline Index Weights(const Problem& p) { return Taps(p) * p.source_per_group * TargetChannels(p); }

// Whether an array is channels-first, and would be otherwise if it were channels-last.
inline bool IsSourcePlanar(const Problem& p) {
  return p.channels_first && SourceChannels(p) > 1 && SourcePixels(p) > 1;
}
inline bool IsTargetPlanar(const Problem& p) {
  return p.channels_first && TargetChannels(p) > 1 && TargetPixels(p) > 1;
}

// The source channels that some target channels read, and the most that so many do.
inline Range ReadSources(const Problem& p, Range c) {
  return {FloorDiv(c.first, p.target_per_group) * p.source_per_group,
          CeilDiv(c.end, p.target_per_group) * p.source_per_group};
}
inline Index SourcesOf(const Problem& p, Index channels) {
  return min(CeilDiv(channels - 1, p.target_per_group) + 1, p.groups) * p.source_per_group;
}

// Partitions the source channels, and so dbias, among the target channels.
inline Range OwnedSources(const Problem& p, Range c) {
  return {FloorDiv(c.first * p.source_per_group, p.target_per_group),
          FloorDiv(c.end * p.source_per_group, p.target_per_group)};
}

inline Affine FromChannel(Affine a, Index channel) {
  if (a.count) a.scale += channel, a.shift += channel;
  return a;
}

inline Index Bytes(Type type) {
  return type == Type::kBF16 || type == Type::kF16 ? 2 : type == Type::kF64 ? 8 : 4;
}

inline bool HasBound(const Clamp& c) { return c.low == c.low || c.high == c.high; }

// A plain array can be read, or written and clamped, without a pass through scratch.
inline bool IsPlain(const Input& in) { return in.type == Type::kF32 && !in.saved; }
inline bool IsPlain(const Output& o) {
  return o.type == Type::kF32 && o.activation.does_nothing && !o.residual && !o.derivative;
}

// The problem of some images that share their weights, counted through the weight batch. It has no
// dw or dbias.
inline Problem OfImages(Problem p, Range images) {
  const Index image = images.first;
  const auto move = [](auto*& array, Index elements, Type type) {
    if (array)
      array = (std::remove_reference_t<decltype(array)>)((char*)array + elements * Bytes(type));
  };
  const Index sources = image * SourcePixels(p) * SourceChannels(p), index = image / p.batch;
  const Index targets = image * TargetPixels(p) * TargetChannels(p);
  move(p.source.data, sources, p.source.type), move(p.source.saved, sources, p.source.type);
  move(p.target.data, targets, p.target.type), move(p.target.residual, targets, p.target.type);
  move(p.target.derivative, targets, p.target.type),
      move(p.gate, image * SourceChannels(p), Type::kF32);
  move(p.stored_weights.data, index * Weights(p), p.stored_weights.type);
  move(p.bias, index * TargetChannels(p), Type::kF32);
  p.affine = FromChannel(p.affine, index * TargetChannels(p));
  p.weight_batch = 1, p.batch = images.size();
  return p;
}

inline Index Extent(const Axis& a) { return (a.taps - 1) * a.dilation + 1; }

// The axis from dy back to dx, or the other way.
inline Axis Transposed(const Axis& a) {
  return {
      a.target, a.source, a.taps, a.input_dilation, a.stride, a.dilation, Extent(a) - 1 - a.pad};
}

// Of a backward pass: the forward pass's shape, with x as its source and no other array.
inline Problem ForwardOf(const Problem& back) {
  Problem p = {back.kernel, false,       back.channels_first,   back.weight_batch,
               back.batch,  back.groups, back.target_per_group, back.source_per_group};
  for (int i = 0; i < 3; ++i) p.axes[i] = Transposed(back.axes[i]);
  p.source = back.forward_input;
  return p;
}

// With no window, an image is one row, and so is a channels-last batch with no gate.
inline Problem Flattened(Problem p) {
  const bool has_window = std::any_of(p.axes, p.axes + 3, [](const Axis& a) {
    return a.taps * a.stride * a.input_dilation > 1 || a.pad != 0 || a.source != a.target;
  });
  if (has_window) return p;
  const Index pixels =
      TargetPixels(p) * (p.channels_first || p.gate ? 1 : std::exchange(p.batch, 1));
  for (int i = 0; i < 3; ++i) p.axes[i].source = p.axes[i].target = i < 2 ? 1 : pixels;
  return p;
}

// The same with only dx to find, or with all but that.
inline Problem ForDx(Problem p) { return p.dw = p.dbias = nullptr, p.forward_input = {}, p; }
inline Problem ForDw(Problem p) { return p.target = {}, p; }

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

inline Box ForEachAxis(const Problem& p, Range (*f)(const Axis&, Range), const Box& b) {
  return {f(p.axes[0], b[0]), f(p.axes[1], b[1]), f(p.axes[2], b[2])};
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
  Regions(const Problem& p, const Sizes& box) : image(Along(p.axes, &Axis::target)), size(box) {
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
