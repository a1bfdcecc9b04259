// Loops over the vectors of an array's rows.
#pragma once

#include "ukernels/activations.h"
#include "ukernels/steps.h"
#include "ukernels/storage.h"

namespace jk::JK_ISA {

// Calls use(column, lanes) for each vector of a row.
template <class Use>
JK_INLINE void ForEachVector(Index count, Use use) {
  Index c = 0;
  for (; c + kLanes <= count; c += kLanes) use(c, kLanes);
  if (c < count) use(c, (count - c) & (kLanes - 1));
}

// Calls use(offset in the array, offset in scratch, lanes) for each vector of some rows.
template <class Use>
JK_INLINE void ForEachVector(const Rows& r, Index pitch, Use use) {
  const Index count = r.count, step = r.step;
  Index rows = r.rows, at = r.at, own = 0;
  if (kIsTuned && count == kLanes) {
    for (; rows > 0; --rows, at += step, own += pitch) use(at, own, kLanes);
  }
  for (; rows > 0; --rows, at += step, own += pitch) {
    ForEachVector(count, [&](Index c, Index n) JK_LAMBDA { use(at + c, own + c, n); });
  }
}

// For sums that are all of the vector of channels from `first`.
template <int kCount>
JK_INLINE void ApplySteps(const ChannelSteps& steps, Index first, Vec (&sums)[kCount]) {
  ApplySteps(steps, [&](auto use) JK_LAMBDA {
    JK_UNROLL for (Vec& sum : sums)
        use(sum, [&](const float* row) JK_LAMBDA { return Load(row + first); });
  });
}

// Calls use(load), where load(offset, lanes) is the input times the epilogue's derivative. Where
// that is 0, so is the product, even of a NaN.
template <class Use>
JK_INLINE void WithLoader(const Input& in, Use use) {
  const void *data = in.data, *saved = in.saved;
  const Vec low = Splat(in.clamp.low), high = Splat(in.clamp.high);
  WithType(in.type, [&](auto type) JK_LAMBDA {
    constexpr Type kType = decltype(type)::value;
    if (!saved) {
      use([=](Index at, Index n) JK_LAMBDA { return LoadAs<kType>(data, at, n); });
    } else if (in.saved_is_output) {
      use([=](Index at, Index n) JK_LAMBDA {
        return Inside(LoadAs<kType>(saved, at, n), low, high, LoadAs<kType>(data, at, n));
      });
    } else {
      use([=](Index at, Index n) JK_LAMBDA {
        const Vec derivative = LoadAs<kType>(saved, at, n);
        return derivative == 0.0f ? Vec{} : derivative * LoadAs<kType>(data, at, n);
      });
    }
  });
}

}  // namespace jk::JK_ISA
