// From a checkpoint's rows to panels of 16-bit floats.
#pragma once

#include <algorithm>
#include <bit>
#include <cstring>
#include <type_traits>

#include "bf16.h"
#include "kernels.h"

namespace tokenmill {

inline float from_f16(uint16_t half) {
  uint32_t sign = uint32_t(half & 0x8000) << 16, rest = uint32_t(half & 0x7fff) << 13;
  if ((half & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | rest | 0x7f800000);
  return std::bit_cast<float>(sign | rest) * 0x1p112f;  // The exponents' biases differ by 112.
}

// Rounds to nearest, ties to even. What is too large becomes infinite.
inline uint16_t to_f16(float x) {
  uint32_t sign = std::bit_cast<uint32_t>(x) >> 16 & 0x8000;
  float size = __builtin_fabsf(x);
  if (!(size < 65520)) return sign | 0x7c00 | (x != x) << 9;
  // Adding a half leaves a subnormal one's bits at the bottom.
  if (size < 0x1p-14f) return sign | (std::bit_cast<uint32_t>(size + 0.5f) & 0x7ff);
  uint32_t bits = std::bit_cast<uint32_t>(size) - (112 << 23);
  return sign | (bits + 0xfff + (bits >> 13 & 1)) >> 13;
}

// Writes `depth` values into one column of a panel. Gives whether all are finite there. A run is
// converted side by side before it is spread out, so that the compiler can use vectors.
template <class Source, Dtype Held, class Convert>
bool pack_values(const uint8_t* bytes, int depth, Pair* panel, int column, Convert convert) {
  constexpr int kRun = 256;
  constexpr int16_t kExponent = Held == Dtype::F16 ? 0x7c00 : 0x7f80;
  using Unit = std::conditional_t<Held == Dtype::F16, uint16_t, Pair>;  // What a line has of it.
  constexpr int kPerUnit = sizeof(Unit) / 2;
  char* to = reinterpret_cast<char*>(panel) + column * sizeof(Unit);
  int16_t largest = 0;
  for (int first = 0; first < depth; first += kRun) {
    uint16_t held[kRun + 1];
    int count = std::min(kRun, depth - first);
    for (int i = 0; i < count; i++) {
      Source x;
      std::memcpy(&x, bytes + size_t(first + i) * sizeof x, sizeof x);
      held[i] = convert(x);
      largest = std::max(largest, int16_t(held[i] & kExponent));
    }
    held[count] = 0;
#pragma GCC unroll 8
    for (int i = 0; i < count; i += kPerUnit, to += kPanel * sizeof(Unit))
      std::memcpy(to, held + i, sizeof(Unit));
  }
  return largest != kExponent;
}

inline bool pack_column(const uint8_t* bytes, Dtype dtype, int depth, Pair* panel, int column,
                        Dtype held = Dtype::BF16) {
  auto pack = [&]<class Source>(Source, auto to_float) {
    return held == Dtype::F16
               ? pack_values<Source, Dtype::F16>(bytes, depth, panel, column,
                                                 [=](Source x) { return to_f16(to_float(x)); })
               : pack_values<Source, Dtype::BF16>(bytes, depth, panel, column,
                                                  [=](Source x) { return to_bf16(to_float(x)); });
  };
  if (dtype == Dtype::F32) return pack(float{}, [](float x) { return x; });
  if (dtype != held) return pack(uint16_t{}, dtype == Dtype::F16 ? from_f16 : from_bf16);
  if (dtype == Dtype::F16)
    return pack_values<uint16_t, Dtype::F16>(bytes, depth, panel, column, [](auto x) { return x; });
  return pack_values<uint16_t, Dtype::BF16>(bytes, depth, panel, column, [](uint16_t x) {
    constexpr int16_t kLeast = std::bit_cast<uint32_t>(kLeastBf16) >> 16;
    return uint16_t(int16_t(x & 0x7fff) < kLeast ? x & 0x8000 : x);
  });
}

}  // namespace tokenmill
