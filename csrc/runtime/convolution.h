// The descriptor of one pass of a convolution, and the same with the arrays of one run.
#pragma once

#include "runtime/operator.h"
#include "runtime/view.h"

namespace jk {

// target = Output(ChannelSteps(conv(source, weights))).
//
// Every array leads with the weight batch. Activations are then [batch, pixels, channels] and
// weights [taps, inputs per group, channels], or channels-first [batch, channels, pixels] and
// [channels, inputs per group, taps]. The weights' channels are the target's for the dwconv
// kernels, and y's for the others.
struct Convolution {
  bool backward = false, channels_first = false;
  Index weight_batch = 1, batch = 1, groups = 1;
  Index source_per_group = 1, target_per_group = 1;  // channels
  Axis axes[3];                                      // depth, height and width

  bool mirrors_weights = false;  // whether they are the forward pass's, for a packed GEMM's dx
  bool planar_weights = false;   // whether they and dw are channels-first
  bool is_prepared = false;  // whether they are panels of lanes, [panel, taps, inputs, channels]
  Index chunk_depth = 0;     // if given, the packed GEMM sums so many inputs at once

  bool finds_target = true, finds_dw = false, finds_dbias = false;
  Type source_type = Type::kF32, forward_input_type = Type::kF32;
  bool has_saved = false, has_gate = false, has_residual = false, finds_derivative = false;
  // If x is gathered. The parts are read where they lie if they have a unit, which is the channels
  // of a segment, and otherwise through scratch.
  bool gathers_x = false, moves_pixels = false;
  Index part_unit = 0;
  // The instruction that multiplies, if it is not float32's. See InLanes.
  const DotKernel* dot = nullptr;
  Index stored_per_group = 0;
  bool converts_sums = false;  // to floats
  Index image_pixels = 0;      // of y, where the images have been made one
};

// It holds no result that the descriptor does not ask for.
struct Problem : Convolution, Arrays {
  Problem(const Convolution& c, const Arrays& arrays) : Convolution(c), Arrays(arrays) {
    if (!finds_target) target = {};
    if (!finds_dw) dw = nullptr, forward_input = {};
    if (!finds_dbias) dbias = nullptr;
    if (dot && target.type == Type::kS32) target.type = Type::kF32;  // The sums' bits are copied.
  }
};

inline Index Taps(const Convolution& p) { return Volume(Along(p.axes, &Axis::taps)); }
inline Index SourcePixels(const Convolution& p) { return Volume(Along(p.axes, &Axis::source)); }
inline Index TargetPixels(const Convolution& p) { return Volume(Along(p.axes, &Axis::target)); }
inline Index SourceChannels(const Convolution& p) { return p.groups * p.source_per_group; }
inline Index TargetChannels(const Convolution& p) { return p.groups * p.target_per_group; }
inline Index Weights(const Convolution& p) {
  return Taps(p) * p.source_per_group * TargetChannels(p);
}

inline bool HasIntegers(const Convolution& p) { return p.dot && p.dot->inputs != Type::kBF16; }

// The source's channels in a group, as x and w store them; and how many of those a lane holds.
inline Index StoredInputs(const Convolution& p) {
  return p.stored_per_group ? p.stored_per_group : p.source_per_group;
}
inline Index PerLane(const Convolution& p) { return p.dot ? p.dot->kr : 1; }

// The packed GEMM counts the source's channels in lanes. Only plain weights are padded to fill
// those, so the others' floats are then widened.
inline Convolution InLanes(Convolution p) {
  p.stored_per_group = StoredInputs(p);
  if ((p.planar_weights || p.mirrors_weights) && p.stored_per_group % PerLane(p)) p.dot = nullptr;
  p.source_per_group = CeilDiv(p.stored_per_group, PerLane(p));
  return p;
}

inline bool HasWindow(const Convolution& p) {
  return HasWindow(p.axes[0]) || HasWindow(p.axes[1]) || HasWindow(p.axes[2]);
}
inline bool IsSequence(const Convolution& p) { return IsUnit(p.axes[0]) && IsUnit(p.axes[1]); }
inline bool HasPlainSource(const Convolution& p) {
  const bool is_in_lanes =
      p.source_type == (p.dot ? p.dot->inputs : Type::kF32) && StoredInputs(p) % PerLane(p) == 0;
  return is_in_lanes && !p.has_saved && (!p.gathers_x || p.backward || p.part_unit);
}
inline bool ReadsParts(const Convolution& p) { return p.part_unit && !p.backward; }
// The channels of a group that lie together.
inline Index SourceUnit(const Convolution& p) {
  return ReadsParts(p) ? p.part_unit : p.source_per_group;
}

inline View SourceView(const Convolution& p) {
  return {SourcePixels(p), p.groups * StoredInputs(p), p.channels_first};
}
inline View TargetView(const Convolution& p) {
  return {TargetPixels(p), TargetChannels(p), p.channels_first};
}

// The source channels that some target channels read, and the most that so many do.
inline Range ReadSources(const Convolution& p, Range c) {
  return {FloorDiv(c.first, p.target_per_group) * p.source_per_group,
          CeilDiv(c.end, p.target_per_group) * p.source_per_group};
}
inline Index SourcesOf(const Convolution& p, Index channels) {
  return min(CeilDiv(channels - 1, p.target_per_group) + 1, p.groups) * p.source_per_group;
}

// Partitions the source channels, and so dbias, among the target channels.
inline Range OwnedSources(const Convolution& p, Range c) {
  return {FloorDiv(c.first * p.source_per_group, p.target_per_group),
          FloorDiv(c.end * p.source_per_group, p.target_per_group)};
}

// Of a backward pass: the forward pass's shape, with x as its source.
inline Convolution ForwardOf(const Convolution& back) {
  Convolution p = {false,       back.channels_first,   back.weight_batch,    back.batch,
                   back.groups, back.target_per_group, back.source_per_group};
  for (int i = 0; i < 3; ++i) p.axes[i] = Transposed(back.axes[i]);
  p.source_type = back.forward_input_type, p.gathers_x = back.gathers_x;
  p.moves_pixels = back.moves_pixels, p.part_unit = back.part_unit;
  return p;
}

// With no window, an image is one row, and so is a channels-last batch with no gate.
inline Convolution Flattened(Convolution p) {
  if (HasWindow(p) || (ReadsParts(p) && p.moves_pixels)) return p;
  const Index pixels =
      TargetPixels(p) * (p.channels_first || p.has_gate ? 1 : std::exchange(p.batch, 1));
  for (int i = 0; i < 3; ++i) p.axes[i].source = p.axes[i].target = i < 2 ? 1 : pixels;
  return p;
}

// The same with only dx to find, or with all but that.
inline Convolution ForDx(Convolution p) { return p.finds_dw = p.finds_dbias = false, p; }
inline Convolution ForDw(Convolution p) { return p.finds_target = false, p; }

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
  move(p.target.derivative, targets, p.target.type);
  move(p.target.embedding, image * TargetChannels(p), Type::kF32);
  p.source.first_pixel += image * SourcePixels(p);
  move(p.gate, image * SourceChannels(p), Type::kF32);
  move(p.stored_weights.data, index * Weights(p), p.stored_weights.type);
  p.steps = FromChannel(p.steps, index * TargetChannels(p));
  p.weight_batch = 1, p.batch = images.size();
  return p;
}

inline double FloatsMoved(const Convolution& p) {
  const int sources = 1 + p.has_saved;
  const int targets = p.finds_target + p.has_residual + p.finds_derivative + p.finds_dw;
  return double(p.weight_batch * p.batch) * (double(SourcePixels(p)) * SourceChannels(p) * sources +
                                             double(TargetPixels(p)) * TargetChannels(p) * targets);
}

inline double Images(const Convolution& p) { return p.weight_batch * p.batch; }
inline int Passes(const Convolution& p) { return p.finds_target + p.finds_dw; }

// What any kernel's pass costs.
inline Cost ArrayCost(const Convolution& p, Index lanes) {
  Cost c;
  c.loops = 1, c.bytes = FloatsMoved(p) * max<Index>(Bytes(p.source_type), 4);
  c.moves = (Bytes(p.source_type) == 2 && !p.dot) * 2 * FloatsMoved(p) / lanes;
  return c;
}

inline double Work(const Convolution& p) {
  const double pixels =
      double(p.batch * TargetPixels(p)) / Volume(Along(p.axes, &Axis::input_dilation));
  const double weights = double(p.weight_batch) * Weights(p) * Passes(p);
  return pixels * weights + kWorkPerFloat * (FloatsMoved(p) + weights);
}

}  // namespace jk
