// The vector layer. With integers.h and tables.h, it is all that differs between instruction sets.
#pragma once

#include <cstring>

#include "../bf16.h"
#include "../kernels.h"

#if defined(__x86_64__)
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
constexpr int kLanes = 8, kAccumulators = 10, kTileRows = 5, kTaskPanels = 4;
#elif defined(__ARM_FEATURE_MATMUL_INT8)
constexpr int kLanes = 4, kAccumulators = 24, kTileRows = 6, kTaskPanels = 2;
#elif defined(__aarch64__)
constexpr int kLanes = 4, kAccumulators = 24, kTileRows = 5, kTaskPanels = 2;
#else
constexpr int kLanes = 4, kAccumulators = 8, kTileRows = 2, kTaskPanels = 2;
#endif

constexpr int kPanelVectors = kPanel / kLanes;

constexpr int padded(int count) { return (count + kPanel - 1) / kPanel * kPanel; }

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

// For short runs, such as a part of a later row, which the processor does not foresee.
inline void prefetch(const float* x, int count) {
  for (int i = 0; i < count; i += kPanel) __builtin_prefetch(x + i, 0, 2);
  asm volatile("");  // Or GCC may drop the call, as one with no effect.
}

inline void copy_padded(float* to, const float* from, int count, int width) {
  std::memcpy(to, from, count * sizeof *to);
  for (int i = count; i < width; i++) to[i] = 0;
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
  // A product is exact in double. Rounding the sum twice goes wrong only if the first rounding ends
  // halfway between two floats, or among the subnormal ones. C's fmaf is slow, but always right.
  using Doubles = double __attribute__((vector_size(8 * kLanes)));
  Doubles sum = __builtin_convertvector(a, Doubles) * __builtin_convertvector(b, Doubles) +
                __builtin_convertvector(c, Doubles);
  Floats rounded = __builtin_convertvector(sum, Floats);
  const Words* halves = reinterpret_cast<const Words*>(&sum);
  Words low = __builtin_shufflevector(load<Words>(halves), load<Words>(halves + 1), 0, 2, 4, 6);
  Ints doubtful = (low << 3 == 1u << 31) | ((abs(rounded) <= 0x1p-126f) & (a != 0) & (b != 0));
  if (uint64_t any[2]; store(any, doubtful), any[0] | any[1]) [[unlikely]] {
    for (int lane = 0; lane < kLanes; lane++)
      rounded[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  }
  return rounded;
#endif
}

// The same, where the product needs no rounding.
inline Floats add_exact_product(Floats a, Floats b, Floats c) {
#if defined(__AVX2__) || defined(__aarch64__)
  return fma(a, b, c);
#else
  return a * b + c;
#endif
}

// To so many significant bits, by Veltkamp's splitting, which keeps a NaN.
template <int Bits>
inline Floats round_to(Floats x) {
  Floats large = x * float((1 << (24 - Bits)) + 1);
  return abs(x) < kLeastBf16 ? Floats{} : large - (large - x);
}

inline Floats round_to_bf16(Floats x) { return round_to<8>(x); }

// A tile's `add_exact_product`. This and the tiles' other steps are assembly on x86 because GCC,
// left to choose their order and destinations, spills sums, which costs a third of the speed.
inline Floats accumulate_floats(Floats sum, Floats activation, Floats weights) {
#if defined(__AVX2__)
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(activation), "v"(weights));
  return sum;
#else
  return add_exact_product(activation, weights, sum);
#endif
}

// The multiply consumes a Pair in kSteps instructions, against activations of type Operand, which
// are exact in bf16. The odd half goes first, as it does in vdpbf16ps.
#if defined(__AVX512BF16__)
using Operand = uint16_t;
constexpr int kSteps = 1;

inline void store_operands(Operand* to, Floats x) { store(to, _mm512_cvtneps_pbh(x)); }
inline Floats load_weights(const Pair* line, int offset, int) { return load(line + offset); }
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
  if (step == 1 && (offset == 0 || kLanes == kPanel)) {
    asm volatile("vmovups %1, %0; vpslld $16, %0, %0" : "=v"(wide) : "m"(*bytes(from)));
  } else {
    asm volatile("vandps %1, %2, %0"
                 : "=v"(wide)
                 : "m"(*bytes(step == 1 ? from - 2 : from)), "v"(Words{} + 0xffff0000));
  }
  return wide;
#else
  return Floats(step == 1 ? load<Words>(from) << 16 : load<Words>(from) & 0xffff0000);
#endif
}
inline Floats load_activation(const Operand* pair, int step) { return splat(pair[1 - step]); }
inline Floats accumulate(Floats sum, Floats activation, Floats weights) {
  return accumulate_floats(sum, activation, weights);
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

// Combines the upper half of the lanes with the lower, again and again.
template <int Distance = kLanes / 2, class Combine>
inline float reduce(Floats x, Combine combine) {
  if constexpr (Distance == 0) {
    return x[0];
  } else {
    return reduce<Distance / 2>(combine(x, swapped<Distance>(x)), combine);
  }
}

// Only for sums that are exact, since the order depends on the vectors' width. Others use `sum_of`.
inline float reduce_sum(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

inline float reduce_max(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return max(a, b); });
}

// A sum over kPanel lanes, whatever the vectors' width. `add(sum, i)` adds the terms from `i` on,
// up to `count` padded to a whole panel.
template <class Add>
inline float sum_of(int count, Add add) {
  Floats sums[kPanelVectors] = {};
  for (int i = 0; i < count; i += kPanel) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) sums[v] = add(sums[v], i + v * kLanes);
  }
  UNROLL for (int half = kPanelVectors / 2; half > 0; half /= 2) {
    UNROLL for (int v = 0; v < half; v++) sums[v] += sums[v + half];
  }
  return reduce_sum(sums[0]);
}

inline float sum_of_squares(const float* x, int count) {
  return sum_of(count, [=](Floats sum, int i) { return fma(load(x + i), load(x + i), sum); });
}

// 2^x for x < 128, from a polynomial for 2^f with |f| <= 0.5. Exactly 0 below kLeastBf16, which
// keeps later products out of the slow subnormal range.
template <int Terms>
inline Floats exp2(Floats x, const float (&polynomial)[Terms]) {
  // Adding 1.5 * 2^23 rounds to an integer in the low bits; 127 is the exponent's bias.
  constexpr float kRound = 0x1.8p23f + 127;
  Floats rounded = x + kRound;
  Floats fraction = x - (rounded - kRound);
  Floats power = splat(polynomial[0]);
  UNROLL for (int i = 1; i < Terms; i++) power = fma(power, fraction, splat(polynomial[i]));
  return x < -56 ? Floats{} : power * Floats(Words(rounded) << 23);
}

// Taylor's series, within 3e-6.
inline Floats exp2(Floats x) {
  return exp2(x, {0.00133335581f, 0.00961812911f, 0.0555041087f, 0.240226507f, 0.693147181f, 1.f});
}

// A minimax fit, within 1.1e-4.
inline Floats rough_exp2(Floats x) { return exp2(x, {0.0550089f, 0.2422110f, 0.6932829f, 1.f}); }

}  // namespace
}  // namespace tokenmill
