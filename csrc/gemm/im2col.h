// im2col and col2im: the windows of some adjacent pixels of y, as a matrix.
//
// The matrix is [pixel, tap, channel], or channels-first [channel, tap, pixel], as the weights are.
// Only channels-first gathers one from x, since there its rows must be whole vectors of pixels.
#pragma once

#include "runtime/tasks.h"

namespace jk {

class Im2col {
 public:
  // The axes are those of the forward pass. x has `per_group` channels in each of its groups.
  Im2col(const Problem& p, const Microkernels& uk, const Axis (&axes)[3], Index per_group,
         Index most_pixels)
      : uk_(uk),
        axes_(axes),
        channels_first_(p.channels_first),
        per_group_(per_group),
        channels_(per_group * p.groups),
        taps_(Taps(p)),
        pitch_(Pitch(channels_first_ ? most_pixels + uk.lanes : taps_ * per_group, uk.lanes)),
        stretch_(channels_first_ && axes[2].stride > 2 ? kStretch + axes[2].taps + uk.lanes : 0) {}

  Index pitch() const { return pitch_; }
  // A stride of 2 leaves the odd elements in one more row.
  Index Floats(Index pixels) const {
    return (channels_first_ ? taps_ * per_group_ + 1 : pixels) * pitch_;
  }

  void Gather(const Input& x, Index image, Index group, Range pixels, float* matrix) const {
    const Sizes sizes = Along(axes_, &Axis::source);
    const Box whole = {{{0, sizes[0]}, {0, sizes[1]}, {0, sizes[2]}}};
    const Index plane = Volume(sizes), stride = axes_[2].stride, channel_pitch = taps_ * pitch_;
    const bool is_padded = std::any_of(axes_, axes_ + 3, [](const Axis& a) {
      return a.pad > 0 || Reads(a, {0, a.target}).end > a.source;
    });
    if (is_padded) Zero(matrix, Floats(pixels.size()));
    // A read ends in zeros, which a later piece overwrites unless they are padding.
    ForEachPiece(pixels, whole, stride > 2, [&](const Piece& p) {
      const Index at = (image * channels_ + group * per_group_) * plane + p.source;
      float* const to = matrix + p.tap * pitch_ + p.pixel;
      if (stride == 1) return uk_.read(x, {at, per_group_, p.pixels, plane}, to, channel_pitch);
      for (Index m = 0; stride > 2 && m < per_group_; ++m) {
        Transpose(x, {at + m * plane, p.pixels, p.taps, stride}, to + m * channel_pitch);
      }
      for (Index m = 0; stride == 2 && m < per_group_; ++m) {
        uk_.unzip(x, {at + m * plane, 1, 2 * p.pixels - 1, 0}, to + m * channel_pitch, 0,
                  (per_group_ - m) * channel_pitch - p.tap * pitch_);
      }
    });
  }

  // Adds the matrix to `sums`, which holds one group's channels of a box of x.
  void Scatter(const float* matrix, Range pixels, const Box& box, float* sums) const {
    const Index plane = Volume(SizesOf(box)), stride = axes_[2].stride,
                channel_pitch = taps_ * pitch_;
    ForEachPiece(pixels, box, !channels_first_, [&](const Piece& p) {
      if (!channels_first_) {
        // Loading part of a vector that was just stored stalls, so such pixels go in turns.
        const Index count = p.taps * per_group_, step = stride * per_group_;
        const Index turns =
            step % uk_.lanes ? min(CeilDiv(RoundUp(count, uk_.lanes), step), p.pixels) : 1;
        for (Index i = 0; i < turns; ++i) {
          uk_.add(matrix + (p.pixel + i) * pitch_ + p.tap * per_group_, turns * pitch_, sums,
                  {p.source * per_group_ + i * step, CeilDiv(p.pixels - i, turns), count,
                   turns * step});
        }
        return;
      }
      const float* from = matrix + p.tap * pitch_ + p.pixel;
      if (stride == 1)
        return uk_.add(from, channel_pitch, sums, {p.source, per_group_, p.pixels, plane});
      for (Index m = 0; m < per_group_; ++m) {
        for (Index i = 0; i < p.pixels; ++i)
          sums[m * plane + p.source + i * stride] += from[m * channel_pitch + i];
      }
    });
  }

 private:
  static constexpr Index kStretch = 2048;

  // The inputs of some adjacent taps, at some adjacent pixels of one row.
  struct Piece {
    Index pixel, pixels, tap, taps;
    Index source;  // the first pixel read, counted in the box
  };

  // Each row is a pixel's taps. An x that must be converted is read a stretch at a time.
  void Transpose(const Input& x, const Rows& r, float* to) const {
    if (IsPlain(x)) return uk_.transpose(static_cast<const float*>(x.data), r, to, pitch_);
    const Index most = max<Index>(kStretch / r.step, 1);
    for (Index first = 0; first < r.rows; first += most) {
      const Index rows = min(most, r.rows - first);
      uk_.read(x, {r.at + first * r.step, 1, (rows - 1) * r.step + r.count, 0}, stretch_, 0);
      uk_.transpose(stretch_, {0, rows, r.count, r.step}, to + first, pitch_);
    }
  }

  // If it `merges`, a kernel row that lies wholly in the box is one piece.
  template <class Use>
  void ForEachPiece(Range pixels, const Box& box, bool merges, Use use) const {
    const Axis &d_axis = axes_[0], &h_axis = axes_[1], &w_axis = axes_[2];
    const auto offset = [&](int axis, Index target, Index tap) {
      const Axis& a = axes_[axis];
      return target * a.stride + tap * a.dilation - a.pad - box[axis].first;
    };
    const auto in_bounds = [&](Index tap) {
      const Index at = offset(2, 0, tap);
      return Range{CeilDiv(-at, w_axis.stride), CeilDiv(box[2].size() - at, w_axis.stride)};
    };
    for (Index row = pixels.first / w_axis.target; row * w_axis.target < pixels.end; ++row) {
      const Index start = row * w_axis.target;
      const Range own = Range{pixels.first - start, pixels.end - start}.Within({0, w_axis.target});
      Range inner = in_bounds(0).Within(in_bounds(w_axis.taps - 1).Within(own));
      if (!merges || w_axis.dilation > 1 || inner.size() == 0) inner = {own.end, own.end};
      for (Index i = 0; i < d_axis.taps; ++i) {
        const Index z = offset(0, row / h_axis.target, i);
        for (Index j = 0; j < h_axis.taps && z >= 0 && z < box[0].size(); ++j) {
          const Index y = offset(1, row % h_axis.target, j);
          if (y < 0 || y >= box[1].size()) continue;
          const auto visit = [&](Range x, Index k, Index taps) {
            if (x.size() == 0) return;
            use(Piece{start + x.first - pixels.first, x.size(),
                      (i * h_axis.taps + j) * w_axis.taps + k, taps,
                      (z * box[1].size() + y) * box[2].size() + offset(2, x.first, k)});
          };
          visit(inner, 0, w_axis.taps);
          for (Index k = 0; k < w_axis.taps; ++k) {
            visit(in_bounds(k).Within({own.first, inner.first}), k, 1);
            visit(in_bounds(k).Within({inner.end, own.end}), k, 1);
          }
        }
      }
    }
  }

  const Microkernels& uk_;
  const Axis (&axes_)[3];
  const bool channels_first_;
  const Index per_group_, channels_, taps_, pitch_;
  const Scratch stretch_;
};

}  // namespace jk
