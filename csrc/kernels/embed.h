// An embedding: one column of the table's panels.
#pragma once

#include "../bf16.h"
#include "hadamard.h"
#include "widen.h"

namespace tokenmill {
namespace {

void embed(const Embed& op, int row, int entry) {
  const Weights& table = op.table;
  const Pair* lines = table.words + entry / kPanel * table.panel_size;
  int column = entry % kPanel;
  float* out = op.output + size_t(row) * op.width;
  for (int i = op.size; i < op.width; i++) out[i] = 0;  // An earlier step may have left NaN there.
  auto write = [&](int i, float value) {
    out[i] = op.adds ? out[i] + value * op.scale : value * op.scale;
  };
  const Coding& coding = table.coding;
  const char* panel = reinterpret_cast<const char*>(lines);
  auto half = [&](const void* halves, int i) {
    return from_halves(
        Halves{load<uint16_t>(static_cast<const char*>(halves) + 2 * (i * kPanel + column))})[0];
  };
  if (coding.bits == 16) {
    for (int i = 0; i < op.size; i++) {
      write(i, coding.dtype == Dtype::F16
                   ? half(panel, i)
                   : from_bf16(lines[i / 2 * kPanel + column] >> i % 2 * 16));
    }
    return;
  }
  for_blocks(coding, op.size, [&](int first, size_t offset, const BlockLayout& layout) {
    BlockScales scales;
    read_scales(coding, layout, panel + offset, scales);
    alignas(64) Lines codes[kMaxGroup / 4];
    alignas(64) uint16_t halves[kMaxGroup * kPanel];
    if (coding.e4m3) {
      widen_e4m3(panel + offset + layout.low, layout.inputs * kPanel, halves);
    } else {
      widen(coding, layout, panel + offset, codes, Prefetcher(nullptr, 0, 0, 1));
    }
    alignas(64) float values[kMaxGroup];
    for (int g = 0, i = 0; g < layout.groups; g++) {
      float scale = scales[g].scales[column];
      float shift = is_affine(coding) ? scales[g].offsets[column] : 0;
      for (; i < (g + 1) * coding.group; i++) {
        float level = coding.e4m3 ? half(halves, i) * kE4m3OverHalf
                                  : int(codes[i / 4][column] >> i % 4 * 8 & 255) - coding.zero;
        values[i] = scale * level + shift;
      }
    }
    if (coding.rotated) hadamard<kRotation>(values, layout.inputs);
    for (int i = 0; i < min(layout.inputs, op.size - first); i++) write(first + i, values[i]);
  });
}

}  // namespace
}  // namespace tokenmill
