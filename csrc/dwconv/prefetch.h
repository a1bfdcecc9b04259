// What the dwconv kernels fetch ahead of their tiles.
#pragma once

#include "runtime/convolution.h"

namespace jk {

// Whether to prefetch. That costs up to a quarter if the arrays are in the last-level cache, and
// saves up to half if not. A pass with more arithmetic hides the cost, and so starts sooner.
inline bool IsFromMemory(const Convolution& p) {
  const bool is_busy = p.backward || Work(p) > 2 * kWorkPerFloat * FloatsMoved(p);
  return FloatsMoved(p) > (is_busy ? 2.3e6 : 4e6);
}

// Adds to `prefetch` some elements of an array, to be fetched over so many tiles.
inline void AddPrefetch(Prefetch& prefetch, const void* array, Type type, Range elements,
                        Index tiles) {
  if (!array || elements.size() <= 0) return;
  const std::uintptr_t at = reinterpret_cast<std::uintptr_t>(array) + elements.first * Bytes(type);
  const Index bytes = elements.size() * Bytes(type);
  prefetch.streams[prefetch.count++] = {at, at + bytes, CeilDiv(bytes, kLineBytes * tiles)};
}

// Sets `prefetch` to these elements of a problem's arrays.
inline void AddPrefetch(Prefetch& prefetch, const Problem& p, Range sources, Range targets,
                        Index tiles) {
  prefetch.count = 0;
  AddPrefetch(prefetch, p.source.data, p.source.type, sources, tiles);
  AddPrefetch(prefetch, p.source.saved, p.source.type, sources, tiles);
  AddPrefetch(prefetch, p.target.residual, Bytes(p.target.type) == 1 ? Type::kF32 : p.target.type,
              targets, tiles);
  AddPrefetch(prefetch, p.target.data, p.target.type, targets, tiles);
  AddPrefetch(prefetch, p.backward ? p.forward_input.data : p.target.derivative,
              p.backward ? p.forward_input.type : p.target.type, targets, tiles);
}

}  // namespace jk
