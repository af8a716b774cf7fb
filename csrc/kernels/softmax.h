// From one query's scores in a segment to the weights of its values. Scores are in powers of two.
#pragma once

#include "activations.h"
#include "integers.h"

namespace tokenmill {
namespace {

constexpr float kLargestShort = 32767;

// A query sees the scores from `first` to `end`, among `width`.
struct Scores {
  float* values;
  int first, end, width;
};

// The first score's key is `distance` from its query. `bias` has those within `reach` either way.
inline void add_bias(float* scores, int width, const float* bias, int reach, int distance) {
  int near = min(max(-reach - distance, 0), width), far = min(max(reach - distance, 0), width);
  for (int i = 0; i < near; i++) scores[i] += bias[-reach] * kLog2E;
  for (int i = near; i < far; i++) scores[i] += bias[distance + i] * kLog2E;
  for (int i = far; i < width; i++) scores[i] += bias[reach] * kLog2E;
}

// Caps them, hides those that are not seen, and returns the largest.
inline float mask(const Scores& scores, float cap) {
  auto [x, first, end, width] = scores;
  for (int i = 0; cap && i < width; i += kLanes) store(x + i, capped(load(x + i), cap));
  for (int i = 0; i < min(first, width); i++) x[i] = -kInfinity;
  for (int i = end; i < width; i++) x[i] = -kInfinity;
  Floats tops[kPanelVectors];
  UNROLL for (Floats& top : tops) top = splat(-1e30f);  // Finite, even if none is seen.
  for (int i = 0; i < width; i += kPanel) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) tops[v] = max(tops[v], load(x + i + v * kLanes));
  }
  UNROLL for (int v = 1; v < kPanelVectors; v++) tops[0] = max(tops[0], tops[v]);
  return reduce_max(tops[0]);
}

// Returns the weights' sum. Cutting them to bf16 is quicker than rounding, and the division by that
// sum takes out its bias.
inline float float_weights(const float* scores, int width, float top, Operand* weights) {
  return sum_of(width, [=](Floats sum, int i) {
    Floats weight = Floats(Words(rough_exp2(load(scores + i) - top)) & 0xffff0000);
    store_operands(weights + i, weight);
    return sum + weight;
  });
}

struct ScaledWeights {
  float sum;      // Before the scales.
  float largest;  // After them.
};

// Replaces the scores by their weights, times the scales of an int8 cache's values.
inline ScaledWeights scaled_weights(float* scores, int width, float top, const float* scales) {
  Floats largest = splat(1e-30f);
  float total = sum_of(width, [&](Floats sum, int i) {
    Floats weight = rough_exp2(load(scores + i) - top), scaled = weight * load(scales + i);
    store(scores + i, scaled);
    largest = max(largest, scaled);
    return sum + weight;
  });
  return {total, reduce_max(largest)};
}

}  // namespace
}  // namespace tokenmill
