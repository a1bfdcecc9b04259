// What differs between systems.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include "runtime/geometry.h"

namespace jk {

// A hint that the thread is spinning.
inline void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// The floats that fit one core's second-level cache. A much larger one is shared with other cores.
inline Index CacheFloats() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  static const Index bytes = sysconf(_SC_LEVEL2_CACHE_SIZE);
#else
  constexpr Index bytes = 0;
#endif
  return clamp<Index>(bytes, 512 << 10, 1 << 20) / sizeof(float);
}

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

}  // namespace jk
