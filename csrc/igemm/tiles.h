// Winograd's tiles: 4x4 targets, and the sources that they read.
#pragma once

#include "igemm/arrays.h"
#include "igemm/grid.h"

namespace jk {

constexpr Index kPlanes = 36;
constexpr double kWorkPerTransform = 250;  // of one channel of a tile, or of one filter

// Planes are padded apart, so that they miss each other's cache sets.
inline Index PaddedPlane(Index floats) { return RoundUp(floats, 32) + 16; }

inline Grid TileGrid(const Convolution& p) {
  return {p.batch, {1, CeilDiv(p.axes[1].target, 4), CeilDiv(p.axes[2].target, 4)}};
}

inline const WinogradKernels& TransformsOf(const Convolution& p, const Microkernels& uk) {
  return p.dot ? *p.dot->winograd : uk.winograd;
}

// That of a pass's products, and of the transforms of so many tiles on both sides.
inline Cost TileCost(const Convolution& p, Index lanes) {
  constexpr double kMovesPerTransform = 3;
  const double cells = double(p.weight_batch) * p.groups * TileGrid(p).count() * kPlanes;
  const Index sources = CeilDiv(p.source_per_group, lanes),
              targets = CeilDiv(p.target_per_group, lanes);
  Cost c = ArrayCost(p, lanes);
  c.products = cells * p.source_per_group * targets, c.steps = cells / 2;
  c.moves += kMovesPerTransform * cells * (sources + targets);
  c.transposes = 2 * Images(p) *
                 (SourceView(p).Transposes(p.source_per_group, lanes) +
                  TargetView(p).Transposes(p.target_per_group, lanes));
  return c;
}

class Tiles {
 public:
  // The transforms read whole vectors.
  static bool IsStaged(const Convolution& p, const Microkernels& uk) {
    return Source::IsStaged(p) || p.source_per_group % uk.lanes;
  }

  Tiles(const Problem& p, const Microkernels& uk, Workspace& workspace)
      : p_(p),
        source_(p, uk, workspace, IsStaged(p, uk)),
        zeros_(workspace.Next().Get(p.source_per_group + uk.lanes)),
        rows_(workspace.Next().Get<PixelRow>(6 * units_)),
        pixels_(workspace.Next().Get<const float*>(kPlanes * units_)) {
    Zero(zeros_, p.source_per_group + uk.lanes);
  }

  // Calls use(place in the block, pixels) with the square of sources that each tile reads. There is
  // one square for each unit of the channels, kPlanes apart.
  template <class Use>
  void ForEach(Range block, Index first_image, Index group, Range channels, Use use) {
    const Axis &h = p_.axes[1], &w = p_.axes[2];
    const Grid grid = TileGrid(p_);
    auto [images, box] = grid.Bounds(block);
    for (int i : {1, 2}) box[i] = Reads(p_.axes[i], {4 * box[i].first, 4 * box[i].end});
    source_.Fetch({first_image + images.first, first_image + images.end}, box, group, channels);
    // A tile that overhangs the target reads nothing that only its overhang would.
    const Range rows = RealReads(h, {0, h.target}), columns = RealReads(w, {0, w.target});
    const Index side = 3 + w.taps;
    grid.ForEachRun(block, [&](const Grid::Run& r) {
      const Index top = 4 * r.y - h.pad;
      const Range ys = Range{top, top + side}.Within(rows);
      PixelRow* row = rows_;
      for (Index unit = 0; unit < units_; ++unit) {
        for (Index y = ys.first; y < ys.end; ++y)
          *row++ = source_.RowAt(first_image + r.image, 0, y, unit * SourceUnit(p_));
      }
      bool was_inside = false;
      for (Index tile = r.x.first; tile < r.x.end; ++tile) {
        const Index left = 4 * tile - w.pad;
        const Range xs = Range{left, left + side}.Within(columns);
        const bool is_inside = ys.size() * xs.size() == side * side;
        const bool is_shifted = std::exchange(was_inside, is_inside) && is_inside;
        for (Index unit = 0; unit < units_; ++unit) {
          const float** const square = pixels_ + unit * kPlanes;
          const PixelRow* own = rows_ + unit * ys.size();
          if (is_shifted && !own->offsets) {
            for (Index i = 0, step = 4 * own->step; i < side * side; ++i) square[i] += step;
            continue;
          }
          if (!is_inside) std::fill_n(square, kPlanes, zeros_);
          for (Index y = ys.first; y < ys.end; ++y) {
            const PixelRow from = *own++;
            for (Index x = xs.first; x < xs.end; ++x) square[(y - top) * side + x - left] = from[x];
          }
        }
        use(r.offset + tile - r.x.first, pixels_);
      }
    });
  }

  // Whether a cell of 2x2, as in Microkernels::quiet_cells, has none of the source's own pixels.
  bool IsPadding(const float* const* pixels, int cell) const {
    const float* const* const corner = pixels + cell / 3 * 12 + cell % 3 * 2;
    return corner[0] == zeros_ && corner[1] == zeros_ && corner[6] == zeros_ && corner[7] == zeros_;
  }

 private:
  const Problem& p_;
  Source source_;
  float* const zeros_;
  const Index units_ = p_.source_per_group / SourceUnit(p_);
  PixelRow* const rows_;
  const float** const pixels_;
};

}  // namespace jk
