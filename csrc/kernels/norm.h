// RMS and layer norms. Vectors are padded with zeros.
#pragma once

#include "vector.h"

namespace tokenmill {
namespace {

float mean(const float* x, int count) {
  return sum_of(count, [=](Floats sum, int i) { return sum + load(x + i); }) / count;
}

float inverse_rms(const float* x, const Norm& norm) {
  return 1 / __builtin_sqrtf(sum_of_squares(x, norm.size) / norm.size + norm.epsilon);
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
