// An adapter's two products, on the float microkernel whatever the Linear's own precision.
#pragma once

#include "multiply.h"

namespace tokenmill {
namespace {

// The padding keeps a tile's rows in different cache sets when the depth is a power of two.
Rows<Operand> padded_rows(void* data, int depth) {
  return {static_cast<Operand*>(data), size_t(depth + kPanel)};
}

using PanelSums = float[kMaxAdaptedRows][kPanel];

void times_panel(int rows, Rows<Operand> x, int depth, const Pair* panels, int panel,
                 PanelSums& out) {
  const Pair *start = panels + size_t(panel) * depth / 2 * kPanel, *ahead = start + kLead;
  multiply<16>(rows, {x.data, x.stride}, {&start, &ahead, 1, 1, depth / 2}, {out[0], kPanel});
}

void shrink(const Linear& op, const Adapted& run) {
  alignas(64) PanelSums sums;
  Rows<Operand> x = padded_rows(op.operands, op.depth), low = padded_rows(op.low, kMaxRanks);
  for (int panel = 0; panel < run.change.ranks / kPanel; panel++) {
    times_panel(run.count, x.from(run.row), op.depth, run.change.down, panel, sums);
    for (int r = 0; r < run.count; r++) {
      UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        store_operands(low[run.row + r] + panel * kPanel + i, round_to_bf16(load(sums[r] + i)));
      }
    }
  }
}

// Adds the adapters' changes to the sums of one panel, whose rows start at `first_row`.
void expand(const Linear& op, int first_row, int rows, int panel, Rows<float> sums) {
  for (const Adapted* run = op.adapted; run != op.adapted_end; run++) {
    int first = max(run->row, first_row);
    int count = min(run->row + run->count, first_row + rows) - first;
    if (count <= 0) continue;
    const LowRank& change = run->change;
    Rows<Operand> low = padded_rows(op.low, kMaxRanks).from(first);
    low.data += change.window_starts[panel];
    alignas(64) PanelSums changes;
    times_panel(count, low, change.window, change.up, panel, changes);
    for (int r = 0; r < count; r++) {
      float* to = sums[first - first_row + r];
      UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        store(to + i, load(to + i) + load(changes[r] + i));
      }
    }
  }
}

}  // namespace
}  // namespace tokenmill
