// A block's last pointwise layer, which adds up the slices of the hidden channels.
#pragma once

#include "block/plan.h"

namespace jk {

class Projection {
 public:
  // A step's sources are at `hidden`, and `pitch` apart.
  Projection(const BlockPlan& plan, Workspace& workspace, const float* hidden, Index pitch)
      : plan_(plan),
        p_(*plan.block.project),
        uk_(plan.uk),
        panels_(p_, uk_, workspace),
        target_(p_, uk_),
        columns_(RoundUp(plan.outputs, uk_.lanes)),
        chunk_(RoundUp(EvenPart(columns_, max(kChunkFloats / plan.slice, uk_.panel)), uk_.panel)),
        packed_(workspace.Next().Get(p_.is_prepared ? 0 : plan.slice * RoundUp(columns_, chunk_))),
        table_(workspace.Next().Get<const float*>(plan.step * plan.width)),
        scratch_(workspace.Next()) {
    for (Index i = 0; i < plan.step * plan.width; ++i) table_[i] = hidden + i * pitch;
  }

  void SetTask(Range pixels, Index part) {
    band_ = pixels;
    sums_ = plan_.parts > 1       ? Partial(part)
            : target_.is_direct() ? static_cast<float*>(p_.target.data) + pixels.first * columns_
                                  : scratch_.Get(pixels.size() * columns_);
  }

  Lookahead Ahead(Range channels, Index column = 0) const {
    return panels_.Ahead(SliceAt(column), channels.first, channels.size());
  }

  // Adds some hidden channels, which may be the first or the last of the task's.
  void Run(Range pixels, Range channels, bool is_first, bool is_last, const Lookahead& next) {
    const bool is_kept = pixels.first > band_.first, is_only_step = pixels.size() == band_.size();
    const bool finishes = is_last && plan_.parts == 1;
    float* const sums = sums_ + (pixels.first - band_.first) * columns_;
    const Index start = 0;
    for (Index column = 0; column < columns_; column += chunk_) {
      IgemmArgs args = Args(sums, pixels, column, finishes);
      args.a = table_, args.depth = channels.size(), args.accumulates = !is_first;
      float* const packed = packed_ + (is_only_step || !packed_ ? 0 : column * plan_.slice);
      panels_.Supply(SliceAt(column), {&start, {0, 1}, channels}, packed, is_kept, args);
      Lookahead lookahead = column + chunk_ < columns_ ? Ahead(channels, column + chunk_) : next;
      args.lookahead = &lookahead;
      uk_.igemm(args);
    }
    if (finishes && !target_.is_direct()) Write(sums, pixels);
  }

  // Whichever part of a band ends last adds them all up, in their order.
  void EndTask(Index band) {
    if (plan_.parts == 1 || ++plan_.parts_done[band] < plan_.parts) return;
    const Index floats = band_.size() * columns_;
    float* const y = static_cast<float*>(p_.target.data);
    float* const sums = target_.is_direct() ? y + band_.first * columns_ : scratch_.Get(floats);
    std::copy_n(Partial(0), floats, sums);
    uk_.add(Partial(1), Partial(1) - Partial(0), sums, {0, plan_.parts - 1, floats, 0});
    for (Index column = 0; column < columns_; column += chunk_) {
      IgemmArgs args = Args(sums, band_, column, true);
      args.segments = 0, args.accumulates = true;
      uk_.igemm(args);
    }
    if (!target_.is_direct()) Write(sums, band_);
  }

 private:
  Slice SliceAt(Index column) const {
    return {0, 0, {column, min(column + chunk_, plan_.outputs)}};
  }

  float* Partial(Index part) const {
    return plan_.partials + (part * plan_.rows * plan_.width + band_.first) * columns_;
  }

  IgemmArgs Args(float* sums, Range pixels, Index column, bool finishes) const {
    IgemmArgs args;
    args.c = sums + column, args.c_row = columns_;
    args.rows = pixels.size(), args.columns = min(chunk_, columns_ - column);
    if (!finishes) return args;
    args.bias = p_.bias ? p_.bias + column : nullptr;
    args.affine = FromChannel(p_.affine, column), args.clamp = target_.clamp();
    if (target_.is_direct() && p_.target.residual) {
      args.residual =
          static_cast<const float*>(p_.target.residual) + pixels.first * columns_ + column;
    }
    return args;
  }

  void Write(const float* sums, Range pixels) {
    target_.Write(sums, columns_, pixels.first, pixels.size(), 1, {0, plan_.outputs});
  }

  const BlockPlan& plan_;
  const Problem& p_;
  const Microkernels& uk_;
  Panels panels_;
  Target target_;
  const Index columns_, chunk_;
  float* const packed_;
  const float** const table_;
  Reusable& scratch_;
  Range band_;
  float* sums_;
};

}  // namespace jk
