// Arm's int8 matrix multiply, which adds eight products to each sum of a 2 x 2 block.
#pragma once

#include "integers.h"

namespace tokenmill {
namespace {

#if defined(__ARM_FEATURE_MATMUL_INT8)
// Whether a tile of R rows keeps its sums as blocks. Then sums[r][v] has the first two of a
// vector's columns for rows r and r + 1, and sums[r + 1][v] has the last two.
template <int R>
constexpr bool kInBlocks = R % 2 == 0;

// Adds the products of `quad` and the next.
template <int R, int V, class Row, class Codes>
[[gnu::always_inline]] inline void add_blocks(Ints (&sums)[R][V], Row row, Codes codes, int quad) {
  int8x16_t x[R / 2];
  UNROLL for (int r = 0; r < R; r += 2) {
    x[r / 2] =
        vcombine_s8(load<int8x8_t>(row(r) + 4 * quad), load<int8x8_t>(row(r + 1) + 4 * quad));
  }
  UNROLL for (int v = 0; v < V; v++) {
    Words a = codes(quad, v), b = codes(quad + 1, v);
    UNROLL for (int half = 0; half < 2; half++) {
      auto columns = uint8x16_t(half ? vzip2q_u32(a, b) : vzip1q_u32(a, b));
      UNROLL for (int r = 0; r < R; r += 2) {
        sums[r + half][v] = vusmmlaq_s32(sums[r + half][v], columns, x[r / 2]);
      }
    }
  }
}

template <int R, int V>
[[gnu::always_inline]] inline void blocks_to_rows(Ints (&sums)[R][V]) {
  UNROLL for (int r = 0; r < R; r += 2) UNROLL for (int v = 0; v < V; v++) {
    Ints a = sums[r][v], b = sums[r + 1][v];
    sums[r][v] = vuzp1q_s32(a, b), sums[r + 1][v] = vuzp2q_s32(a, b);
  }
}
#else
template <int R>
constexpr bool kInBlocks = false;
#endif

}  // namespace
}  // namespace tokenmill
