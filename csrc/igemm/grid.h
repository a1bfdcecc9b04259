// The pixels or tiles of a batch in row-major order, which are the rows of a GEMM.
#pragma once

#include "runtime/geometry.h"

namespace jk {

struct Grid {
  Index images;
  Sizes sizes;

  Index count() const { return images * Volume(sizes); }

  // Some adjacent cells of one row. `offset` is the first one's place in its block.
  struct Run {
    Index image, z, y;
    Range x;
    Index offset;
  };

  template <class Use>
  void ForEachRun(Range block, Use use) const {
    const Index row = block.first / sizes[2], plane = row / sizes[1];
    Run r = {plane / sizes[0], plane % sizes[0], row % sizes[1], {block.first % sizes[2], 0}, 0};
    for (; r.offset < block.size(); r.offset += r.x.size(), r.x.first = 0) {
      r.x.end = min(sizes[2], r.x.first + block.size() - r.offset);
      use(r);
      if (++r.y == sizes[1] && (r.y = 0, ++r.z == sizes[0])) r.z = 0, ++r.image;
    }
  }

  // The images and the box that hold a block.
  std::pair<Range, Box> Bounds(Range block) const {
    Box box;
    Index first = block.first, last = block.end - 1;
    for (int i = 2; i >= 0; first /= sizes[i], last /= sizes[i--]) {
      const bool wraps = first / sizes[i] != last / sizes[i];
      box[i] = wraps ? Range{0, sizes[i]} : Range{first % sizes[i], last % sizes[i] + 1};
    }
    return {{first, last + 1}, box};
  }
};

// A grid, cut into about so many even blocks.
class Blocks {
 public:
  // A block that is `compact` has bounds that are not much larger than itself.
  Blocks(const Grid& grid, Index wanted, bool compact) : unit_(grid.count()) {
    const Index size = CeilDiv(grid.count(), wanted);
    const auto [depth, height, width] = grid.sizes;
    for (const Index inner : {depth * height * width, height * width, width}) {
      if (compact && inner >= size) unit_ = inner;
    }
    parts_ = unit_ == grid.count() ? min(wanted, unit_) : CeilDiv(unit_, size);
    count_ = grid.count() / unit_ * parts_;
  }

  Index count() const { return count_; }
  Index largest() const { return CeilDiv(unit_, parts_); }
  Range operator[](Index number) const {
    const Index first = number / parts_ * unit_;
    return Range{first, first + unit_}.Share(number % parts_, parts_);
  }

 private:
  Index unit_, parts_, count_;
};

}  // namespace jk
