// The windows of a pooling layer, as offsets in x.
#pragma once

#include <vector>

#include "runtime/kernels.h"

namespace jk {

inline double Work(const Pooling& p) {
  const auto all = [&](Index Axis::*field) { return double(Volume(Along(p.axes, field))); };
  const double moved = all(&Axis::source) * (1 + p.backward) + all(&Axis::target);
  return p.images * p.channels * (all(&Axis::target) * all(&Axis::taps) + kWorkPerFloat * moved);
}

// Calls use(targets) for adjacent targets of a row of y whose windows are cut alike, with `taps`
// set to the first one's. Rows are counted through the batch. A tap in the padding is -1 or left
// out.
template <class Use>
void ForEachWindow(const Axis (&axes)[3], Index channels, Index row, Range targets,
                   bool lists_padding, std::vector<Index>& taps, Use use) {
  const Axis &d = axes[0], &h = axes[1], &w = axes[2];
  const Index plane = row / h.target, image = plane / d.target;
  const Range whole = {CeilDiv(w.pad, w.stride),
                       FloorDiv(w.source + w.pad - Extent(w), w.stride) + 1};
  const auto holds = [](const Axis& a, Index source) { return source >= 0 && source < a.source; };
  for (Index first = targets.first, end; first < targets.end; first = end) {
    end = first >= whole.first && first < whole.end ? min(whole.end, targets.end) : first + 1;
    taps.clear();
    ForEachTap(d, plane % d.target, [&](Index, Index z) {
      ForEachTap(h, row % h.target, [&](Index, Index y) {
        ForEachTap(w, first, [&](Index, Index x) {
          if (holds(d, z) && holds(h, y) && holds(w, x)) {
            taps.push_back((((image * d.source + z) * h.source + y) * w.source + x) * channels);
          } else if (lists_padding) {
            taps.push_back(-1);
          }
        });
      });
    });
    use(Range{first, end});
  }
}

}  // namespace jk
