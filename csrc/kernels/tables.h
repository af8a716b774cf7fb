// The vector layer for table look-ups.
#pragma once

#include "vector.h"

namespace tokenmill {
namespace {

// A table of 16 bytes, which is in each 128 bits of a vector.
using Book = uint8_t __attribute__((vector_size(4 * kLanes)));

inline Book load_book(const uint8_t* levels) {
#if defined(__AVX512F__)
  return Book(_mm512_maskz_broadcast_i32x4(0xffff, load<__m128i>(levels)));
#elif defined(__AVX2__)
  return Book(_mm256_broadcastsi128_si256(load<__m128i>(levels)));
#else
  return load<Book>(levels);
#endif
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

// A table of 16-bit entries in memory, with one to spare.
struct GatheredTable {
  const uint16_t* entries;

  Words operator[](HalfWords indices) const {
    return (gather(Words(indices) & 0xffff) & 0xffff) | gather(Words(indices) >> 16) << 16;
  }

  Words gather(Words at) const {
#if defined(__AVX512F__)
    return Words(_mm512_mask_i32gather_epi32(__m512i{}, 0xffff, __m512i(at), entries, 2));
#elif defined(__AVX2__)
    return Words(_mm256_i32gather_epi32(reinterpret_cast<const int*>(entries), __m256i(at), 2));
#else
    return Words{entries[at[0]], entries[at[1]], entries[at[2]], entries[at[3]]};
#endif
  }
};

#if defined(__AVX512F__)
// The same in registers, for indices of `Bits`. On Ice Lake 512 entries take half a gather's time.
template <int Bits>
struct HeldTable {
  __m512i parts[1 << Bits >> 5];

  explicit HeldTable(const uint16_t* entries) {
    UNROLL for (int i = 0; i < 1 << Bits >> 5; i++) parts[i] = load<__m512i>(entries + 32 * i);
  }

  Words operator[](HalfWords indices) const { return Words(among<Bits>(parts, __m512i(indices))); }

  template <int Low>
  [[gnu::always_inline]] static __m512i among(const __m512i* some, __m512i indices) {
    if constexpr (Low == 6) {
      return _mm512_permutex2var_epi16(some[0], indices, some[1]);
    } else {
      __mmask32 upper = _mm512_test_epi16_mask(indices, _mm512_set1_epi16(1 << (Low - 1)));
      return _mm512_mask_blend_epi16(upper, among<Low - 1>(some, indices),
                                     among<Low - 1>(some + (1 << Low >> 6), indices));
    }
  }
};
#endif

// Calls `use` with the quickest form of a table.
template <class Use>
inline void with_table(const uint16_t* entries, [[maybe_unused]] int index_bits, Use use) {
#if defined(__AVX512F__)
  if (index_bits == 8) return use(HeldTable<8>(entries));
  if (index_bits == 9) return use(HeldTable<9>(entries));
  if (index_bits == 10) return use(HeldTable<10>(entries));
#endif
  use(GatheredTable{entries});
}

}  // namespace
}  // namespace tokenmill
