// Which builds of the kernels this processor can run.
#pragma once

#include <vector>

#include "kernels.h"

namespace tokenmill {

extern const Kernels portable, avx2, avx512, avx512_bf16;

// Slowest first.
inline std::vector<const Kernels*> usable_kernels() {
  std::vector<const Kernels*> usable{&portable};
#if defined(__x86_64__)
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return usable;
  usable.push_back(&avx2);
  if (!__builtin_cpu_supports("avx512f") || !__builtin_cpu_supports("avx512bw") ||
      !__builtin_cpu_supports("avx512dq") || !__builtin_cpu_supports("avx512vl")) {
    return usable;
  }
  usable.push_back(&avx512);
  if (__builtin_cpu_supports("avx512bf16")) usable.push_back(&avx512_bf16);
#endif
  return usable;
}

}  // namespace tokenmill
