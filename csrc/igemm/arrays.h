// A problem's source and target as channels-last lanes, whatever their type and layout.
#pragma once

#include <vector>

#include "runtime/convolution.h"
#include "runtime/gather.h"

namespace jk {

// One group's channels. They are read in place if they can be, and otherwise a box is staged.
class Source {
 public:
  static bool IsStaged(const Convolution& p) {
    return !HasPlainSource(p) || SourceView(p).is_planar() || p.has_gate;
  }

  // A vector's worth may be read past the end of a staged box.
  Source(const Problem& p, const Microkernels& uk, Workspace& workspace, bool is_staged)
      : p_(p),
        uk_(uk),
        is_staged_(is_staged),
        stage_(workspace.Next()),
        floats_(workspace.Next()) {}

  // Only the group's `wanted` channels may then be read.
  void Fetch(Range images, Box box, Index group, Range wanted) {
    const Sizes sizes = Along(p_.axes, &Axis::source);
    const Index inputs = p_.source_per_group, all = SourceChannels(p_), pixels = Volume(sizes);
    if (!is_staged_) {
      data_ = static_cast<const float*>(p_.source.data), origin_ = group * inputs;
      return SetSteps(sizes, all);
    }
    for (int i = 0; i < 3; ++i) box[i] = box[i].Within({0, sizes[i]});
    const Index own_inputs = wanted.size(), first = group * inputs + wanted.first;
    const Index pitch = own_inputs < 128 ? own_inputs : Pitch(own_inputs, uk_.lanes);
    SetSteps(SizesOf(box), pitch);
    float* const stage = stage_.Get(images.size() * steps_[0] + uk_.lanes);
    Zero(stage + images.size() * steps_[0], uk_.lanes);
    data_ = stage, origin_ = 0;
    origin_ = -Offset(images.first, box[0].first, box[1].first, box[2].first) - wanted.first;
    for (Index image = images.first; image < images.end; ++image) {
      ForEachContiguous(box, sizes, [&](Index pixel, Index own, Index count) {
        float* const to = stage + (image - images.first) * steps_[0] + own * pitch;
        const Index at = image * pixels + pixel;
        if (p_.dot) return Pack({at, at + count}, group, to, pitch);
        Read({at, at + count}, {first, first + own_inputs}, to, pitch);
      });
    }
  }

  // From one of the group's channels on, to the end of its unit.
  PixelRow RowAt(Index image, Index z, Index y, Index channel) const {
    if (is_staged_ || !ReadsParts(p_)) return {data_ + Offset(image, z, y, 0) + channel, steps_[3]};
    const Index row = (image * p_.axes[0].source + z) * p_.axes[1].source + y;
    return p_.source.gathered->RowAt(p_.source.first_pixel + row * p_.axes[2].source,
                                     origin_ + channel);
  }

 private:
  // As floats. The pixels are of one image.
  void Read(Range pixels, Range channels, float* to, Index pitch) const {
    if (!p_.gate) return view_.Read(uk_, p_.source, pixels, channels, to, pitch);
    const Index all = p_.groups * StoredInputs(p_), image = pixels.first / SourcePixels(p_);
    uk_.read_scaled(p_.source,
                    {view_.At(pixels.first, channels.first), pixels.size(), channels.size(), all},
                    p_.gate + image * all + channels.first, to, pitch);
  }

  // As a dot product's lanes.
  void Pack(Range pixels, Index group, float* to, Index pitch) const {
    constexpr Index kPieceFloats = 4096;
    const Index inputs = StoredInputs(p_), all = p_.groups * inputs;
    const auto pack = [&](const Input& from, const Rows& r) {
      const bool is_one_row = r.step == inputs && pitch * p_.dot->kr == inputs;
      p_.dot->pack_inputs(from, is_one_row ? Rows{r.at, 1, r.rows * inputs, 0} : r, to, pitch);
      to += r.rows * pitch;
    };
    if (!p_.gate && !p_.source.gathered && !view_.is_planar()) {
      return pack(p_.source, {pixels.first * all + group * inputs, pixels.size(), inputs, all});
    }
    const Index step = Pitch(inputs, uk_.lanes),
                rows = RoundUp(CeilDiv(kPieceFloats, step), uk_.lanes);
    float* const floats = floats_.Get(rows * step);
    for (Index n = 0; n < pixels.Parts(rows); ++n) {
      const Range own = pixels.Part(n, rows);
      Read(own, {group * inputs, (group + 1) * inputs}, floats, step);
      pack({floats}, {0, own.size(), inputs, step});
    }
  }

  void SetSteps(const Sizes& s, Index pixel) {
    steps_ = {Volume(s) * pixel, s[1] * s[2] * pixel, s[2] * pixel, pixel};
  }
  Index Offset(Index image, Index z, Index y, Index x) const {
    return origin_ + image * steps_[0] + z * steps_[1] + y * steps_[2] + x * steps_[3];
  }

  const Problem& p_;
  const Microkernels& uk_;
  const bool is_staged_;
  const View view_ = SourceView(p_);
  Reusable &stage_, &floats_;
  const float* data_;
  Index origin_;
  std::array<Index, 4> steps_;
};

// A microkernel stores its results in a target that `is_direct`. For any other it stores them in
// scratch, and Write applies the rest of the epilogue.
class Target {
 public:
  Target(const Problem& p, const Microkernels& uk) : p_(p), uk_(uk) {}

  bool is_direct() const {
    const Output& o = p_.target;
    return o.type == Type::kF32 && o.activation.does_nothing && IsWrittenInVectors();
  }

  // Whether a dot product can store its results itself, as IgemmArgs::narrow.
  bool is_narrow() const {
    const Output& o = p_.target;
    const bool has_type =
        p_.dot && Bytes(o.type) == (HasIntegers(p_) ? 1 : 2) && o.type != Type::kF16;
    const Type cast = o.activation.cast_before;
    const bool has_other_step =
        o.activation.index || (cast != Type::kF32 && !(cast == o.type && o.residual));
    return has_type && !has_other_step && IsWrittenInVectors();
  }

  // The clamp that is left to the microkernel.
  Clamp clamp() const {
    return is_direct() || (view_.is_planar() && IsPlain(p_.target)) ? p_.target.clamp : Clamp();
  }

  // Pixels are counted through the batch, and lie `step` apart.
  void Write(float* from, Index pitch, Index first, Index count, Index step, Range channels) {
    if (p_.target.embedding) AddEmbedding(from, pitch, {first, first + count}, channels);
    if (step == 1)
      return view_.Write(uk_, from, pitch, p_.target, {first, first + count}, channels);
    if (view_.is_planar()) return Scatter(from, pitch, first, count, step, channels);
    uk_.write(from, pitch, p_.target,
              {view_.At(first, channels.first), count, channels.size(), step * TargetChannels(p_)});
  }

 private:
  bool IsWrittenInVectors() const {
    const Output& o = p_.target;
    return !o.derivative && !o.embedding && !view_.is_planar() &&
           p_.target_per_group % uk_.lanes == 0;
  }

  void AddEmbedding(float* sums, Index pitch, Range pixels, Range channels) {
    const Index each = p_.image_pixels;
    for (Index image = pixels.first / each; image * each < pixels.end; ++image) {
      const Range own = pixels.Within({image * each, (image + 1) * each});
      uk_.add(p_.target.embedding + image * TargetChannels(p_) + channels.first, 0, sums,
              {(own.first - pixels.first) * pitch, own.size(), channels.size(), pitch});
    }
  }

  // Part of one row of a transposed layer's phase, channels-first. That has no epilogue.
  void Scatter(const float* from, Index pitch, Index first, Index count, Index step,
               Range channels) {
    const Index pixels = TargetPixels(p_);
    const auto scatter = [&](const auto* values, Index row_step, auto* to) {
      to += view_.At(first, channels.first);
      for (Index c = 0; c < channels.size(); ++c, to += pixels) {
        for (Index i = 0; i < count; ++i) to[i * step] = values[i * row_step + c];
      }
    };
    if (IsPlain(p_.target)) return scatter(from, pitch, static_cast<float*>(p_.target.data));
    narrow_.resize(count * channels.size());
    uk_.write(from, pitch, {narrow_.data(), p_.target.type},
              {0, count, channels.size(), channels.size()});
    scatter(narrow_.data(), channels.size(), static_cast<std::uint16_t*>(p_.target.data));
  }

  const Problem& p_;
  const Microkernels& uk_;
  const View view_ = TargetView(p_);
  std::vector<std::uint16_t> narrow_;
};

}  // namespace jk
