// Which builds of the kernels this processor can run.
#pragma once

#include <vector>

#include "kernels.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__linux__)
#include <sys/auxv.h>
#endif

namespace tokenmill {

extern const Kernels portable, avx2, avx2_vnni, avx512, avx512_vnni, avx512_bf16, neon_dot;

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
  if (__builtin_cpu_supports("avx512bf16")) usable.push_back(&avx512_bf16);
#elif defined(__aarch64__) && defined(__APPLE__)
  usable.push_back(&neon_dot);
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) usable.push_back(&neon_dot);
#endif
  return usable;
}

}  // namespace tokenmill
