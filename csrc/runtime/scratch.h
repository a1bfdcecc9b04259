// A thread's temporary memory.
#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <new>

#include "runtime/geometry.h"

namespace jk {

// Uninitialised floats, aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(Index floats) {
    void* memory = nullptr;
    if (floats && posix_memalign(&memory, kLineBytes, floats * sizeof(float))) {
      throw std::bad_alloc();
    }
    floats_.reset(static_cast<float*>(memory));
  }
  operator float*() const { return floats_.get(); }

 private:
  std::unique_ptr<float, void (*)(void*)> floats_{nullptr, std::free};
};

// XLA puts a program's temporaries in one block, which the allocator maps afresh on each call.
// Faulting that in 4 KiB at a time costs more than computing it. The advice covers each huge page
// that the array touches, since its neighbours in the block share those at its ends.
inline void AskForHugePages([[maybe_unused]] void* array, [[maybe_unused]] std::uintptr_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHuge = 2 << 20;
  if (!array || bytes < kHuge / 2) return;
  const auto start = reinterpret_cast<std::uintptr_t>(array);
  const auto first = start / kHuge * kHuge, end = (start + bytes + kHuge - 1) / kHuge * kHuge;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

inline void Zero(float* floats, Index count) { std::memset(floats, 0, count * sizeof(float)); }

// Rows whose distance has a large power of two in it fall into few sets of a cache.
inline Index Pitch(Index floats, Index lanes) {
  const Index whole = RoundUp(floats, lanes);
  return whole < 128 ? whole : max(whole, whole / 128 * 128 + 16);
}

}  // namespace jk
