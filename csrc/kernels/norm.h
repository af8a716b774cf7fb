// RMS and layer norms. Vectors are padded with zeros.
#pragma once

#include "vector.h"

namespace tokenmill {
namespace {

float mean(const float* x, int count) {
  Floats sum{};
  for (int i = 0; i < count; i += kLanes) sum += load(x + i);
  return reduce_sum(sum) / count;
}

float inverse_rms(const float* x, const Norm& norm) {
  Floats squares{};
  for (int i = 0; i < norm.size; i += kLanes) squares = fma(load(x + i), load(x + i), squares);
  return 1 / __builtin_sqrtf(reduce_sum(squares) / norm.size + norm.epsilon);
}

void normalise(const Normalise& op, int row) {
  const float* x = op.input + size_t(row) * op.width;
  float* out = op.output + size_t(row) * op.width;
  if (op.bias) {
    float centre = mean(x, op.norm.size);
    for (int i = 0; i < op.width; i += kLanes) store(out + i, load(x + i) - centre);
    for (int i = op.norm.size; i < op.width; i++) out[i] = 0;
    x = out;
  }
  float scale = inverse_rms(x, op.norm);
  const float* added = op.adds ? out : op.bias;
  for (int i = 0; i < op.width; i += kLanes) {
    store(out + i,
          fma(load(x + i) * scale, load(op.norm.weight + i), added ? load(added + i) : Floats{}));
  }
}

}  // namespace
}  // namespace tokenmill
