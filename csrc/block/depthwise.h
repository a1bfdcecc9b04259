// A block's depthwise layer, from a ring of source rows. Rows are counted through the batch.
#pragma once

#include <utility>
#include <vector>

#include "dwconv/taps.h"

namespace jk {

// The tiles along a row, whose pixels lie `pitch` apart.
struct RingTiles {
  struct Tile {
    Range targets;
    const TapSegment *first, *end;
  };
  const TileAxis axis;
  const Index pitch;
  std::vector<TapSegment> segments;
  std::vector<Tile> tiles;

  RingTiles(const Axis& a, const Microkernels& uk, Index pitch)
      : axis(a, 1), pitch(pitch), segments(CeilDiv(a.target, uk.tile) * a.taps) {
    TapSegment* at = segments.data();
    axis.ForEachTile({0, a.target}, uk.tile, [&](Index first, Index count) {
      TapSegment* const end = axis.List(first, count, {0, a.source}, 0, pitch, 1, at);
      tiles.push_back({{first, first + count}, std::exchange(at, end), end});
    });
  }
};

class RingDepthwise {
 public:
  // A slice has at most as many channels as the tiles' pitch.
  RingDepthwise(const Problem& p, const Microkernels& uk, const RingTiles& tiles,
                Workspace& workspace)
      : p_(p),
        uk_(uk),
        tiles_(tiles),
        taps_(workspace.Next().Get(tiles.pitch * TapSlots(p))),
        rows_(workspace.Next()),
        lines_(workspace.Next()) {
    args_.source_step = tiles.axis.step() * tiles.pitch, args_.tap_step = tiles.axis.chain();
    args_.overlaps = true, args_.group = 1, args_.channel_step = 1;
    args_.taps = taps_, args_.slots = TapSlots(p);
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
    PackTaps(p_, uk_, 0, channels, taps_);
    args_.width = channels.size(), args_.steps = FromChannel(p_.steps, channels.first);
  }

  // Source row r is the ring's row (r - origin) % size. The targets start at `at`.
  void Run(Range rows, const float* ring, Index origin, Index size, const Output& out, Index at,
           Index target_pitch) {
    const Axis &h = p_.axes[1], &w = p_.axes[2];
    TargetRow* const listed = rows_.Get<TargetRow>(rows.size());
    Line* line = lines_.Get<Line>(rows.size() * h.taps);
    for (Index i = 0, image = rows.first / h.target, y = rows.first % h.target; i < rows.size();
         ++i) {
      const Line* const first = line;
      ForEachRealTap(h, y, [&](Index k, Index source) {
        *line++ = {(image * h.source + source - origin) % size * w.source * tiles_.pitch,
                   k * w.taps};
      });
      listed[i] = {i * w.target * target_pitch, first, line};
      if (++y == h.target) y = 0, ++image;
    }
    args_.source = ring, args_.rows = listed, args_.rows_end = args_.rows + rows.size();
    args_.target = &out, args_.target_step = target_pitch;
    for (const RingTiles::Tile& tile : tiles_.tiles) {
      args_.segments = tile.first, args_.segments_end = tile.end;
      args_.targets = tile.targets.size(), args_.target_at = at + tile.targets.first * target_pitch;
      uk_.dwconv(args_);
    }
  }

 private:
  const Problem& p_;
  const Microkernels& uk_;
  const RingTiles& tiles_;
  float* const taps_;
  Reusable &rows_, &lines_;
  DwconvArgs args_ = {};
};

}  // namespace jk
