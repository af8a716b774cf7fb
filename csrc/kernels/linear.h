// Linear layers, with the norm before them and the bias, residual or gate after them.
#pragma once

#include "multiply.h"

namespace tokenmill {
namespace {

// `x` is padded with zeros to whole vectors.
float inverse_rms(const float* x, const Norm& norm) {
  Floats squares{};
  for (int i = 0; i < norm.size; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  return 1 / __builtin_sqrtf(reduce_sum(squares) / norm.size + norm.epsilon);
}

// The padding keeps a tile's rows in different cache sets when the depth is a power of two.
Rows<Operand> operands(const Linear& op) {
  return {static_cast<Operand*>(op.operands), size_t(op.depth + kPanel)};
}

void prepare(const Linear& op, int row) {
  const float* x = op.input + size_t(row) * op.depth;
  Operand* to = operands(op)[row];
  if (const float* weight = op.norm.weight) {
    float scale = inverse_rms(x, op.norm);
    for (int i = 0; i < op.depth; i += kLanes) {
      store_operands(to + i, load(x + i) * scale * load(weight + i));
    }
  } else {
    for (int i = 0; i < op.depth; i += kLanes) store_operands(to + i, load(x + i));
  }
}

inline Floats silu(Floats x) { return x / (1 + exp2(min(splat(100), x * -kLog2E))); }

// The panels are cut into kTaskPanels runs, and a group takes one from each. Successive groups
// then read memory as a few long streams, which the hardware prefetches best.
int linear_groups(const Linear& op) { return (op.panels + kTaskPanels - 1) / kTaskPanels; }

void linear(const Linear& op, int first_row, int rows, int group) {
  int parts = op.epilogue == Epilogue::gate ? 2 : 1, outputs = op.panels / parts;
  int panels[kTaskPanels], count = 0;
  for (int panel = group; panel < outputs; panel += linear_groups(op)) {
    for (int part = 0; part < parts; part++) panels[count++] = panel + part * outputs;
  }

  // One tile of rows waits for memory, and does best with a short lead. More tiles have the time
  // to fetch the next group whole.
  size_t panel_size = size_t(op.depth / 2) * kPanel;
  const Pair *starts[kTaskPanels], *ahead[kTaskPanels];
  for (int p = 0; p < count; p++) {
    starts[p] = op.weights + panels[p] * panel_size;
    ahead[p] = starts[p] + (rows <= kTileRows ? kLead : panel_size);
  }
  alignas(64) float sums[kMaxLinearRows][kTaskPanels * kPanel];
  multiply(rows, {operands(op)[first_row], operands(op).stride},
           {starts, ahead, count, 1, op.depth / 2}, {sums[0], kTaskPanels * kPanel});

  for (int r = 0; r < rows; r++) {
    for (int p = 0; p < count; p += parts) {
      UNROLL for (int i = 0; i < kPanel; i += kLanes) {
        auto sum = [&](int q) {
          Floats products = load(sums[r] + q * kPanel + i);
          return op.bias ? products + load(op.bias + panels[q] * kPanel + i) : products;
        };
        float* to = op.output + size_t(first_row + r) * op.width + panels[p] * kPanel + i;
        switch (op.epilogue) {
          case Epilogue::store:
            store(to, sum(p));
            break;
          case Epilogue::add:
            store(to, load(to) + sum(p));
            break;
          case Epilogue::gate:
            store(to, silu(sum(p)) * sum(p + 1));
            break;
        }
      }
    }
  }
}

}  // namespace
}  // namespace tokenmill
