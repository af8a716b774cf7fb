// Fused row ops. An instruction works on a whole run of columns, which pays for interpreting it.
#pragma once

#include "activations.h"
#include "norm.h"

namespace tokenmill {
namespace {

// Most indices come in runs, such as whole heads, which move a vector at a time.
void gather(const float* x, const int* indices, int count, float* out) {
  Ints lanes;
  UNROLL for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane;
  for (int i = 0; i < count; i += kLanes) {
    Ints run = lanes + indices[i];
    if (i + kLanes <= count && indices[i] >= 0 && !std::memcmp(&run, indices + i, sizeof run)) {
      store(out + i, load(x + indices[i]));
      continue;
    }
    for (int j = i; j < i + kLanes; j++) out[j] = j < count && indices[j] >= 0 ? x[indices[j]] : 0;
  }
}

// Works on `count` columns from `first` on. Each instruction's results have `stride` floats.
void execute(const Instruction& in, int row, int first, int count, float* results, int stride,
             float* out) {
  float *a = results + in.first * stride, *b = results + in.second * stride;
  auto write = [&](auto value) {
    for (int i = 0; i < count; i += kLanes) store(out + i, value(i));
  };
  if (in.function == Function::mean || in.function == Function::normalise) {
    for (int i = count; i < stride; i++) a[i] = 0;
  }
  switch (in.function) {
    case Function::load: {
      const float* x = row_of(in.source, row);
      return in.indices ? gather(x, in.indices + first, count, out)
                        : copy_padded(out, x + first, count, stride);
    }
    case Function::constant:
      return write([&](int) { return splat(in.number); });
    case Function::add:
      return write([=](int i) { return load(a + i) + load(b + i); });
    case Function::multiply:
      return write([=](int i) { return load(a + i) * load(b + i); });
    case Function::sigmoid:
      return write([=](int i) { return gated(splat(1), load(a + i)); });
    case Function::silu:
      return write([=](int i) { return silu(load(a + i)); });
    case Function::mean:
      return write([value = splat(mean(a, count))](int) { return value; });
    case Function::normalise: {
      float scale = inverse_rms(a, {nullptr, count, in.number});
      return write([=](int i) { return load(a + i) * scale; });
    }
  }
}

void row_pass(const RowPass& op, int row, float* results) {
  const int stride = (op.group + kPanel - 1) / kPanel * kPanel;
  float* out = op.output + size_t(row) * op.width;
  for (int first = 0; first < op.size; first += op.group) {
    int count = min(op.group, op.size - first);
    for (int i = 0; i < op.count; i++) {
      execute(op.instructions[i], row, first, count, results, stride, results + i * stride);
    }
    std::memcpy(out + first, results + (op.count - 1) * stride, count * sizeof *out);
  }
  for (int i = op.size; i < op.width; i++) out[i] = 0;  // An earlier step may have left NaN there.
}

}  // namespace
}  // namespace tokenmill
