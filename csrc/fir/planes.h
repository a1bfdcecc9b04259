// A block of an array in scratch, as one plane for each place in a cell and each channel.
#pragma once

#include "fir/plan.h"

namespace jk {

template <class T>
class Planes {
 public:
  // They are of the source, or of an array like the target.
  Planes(const FirPlan& plan, const Problem& p, Index Axis::*array, Workspace& workspace,
         Reusable& woven)
      : p_(p),
        uk_(plan.uk),
        frame_(plan.frame),
        is_source_(array == &Axis::source),
        sizes_(Along(p_.axes, array)),
        steps_(Along(p_.axes, is_source_ ? &Axis::stride : &Axis::input_dilation)),
        all_(is_source_ ? SourceChannels(p_) : TargetChannels(p_)),
        chunk_(is_source_ ? plan.chunk : plan.part),
        pixel_(p_.channels_first ? 1 : chunk_),
        ways_(pixel_ * steps_[2]),
        woven_(woven) {
    for (int i = 0; i < 2; ++i) {
      places_[i] = is_source_ ? plan.axes[i].source_places : plan.axes[i].target_places;
    }
    const Index count = places_[0] * places_[1] * steps_[2] * chunk_ * frame_.plane;
    planes_ = workspace.Next().Get<T>(count);
    if (p_.dw) std::fill_n(planes_, count, 0);  // It sums what lies between the planes too.
  }

  T* Plane(Index number, Index channel) const {
    return planes_ + (number * chunk_ + channel) * frame_.plane;
  }

  // The first cell starts where the box does. What lies outside the array is zero, and so for dw is
  // what lies outside the box.
  void Read(const Input& in, Range images, const Box& box, Range channels) {
    bool zeroes = p_.dw;
    for (int i = 0; i < 3; ++i) zeroes |= box[i].first < 0 || box[i].end > sizes_[i];
    ForEachWeave(channels, [&](T* planes, Index pitch, Index z, Index y, Range own) {
      T* const woven = Woven(planes);
      if (zeroes) std::fill_n(woven, Cells() * ways_, 0);
      ForEachRows(images, box, z, y, own, [&](const Rows& rows, Index at, Index pitch) {
        ReadRows(uk_, in, rows, woven + at, pitch);
      });
      if (ways_ > 1) FirOf<T>(uk_).deinterleave(woven, ways_, Cells(), planes, pitch);
    });
  }

  void Write(const Output& out, Range images, const Box& box, Range channels) {
    ForEachWeave(channels, [&](T* planes, Index pitch, Index z, Index y, Range own) {
      T* const woven = Woven(planes);
      if (ways_ > 1) FirOf<T>(uk_).interleave(planes, pitch, ways_, Cells(), woven);
      ForEachRows(images, box, z, y, own, [&](const Rows& rows, Index at, Index pitch) {
        WriteRows(uk_, woven + at, pitch, out, rows);
      });
    });
  }

 private:
  Index Cells() const { return RoundUp(frame_.volume(), kMaxLanes); }
  T* Woven(T* planes) { return ways_ > 1 ? woven_.Get<T>(Cells() * ways_ + kMaxLanes) : planes; }

  // Calls use(first plane, their pitch, places in depth and height, channels) for the planes that
  // are interleaved along a row of the array.
  template <class Use>
  void ForEachWeave(Range channels, Use use) const {
    for (Index n = 0; n < channels.Parts(pixel_); ++n) {
      for (Index z = 0; z < places_[0]; ++z) {
        for (Index y = 0; y < places_[1]; ++y) {
          use(Plane((z * places_[1] + y) * steps_[2], n), chunk_ / pixel_ * frame_.plane, z, y,
              channels.Part(n, pixel_));
        }
      }
    }
  }

  // Calls use(rows of the array, where they start in a weave, their pitch there).
  template <class Use>
  void ForEachRows(Range images, const Box& box, Index z, Index y, Range channels, Use use) const {
    const auto real_cells = [&](int i, Index place) {
      const Range real = box[i].Within({0, sizes_[i]});
      const Index origin = box[i].first + place;
      return Range{max<Index>(CeilDiv(real.first - origin, steps_[i]), 0),
                   real.size() ? CeilDiv(real.end - origin, steps_[i]) : 0};
    };
    const Range depth = real_cells(0, z), height = real_cells(1, y);
    const Range width = box[2].Within({0, sizes_[2]});
    if (height.size() <= 0 || width.size() == 0) return;
    const Index pixels = Volume(sizes_), step = p_.channels_first ? 1 : all_;
    const Index row_step = steps_[1] * sizes_[2] * step, pitch = frame_.sizes[2] * ways_;
    for (Index image = images.first; image < images.end; ++image) {
      for (Index cell = depth.first; cell < depth.end; ++cell) {
        const Index row = (box[0].first + z + cell * steps_[0]) * sizes_[1] + box[1].first + y +
                          height.first * steps_[1];
        const Index at = image * all_ * pixels + (row * sizes_[2] + width.first) * step +
                         channels.first * (p_.channels_first ? pixels : 1);
        const Index own = frame_.At(image - images.first, cell, height.first) * ways_ +
                          (width.first - box[2].first) * pixel_;
        if (step == pixel_) {
          use(Rows{at, height.size(), width.size() * step, row_step}, own, pitch);
        }
        for (Index n = 0; step != pixel_ && n < height.size(); ++n) {
          use(Rows{at + n * row_step, width.size(), channels.size(), step}, own + n * pitch,
              pixel_);
        }
      }
    }
  }

  const Problem& p_;
  const Microkernels& uk_;
  const Frame frame_;
  const bool is_source_;
  const Sizes sizes_, steps_;
  const Index all_, chunk_, pixel_, ways_;  // A weave has `pixel_` channels, and so many planes.
  Index places_[2];
  Reusable& woven_;
  T* planes_;
};

}  // namespace jk
