// The sampler's passes over a whole vocabulary.
#pragma once

#include "vector.h"

namespace tokenmill {
namespace {

// Calls `visit(index, vector, lanes)`. The last vector is filled up with minus infinity.
template <class Visit>
inline void for_each_vector(const float* x, int count, Visit visit) {
  int i = 0;
  for (; i + kLanes <= count; i += kLanes) visit(i, load(x + i), kLanes);
  Floats rest = splat(-kInfinity);
  std::memcpy(&rest, x + i, (count - i) * sizeof(float));
  visit(i, rest, count - i);
}

float maximum(const float* x, int count) {
  Floats top = splat(-kInfinity);
  for_each_vector(x, count, [&](int, Floats v, int) { top = max(v, top); });
  return reduce_max(top);
}

int count_above(const float* x, int count, float bound) {
  int above = 0;
  for (int i = 0; i < count; i++) above += x[i] > bound;
  return above;
}

float sum_exp(const float* x, int count, float top, float scale, float* terms) {
  Floats sum{};
  for_each_vector(x, count, [&](int i, Floats v, int lanes) {
    Floats term = exp2((v - top) * (scale * kLog2E));
    if (terms) std::memcpy(terms + i, &term, lanes * sizeof(float));
    sum += term;
  });
  return reduce_sum(sum);
}

}  // namespace
}  // namespace tokenmill
