// The integer microkernel: rows of int8 activations times quantised panels.
//
// A group's products add up exactly, and the groups add up as floats in the order of depth. So here
// too a row has the same bits among any number of others.
#pragma once

#include "amx.h"
#include "coded_rows.h"
#include "i8mm.h"

namespace tokenmill {
namespace {

// `Group` is the size of a group, to unroll its loop, or 0 for any size.
template <int Bits, int R, int P, int Gap, int Group = 0>
[[gnu::noinline]] void code_tile(Rows<const char> a, const CodedPanels& b, int panel, Share share,
                                 TaskSums* out) {
  constexpr int V = P * kPanelVectors, kHalves = 8 / Bits, kQuads = kPanel / 4;
  constexpr int kGap = min(Gap, kQuads / kHalves), kRows = min(R, kStreamRows);
  const size_t turns = (Group ? Group : b.group) / kPanel,
               group_size = (1 + turns * kQuads / kHalves) * kPanel;
  const Pair* lines[P];
  UNROLL for (int p = 0; p < P; p++) lines[p] = b.starts[panel + p];
  out = reinterpret_cast<TaskSums*>(out[0] + panel * kPanel);
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
    store(out[r] + v * kLanes, Floats{});
  }

  // From the lines being read to those being prefetched, in bytes.
  size_t ahead = b.lead * sizeof(Pair) + share.first;
  auto prefetch = [&](int count) {
    asm("" : "+r"(ahead));  // Hidden, or the compiler spends a register on each address.
    UNROLL for (int p = 0; p < P; p++) {
      __builtin_prefetch(reinterpret_cast<const char*>(lines[p]) + ahead, 0, 2);
    }
    ahead += count * share.step;
  };
  auto advance = [&](int count) {
    UNROLL for (int p = 0; p < P; p++) lines[p] += count * kPanel;
    ahead -= count * kPanel * sizeof(Pair);
  };

  for (int groups = b.groups; groups > 0; groups--) {
    auto group = [&](int r) { return ReadGroup{a[r / kRows], kRows}; };
    Ints sums[R][V];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
      sums[r][v] = Ints{} + kCodeShift<Bits> * load<int>(group(r).code_sum(r % kRows));
    }
    prefetch(1);
    advance(1);
    const char *turn = group(0).codes(0), *end = turn + turns * kRows * kPanel;
    auto add_turn = [&](bool is_first) __attribute__((always_inline)) {
      auto row = [&](int r) { return turn + r % kRows * kPanel + r / kRows * a.stride; };
      auto codes = [&](int quad, int v) {
        int offset = quad / kHalves * kPanel + v % kPanelVectors * kLanes;
        return load_codes<Bits>(lines[v / kPanelVectors] + offset, quad % kHalves);
      };
      UNROLL for (int quad = 0; quad < kQuads; quad++) {
        if (quad % (kGap * kHalves) == 0) prefetch(kGap);
        if constexpr (kInBlocks<R>) {
          if (quad % 2 == 0) add_blocks(sums, row, codes, quad);
        } else {
          outer_product(
              sums, [&](int r) { return Words{} + load<uint32_t>(row(r) + 4 * quad); },
              [&](int v) { return codes(quad, v); },
              [&](Ints sum, Words x, Words w) {
                return add_quads<Bits>(sum, w, x, is_first && quad == 0);
              });
        }
      }
      advance(kQuads / kHalves);
      turn += kRows * kPanel;
    };
    if constexpr (Group > 0) {
      UNROLL for (int i = 0; i < Group; i += kPanel) add_turn(i == 0);
    } else {
      do add_turn(false);
      while (turn < end);
    }
    if constexpr (kInBlocks<R>) blocks_to_rows(sums);
    asm volatile("" : "+r"(out));  // Or the compiler keeps a second copy of the totals.

    UNROLL for (int v = 0; v < V; v++) {
      GroupWeights weights(lines[v / kPanelVectors] - group_size, v % kPanelVectors * kLanes);
      UNROLL for (int r = 0; r < R; r++) {
        weights.add_to(out[r] + v * kLanes, finish_quads<Bits>(sums[r][v]), group(r), r % kRows);
      }
    }
    a.data = end;
  }
}

template <int Bits>
void multiply_codes(int rows, Rows<const char> streams, const CodedPanels& b, TaskSums* out) {
#if defined(__AMX_INT8__)
  if (rows > kTileRows) return multiply_with_amx<Bits>(rows, streams, b, out);
#endif
  size_t lines = b.groups * (1 + b.group * Bits / 32);
  cover(rows, b.count, lines, [&]<int R, int P, int Gap>(int row, int panel, Share share) {
    Rows<const char> a = streams.from(row / kStreamRows);
    if constexpr (Bits == 4 && R == kTileRows && kLanes == 8 && !kDotProduct) {  // 5% on Zen 3.
      if (b.group == 64) return code_tile<Bits, R, P, Gap, 64>(a, b, panel, share, out + row);
      if (b.group == 32) return code_tile<Bits, R, P, Gap, 32>(a, b, panel, share, out + row);
    }
    code_tile<Bits, R, P, Gap>(a, b, panel, share, out + row);
  });
}

}  // namespace
}  // namespace tokenmill
