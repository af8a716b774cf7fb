// Products with quantised panels, a block at a time.
#pragma once

#include "code_tiles.h"

namespace tokenmill {
namespace {

// A task's panels, and how far ahead of each to prefetch.
struct TaskPanels {
  const char* starts[kTaskPanels];  // Those past the count repeat the last.
  int count, depth;
  size_t lead;
};

// How far ahead one tile of rows prefetches, in bytes. A block that is widened is read all at once.
constexpr size_t kCodesLead = 1536, kWidenedLead = 2560;

// One tile of rows reads bytes and plain nibbles where they lie. Otherwise each block is widened
// into the nearest cache, once for all rows.
template <bool IsAffine>
void multiply_codes(const Coding& coding, int rows, Rows<const char> streams,
                    const TaskPanels& panels, TaskSums* out) {
  // With a dot product, narrow codes in bytes need no kernel of their own.
  constexpr int kNarrow = kDotProduct && !kCodeShift<8> ? 8 : 4;
  const bool one_tile = rows <= kTileRows, narrow = is_narrow(coding);
  const bool in_place =
      coding.bits == 8 || (coding.bits == 4 && narrow && one_tile && !coding.grid);
  const auto multiply = !narrow    ? multiply_block<8, 8, IsAffine>
                        : in_place ? multiply_block<4, 4, IsAffine>
                                   : multiply_block<kNarrow, 8, IsAffine>;
  alignas(64) Lines widened[kTaskPanels][kMaxGroup / 4];
  const size_t lead = !one_tile ? panels.lead : in_place ? kCodesLead : kWidenedLead;
  CodedPanels b;
  b.count = panels.count, b.first_group = 0, b.group = coding.group;
  std::memset(out, 0, rows * sizeof *out);
  for_blocks(coding, panels.depth, [&](int, size_t offset, const BlockLayout& layout) {
    const int early = one_tile && !in_place ? layout.size / 2 : 0;  // Prefetched while widening.
    Prefetcher ahead(panels.starts, offset + lead, early, layout.inputs / kUnit);
    for (int p = 0; p < panels.count; p++, ahead.starts++) {
      const char* block = panels.starts[p] + offset;
      read_scales(coding, layout, block, b.scales[p]);
      if (coding.dtype == Dtype::F32) shorten(b.scales[p], layout.groups);
      if (!in_place) widen(coding, layout, block, widened[p], ahead);
      b.codes[p] = in_place ? block + layout.low : reinterpret_cast<const char*>(widened[p]);
    }
    b.groups = layout.groups;
    multiply(rows, streams, b, panels.starts, ahead.due + early, layout.size - early, out);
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
