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

// Adds one block's products to `out`. `Bits` is 4 for narrow codes, and `Stored` is the bits that
// each takes in `b`. `Group` is the size of a group, to unroll its loop, or 0 for any size.
template <int Bits, int Stored, bool IsAffine, int R, int P, int Group>
[[gnu::always_inline]] inline void code_tile(Rows<const char> a, const CodedPanels& b, int panel,
                                             Prefetcher& ahead, TaskSums* out) {
  constexpr int V = P * kPanelVectors, kHalves = 8 / Stored, kQuads = kPanel / 4;
  constexpr int kRows = min(R, kStreamRows);
  // Whether a step with this tile is short enough to wait for what the tile prefetches.
  constexpr bool kSoon = R < kCodeRows || Stored == 4;
  constexpr bool kHolds = kHoldsTotals && R <= kCodeRows;
  constexpr bool kFromZero = kInBlocks<R> || (Bits == 4 && !kDotProduct);
  const size_t turns = (Group ? Group : b.group) / kPanel;
  const char* lines[P];
  UNROLL for (int p = 0; p < P; p++) lines[p] = b.codes[panel + p];
  out = reinterpret_cast<TaskSums*>(out[0] + panel * kPanel);
  a.data += b.first_group * ReadGroup::bytes(kRows, b.group);
  Floats totals[R][V];
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
    if (kHolds) totals[r][v] = load(out[r] + v * kLanes);
  }

  for (const GroupScales *scales = b.scales[panel], *last = scales + b.groups; scales < last;
       scales++) {
    auto group = [&](int r) { return ReadGroup{a[r / kRows], kRows}; };
    auto first_sum = [&](int r) { return Ints{} + load<int>(group(r).first_sum(r % kRows)); };
    Ints sums[R][V];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
      sums[r][v] = kFromZero ? Ints{} : first_sum(r);
    }
    const char *turn = group(0).codes(0), *end = turn + turns * kRows * kPanel;
    if constexpr (kHolds && !kSoon && Group > 0) {  // A step's rows may not fit the second cache.
      constexpr int kBytes = ReadGroup::bytes(kRows, Group);
      UNROLL for (int at = 0; at < kBytes; at += kLineBytes) {
        __builtin_prefetch(a[R / kRows] + at);
      }
    }
    auto add_turn = [&](bool is_first) __attribute__((always_inline)) {
      auto row = [&](int r) { return turn + r % kRows * kPanel + r / kRows * a.stride; };
      auto codes = [&](int quad, int v) {
        int offset = quad / kHalves * kLineBytes + v % kPanelVectors * sizeof(Words);
        return load_codes<Bits, Stored>(lines[v / kPanelVectors] + offset, quad % kHalves);
      };
      if (!Group || kSoon) ahead.fetch<P, kSoon>(panel);
      UNROLL for (int quad = 0; quad < kQuads; quad++) {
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
      UNROLL for (int p = 0; p < P; p++) lines[p] += kQuads / kHalves * kLineBytes;
      turn += kRows * kPanel;
    };
    if constexpr (Group > 0) {
      if (!kSoon) ahead.fetch<P, kSoon>(panel, Group / kPanel);
      UNROLL for (int i = 0; i < Group; i += kPanel) add_turn(i == 0);
    } else {
      do add_turn(false);
      while (turn < end);
    }
    if constexpr (kInBlocks<R>) blocks_to_rows(sums);
    asm volatile("" : "+r"(out));  // Or the compiler keeps a second copy of the totals.

    UNROLL for (int v = 0; v < V; v++) {
      GroupWeights<IsAffine> weights(scales[v / kPanelVectors * (kMaxGroup / kPanel)],
                                     v % kPanelVectors * kLanes);
      UNROLL for (int r = 0; r < R; r++) {
        Ints sum = finish_quads<Bits>(sums[r][v]) + (kFromZero ? first_sum(r) : Ints{});
        float* total = out[r] + v * kLanes;
        Floats added = weights.add(kHolds ? totals[r][v] : load(total), sum, group(r), r % kRows);
        kHolds ? void(totals[r][v] = added) : store(total, added);
      }
    }
    a.data = end;
  }
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
    if (kHolds) store(out[r] + v * kLanes, totals[r][v]);
  }
}

// The same for several bands of R rows, since one tile is too short to pay for a call.
template <int Bits, int Stored, bool IsAffine, int R, int P, int Group>
[[gnu::noinline]] void code_tiles(int bands, Rows<const char> a, const CodedPanels& b, int panel,
                                  const Prefetcher& first, TaskSums* out) {
  Prefetcher ahead = first;
  for (; bands > 0; bands--, a = a.from(R / kStreamRows), out += R)
    code_tile<Bits, Stored, IsAffine, R, P, Group>(a, b, panel, ahead, out);
}

// The commonest tiles have the loop over a group unrolled, for 5% on Zen 3 and 10% on Ice Lake.
template <int Bits, int Stored, bool IsAffine, int R, int P>
auto tiles_for(int group) {
  constexpr bool kPrefill = Stored == 8 && R == kCodeRows,
                 kDecode = Stored == 4 && P == kTaskPanels;
  constexpr bool kCommon = kHoldsTotals ? (kPrefill && P == kTaskPanels) || kDecode
                                        : kLanes == 8 && Bits == 4 && (kPrefill || kDecode);
  if constexpr (kCommon && kHoldsTotals && Stored == 8) {
    if (group == 16) return code_tiles<Bits, Stored, IsAffine, R, P, 16>;
  }
  if constexpr (kCommon) {
    if (group == 32) return code_tiles<Bits, Stored, IsAffine, R, P, 32>;
    if (group == 64) return code_tiles<Bits, Stored, IsAffine, R, P, 64>;
  }
  return code_tiles<Bits, Stored, IsAffine, R, P, 0>;
}

// Each band of rows prefetches its own share of the `bytes` from `first` on, in each of `starts`.
template <int Bits, int Stored, bool IsAffine>
void multiply_block(int rows, Rows<const char> streams, const CodedPanels& b,
                    const char* const* starts, size_t first, int bytes, TaskSums* out) {
#if defined(__AMX_INT8__)
  if (rows > kTileRows) {
    return multiply_with_amx<IsAffine>(rows, streams, b, {starts, first, bytes, b.groups}, out);
  }
#endif
  constexpr int kSums = kAccumulators / (1 + kHoldsTotals);
  const int turns = b.groups * b.group / kPanel;
  // Long groups seldom touch the totals, and so do better in tiles with no room for them.
  const int tall =
      kHoldsTotals && Stored == 8 && b.group > 64 && b.count == kTaskPanels ? rows / kTileRows : 0;
  const int full = (rows - tall * kTileRows) / kCodeRows, rest = rows % kCodeRows;
  Prefetcher ahead(starts, first, bytes, (tall + full + (rest > 0)) * turns);
  if constexpr (kHoldsTotals && Stored == 8) {
    if (tall)
      code_tiles<Bits, 8, IsAffine, kTileRows, kTaskPanels, 0>(tall, streams, b, 0, ahead, out);
    ahead.skip(tall * turns);
  }
  auto run = [&](int row, int height, int bands) {
    sweep<kSums, kCodeRows>(height, b.count, [&]<int R, int P>(int panel) {
      auto tiles = tiles_for<Bits, Stored, IsAffine, R, P>(b.group);
      tiles(bands, streams.from(row / kStreamRows), b, panel, ahead, out + row);
    });
    ahead.skip(bands * turns);
  };
  if (full) run(tall * kTileRows, kCodeRows, full);
  if (rest) run(rows - rest, rest, 1);
}

}  // namespace
}  // namespace tokenmill
