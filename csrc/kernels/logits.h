// The sampler's passes over a whole vocabulary.
#pragma once

#include "vector.h"

namespace tokenmill {
namespace {

// The vector at `i`, with minus infinity past `count`.
inline Floats load_logits(const float* x, int i, int count) {
  if (i + kLanes <= count) [[likely]]
    return load(x + i);
  Floats rest = splat(-kInfinity);
  for (int lane = 0; i + lane < count; lane++) rest[lane] = x[i + lane];
  return rest;
}

float maximum(const float* x, int count) {
  Floats top = splat(-kInfinity);
  for (int i = 0; i < count; i += kLanes) top = max(load_logits(x, i, count), top);
  return reduce_max(top);
}

int count_above(const float* x, int count, float bound) {
  int above = 0;
  for (int i = 0; i < count; i++) above += x[i] > bound;
  return above;
}

float sum_exp(const float* x, int count, float top, float scale, float* terms) {
  return sum_of(count, [=](Floats sum, int i) {
    Floats term = exp2((load_logits(x, i, count) - top) * (scale * kLog2E));
    if (terms) store(terms + i, term);
    return sum + term;
  });
}

}  // namespace
}  // namespace tokenmill
