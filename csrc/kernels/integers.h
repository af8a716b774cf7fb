// The vector layer for bytes. A lane multiplies a quad: four codes by four activations.
#pragma once

#include <type_traits>

#include "vector.h"

namespace tokenmill {
namespace {

using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = int8_t __attribute__((vector_size(kLanes)));

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(__ARM_FEATURE_DOTPROD)
constexpr bool kDotProduct = true;
#else
constexpr bool kDotProduct = false;  // Then neighbouring products add up in 16 bits first.
#endif

// Before i8mm, Arm multiplies only signed by signed, so there 8-bit codes are read less 128.
#if defined(__ARM_FEATURE_DOTPROD) && !defined(__ARM_FEATURE_MATMUL_INT8)
template <int Bits>
constexpr int kCodeShift = Bits == 8 ? 128 : 0;
#else
template <int Bits>
constexpr int kCodeShift = 0;
#endif

// `Stored` is 4 for a low plane of nibbles, and 8 for bytes.
template <int Bits, int Stored>
inline Words load_codes(const char* words, int half) {
#if defined(__AVX512F__)
  if (Stored == 4) {  // Straight from memory, which saves an instruction.
    auto& line = *reinterpret_cast<const char (*)[sizeof(Words)]>(words);
    Words codes, mask = Words{} + 0x0f0f0f0f;
    if (half) {
      asm volatile("vpsrld $4, %1, %0" : "=v"(codes) : "m"(line));
      return codes & mask;
    }
    asm volatile("vpandd %1, %2, %0" : "=v"(codes) : "m"(line), "v"(mask));
    return codes;
  }
#endif
  Words codes = load<Words>(words);
#if defined(__AVX2__)
  asm volatile("" : "+v"(codes));  // Or GCC keeps the line for its other half, and spills a sum.
#endif
  if (Stored == 4) return codes >> 4 * half & 0x0f0f0f0f;
  return codes ^ kCodeShift<Bits> * 0x01010101u;
}

// 16 bytes, in each 128 bits of a vector.
using Book = uint8_t __attribute__((vector_size(4 * kLanes)));

inline Book load_book(const uint8_t* levels) {
  Words book;
  UNROLL for (int lane = 0; lane < kLanes; lane++) book[lane] = load<Pair>(levels + lane % 4 * 4);
  return Book(book);
}

// Each byte of `indices` is below 16.
inline Words look_up(Book book, Words indices) {
#if defined(__AVX512F__)
  return Words(_mm512_shuffle_epi8(__m512i(book), __m512i(indices)));
#elif defined(__AVX2__)
  return Words(_mm256_shuffle_epi8(__m256i(book), __m256i(indices)));
#elif defined(__aarch64__)
  return Words(vqtbl1q_u8(book, Book(indices)));
#else
  Book levels;
  for (int i = 0; i < 4 * kLanes; i++) levels[i] = book[Book(indices)[i]];
  return Words(levels);
#endif
}

using HalfWords = uint16_t __attribute__((vector_size(4 * kLanes)));

// The entry of each index, which has `Bits` bits, or any number if that is 0. The table has one
// entry to spare. Permutes beat gathers, which some processors' microcode has made slow.
template <int Bits>
[[gnu::always_inline]] inline Words look_up_entries(const uint16_t* table, HalfWords indices) {
#if defined(__AVX512F__)
  if constexpr (Bits == 6) {
    return Words(_mm512_permutex2var_epi16(load<__m512i>(table), __m512i(indices),
                                           load<__m512i>(table + 32)));
  } else if constexpr (Bits > 6) {
    constexpr int kHalf = 1 << (Bits - 1);
    return Words(
        _mm512_mask_blend_epi16(_mm512_test_epi16_mask(__m512i(indices), _mm512_set1_epi16(kHalf)),
                                __m512i(look_up_entries<Bits - 1>(table, indices)),
                                __m512i(look_up_entries<Bits - 1>(table + kHalf, indices))));
  }
#endif
  auto gather = [=](Words at) {
#if defined(__AVX512F__)
    return Words(_mm512_mask_i32gather_epi32(__m512i{}, 0xffff, __m512i(at), table, 2));
#elif defined(__AVX2__)
    return Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(table), __m256i(at), 2));
#else
    return Words{table[at[0]], table[at[1]], table[at[2]], table[at[3]]};
#endif
  };
  return (gather(Words(indices) & 0xffff) & 0xffff) | gather(Words(indices) >> 16) << 16;
}

// The sum of each lane's two 16-bit halves.
inline Ints add_halves(Ints x) {
#if defined(__AVX512F__)
  return Ints(_mm512_madd_epi16(__m512i(x), _mm512_set1_epi16(1)));
#elif defined(__AVX2__)
  return Ints(_mm256_madd_epi16(__m256i(x), _mm256_set1_epi16(1)));
#else
  return (Ints(Words(x) << 16) >> 16) + (x >> 16);
#endif
}

// With no dot product, sums of 4-bit codes stay in halves until `finish_quads`.
template <int Bits>
inline Ints add_quads(Ints sum, Words codes, Words activations,
                      [[maybe_unused]] bool sum_is_zero = false) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(codes), "v"(activations));
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(codes), "x"(activations));
#elif defined(__ARM_FEATURE_MATMUL_INT8)
  sum = vusdotq_s32(sum, uint8x16_t(codes), int8x16_t(activations));
#elif defined(__ARM_FEATURE_DOTPROD)
  sum = vdotq_s32(sum, int8x16_t(codes), int8x16_t(activations));
#elif defined(__AVX2__)
  Ints pairs;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(pairs) : "v"(codes), "v"(activations));
  if (Bits == 4 && sum_is_zero) {
    sum = pairs;
  } else if (Bits == 4) {
    asm volatile("vpaddw %1, %0, %0" : "+v"(sum) : "v"(pairs));
  } else {
    asm volatile("vpaddd %1, %0, %0" : "+v"(sum) : "v"(add_halves(pairs)));
  }
#else
  Shorts pairs = Shorts(codes & 0x00ff00ff) * (Shorts(activations << 8) >> 8) +
                 Shorts(codes >> 8 & 0x00ff00ff) * (Shorts(activations) >> 8);
  sum = Bits == 4 ? Ints(Shorts(sum) + pairs) : sum + add_halves(Ints(pairs));
#endif
  return sum;
}

[[maybe_unused]] const Shorts kOnes = Shorts{} + 1;

template <int Bits>
inline Ints finish_quads(Ints sum) {
  if (Bits == 4 && !kDotProduct) {
#if defined(__AVX2__)
    // From memory, since the tile has no register to spare.
    asm volatile("vpmaddwd %1, %0, %0" : "+v"(sum) : "m"(kOnes));
#else
    sum = add_halves(sum);
#endif
  }
  return sum;
}

// To the nearest integer, for |x| < 2^22.
inline Floats round(Floats x) { return x + 0x1.8p23f - 0x1.8p23f; }

// `x` holds whole numbers that fit.
inline Bytes to_bytes(Floats x) {
  Ints whole = __builtin_convertvector(x, Ints);
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC would take the lanes out one by one.
  __m128i shorts = _mm_packs_epi32(_mm256_castsi256_si128(__m256i(whole)),
                                   _mm256_extracti128_si256(__m256i(whole), 1));
  return Bytes(_mm_cvtsi128_si64(_mm_packs_epi16(shorts, shorts)));
#else
  return __builtin_convertvector(whole, Bytes);
#endif
}

// Of signed bytes.
inline Shorts load_as_shorts(const void* bytes) {
#if defined(__AVX512F__)
  return Shorts(_mm512_cvtepi8_epi16(load<__m256i>(bytes)));
#elif defined(__AVX2__)
  return Shorts(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
#else
  using BytePairs = int8_t __attribute__((vector_size(2 * kLanes)));
  return __builtin_convertvector(load<BytePairs>(bytes), Shorts);
#endif
}

// Attention's products are of 16-bit operands and an int8 page. A lane multiplies two by two.
inline Shorts load_code_pairs(const int8_t* pairs) {
#if defined(__aarch64__)  // The even ones go to the low half, and the odd ones to the high.
  return vmovl_s8(vtbl1_s8(vld1_s8(pairs), int8x8_t{0, 2, 4, 6, 1, 3, 5, 7}));
#else
  return load_as_shorts(pairs);
#endif
}

// Every lane of `operands` holds the same two.
inline Ints add_pairs(Ints sum, Shorts operands, Shorts codes) {
#if defined(__AVX512VNNI__)
  asm volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(operands), "v"(codes));
#elif defined(__AVXVNNI__)
  asm volatile("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sum) : "x"(operands), "x"(codes));
#elif defined(__AVX2__)
  Ints products;
  asm volatile("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0"
               : "+v"(sum), "=&v"(products)
               : "v"(operands), "v"(codes));
#elif defined(__x86_64__)
  sum += Ints(_mm_madd_epi16(__m128i(operands), __m128i(codes)));
#elif defined(__aarch64__)
  sum = vmlal_laneq_s16(sum, vget_low_s16(codes), operands, 0);
  sum = vmlal_high_laneq_s16(sum, codes, operands, 1);
#else
  for (int i = 0; i < 2 * kLanes; i++) sum[i / 2] += operands[i] * codes[i];
#endif
  return sum;
}

// Stores `x * scale` as the nearest integers, which must fit. `count` is a multiple of kPanel.
inline void store_shorts(int16_t* to, const float* x, int count, float scale) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  for (int i = 0; i < count; i += kPanel) {
    __m256i packed = _mm256_packs_epi32(_mm256_cvtps_epi32(load(x + i) * scale),
                                        _mm256_cvtps_epi32(load(x + i + kLanes) * scale));
    store(to + i, _mm256_permute4x64_epi64(packed, 0b11011000));
  }
#else
  using Narrow = int16_t __attribute__((vector_size(2 * kLanes)));
  for (int i = 0; i < count; i += kLanes) {
    Ints whole = __builtin_convertvector(round(load(x + i) * scale), Ints);
    store(to + i, __builtin_convertvector(whole, Narrow));
  }
#endif
}

using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

// The exponents' biases of float16 and float32 differ by 112.
inline Floats from_halves(Halves x) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, __m256i(x));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(__m128i(x));
#elif defined(__aarch64__)
  return vcvt_f32_f16(float16x4_t(x));
#else
  Words bits = __builtin_convertvector(x, Words), rest = (bits & 0x7fff) << 13;
  Words special = Words(rest >= 0x7c00 << 13) & 0x7f800000;
  return Floats((bits & 0x8000) << 16 | rest | special) * 0x1p112f;
#endif
}

// What is too large, or not a number, becomes infinite.
inline Halves to_halves(Floats x) {
  Words size = min((Words(abs(x) * 0x1p-112f) + 0x1000) >> 13, Words{} + 0x7c00);
  return __builtin_convertvector((Words(x) >> 16 & 0x8000) | size, Halves);
}

}  // namespace
}  // namespace tokenmill
