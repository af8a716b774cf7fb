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

void linear(const Linear& op, int first_row, int rows, int first_panel) {
  int count = min(kTaskPanels, op.panels - first_panel);
  auto panel = [&](int p) { return op.weights + size_t(p) * (op.depth / 2) * kPanel; };
  const Pair *starts[kTaskPanels], *ahead[kTaskPanels];
  for (int p = 0; p < count; p++) {
    starts[p] = panel(first_panel + p);
    ahead[p] = panel(min(first_panel + kTaskPanels + p, op.panels - 1));
  }
  alignas(64) float sums[kMaxLinearRows][kTaskPanels * kPanel];
  multiply(rows, {operands(op)[first_row], operands(op).stride},
           {starts, ahead, count, 1, op.depth / 2}, {sums[0], kTaskPanels * kPanel});

  int column = first_panel * kPanel, columns = count * kPanel;
  for (int r = 0; r < rows; r++) {
    auto sum = [&](int i) {
      return op.bias ? load(sums[r] + i) + load(op.bias + column + i) : load(sums[r] + i);
    };
    float* out = op.output + size_t(first_row + r) * op.width;
    if (op.epilogue == Epilogue::gate) {
      for (int i = 0; i < columns / 2; i += kLanes) {
        int gate = i + i / kPanel * kPanel;
        store(out + column / 2 + i, silu(sum(gate)) * sum(gate + kPanel));
      }
    } else {
      for (int i = 0; i < columns; i += kLanes) {
        float* to = out + column + i;
        store(to, op.epilogue == Epilogue::add ? load(to) + sum(i) : sum(i));
      }
    }
  }
}

}  // namespace
}  // namespace tokenmill
