// A block's depthwise layer, from a ring of source rows. Rows are counted through the batch.
#pragma once

#include <utility>

#include "dwconv/taps.h"
#include "runtime/workspace.h"

namespace jk {

class RingDepthwise {
 public:
  // The ring's pixels lie `pitch` apart, and a slice has at most so many channels.
  RingDepthwise(const Problem& p, const Microkernels& uk, Workspace& workspace, Index pitch)
      : p_(p), uk_(uk), pitch_(pitch), taps_(workspace.Next().Get(pitch * TapSlots(p))) {
    const Axis& a = p.axes[2];
    const TileAxis axis(a, 1);
    segments_.resize(CeilDiv(a.target, uk.tile) * a.taps);
    TapSegment* at = segments_.data();
    axis.ForEachTile({0, a.target}, uk.tile, [&](Index first, Index count) {
      TapSegment* const end = axis.List(first, count, {0, a.source}, 0, pitch, 1, at);
      tiles_.push_back({{first, first + count}, std::exchange(at, end), end});
    });
    args_.source_step = axis.step() * pitch, args_.tap_step = axis.chain();
    args_.overlaps = true, args_.group = 1, args_.taps = taps_;
    args_.bias = Taps(p), args_.affine = p.affine, args_.slots = TapSlots(p);
  }

  Range SourcesOf(Range rows) const {
    const Axis& a = p_.axes[1];
    const auto reads = [&](Index row) {
      const Range own = RealReads(a, {row % a.target, row % a.target + 1});
      return Range{row / a.target * a.source + own.first, row / a.target * a.source + own.end};
    };
    return {reads(rows.first).first, reads(rows.end - 1).end};
  }

  void SetSlice(Range channels) {
    PackTaps(p_, uk_, 0, channels, taps_), args_.width = channels.size();
  }

  // Source row r is the ring's row (r - origin) % size. The targets start at `at`.
  void Run(Range rows, const float* ring, Index origin, Index size, const Output& out, Index at,
           Index target_pitch) {
    const Axis &h = p_.axes[1], &w = p_.axes[2];
    rows_.resize(rows.size()), lines_.resize(rows.size() * h.taps);
    Line* line = lines_.data();
    for (Index i = 0, image = rows.first / h.target, y = rows.first % h.target; i < rows.size();
         ++i) {
      const Line* const first = line;
      ForEachRealTap(h, y, [&](Index k, Index source) {
        *line++ = {(image * h.source + source - origin) % size * w.source * pitch_, k * w.taps};
      });
      rows_[i] = {i * w.target * target_pitch, first, line};
      if (++y == h.target) y = 0, ++image;
    }
    args_.source = ring, args_.rows = rows_.data(), args_.rows_end = args_.rows + rows.size();
    args_.target = &out, args_.target_step = target_pitch;
    for (const Tile& tile : tiles_) {
      args_.segments = tile.first, args_.segments_end = tile.end;
      args_.targets = tile.targets.size(), args_.target_at = at + tile.targets.first * target_pitch;
      uk_.dwconv(args_);
    }
  }

 private:
  struct Tile {
    Range targets;
    const TapSegment *first, *end;
  };

  const Problem& p_;
  const Microkernels& uk_;
  const Index pitch_;
  float* const taps_;
  DwconvArgs args_ = {};
  std::vector<Tile> tiles_;
  std::vector<TapSegment> segments_;
  std::vector<TargetRow> rows_;
  std::vector<Line> lines_;
};

}  // namespace jk
