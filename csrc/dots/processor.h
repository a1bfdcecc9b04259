// What an entry asks of the processor. That has the entry's ISA, so the system saves its registers.
#pragma once

#include "ukernels/vector.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace jk::JK_ISA {

JK_INLINE Support SupportIf(bool is_present, bool is_faster = true) {
  return !is_present ? Support::kAbsent : is_faster ? Support::kPreferred : Support::kPresent;
}

#if defined(__x86_64__)
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};
#endif

}  // namespace jk::JK_ISA
