// One block of a layer's targets by one slice of its channels, on the packed GEMM.
#pragma once

#include <optional>

#include "igemm/windows.h"
#include "runtime/schedule.h"

namespace jk {

// The work of bringing one packed weight to a thread.
inline double WorkPerWeight(const Convolution& p) {
  return kWorkPerFloat * (p.is_prepared ? 1 : 2);
}

// A block must be worth the reading, or the packing, of weights that do not stay in cache.
inline Index RowsPerFetch(const Convolution& p) { return p.is_prepared ? 200 : 400; }

// A slice that fits KeptFloats is packed once for all of a thread's blocks.
class Product {
 public:
  Product(const Problem& p, const Microkernels& uk, Workspace& workspace)
      : p_(p),
        uk_(uk),
        windows_(p, uk, workspace, Source::IsStaged(p)),
        panels_(p, uk, workspace),
        target_(p, uk),
        packed_(workspace.Next()),
        sums_(workspace.Next()),
        offsets_(workspace.Next()) {}

  void SetPhase(const Phase& phase) {
    if (std::exchange(phase_, &phase) != &phase) kept_.reset();
  }

  void SetBlock(Range block, Index weight_index, Index group) {
    block_ = block, first_image_ = weight_index * p_.batch;
    table_ = windows_.List(*phase_, block, first_image_, group, {0, p_.source_per_group});
  }

  // The first weights that a slice reads, unless they are in cache already.
  Lookahead Ahead(const Slice& slice) const {
    const Chunk& first = phase_->chunks.front();
    return kept_ == slice || !first.rows() ? Lookahead()
                                           : panels_.Ahead(slice, first.first_row(), first.rows());
  }

  // Fetches `next` as it ends. With `into`, the results go there as floats, and not to the target.
  void Run(const Slice& slice, const Lookahead& next, float* into = nullptr, Index pitch = 0) {
    const Index rows = block_.size(), columns = RoundUp(slice.columns.size(), uk_.lanes);
    const Index width = RoundUp(columns, uk_.panel), all = TargetChannels(p_);
    const Activation& activation = p_.target.activation;
    const bool rounds = into && p_.dot && !activation.index &&
                        activation.cast_before == Type::kF32 &&
                        activation.cast_after == Type::kBF16;
    const bool has_one_phase = Volume(Phase::Counts(p_)) == 1;
    const bool is_direct =
        into ? activation.does_nothing || rounds : target_.is_direct() && has_one_phase;
    const bool is_narrow = !into && target_.is_narrow() && has_one_phase;
    const std::vector<Chunk>& chunks = phase_->chunks;
    const bool keeps = phase_->depth * width <= KeptFloats(), is_kept = keeps && kept_ == slice;
    float* packed =
        p_.is_prepared ? nullptr : packed_.Get((keeps ? phase_->depth : phase_->deepest) * width);
    kept_ = keeps ? std::optional(slice) : std::nullopt;

    // Other results are finished a few bands at a time, while those are in cache.
    const Index parts =
        is_direct || is_narrow ? 1 : CeilDiv(rows, max<Index>(4096 / columns / 12, 1) * 12);
    const Index held = into || chunks.size() > 1 ? rows : CeilDiv(rows, parts);
    const Index at = (first_image_ * TargetPixels(p_) + block_.first) * all + slice.channel(p_);
    float* const c = into        ? into
                     : is_direct ? static_cast<float*>(p_.target.data) + at
                                 : sums_.Get(held * columns + uk_.lanes);
    const Index c_row = into ? pitch : is_direct ? all : columns;
    const Index channel = slice.weight_index * all + slice.channel(p_);

    for (const Chunk& chunk : chunks) {
      IgemmArgs args;
      args.a_segment = rows, args.segments = chunk.segments.size();
      args.offset = chunk.depth.first, args.depth = chunk.depth.size();
      args.c_row = c_row, args.columns = columns, args.padding = windows_.zeros();
      args.accumulates = &chunk != &chunks.front();
      panels_.Supply(slice, chunk, packed, is_kept, args);
      if (packed && keeps) packed += chunk.rows() * width;

      const bool is_last = &chunk == &chunks.back();
      if (HasIntegers(p_)) SetIntegers(args, is_last, is_kept);
      Lookahead lookahead = is_last ? next
                            : is_kept
                                ? Lookahead()
                                : panels_.Ahead(slice, (&chunk)[1].first_row(), (&chunk)[1].rows());
      args.lookahead = &lookahead;
      if (is_last) {
        args.steps = FromChannel(p_.steps, channel);
        args.clamp = is_direct                     ? p_.target.clamp
                     : target_.is_direct() || into ? Clamp()
                                                   : target_.clamp();
        args.rounds = rounds;
        if (is_narrow) args.narrow = &p_.target, args.narrow_at = at, args.narrow_row = all;
        if (is_direct && p_.target.residual) {
          args.residual = static_cast<const float*>(p_.target.residual) + at;
        }
      }
      for (Index part = 0, count = is_last ? parts : 1; part < count; ++part) {
        const Range own = Range{0, rows}.Share(part, count);
        args.a = table_ + chunk.segments.first * rows + own.first, args.rows = own.size();
        args.c = held == rows ? c + own.first * c_row : c;
        (p_.dot ? p_.dot->igemm : uk_.igemm)(args);
        if (!is_last || is_direct || is_narrow) continue;
        if (into) {
          uk_.write(args.c, c_row, {args.c, Type::kF32, p_.target.clamp, p_.target.activation},
                    {0, own.size(), columns, c_row});
        } else {
          Write(args.c, columns, own, slice);
        }
      }
    }
  }

 private:
  // Padding holds the zero point. The product of a row of that is taken from every other row's.
  void SetIntegers(IgemmArgs& args, bool is_last, bool has_offsets) {
    if (!windows_.is_padding_zero()) {
      const float* const row = std::exchange(args.padding, nullptr);
      IgemmArgs own = args;
      own.a = &row, own.a_segment = 0, own.rows = 1, own.c = offsets_.Get(args.columns);
      if (!has_offsets) p_.dot->igemm(own);
      args.offsets = is_last ? own.c : nullptr;
    }
    args.converts = is_last && p_.converts_sums;
  }

  void Write(float* sums, Index pitch, Range rows, const Slice& slice) {
    const Range channels = {slice.channel(p_), slice.channel(p_) + slice.columns.size()};
    const Range own = {block_.first + rows.first, block_.first + rows.end};
    if (Volume(Phase::Counts(p_)) == 1) {
      const Index first = first_image_ * TargetPixels(p_) + own.first;
      return target_.Write(sums, pitch, first, own.size(), 1, channels);
    }
    phase_->grid.ForEachRun(own, [&](const Grid::Run& r) {
      Index pixel = first_image_ + r.image;
      const Sizes cell = {r.z, r.y, r.x.first};
      for (int i = 0; i < 3; ++i) {
        pixel = pixel * p_.axes[i].target + cell[i] * p_.axes[i].input_dilation + phase_->first[i];
      }
      target_.Write(sums + r.offset * pitch, pitch, pixel, r.x.size(), p_.axes[2].input_dilation,
                    channels);
    });
  }

  const Problem& p_;
  const Microkernels& uk_;
  Windows windows_;
  Panels panels_;
  Target target_;
  Reusable &packed_, &sums_, &offsets_;
  const Phase* phase_ = nullptr;
  std::optional<Slice> kept_;
  Range block_;
  Index first_image_;
  const float* const* table_;
};

}  // namespace jk
