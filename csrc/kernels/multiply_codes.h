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
template <int Bits, int Stored, int R, int P, int Group = 0>
[[gnu::noinline]] void code_tile(Rows<const char> a, const CodedPanels& b, int panel,
                                 Prefetcher ahead, TaskSums* out) {
  constexpr int V = P * kPanelVectors, kHalves = 8 / Stored, kQuads = kPanel / 4;
  constexpr int kRows = min(R, kStreamRows);
  constexpr bool kFromZero = kInBlocks<R> || (Bits == 4 && !kDotProduct);
  const size_t turns = (Group ? Group : b.group) / kPanel;
  const char* lines[P];
  UNROLL for (int p = 0; p < P; p++) lines[p] = b.codes[panel + p];
  out = reinterpret_cast<TaskSums*>(out[0] + panel * kPanel);
  a.data += b.first_group * ReadGroup::bytes(kRows, b.group);

  for (const GroupScales *scales = b.scales[panel], *last = scales + b.groups; scales < last;
       scales++) {
    auto group = [&](int r) { return ReadGroup{a[r / kRows], kRows}; };
    auto first_sum = [&](int r) { return Ints{} + load<int>(group(r).first_sum(r % kRows)); };
    Ints sums[R][V];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
      sums[r][v] = kFromZero ? Ints{} : first_sum(r);
    }
    const char *turn = group(0).codes(0), *end = turn + turns * kRows * kPanel;
    auto add_turn = [&](bool is_first) __attribute__((always_inline)) {
      auto row = [&](int r) { return turn + r % kRows * kPanel + r / kRows * a.stride; };
      auto codes = [&](int quad, int v) {
        int offset = quad / kHalves * kLineBytes + v % kPanelVectors * sizeof(Words);
        return load_codes<Bits, Stored>(lines[v / kPanelVectors] + offset, quad % kHalves);
      };
      ahead.fetch<P>(panel);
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
      UNROLL for (int i = 0; i < Group; i += kPanel) add_turn(i == 0);
    } else {
      do add_turn(false);
      while (turn < end);
    }
    if constexpr (kInBlocks<R>) blocks_to_rows(sums);
    asm volatile("" : "+r"(out));  // Or the compiler keeps a second copy of the totals.

    auto add_group = [&](auto is_affine) __attribute__((always_inline)) {
      UNROLL for (int v = 0; v < V; v++) {
        GroupWeights<is_affine> weights(scales[v / kPanelVectors * (kMaxGroup / kPanel)],
                                        v % kPanelVectors * kLanes);
        UNROLL for (int r = 0; r < R; r++) {
          Ints sum = finish_quads<Bits>(sums[r][v]) + (kFromZero ? first_sum(r) : Ints{});
          weights.add_to(out[r] + v * kLanes, sum, group(r), r % kRows);
        }
      }
    };
    b.is_affine ? add_group(std::true_type{}) : add_group(std::false_type{});
    a.data = end;
  }
}

// Each band of rows prefetches its own share of the `bytes` at `starts`.
template <int Bits, int Stored>
void multiply_block(int rows, Rows<const char> streams, const CodedPanels& b,
                    const char* const* starts, size_t at, int bytes, TaskSums* out) {
#if defined(__AMX_INT8__)
  if (rows > kTileRows) {
    return (b.is_affine ? multiply_with_amx<true>
                        : multiply_with_amx<false>)(rows, streams, b,
                                                    Prefetcher(starts, at, bytes, b.groups), out);
  }
#endif
  const int bands = (rows + kTileRows - 1) / kTileRows, turns = b.groups * b.group / kPanel;
  Prefetcher ahead(starts, at, bytes, bands * turns);
  for (int row = 0; row < rows; row += kTileRows, ahead.at += turns * ahead.lines * ahead.step) {
    Rows<const char> a = streams.from(row / kStreamRows);
    sweep(rows - row, b.count, [&]<int R, int P>(int panel) {
      if constexpr (Bits == 4 && Stored == 8 && R == kTileRows && kLanes == 8 && !kDotProduct) {
        // 5% on Zen 3.
        if (b.group == 64) return code_tile<4, 8, R, P, 64>(a, b, panel, ahead, out + row);
        if (b.group == 32) return code_tile<4, 8, R, P, 32>(a, b, panel, ahead, out + row);
      }
      code_tile<Bits, Stored, R, P>(a, b, panel, ahead, out + row);
    });
  }
}

// A task's panels, and how far ahead of each to prefetch.
struct TaskPanels {
  const char* starts[kTaskPanels];  // Those past the count repeat the last.
  int count, depth;
  size_t lead;
};

// One tile of rows reads bytes and plain nibbles where they lie. Otherwise each block is widened
// into the nearest cache, once for all rows.
void multiply_codes(const Coding& coding, int rows, Rows<const char> streams,
                    const TaskPanels& panels, TaskSums* out) {
  // With a dot product, narrow codes in bytes need no kernel of their own.
  constexpr int kNarrow = kDotProduct && !kCodeShift<8> ? 8 : 4;
  const bool one_tile = rows <= kTileRows, narrow = is_narrow(coding);
  const bool in_place =
      coding.bits == 8 || (coding.bits == 4 && narrow && one_tile && !coding.grid);
  const auto multiply = !narrow    ? multiply_block<8, 8>
                        : in_place ? multiply_block<4, 4>
                                   : multiply_block<kNarrow, 8>;
  alignas(64) Lines widened[kTaskPanels][kMaxGroup / 4];
  CodedPanels b;
  b.count = panels.count, b.first_group = 0, b.group = coding.group;
  b.is_affine = is_affine(coding);
  std::memset(out, 0, rows * sizeof *out);
  for_blocks(coding, panels.depth, [&](int, size_t offset, const BlockLayout& layout) {
    const int early =
        one_tile && !in_place ? layout.size * EARLY / 4 : 0;  // Prefetched while widening.
    Prefetcher ahead(panels.starts, offset + panels.lead, early, layout.inputs / kUnit);
    for (int p = 0; p < panels.count; p++, ahead.starts++) {
      const char* block = panels.starts[p] + offset;
      read_scales(coding, layout, block, b.scales[p]);
      if (!in_place) widen(coding, layout, block, widened[p], ahead);
      b.codes[p] = in_place ? block + layout.low : reinterpret_cast<const char*>(widened[p]);
    }
    b.groups = layout.groups;
    multiply(rows, streams, b, panels.starts, ahead.at + early, layout.size - early, out);
    b.first_group += layout.groups;
  });
}

// FP8 weights are floats, so each group is widened to float16 and takes the float microkernel.
void multiply_e4m3(const Coding& coding, int rows, Rows<const float> x, const TaskPanels& panels,
                   TaskSums* out) {
  alignas(64) uint16_t widened[kTaskPanels][kMaxGroup * kPanel];
  alignas(64) TaskSums sums[kMaxLinearRows];
  BlockScales scales[kTaskPanels];
  std::memset(out, 0, rows * sizeof *out);
  for_blocks(coding, panels.depth, [&](int first, size_t offset, const BlockLayout& layout) {
    for (int g = 0; g < layout.groups && first < panels.depth; g++, first += coding.group) {
      const Pair *starts[kTaskPanels], *ahead[kTaskPanels];
      for (int p = 0; p < panels.count; p++) {
        const char* block = panels.starts[p] + offset;
        if (g == 0) read_scales(coding, layout, block, scales[p]);
        const char* codes = block + layout.low + g * coding.group * kPanel;
        widen_e4m3(codes, coding.group * kPanel, widened[p]);
        starts[p] = reinterpret_cast<const Pair*>(widened[p]);
        ahead[p] = reinterpret_cast<const Pair*>(codes + panels.lead);
      }
      multiply<16, Held::f16>(rows, {x.data + first, x.stride},
                              {starts, ahead, panels.count, 1, coding.group / 2},
                              {sums[0], kTaskPanels * kPanel});
      for (int i = 0; i < panels.count * kPanel; i += kLanes) {
        Floats scale = load(scales[i / kPanel][g].scales + i % kPanel) * kE4m3OverHalf;
        for (int r = 0; r < rows; r++)
          store(out[r] + i, fma(load(sums[r] + i), scale, load(out[r] + i)));
      }
    }
  });
}

}  // namespace
}  // namespace tokenmill
