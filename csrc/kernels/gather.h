// Entries, and how some of them become the panels of a multiply.
//
// Entries lie row by row, so that reading one costs no more than its size. A task gathers a segment
// of them into pages like those of a KV cache, and so shares attention's arithmetic.
#pragma once

#include "pages.h"

namespace tokenmill {
namespace {

constexpr uint16_t kSpoilt = 0x7fc0;  // A NaN.

// A tile multiplies the entries past a query's own by zero, so values must stay finite. An entry
// that is not becomes zeros after one NaN, which is read only as a key.
void store_entry(const StoreEntries& op, const Tokens& span, int token) {
  const Entries& entries = op.entries;
  int count = span.position + token + 1;
  if (count % entries.every) return;
  uint16_t* to = entry_of(entries, span.blocks, count / entries.every - 1);
  const float* x = row_of(op.input, span.row + token);
  bool is_finite = true;
  for (int i = 0; i < entries.size; i++) {
    to[i] = to_bf16(x[i]);
    is_finite &= (to[i] & 0x7f80) != 0x7f80;
  }
  if (!is_finite) std::memset(to, 0, entries.size * sizeof *to), to[0] = kSpoilt;
}

// The first `count` of a vector's bf16 values, and then zeros.
template <class T>
inline T load_some(const uint16_t* from, int count) {
  if (count * sizeof *from >= sizeof(T)) [[likely]]
    return load<T>(from);
  T some{};
  std::memcpy(&some, from, count * sizeof *from);
  return some;
}

inline Words load_widened(const uint16_t* from, int count) {
  return __builtin_convertvector(load_some<Halves>(from, max(count, 0)), Words);
}

template <int Distance = kLanes / 2>
[[gnu::always_inline]] inline void transpose(Floats (&x)[kLanes]) {
  Ints is_upper;
  UNROLL for (int lane = 0; lane < kLanes; lane++) is_upper[lane] = lane & Distance ? -1 : 0;
  UNROLL for (int i = 0; i < kLanes; i++) {
    if (i & Distance) continue;
    Floats a = x[i], b = x[i + Distance];
    x[i] = is_upper ? swapped<Distance>(b) : a;
    x[i + Distance] = is_upper ? b : swapped<Distance>(a);
  }
  if constexpr (Distance > 1) transpose<Distance / 2>(x);
}

// Up to a segment of entries. Copies of the last one fill its last page.
struct Gathered {
  const uint16_t* entries[kSegment];
  int pages;

  template <class Find>
  Gathered(int first, int end, Find find) : pages((end - first + kBlock - 1) / kBlock) {
    for (int i = 0; i < pages * kBlock; i++) entries[i] = find(min(first + i, end - 1));
  }

  void prefetch(int index, int column, int dim) const {
    for (int i = 0; index < pages * kBlock && i < dim; i += kLineBytes / sizeof(uint16_t)) {
      __builtin_prefetch(entries[index] + column + i, 0, 2);
    }
  }

  // A page is one panel, whose columns are entries. Meanwhile, the values are prefetched.
  void keys(int column, int dim, int value_column, int value_dim, Rows<Pair> to) const {
    for (int first = 0; first < pages * kBlock; first += kLanes) {
      UNROLL for (int i = 0; i < kLanes; i++) {
        prefetch(first + kBlock + i, column, dim), prefetch(first + i, value_column, value_dim);
      }
      for (int at = 0; at < dim; at += 2 * kLanes) {
        Floats x[kLanes];
        UNROLL for (int i = 0; i < kLanes; i++) {
          x[i] = load_some<Floats>(entries[first + i] + column + at, dim - at);
        }
        transpose(x);
        Pair* lines = to[first / kBlock] + at / 2 * kPanel + first % kBlock;
        UNROLL for (int i = 0; i < kLanes; i++) store(lines + i * kPanel, x[i]);
      }
      for (int pair = (dim + 2 * kLanes - 1) / (2 * kLanes) * kLanes; pair % (kPanel / 2); pair++) {
        store(to[first / kBlock] + pair * kPanel + first % kBlock, Floats{});
      }
    }
  }

  // A page is one panel for each 16 dimensions, with the entries as its depth.
  void values(int column, int dim, Rows<Pair> to) const {
    for (int first = 0; first < pages * kBlock; first += 2) {
      const uint16_t *even = entries[first] + column, *odd = entries[first + 1] + column;
      Pair* line = to[first / kBlock] + first % kBlock / 2 * kPanel;
      for (int at = 0; at < padded(dim); at += kLanes) {
        Words pairs = load_widened(even + at, dim - at) | load_widened(odd + at, dim - at) << 16;
        store(line + at / kPanel * kPanel * kBlock / 2 + at % kPanel, pairs);
      }
      if (even[0] == kSpoilt) line[0] &= 0xffff0000;
      if (odd[0] == kSpoilt) line[0] &= 0xffff;
    }
  }
};

}  // namespace
}  // namespace tokenmill
