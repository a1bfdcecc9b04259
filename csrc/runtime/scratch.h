// Temporary memory.
#pragma once

#include <cstring>
#include <deque>
#include <memory>
#include <new>

#include "runtime/geometry.h"
#include "ukernels/microkernels.h"

namespace jk {

// Uninitialised floats, aligned to a cache line.
class Scratch {
 public:
  explicit Scratch(Index floats)
      : floats_(static_cast<float*>(floats ? AllocateLines(floats * sizeof(float)) : nullptr),
                FreeLines) {}
  operator float*() const { return floats_.get(); }

 private:
  std::unique_ptr<float, void (*)(void*)> floats_;
};

// Scratch that is kept from call to call, so that it is neither faulted in again nor in another
// core's cache.
class Reusable {
 public:
  // Earlier contents last only if the count is the same.
  template <class T = float>
  T* Get(Index count) {
    const Index floats = CeilDiv(count * sizeof(T), sizeof(float));
#ifdef JK_EXACT_SCRATCH  // for the sanitizer
    const bool fits = floats == floats_;
#else
    const bool fits = floats <= floats_ && floats_ <= max<Index>(8 * floats, kSpareFloats);
#endif
    if (!fits) scratch_ = Scratch(floats), floats_ = floats;
    return reinterpret_cast<T*>(+scratch_);
  }

  void Trim() { Get(floats_ > kSpareFloats ? 0 : floats_); }

 private:
  static constexpr Index kSpareFloats = 2 << 20;  // More than this is not kept for a small need.
  Scratch scratch_{0};
  Index floats_ = 0;
};

using Arena = std::deque<Reusable>;

// Hands out a thread's scratch to its worker.
class Workspace {
 public:
  explicit Workspace(Arena& arena) : arena_(&arena) {}

  Reusable& Next() {
    return used_++ < arena_->size() ? (*arena_)[used_ - 1] : arena_->emplace_back();
  }

 private:
  Arena* arena_;
  std::size_t used_ = 0;
};

// Scratch that all the tasks of a run may use. It is a local of the calling thread, which keeps it.
template <class T = float>
class SharedScratch {
 public:
  explicit SharedScratch(Index count)
      : own_(depth_ < arena_.size() ? arena_[depth_] : arena_.emplace_back()),
        data_(own_.Get<T>(count)) {
    ++depth_;
  }
  SharedScratch(const SharedScratch&) = delete;
  ~SharedScratch() { own_.Trim(), --depth_; }

  operator T*() const { return data_; }

 private:
  static inline thread_local Arena arena_;
  static inline thread_local std::size_t depth_ = 0;
  Reusable& own_;
  T* const data_;
};

inline void Zero(float* floats, Index count) { std::memset(floats, 0, count * sizeof(float)); }

// Rows whose distance has a large power of two in it fall into few sets of a cache.
inline Index Pitch(Index floats, Index lanes) {
  const Index whole = RoundUp(floats, lanes);
  return whole < 128 ? whole : max(whole, whole / 128 * 128 + 16);
}

}  // namespace jk
