// The steps by channel, for sums of any shape. They hold no vector type, so they serve scalars too.
#pragma once

#include "runtime/arrays.h"

namespace jk {

// for_each(use) calls use(sum, load) for each sum, where load(row) is its number in a row.
template <class ForEach>
inline __attribute__((always_inline)) void ApplySteps(const ChannelSteps& steps, ForEach for_each) {
#define JK_STEP(formula) \
  for_each([&](auto& z, auto load) __attribute__((always_inline)) { formula; })
  if (const float* const bias = steps.bias) JK_STEP(z += load(bias));
  for (Index i = 0, at = 0; i < steps.pairs; ++i, at += steps.pair_step) {
    const float *const scale = steps.scale + at, *const shift = steps.shift + at;
    if (__builtin_expect(steps.divides && steps.divides[i], 0)) {
      JK_STEP(z = z / load(scale) + load(shift));
    } else {
      JK_STEP(z = z * load(scale) + load(shift));
    }
  }
#undef JK_STEP
}

}  // namespace jk
