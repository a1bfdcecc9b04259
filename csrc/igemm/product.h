// One block of a layer's targets by one slice of its channels, on the packed GEMM.
#pragma once

#include "igemm/windows.h"

namespace jk {

// A chunk of the weights stays in the second-level cache, and a band of its left operand in the
// first. A slice that is no larger than kKeptFloats is packed once for all of a thread's blocks.
constexpr Index kChunkFloats = 32 << 10, kKeptFloats = 64 << 10, kChunkDepth = 512;

class Product {
 public:
  Product(const Problem& p, const Microkernels& uk, Workspace& workspace)
      : p_(p),
        uk_(uk),
        windows_(p, uk, workspace, Source::IsStaged(p)),
        panels_(p, uk, workspace),
        target_(p, uk),
        packed_(workspace.Next()),
        sums_(workspace.Next()) {}

  const Phase& SetPhase(Index number) {
    if (number == phase_number_) return *phase_;
    phase_.emplace(p_, number), phase_number_ = number, kept_.reset();
    ListChunks();
    return *phase_;
  }

  void SetBlock(Range block, Index weight_index, Index group) {
    block_ = block, first_image_ = weight_index * p_.batch;
    table_ = windows_.List(*phase_, block, first_image_, group, {0, p_.source_per_group});
  }

  // The first weights that a slice reads, unless they are in cache already.
  Lookahead Ahead(const Slice& slice) const {
    const Chunk& first = chunks_.front();
    return kept_ == slice || !first.rows() ? Lookahead()
                                           : panels_.Ahead(slice, first.first_row(), first.rows());
  }

  // Fetches `next` as it ends. With `into`, the results go there as floats, and not to the target.
  void Run(const Slice& slice, const Lookahead& next, float* into = nullptr, Index pitch = 0) {
    const Index rows = block_.size(), columns = RoundUp(slice.columns.size(), uk_.lanes);
    const Index width = RoundUp(columns, uk_.panel), all = TargetChannels(p_);
    const bool is_direct = into ? p_.target.activation.does_nothing
                                : target_.is_direct() && Volume(Phase::Counts(p_)) == 1;
    const bool keeps = depth_ * width <= kKeptFloats, is_kept = keeps && kept_ == slice;
    float* packed = p_.is_prepared ? nullptr : packed_.Get((keeps ? depth_ : deepest_) * width);
    kept_ = keeps ? std::optional(slice) : std::nullopt;

    // Other results are finished a few bands at a time, while those are in cache.
    const Index parts = is_direct ? 1 : CeilDiv(rows, max<Index>(4096 / columns / 6, 1) * 6);
    const Index held = into || chunks_.size() > 1 ? rows : CeilDiv(rows, parts);
    const Index at = (first_image_ * TargetPixels(p_) + block_.first) * all + slice.channel(p_);
    float* const c = into        ? into
                     : is_direct ? static_cast<float*>(p_.target.data) + at
                                 : sums_.Get(held * columns + uk_.lanes);
    const Index c_row = into ? pitch : is_direct ? all : columns;
    const Index channel = slice.weight_index * all + slice.channel(p_);

    for (const Chunk& chunk : chunks_) {
      IgemmArgs args;
      args.a_segment = rows, args.segments = chunk.segments.size();
      args.offset = chunk.depth.first, args.depth = chunk.depth.size();
      args.c_row = c_row, args.columns = columns, args.padding = windows_.zeros();
      args.accumulates = &chunk != &chunks_.front();
      panels_.Supply(slice, chunk, packed, is_kept, args);
      if (packed && keeps) packed += chunk.rows() * width;

      const bool is_last = &chunk == &chunks_.back();
      Lookahead lookahead = is_last ? next
                            : is_kept
                                ? Lookahead()
                                : panels_.Ahead(slice, (&chunk)[1].first_row(), (&chunk)[1].rows());
      args.lookahead = &lookahead;
      if (is_last) {
        args.bias = p_.bias ? p_.bias + channel : nullptr;
        args.affine = FromChannel(p_.affine, channel);
        args.clamp = is_direct ? p_.target.clamp : IsTargetPlanar(p_) ? target_.clamp() : Clamp();
        if (is_direct && p_.target.residual) {
          args.residual = static_cast<const float*>(p_.target.residual) + at;
        }
      }
      for (Index part = 0, count = is_last ? parts : 1; part < count; ++part) {
        const Range own = Range{0, rows}.Share(part, count);
        args.a = table_ + chunk.segments.first * rows + own.first, args.rows = own.size();
        args.c = held == rows ? c + own.first * c_row : c;
        uk_.igemm(args);
        if (!is_last || is_direct) continue;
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
  // Channels-first weights have an input's taps together, so there a chunk takes them all.
  void ListChunks() {
    const Index *const starts = phase_->starts.data(), segments = phase_->starts.size();
    const Index depth = phase_->merged * p_.source_per_group, most = kChunkDepth;
    const bool takes_all_taps = p_.planar_weights && !p_.is_prepared && phase_->merged == 1;
    const Index part = EvenPart(depth, takes_all_taps ? max<Index>(2 * most / Taps(p_), 16) : most);
    const Index together = takes_all_taps ? segments : part < depth ? 1 : most / depth;
    chunks_.clear(), depth_ = segments * depth, deepest_ = 0;
    for (Range own = {0, 0}; (own.first = own.end) < segments;) {
      const Index limit = own.first + EvenPart(segments - own.first, together);
      const auto is_adjacent = [&] { return starts[own.end] == starts[own.end - 1] + depth; };
      while (++own.end < limit && (!p_.is_prepared || is_adjacent())) {
      }
      for (Index k = 0; k < depth; k += part) {
        chunks_.push_back({starts, own, {k, min(k + part, depth)}});
        deepest_ = max(deepest_, chunks_.back().rows());
      }
    }
    if (chunks_.empty()) chunks_.push_back({starts, {0, 0}, {0, 0}});
  }

  void Write(const float* sums, Index pitch, Range rows, const Slice& slice) {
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
  Reusable &packed_, &sums_;
  std::optional<Phase> phase_;
  std::vector<Chunk> chunks_;
  Index phase_number_ = -1, depth_, deepest_;
  std::optional<Slice> kept_;
  Range block_;
  Index first_image_;
  const float* const* table_;
};

}  // namespace jk
