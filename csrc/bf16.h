// Scalar bf16. Static, so that no instruction set's copy can stand in for another's.
#pragma once

#include <cstdint>

namespace tokenmill {

// Smaller bf16 values count as zero. Then every product of two is exact in float32, and no sum of
// products is subnormal, so it does not matter whether a processor fuses them or flushes.
constexpr float kLeastBf16 = 0x1p-56f;

// Rounds to nearest, ties to even.
static inline uint16_t to_bf16(float x) {
  auto bits = __builtin_bit_cast(uint32_t, x);
  if (__builtin_fabsf(x) < kLeastBf16) return bits >> 16 & 0x8000;
  return x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

static inline float from_bf16(uint16_t x) { return __builtin_bit_cast(float, uint32_t{x} << 16); }

}  // namespace tokenmill
