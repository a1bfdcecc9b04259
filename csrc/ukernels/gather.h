// The microkernels that read pixels from wherever a table says: to copy them, or to mix them.
#pragma once

#include "ukernels/transfer.h"

namespace jk::JK_ISA {

template <Type kType>
__attribute__((noinline)) Vec LoadApart(const void* array, Index at, Index step, Index n) {
  using Element = std::conditional_t<kType == Type::kF32, float, std::uint16_t>;
  Element own[kLanes] = {};
  for (Index i = 0; i < n; ++i) own[i] = static_cast<const Element*>(array)[at + i * step];
  return LoadAs<kType>(own, 0, kLanes);
}

// The rows of a tile share each vector of the steps.
template <Type kType, int kRows>
JK_INLINE void GatherTile(const GatherArgs& p, Index row) {
  const void* const data = p.data;
  const Index step = p.channel_step, pitch = p.pitch;
  const Vec low = Splat(p.clamp.low), high = Splat(p.clamp.high);
  const ChannelSteps steps = p.steps;
  float* const to = p.to + row * pitch;
  Index starts[kRows];
  JK_UNROLL for (int r = 0; r < kRows; ++r) {
    starts[r] = p.rows.at + (p.offsets ? p.offsets[row + r] : (row + r) * p.rows.step);
  }
  ForEachVector(p.rows.count, [&](Index c, Index n) JK_LAMBDA {
    Vec values[kRows];
    JK_UNROLL for (int r = 0; r < kRows; ++r) {
      values[r] = __builtin_expect(step == 1, 1)
                      ? LoadAs<kType>(data, starts[r] + c, n)
                      : LoadApart<kType>(data, starts[r] + c * step, step, n);
    }
    ApplySteps(steps, c, values);
    JK_UNROLL for (int r = 0; r < kRows; ++r) {
      StoreLanes(to + r * pitch + c, AtMost(AtLeast(values[r], low), high), n);
    }
  });
}

void GatherRows(const GatherArgs& p) {
  constexpr int kRows = 4;
  WithType(p.type, [&](auto type) JK_LAMBDA {
    Index row = 0;
    for (; kIsTuned && row + kRows <= p.rows.rows; row += kRows)
      GatherTile<decltype(type)::value, kRows>(p, row);
    for (; row < p.rows.rows; ++row) GatherTile<decltype(type)::value, 1>(p, row);
  });
}

// So many vectors of a span, or some lanes of one.
template <Type kType, int kVectors>
JK_INLINE void ResampleTile(const ResampleArgs& p, const Span& span, Index c, Index n) {
  const Tap *const first = p.taps + span.first_tap, *const end = p.taps + span.end_tap;
  Vec sums[kVectors];
  JK_UNROLL for (Vec& sum : sums) sum = first < end && p.rows < p.rows_end ? -Vec{} : Vec{};
  for (const Tap* row = p.rows; row < p.rows_end; ++row) {
    for (const Tap* tap = first; tap < end; ++tap) {
      const Vec weight = Splat(row->weight * tap->weight);
      const Index at = row->at + tap->at + c;
      JK_UNROLL for (int v = 0; v < kVectors; ++v) sums[v] +=
          weight * LoadAs<kType>(p.x, at + v * kLanes, n);
    }
  }
  JK_UNROLL for (int v = 0; v < kVectors; ++v)
      StoreAs<kType>(p.y, p.at + span.at + c + v * kLanes, sums[v], n);
}

void Resample(const ResampleArgs& given) {
  const ResampleArgs p = given;
  WithType(p.type, [&](auto type) JK_LAMBDA {
    constexpr Type kType = decltype(type)::value;
    for (const Span* span = p.spans; span < p.spans_end; ++span) {
      const Span own = *span;
      Index c = 0;
      if constexpr (kIsTuned) {
        for (; c + 4 * kLanes <= own.count; c += 4 * kLanes)
          ResampleTile<kType, 4>(p, own, c, kLanes);
        for (; c + 2 * kLanes <= own.count; c += 2 * kLanes)
          ResampleTile<kType, 2>(p, own, c, kLanes);
      }
      for (; c < own.count; c += kLanes)
        ResampleTile<kType, 1>(p, own, c, Min(own.count - c, kLanes));
    }
  });
}

}  // namespace jk::JK_ISA
