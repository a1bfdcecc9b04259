// A problem's source and target as channels-last float32, whatever their type and layout.
#pragma once

#include "runtime/transposer.h"
#include "runtime/workspace.h"

namespace jk {

// One group's channels. They are read in place if they can be, and otherwise a box is staged.
class Source {
 public:
  static bool IsStaged(const Problem& p) {
    return !IsPlain(p.source) || IsSourcePlanar(p) || p.gate;
  }

  // A vector's worth may be read past the end of a staged box.
  Source(const Problem& p, const Microkernels& uk, Workspace& workspace, bool is_staged)
      : p_(p), uk_(uk), is_staged_(is_staged), stage_(workspace.Next()) {}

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
        const Rows rows = {(image * pixels + pixel) * all + first, count, own_inputs, all};
        if (IsSourcePlanar(p_)) {
          if (!transposer_) transposer_.emplace(uk_);
          const Index at = (image * all + first) * pixels + pixel;
          transposer_->Read(p_.source, {at, own_inputs, count, pixels}, to, pitch);
        } else if (p_.gate) {
          uk_.read_scaled(p_.source, rows, p_.gate + image * all + first, to, pitch);
        } else {
          uk_.read(p_.source,
                   own_inputs == all && pitch == all ? Rows{rows.at, 1, count * all, 0} : rows, to,
                   pitch);
        }
      });
    }
  }

  const float* At(Index image, Index z, Index y, Index x) const {
    return data_ + Offset(image, z, y, x);
  }
  Index pixel_step() const { return steps_[3]; }

 private:
  void SetSteps(const Sizes& s, Index pixel) {
    steps_ = {Volume(s) * pixel, s[1] * s[2] * pixel, s[2] * pixel, pixel};
  }
  Index Offset(Index image, Index z, Index y, Index x) const {
    return origin_ + image * steps_[0] + z * steps_[1] + y * steps_[2] + x * steps_[3];
  }

  const Problem& p_;
  const Microkernels& uk_;
  const bool is_staged_;
  Reusable& stage_;
  std::optional<Transposer> transposer_;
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
    return o.type == Type::kF32 && o.activation.does_nothing && !o.derivative && !is_planar_ &&
           p_.target_per_group % uk_.lanes == 0;
  }

  // The clamp that is left to the microkernel.
  Clamp clamp() const {
    return is_direct() || (is_planar_ && IsPlain(p_.target)) ? p_.target.clamp : Clamp();
  }

  // Pixels are counted through the batch, and lie `step` apart.
  void Write(const float* from, Index pitch, Index first, Index count, Index step, Range channels) {
    const Index all = TargetChannels(p_), pixels = TargetPixels(p_);
    if (!is_planar_) {
      const Rows rows = {first * all + channels.first, count, channels.size(), step * all};
      const bool is_flat = rows.step == rows.count && pitch == all;
      return uk_.write(from, pitch, p_.target, is_flat ? Rows{rows.at, 1, count * all, 0} : rows);
    }
    if (step > 1) return Scatter(from, pitch, first, count, step, channels);
    if (!transposer_) transposer_.emplace(uk_);
    for (Index own; count > 0; first += own, count -= own, from += own * pitch) {
      own = min(count, pixels - first % pixels);
      const Index at = (first / pixels * all + channels.first) * pixels + first % pixels;
      transposer_->Write(from, pitch, p_.target, {at, channels.size(), own, pixels});
    }
  }

 private:
  // Part of one row of a transposed layer's phase, channels-first. That has no epilogue.
  void Scatter(const float* from, Index pitch, Index first, Index count, Index step,
               Range channels) {
    const Index pixels = TargetPixels(p_);
    const auto scatter = [&](const auto* values, Index row_step, auto* to) {
      to += (first / pixels * TargetChannels(p_) + channels.first) * pixels + first % pixels;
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
  const bool is_planar_ = IsTargetPlanar(p_);
  std::optional<Transposer> transposer_;
  std::vector<std::uint16_t> narrow_;
};

}  // namespace jk
