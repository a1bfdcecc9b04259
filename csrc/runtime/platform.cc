#include "runtime/platform.h"

#include <algorithm>
#include <bitset>
#include <cstdint>
#include <new>

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>
#elif defined(__APPLE__)
#include <sys/sysctl.h>
#endif

namespace jk {
namespace {

// Asking takes microseconds under a hypervisor, so it is done once.
struct Processor {
  std::bitset<32> features;
  Index cache_bytes = 0;  // of the second level, if it is known

  Processor();
  void Set(Feature feature, bool is_present) { features[int(feature)] = is_present; }
};

#if defined(__x86_64__)
// The bits are those of Intel's manual.
struct Cpuid {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;

  explicit Cpuid(unsigned leaf, unsigned subleaf = 0) {
    __get_cpuid_count(leaf, subleaf, &eax, &ebx, &ecx, &edx);
  }
};

template <class... Numbers>
bool HasBits(unsigned word, Numbers... bits) {
  return ((word >> bits & 1) && ...);
}

Processor::Processor() {
  const Cpuid basic(1), extended(7), later(7, 1);
  unsigned saved = 0;  // the registers that the system saves
  if (HasBits(basic.ecx, 27)) asm volatile("xgetbv" : "=a"(saved) : "c"(0) : "edx");
  const bool has_avx2 =
      HasBits(saved, 1, 2) && HasBits(basic.ecx, 12, 29) && HasBits(extended.ebx, 5);
  const bool has_avx512 = has_avx2 && HasBits(saved, 5, 6, 7) && HasBits(extended.ebx, 16, 30, 31);
  Set(Feature::kAvx2, has_avx2);
  Set(Feature::kAvx512, has_avx512);
  Set(Feature::kAvxVnni, has_avx2 && HasBits(later.eax, 4));
  Set(Feature::kAvx512Vnni, has_avx512 && HasBits(extended.ecx, 11));
  Set(Feature::kAvx512Bf16, has_avx512 && HasBits(later.eax, 5));
  Set(Feature::kAmxBf16, has_avx512 && HasBits(extended.edx, 22, 24));
  Set(Feature::kAmxInt8, has_avx512 && HasBits(extended.edx, 24, 25));
  Set(Feature::kMadeByAmd, Cpuid(0).ebx == signature_AMD_ebx);
  // Some of Intel's servers give too small a size in AMD's leaf.
  const Cpuid cache(4, 2);
  const Index ways = (cache.ebx >> 22) + 1, sets = Index(cache.ecx) + 1;
  const bool is_second_level = (cache.eax >> 5 & 7) == 2;
  cache_bytes = is_second_level ? ways * sets * kLineBytes : (Cpuid(0x80000006).ecx >> 16) << 10;
}
#elif defined(__aarch64__) && defined(__linux__)
// The bits are those of asm/hwcap.h, which an old system has only some of.
Processor::Processor() {
  constexpr int kIdentity = 11, kDot = 20, kBf16 = 14;
  std::uint64_t identity = 0;
  if (getauxval(AT_HWCAP) >> kIdentity & 1) asm volatile("mrs %0, midr_el1" : "=r"(identity));
  Set(Feature::kArmDot, getauxval(AT_HWCAP) >> kDot & 1);
  Set(Feature::kArmBf16, getauxval(AT_HWCAP2) >> kBf16 & 1);
  Set(Feature::kMadeByArm, (identity >> 24 & 255) == 'A');
}
#elif defined(__aarch64__) && defined(__APPLE__)
// 0 if the system does not know the name. A narrower number fills the low bytes.
Index SystemNumber(const char* name) {
  Index number = 0;
  std::size_t size = sizeof number;
  return sysctlbyname(name, &number, &size, nullptr, 0) ? 0 : number;
}

Processor::Processor() {
  Set(Feature::kArmDot, SystemNumber("hw.optional.arm.FEAT_DotProd"));
  Set(Feature::kArmBf16, SystemNumber("hw.optional.arm.FEAT_BF16"));
  cache_bytes = SystemNumber("hw.l2cachesize");
}
#else
Processor::Processor() = default;
#endif

const Processor& ThisProcessor() {
  static const Processor processor;
  return processor;
}

// Linux saves AMX's registers only for a process that has asked, and it may refuse.
bool AreTilesGranted() {
#if defined(__x86_64__) && defined(__linux__)
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  static const bool are_granted = !syscall(SYS_arch_prctl, kRequestPermission, kTileData);
  return are_granted;
#else
  return false;
#endif
}

}  // namespace

bool Has(Feature feature) {
  const bool needs_tiles = feature == Feature::kAmxBf16 || feature == Feature::kAmxInt8;
  return ThisProcessor().features[int(feature)] && (!needs_tiles || AreTilesGranted());
}

// A much larger cache is shared with other cores.
Index CacheFloats() {
  return std::clamp<Index>(ThisProcessor().cache_bytes, 512 << 10, 1 << 20) / sizeof(float);
}

void* AllocateLines(std::size_t bytes) { return operator new(bytes, std::align_val_t(kLineBytes)); }

void FreeLines(void* lines) { operator delete(lines, std::align_val_t(kLineBytes)); }

// The advice covers each huge page that the array touches, since its neighbours in the block share
// those at its ends.
void AskForHugePages([[maybe_unused]] void* array, [[maybe_unused]] std::size_t bytes) {
#ifdef __linux__
  constexpr std::uintptr_t kHuge = 2 << 20;
  if (!array || bytes < kHuge / 2) return;
  const auto start = reinterpret_cast<std::uintptr_t>(array);
  const auto first = start / kHuge * kHuge, end = (start + bytes + kHuge - 1) / kHuge * kHuge;
  madvise(reinterpret_cast<void*>(first), end - first, MADV_HUGEPAGE);
#endif
}

void Pause() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

}  // namespace jk
