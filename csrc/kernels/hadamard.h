// The Hadamard rotation. It spreads an outlier over its neighbours, so that rounding to integers
// loses less, and it keeps dot products when both sides get it. It is its own inverse.
#pragma once

#include "vector.h"

namespace tokenmill {
namespace {

// Across N vectors, lane by lane, and not yet divided by sqrt(N).
template <int N>
inline void butterflies(Floats* x) {
  for (int half = 1; half < N; half *= 2) {
    UNROLL for (int i = 0; i < N / 2; i++) {
      int low = i / half * 2 * half + i % half;
      Floats a = x[low], b = x[low + half];
      x[low] = a + b, x[low + half] = a - b;
    }
  }
}

template <int Half = 1>
inline Floats lane_butterflies(Floats x) {
  if constexpr (Half == kLanes) {
    return x;
  } else {
    Floats signs;
    UNROLL for (int lane = 0; lane < kLanes; lane++) signs[lane] = lane & Half ? -1 : 1;
    return lane_butterflies<2 * Half>(add_exact_product(x, signs, swapped<Half>(x)));
  }
}

// Rotates each run of N among `count` values.
template <int N>
inline void hadamard(float* x, int count) {
  constexpr int V = N / kLanes;
  for (float* end = x + count; x < end; x += N) {
    Floats run[V];
    UNROLL for (int v = 0; v < V; v++) run[v] = lane_butterflies(load(x + v * kLanes));
    butterflies<V>(run);
    UNROLL for (int v = 0; v < V; v++) store(x + v * kLanes, run[v] * (1 / __builtin_sqrtf(N)));
  }
}

}  // namespace
}  // namespace tokenmill
