// An embedding: one column of the table's panels.
#pragma once

#include "../bf16.h"
#include "hadamard.h"
#include "integers.h"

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
  if (table.coding.bits == 16) {
    for (int i = 0; i < op.size; i++)
      write(i, from_bf16(lines[i / 2 * kPanel + column] >> i % 2 * 16));
    return;
  }
  const Coding& coding = table.coding;
  for (int first = 0; first < op.size;
       first += coding.group, lines += group_lines(coding) * kPanel) {
    auto* header = reinterpret_cast<const char*>(lines);
    Floats line = from_halves(Halves{load<uint16_t>(header + 2 * column),
                                     load<uint16_t>(header + 2 * (kPanel + column))});
    alignas(64) float values[kMaxGroup];
    for (int i = 0; i < coding.group; i++) {
      CodePlace place = code_place(coding, i);
      Pair code = lines[place.line * kPanel + column] >> place.shift & ((1 << coding.bits) - 1);
      values[i] = line[0] * code + line[1];
    }
    if (coding.rotated) hadamard<kRotation>(values, coding.group);
    for (int i = 0; i < min(coding.group, op.size - first); i++) write(first + i, values[i]);
  }
}

}  // namespace
}  // namespace tokenmill
