// Makes an entry of the table of dot products from an instruction for pairs of bfloat16.
//
// A Dot has Add(sum, a, b), as in ukernels/tile.h; OnThisProcessor(); and Narrowed(low, high),
// which rounds two vectors into one.
#pragma once

#include "ukernels/rows.h"
#include "ukernels/wgrad.h"

namespace jk::JK_ISA {

// Each lane's lower half is from `first`. Both hold bfloat16 numbers in their upper halves.
JK_INLINE Vec Paired(Vec first, Vec second) {
  return BitCast<Vec>(BitCast<Words>(first) >> 16 | (BitCast<Words>(second) & 0xffff0000));
}

template <class Dot>
void PackInputs(const Input& x, const Rows& r, float* to, Index pitch) {
  const Index count = r.count, step = r.step;
  WithLoader(x, [&](auto load) JK_LAMBDA {
    for (Index left = r.rows, at = r.at; left > 0; --left, at += step, to += pitch) {
      Index c = 0;
      for (; c + 2 * kLanes <= count; c += 2 * kLanes) {
        Store(to + c / 2, Dot::Narrowed(load(at + c, kLanes), load(at + c + kLanes, kLanes)));
      }
      if (c == count) continue;
      const Vec high = c + kLanes < count ? load(at + c + kLanes, count - c - kLanes) : Vec{};
      Store(to + c / 2, Dot::Narrowed(load(at + c, Min(count - c, kLanes)), high));
    }
  });
}

// Weights that are float32, and that are not to be rounded, were widened from bfloat16.
inline void PackWeights(const Input& w, const Rows& r, float* panels, Index panel_step) {
  const Index step = r.step;
  WithWeights(w, [&](auto load, Index bytes) JK_LAMBDA {
    const std::uintptr_t ahead = reinterpret_cast<std::uintptr_t>(w.data) + 8 * step * bytes;
    for (Index left = r.rows, at = r.at; left > 0; left -= 2, at += 2 * step, panels += kPanel) {
      ForEachVector(r.count, [&](Index c, Index lanes) JK_LAMBDA {
        const Index row = c / kLanes % 2;  // The two rows take turns, as a line holds two vectors.
        __builtin_prefetch(reinterpret_cast<void*>(ahead + (at + row * step + c) * bytes));
        Store(panels + c / kPanel * panel_step + c % kPanel,
              Paired(load(at + c, lanes), left > 1 ? load(at + step + c, lanes) : Vec{}));
      });
    }
  });
}

// An odd last row is paired with zeros.
inline void PairRows(const PairArgs& p) {
  const auto pair = [&](auto round) JK_LAMBDA {
    float* to = p.to;
    for (Index k = 0; k < p.count; k += 2, to += p.pitch) {
      const float* const first = p.rows[k] + p.offset;
      const float* const second = k + 1 < p.count ? p.rows[k + 1] + p.offset : nullptr;
      ForEachVector(p.width, [&](Index c, Index lanes) JK_LAMBDA {
        Store(to + c, Paired(round(LoadLanes<Vec>(first + c, lanes)),
                             second ? round(LoadLanes<Vec>(second + c, lanes)) : Vec{}));
      });
    }
  };
  p.rounds ? pair([](Vec value) JK_LAMBDA { return BitCast<Vec>(RoundedBits(value)); })
           : pair([](Vec value) JK_LAMBDA { return value; });
}

template <class Dot>
constexpr DotKernel EntryOf(const char* name, void (*igemm)(const IgemmArgs&) = Igemm<Dot>,
                            void (*wgrad)(const WgradArgs&) = Wgrad<Dot>, Index speed = 1) {
  return {
      name,  2,       Type::kBF16, false, Dot::OnThisProcessor, speed, PackInputs<Dot>, PackWeights,
      igemm, nullptr, PairRows,    wgrad};
}

}  // namespace jk::JK_ISA
