// From a checkpoint's rows to panels of bf16.
#pragma once

#include <bit>
#include <cstring>

#include "bf16.h"
#include "kernels.h"

namespace tokenmill {

enum class Dtype { BF16, F16, F32 };

inline float from_f16(uint16_t half) {
  uint32_t sign = uint32_t(half & 0x8000) << 16, rest = uint32_t(half & 0x7fff) << 13;
  if ((half & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | rest | 0x7f800000);
  return std::bit_cast<float>(sign | rest) * 0x1p112f;  // The exponents' biases differ by 112.
}

// Writes `depth` values into the column of a panel that starts at `column`.
template <class Source, class Convert>
void pack_values(const uint8_t* bytes, int depth, Pair* column, Convert convert) {
  auto value = [&](int i) -> Pair {
    Source x;
    std::memcpy(&x, bytes + i * sizeof x, sizeof x);
    return convert(x);
  };
  for (int i = 0; i < depth / 2; i++) column[i * kPanel] = value(2 * i) | value(2 * i + 1) << 16;
  if (depth % 2) column[depth / 2 * kPanel] = value(depth - 1);
}

inline void pack_column(const uint8_t* bytes, Dtype dtype, int depth, Pair* column) {
  switch (dtype) {
    case Dtype::BF16:
      return pack_values<uint16_t>(bytes, depth, column, [](uint16_t x) {
        return (x & 0x7fff) < std::bit_cast<uint32_t>(kLeastBf16) >> 16 ? x & 0x8000 : x;
      });
    case Dtype::F16:
      return pack_values<uint16_t>(bytes, depth, column,
                                   [](uint16_t x) { return to_bf16(from_f16(x)); });
    case Dtype::F32:
      return pack_values<float>(bytes, depth, column, [](float x) { return to_bf16(x); });
  }
}

}  // namespace tokenmill
