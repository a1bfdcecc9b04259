// A thread's temporary memory.
#pragma once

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

inline void Zero(float* floats, Index count) { std::memset(floats, 0, count * sizeof(float)); }

// Rows whose distance has a large power of two in it fall into few sets of a cache.
inline Index Pitch(Index floats, Index lanes) {
  const Index whole = RoundUp(floats, lanes);
  return whole < 128 ? whole : max(whole, whole / 128 * 128 + 16);
}

}  // namespace jk
