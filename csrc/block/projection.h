// A block's last pointwise layer, which adds up the slices of the hidden channels.
#pragma once

#include "block/plan.h"

namespace jk {

class Projection {
 public:
  // A step's sources are at `hidden`.
  Projection(const BandPlan& plan, const Problem& p, Workspace& workspace, const float* hidden)
      : plan_(plan),
        p_(p),
        uk_(plan.uk),
        panels_(p_, uk_, workspace),
        target_(p_, uk_),
        columns_(RoundUp(plan.outputs, uk_.lanes)),
        chunk_(RoundUp(EvenPart(columns_, max(ChunkFloats() / plan.slice, uk_.panel)), uk_.panel)),
        packed_(workspace.Next().Get(p_.is_prepared ? 0 : plan.slice * RoundUp(columns_, chunk_))),
        table_(workspace.Next().Get<const float*>(plan.step * plan.width)),
        scratch_(workspace.Next()) {
    for (Index i = 0; i < plan.step * plan.width; ++i) table_[i] = hidden + i * plan.pitch / kr_;
  }

  void SetBand(Range pixels) {
    band_ = pixels;
    sums_ = target_.is_direct() ? static_cast<float*>(p_.target.data) + pixels.first * columns_
                                : scratch_.Get(pixels.size() * columns_);
  }

  Lookahead Ahead(Range channels, Index column = 0) const {
    return panels_.Ahead(SliceAt(column), channels.first / kr_, channels.size() / kr_);
  }

  // Adds some hidden channels.
  void Run(Range pixels, Range channels, const Lookahead& next) {
    const bool is_kept = pixels.first > band_.first, is_only_step = pixels.size() == band_.size();
    const bool is_last = channels.end == plan_.hidden, is_direct = target_.is_direct(),
               is_narrow = target_.is_narrow();
    float* const sums = sums_ + (pixels.first - band_.first) * columns_;
    const auto* const residual = static_cast<const float*>(p_.target.residual);
    const Index start = 0;
    const Range lanes = {channels.first / kr_, channels.end / kr_};
    for (Index column = 0; column < columns_; column += chunk_) {
      IgemmArgs args;
      args.a = table_, args.depth = lanes.size(), args.accumulates = channels.first > 0;
      args.c = sums + column, args.c_row = columns_;
      args.rows = pixels.size(), args.columns = min(chunk_, columns_ - column);
      if (is_last) args.steps = FromChannel(p_.steps, column), args.clamp = target_.clamp();
      if (is_last && is_direct && residual) {
        args.residual = residual + pixels.first * columns_ + column;
      }
      if (is_last && is_narrow) {
        args.narrow = &p_.target, args.narrow_at = pixels.first * columns_ + column,
        args.narrow_row = columns_;
      }
      float* const packed = packed_ + (is_only_step || p_.is_prepared ? 0 : column * plan_.slice);
      panels_.Supply(SliceAt(column), {&start, {0, 1}, lanes}, packed, is_kept, args);
      Lookahead lookahead = column + chunk_ < columns_ ? Ahead(channels, column + chunk_) : next;
      args.lookahead = &lookahead;
      (p_.dot ? p_.dot->igemm : uk_.igemm)(args);
    }
    if (is_last && !is_direct && !is_narrow) {
      target_.Write(sums, columns_, pixels.first, pixels.size(), 1, {0, plan_.outputs});
    }
  }

 private:
  Slice SliceAt(Index column) const {
    return {0, 0, {column, min(column + chunk_, plan_.outputs)}};
  }

  const BandPlan& plan_;
  const Problem& p_;
  const Microkernels& uk_;
  Panels panels_;
  Target target_;
  const Index kr_ = PerLane(p_), columns_, chunk_;
  float* const packed_;
  const float** const table_;
  Reusable& scratch_;
  Range band_;
  float* sums_;
};

}  // namespace jk
