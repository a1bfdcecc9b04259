// Indirect GEMM, channels-last: the windows of a block of y as a matrix, without an im2col copy.
//
// The block's part of x is staged once, with its padding and for one group. A kernel row is then
// contiguous, and tables give the GEMM the offset of each pixel's window and of each kernel row.
#pragma once

#include <vector>

#include "gemm/plan.h"

namespace jk {

class Indirection {
 public:
  Indirection(const Problem& p, const Microkernels& uk, const GemmPlan& plan)
      : uk_(uk),
        plan_(plan),
        channels_(plan.inputs * p.groups),
        sizes_(SizesOf(Read({0, plan.is_indirect ? plan.block : 1}))),
        step_(plan.axes[2].stride * plan.inputs),
        stage_(Volume(sizes_) * plan.inputs + uk.lanes) {
    if (!plan.is_indirect) return;
    const auto& [d_axis, h_axis, w_axis] = plan.axes;
    const Index row = sizes_[2] * plan.inputs, width = min(w_axis.target, plan.block);
    for (Index y = 0; y < plan.block / width; ++y) {
      rows_.push_back({y * h_axis.stride * row, width});
      for (Index x = 0; x < width; ++x) pixels_.push_back(rows_[y].at + x * step_);
    }
    const Index merged = w_axis.dilation == 1 ? w_axis.taps : 1;
    for (Index i = 0; i < d_axis.taps * h_axis.taps; ++i) {
      const Index first =
          (i / h_axis.taps * d_axis.dilation * sizes_[1] + i % h_axis.taps * h_axis.dilation) * row;
      for (Index k = 0; k < w_axis.taps; k += merged) {
        kernel_rows_.push_back({first + k * w_axis.dilation * plan.inputs, merged * plan.inputs});
        for (Index n = 0; n < merged * plan.inputs; ++n)
          taps_.push_back(kernel_rows_.back().at + n);
      }
    }
  }

  // Stages a block, which is some whole rows of one plane, or part of one row.
  void Stage(const Input& x, Index image, Index group, Range pixels) {
    const Box box = Read(pixels);
    const Sizes sizes = Along(plan_.axes, &Axis::source);
    Box real;
    for (int i = 0; i < 3; ++i) real[i] = box[i].Within({0, sizes[i]});
    const Index inputs = plan_.inputs, count = real[2].size();
    // The zeros can stay if the padding is where it was for the previous block.
    const Sizes first = {real[0].first - box[0].first, real[1].first - box[1].first,
                         real[2].first - box[2].first};
    if (first != first_ || SizesOf(real) != real_) Zero(stage_, Volume(sizes_) * inputs);
    first_ = first, real_ = SizesOf(real);
    // A read ends in zeros, which the next one overwrites unless they are padding.
    for (Index z = real[0].first; z < real[0].end && count > 0; ++z) {
      for (Index y = real[1].first; y < real[1].end; ++y) {
        const Index at =
            (((image * sizes[0] + z) * sizes[1] + y) * sizes[2] + real[2].first) * channels_;
        const Index own = ((z - box[0].first) * sizes_[1] + y - box[1].first) * sizes_[2] +
                          real[2].first - box[2].first;
        uk_.read(x,
                 inputs == channels_ ? Rows{at, 1, count * inputs, 0}
                                     : Rows{at + group * inputs, count, inputs, channels_},
                 stage_ + own * inputs, inputs);
      }
    }
    rows_[0].depth = min(pixels.size(), plan_.axes[2].target);
    rows_in_use_ = pixels.size() / rows_[0].depth;
  }

  // Makes the windows a GEMM's left operand: pixels by taps and channels, or the transpose.
  void SetLeftOperand(GemmArgs& p, bool transposed) const {
    p.a = stage_, p.a_column = transposed ? step_ : 1;
    p.a_rows = (transposed ? taps_ : pixels_).data();
    p.k_slices = (transposed ? rows_ : kernel_rows_).data();
    p.k_slices_end = p.k_slices + (transposed ? rows_in_use_ : kernel_rows_.size());
  }

 private:
  // The box of x, padding included, that a block reads.
  Box Read(Range pixels) const {
    Box box;
    for (Index i = 2, first = pixels.first, last = pixels.end - 1; i >= 0; --i) {
      const Axis& a = plan_.axes[i];
      box[i] = Reads(a, {first % a.target, last % a.target + 1});
      first /= a.target, last /= a.target;
    }
    return box;
  }

  const Microkernels& uk_;
  const GemmPlan& plan_;
  const Index channels_;
  const Sizes sizes_;  // of the stage
  const Index step_;   // from one window to the next in a row
  const Scratch stage_;
  std::vector<Index> pixels_, taps_;
  std::vector<KSlice> rows_, kernel_rows_;
  Index rows_in_use_ = 0;
  Sizes first_ = {}, real_ = {-1};  // the corner and size of what is not padding
};

}  // namespace jk
