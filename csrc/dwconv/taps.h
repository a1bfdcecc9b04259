// Packs the taps, and lists those that do not read padding, in the forms that DwconvArgs takes.
#pragma once

#include <cstdlib>

#include "runtime/convolution.h"

namespace jk {

// Where the weights of one target channel lie, in slots. The backward pass walks them in reverse.
struct TapOrder {
  Index first, channel_step;
  Sizes step;

  explicit TapOrder(const Convolution& p) : first(0), channel_step(p.channels_first ? Taps(p) : 1) {
    Index unit = p.channels_first ? 1 : p.source_per_group;
    for (int i = 2; i >= 0; unit *= p.axes[i--].taps) {
      step[i] = p.backward ? -unit : unit;
      if (p.backward) first += (p.axes[i].taps - 1) * unit;
    }
  }
};

// Calls use(vector's number, its channels). A ragged last vector moves back.
template <class Use>
void ForEachVector(const Microkernels& uk, Range channels, Use use) {
  const Index lanes = min(channels.size(), uk.lanes);
  for (Index n = 0, next = channels.first; next < channels.end; ++n, next += uk.lanes) {
    const Index first = min(next, channels.end - lanes);
    use(n, Range{first, first + lanes});
  }
}

// Each vector of channels has a vector for each tap.
inline Index TapSlots(const Convolution& p) { return Taps(p) * p.source_per_group; }

inline void PackTaps(const Problem& p, const Microkernels& uk, Index weight_index, Range channels,
                     float* packed) {
  const float* weights = p.weights + weight_index * Weights(p);
  const Index taps = TapSlots(p), all = TargetChannels(p);
  ForEachVector(uk, channels, [&](Index n, Range c) {
    float* to = packed + n * taps * uk.lanes;
    if (p.channels_first) {
      uk.transpose(weights, {c.first * taps, c.size(), taps, taps}, to, uk.lanes);
    } else {
      uk.read({weights}, {c.first, taps, c.size(), all}, to, uk.lanes);
    }
  });
}

template <class Use>
void ForEachRealTap(const Axis& a, Index target, Use use) {
  ForEachTap(a, target, [&](Index k, Index source) {
    if (source >= 0 && source < a.source) use(k, source);
  });
}

// Calls use(targets, the sources that they may read) for each of the sequences packed in a row.
template <class Use>
void ForEachSequence(const Problem& p, Index image, Range targets, Use use) {
  const Axis& a = p.axes[2];
  if (!p.segment_positions) return use(targets, Range{0, a.source});
  // x may start before y, with the state, which belongs to the first sequence.
  const Index tokens = p.backward ? a.source : a.target, early = std::abs(a.source - a.target);
  const Index shift = p.backward ? early : 0;
  const Index limit = min(tokens, targets.end - shift + Extent(a));
  const std::int32_t* segment_positions = p.segment_positions + image * tokens;
  for (Index first = targets.first, end; first < targets.end; first = end) {
    Index stop = max<Index>(first - shift + 1, 1);
    while (stop < limit && segment_positions[stop]) ++stop;
    end = min(stop + shift, targets.end);
    const Range sources =
        p.backward ? Range{0, stop} : Range{first - segment_positions[first] + early, a.source};
    use(Range{first, end}, sources.Within({0, a.source}));
  }
}

// The axis along which a tile lies. Its targets are `gap` apart, a multiple of the input dilation,
// so one tap's sources are `step` apart. Taps `chain` apart then share sources, and form segments:
// stride 2 gives one of the even taps and one of the odd. A dilation that the gap does not match
// leaves each tap alone.
class TileAxis {
 public:
  TileAxis(const Axis& a, Index gap)
      : a_(a),
        gap_(gap),
        step_(a.stride * gap / a.input_dilation),
        chain_(a.stride * gap % a.dilation ? a.taps : min(a.stride * gap / a.dilation, a.taps)) {}

  Index gap() const { return gap_; }
  Index step() const { return step_; }
  Index chain() const { return chain_; }

  // Calls use(first target, count) for each tile of at most `tile` targets.
  template <class Use>
  void ForEachTile(Range targets, Index tile, Use use) const {
    for (Index left = targets.first; left < targets.end; left += tile * gap_) {
      for (Index first = left; first < min(left + gap_, targets.end); ++first) {
        use(first, min(CeilDiv(targets.end - first, gap_), tile));
      }
    }
  }

  // Writes at most one segment for each tap, and returns their end. Source s lies at `origin` plus
  // s times `pitch`, and only those in `real` are read.
  TapSegment* List(Index first, Index count, Range real, Index origin, Index pitch, Index tap_step,
                   TapSegment* to) const {
    for (Index k = 0; k < chain_; ++k) {
      const Index at = first * a_.stride + k * a_.dilation - a_.pad;
      const Index source = FloorDiv(at, a_.input_dilation);
      if (source * a_.input_dilation != at) continue;
      const Range met = {CeilDiv(real.first - source, step_), CeilDiv(real.end - source, step_)};
      const Range taps =
          Range{met.first - count + 1, met.end}.Within({0, CeilDiv(a_.taps - k, chain_)});
      const Index parts = met.size() > 0 ? CeilDiv(taps.size(), kSegmentTaps) : 0;
      for (Index part = 0; part < parts; ++part) {
        const Range own = parts == 1 ? taps : taps.Share(part, parts);
        const Range read = met.Within({own.first, own.end + count - 1});
        *to++ = {origin + (source + own.first * step_) * pitch, (k + own.first * chain_) * tap_step,
                 ((1u << read.size()) - 1) << (read.first - own.first), int(own.size())};
      }
    }
    return to;
  }

 private:
  Axis a_;
  Index gap_, step_, chain_;
};

}  // namespace jk
