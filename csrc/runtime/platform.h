// All that differs between operating systems, and between processors of one architecture.
//
// Nothing here is inline, so a file that is compiled for one ISA may include it.
#pragma once

#include <cstddef>

#include "runtime/arrays.h"

#ifdef _WIN32
#define JK_EXPORT extern "C" __declspec(dllexport)
#else
#define JK_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace jk {

constexpr int kLineBytes = 64;

enum class Feature {
  kAvx2,    // with FMA and F16C
  kAvx512,  // F, BW and VL
  kAvxVnni,
  kAvx512Vnni,
  kAvx512Bf16,
  kAmxBf16,
  kAmxInt8,
  kArmDot,
  kArmBf16,
  kMadeByAmd,
  kMadeByArm
};

// Whether the processor has it, and the system lets it be used. The first question about AMX asks
// the system for that.
bool Has(Feature);

// The floats that fit one core's second-level cache.
Index CacheFloats();

// Aligned to a cache line. It throws std::bad_alloc.
void* AllocateLines(std::size_t bytes);
void FreeLines(void*);

// XLA puts a program's temporaries in one block, which the allocator maps afresh on each call.
// Faulting that in 4 KiB at a time costs more than computing it.
void AskForHugePages(void* array, std::size_t bytes);

// A hint that the thread is spinning.
void Pause();

}  // namespace jk
