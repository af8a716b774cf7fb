// Which builds of the kernels this processor can run.
#pragma once

#include <vector>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif
#if defined(__linux__)
#include <sys/auxv.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace tokenmill {

extern const Kernels portable, avx2, avx2_vnni, avx512, avx512_vnni, avx512_bf16, amx, neon_dot,
    neon_i8mm;

// Slowest first.
inline std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable{&portable};
#if defined(ONE_SET)
#elif defined(__x86_64__)
  // Not every compiler's __builtin_cpu_supports knows F16C and AVX-VNNI.
  unsigned a, b, c, d;
  bool f16c = __get_cpuid(1, &a, &b, &c, &d) && c & bit_F16C;
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma") || !f16c) return usable;
  usable.push_back(&avx2);
  if (__get_cpuid_count(7, 1, &a, &b, &c, &d) && a & bit_AVXVNNI) usable.push_back(&avx2_vnni);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return usable;
  }
  usable.push_back(&avx512);
  if (!__builtin_cpu_supports("avx512vnni")) return usable;
  usable.push_back(&avx512_vnni);
  if (!__builtin_cpu_supports("avx512bf16")) return usable;
  usable.push_back(&avx512_bf16);
#if defined(__linux__)  // A process must ask for the tiles' state.
  constexpr int kAmxInt8 = 1 << 25, kRequestPermission = 0x1023, kTileData = 18;
  __cpuid_count(7, 0, a, b, c, d);
  if (d & kAmxInt8 && syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0)
    usable.push_back(&amx);
#endif
#elif defined(__aarch64__) && defined(__APPLE__)
  usable.push_back(&neon_dot);
#elif defined(__aarch64__) && defined(__linux__)
  constexpr int kI8mm = 1 << 13;  // Older headers lack HWCAP2_I8MM.
  if (!(getauxval(AT_HWCAP) & HWCAP_ASIMDDP)) return usable;
  usable.push_back(&neon_dot);
  if (getauxval(AT_HWCAP2) & kI8mm) usable.push_back(&neon_i8mm);
#endif
  return usable;
}

}  // namespace tokenmill
