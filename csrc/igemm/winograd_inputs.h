// Winograd's transformed inputs, and the part of the guard that judges them.
#pragma once

#include "igemm/doubts.h"

namespace jk {

// Those of one block of tiles, in scratch: [chunk][plane][tile][input], and then a mark for each
// tile, which is 1 if the guard accepts it.
class WinogradInputs {
 public:
  WinogradInputs(const Convolution& p, Index chunk, Index tiles)
      : inputs_{0, p.source_per_group},
        chunk_(chunk),
        tiles_(tiles),
        plane_(PaddedPlane(tiles * chunk)) {}

  Index chunks() const { return inputs_.Parts(chunk_); }
  Range Chunk(Index number) const { return inputs_.Part(number, chunk_); }
  Index Offset(Index chunk, Index plane) const { return (chunk * kPlanes + plane) * plane_; }
  Index Tile(Index place) const { return place * chunk_; }
  Index Mark(Index place) const { return Offset(chunks(), 0) + place; }
  Index floats() const { return RoundUp(Mark(tiles_), kMaxLanes); }

  // Of some of a block's tiles. `group` is counted through the weight batch.
  void Transform(const Convolution& p, const Microkernels& uk, Tiles& tiles, Index group,
                 Range block, Range own, Doubts& doubts, float* to) const {
    const Index index = group / p.groups, first = index * TileGrid(p).count() + own.first;
    const Index unit = SourceUnit(p);
    const auto transform = [&](Index n, const float* const* pixels) {
      const Index place = own.first - block.first + n;
      const int quiet = p.dot ? 0 : uk.quiet_cells(pixels, unit, inputs_.size() / unit);
      bool is_quiet = false;
      for (int cell = 0; quiet > 0 && quiet >> cell; ++cell) {
        is_quiet |= quiet >> cell & 1 && !tiles.IsPadding(pixels, cell);
      }
      if (quiet == kNotFinite) doubts.AddImageOf(first + n);
      if (is_quiet) doubts.AddTile(first + n);
      to[Mark(place)] = quiet != kNotFinite && !is_quiet;
      for (Index i = 0; to[Mark(place)] && i < chunks(); ++i) {
        const Range chunk = Chunk(i);
        for (Index u = unit < inputs_.size() ? chunk.first / unit : 0; u * unit < chunk.end; ++u) {
          const Range part = chunk.Within({u * unit, (u + 1) * unit});
          TransformsOf(p, uk).input(pixels + u * kPlanes, part.first - u * unit, part.size(),
                                    to + Offset(i, 0) + Tile(place) + (part.first - chunk.first),
                                    plane_);
        }
      }
    };
    tiles.ForEach(own, index * p.batch, group % p.groups, inputs_, transform);
  }

 private:
  Range inputs_;
  Index chunk_, tiles_, plane_;
};

}  // namespace jk
