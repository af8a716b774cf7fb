// The vector layer. With integers.h, it is all that differs between instruction sets.
#pragma once

#include <cstring>

#include "../kernels.h"

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// Accumulators stay in registers only if every loop over them is unrolled.
#define UNROLL _Pragma("GCC unroll 32")

namespace tokenmill {
namespace {

// A tile's accumulators must leave registers for one row of weights, an activation and a mask.
#if defined(__AVX512F__)
constexpr int kLanes = 16, kAccumulators = 24, kTileRows = 6, kTaskPanels = 4;
#elif defined(__AVX2__)
constexpr int kLanes = 8, kAccumulators = 10, kTileRows = 5, kTaskPanels = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 24, kTileRows = 5, kTaskPanels = 2;
#else
constexpr int kLanes = 4, kAccumulators = 8, kTileRows = 2, kTaskPanels = 2;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));

constexpr float kInfinity = __builtin_inff();
constexpr float kLog2E = 1.44269504f;

template <class T = Floats>
inline T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
inline void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

// For a part of a later row, since the processor does not foresee such long strides.
inline void prefetch(const float* x, int count) {
  for (int i = 0; i < count; i += kPanel) __builtin_prefetch(x + i, 0, 2);
  asm volatile("");  // Or GCC may drop the call, as one with no effect.
}

inline void copy_padded(float* to, const float* from, int count, int padded) {
  std::memcpy(to, from, count * sizeof *to);
  for (int i = count; i < padded; i++) to[i] = 0;
}

inline Floats splat(float x) { return x - Floats{}; }

template <class T>
constexpr T min(T a, T b) {
  return a < b ? a : b;
}

template <class T>
constexpr T max(T a, T b) {
  return a > b ? a : b;
}

#if defined(__AVX512F__)  // GCC would often compare and then blend.
inline Floats min(Floats a, Floats b) { return _mm512_maskz_min_ps(0xffff, a, b); }
inline Floats max(Floats a, Floats b) { return _mm512_maskz_max_ps(0xffff, a, b); }
#endif

inline Floats abs(Floats x) { return Floats(Words(x) & 0x7fffffff); }

// The build turns contraction off, so this is the only place where a multiply and an add fuse.
inline Floats fma(Floats a, Floats b, Floats c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// The multiply consumes a Pair in kSteps instructions, against activations of type Operand.
// They are assembly on x86 because GCC, left to choose the order and the destination of a tile's
// loads and multiplies, spills sums to memory, which costs a third of the speed.
#if defined(__AVX512BF16__)
using Operand = uint16_t;
constexpr int kSteps = 1;

inline void store_operands(Operand* to, Floats x) { store(to, _mm512_cvtneps_pbh(x)); }
inline Floats load_weights(const Pair* line, int offset, int) { return load(line + offset); }
// The weights of one step, from `row(0)` and `row(1)` of a pair, which are exact in bf16.
template <class Row>
inline Floats as_weights(Row row, int) {
  return Floats(Words(row(0)) >> 16 | Words(row(1)));
}
inline Floats load_activation(const Operand* pair, int) {
  return Floats(Words{} + load<Pair>(pair));
}
inline Floats accumulate(Floats sum, Floats activation, Floats weights) {
  asm volatile("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(activation), "v"(weights));
  return sum;
}
#else
using Operand = float;
constexpr int kSteps = 2;

inline void store_operands(Operand* to, Floats x) { store(to, x); }
inline Floats load_weights(const Pair* line, int offset, int step) {
  const char* from = reinterpret_cast<const char*>(line + offset);
#if defined(__AVX2__)
  // Two bytes earlier, the low halves are high halves, and widen in one instruction as those do.
  // But at offset 0 those bytes might not be ours, and a full-width load would span two lines.
  auto bytes = [](const char* at) { return reinterpret_cast<const char (*)[sizeof(Floats)]>(at); };
  Floats wide;
  if (step == 0 && (offset == 0 || kLanes == kPanel)) {
    asm volatile("vmovups %1, %0; vpslld $16, %0, %0" : "=v"(wide) : "m"(*bytes(from)));
  } else {
    asm volatile("vandps %1, %2, %0"
                 : "=v"(wide)
                 : "m"(*bytes(step == 0 ? from - 2 : from)), "v"(Words{} + 0xffff0000));
  }
  return wide;
#else
  return Floats(step == 0 ? load<Words>(from) << 16 : load<Words>(from) & 0xffff0000);
#endif
}
template <class Row>
inline Floats as_weights(Row row, int step) {
  return row(step);
}
inline Floats load_activation(const Operand* pair, int step) { return splat(pair[step]); }
inline Floats accumulate(Floats sum, Floats activation, Floats weights) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(activation), "v"(weights));
  return sum;
#else
  return fma(activation, weights, sum);
#endif
}
#endif

// Each lane takes the value of the one whose number differs in the bit `Distance`.
template <int Distance>
inline Floats swapped(Floats x) {
#if defined(__clang__)
  Floats other;
  UNROLL for (int lane = 0; lane < kLanes; lane++) other[lane] = x[lane ^ Distance];
  return other;
#else
  Ints others;
  UNROLL for (int lane = 0; lane < kLanes; lane++) others[lane] = lane ^ Distance;
  return __builtin_shuffle(x, others);
#endif
}

// Combines the lanes as a balanced tree.
template <int Distance = 1, class Combine>
inline float reduce(Floats x, Combine combine) {
  if constexpr (Distance == kLanes) {
    return x[0];
  } else {
    return reduce<2 * Distance>(combine(x, swapped<Distance>(x)), combine);
  }
}

inline float reduce_sum(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

inline float reduce_max(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

// 2^x for x < 128, within 3e-6. Exactly 0 below 2^-64, which keeps later products out of the
// slow subnormal range.
inline Floats exp2(Floats x) {
  // Adding 1.5 * 2^23 rounds to an integer in the low bits; 127 is the exponent's bias.
  constexpr float kRound = 0x1.8p23f + 127;
  Floats rounded = x + kRound;
  Floats fraction = x - (rounded - kRound);
  constexpr float kTaylor[] = {0.00961812911f, 0.0555041087f, 0.240226507f, 0.693147181f, 1};
  Floats power = splat(0.00133335581f);
  UNROLL for (float term : kTaylor) power = fma(power, fraction, splat(term));
  return x < -64 ? Floats{} : power * Floats(Words(rounded) << 23);
}

}  // namespace
}  // namespace tokenmill
