// A causal convolution of each channel by itself, over one span and up to kConvolvedChannels.
#pragma once

#include "activations.h"

namespace tokenmill {
namespace {

void convolve(const Convolution& shared, const Tokens& span, int first) {
  const Convolution op = shared;  // Or each store would make the compiler read it again.
  const int count = min(op.channels - first, kConvolvedChannels);
  const int width = min(op.width - first, kConvolvedChannels);
  auto cached = [&](int at) -> float* {
    float* block = block_of(op.states, span, at < 0 ? -1 : at / kBlock);
    return block ? block + at % kBlock * op.width + first : nullptr;
  };
  // The inputs of the last `tap_count` positions take turns in these lines.
  alignas(64) float lines[kMaxTaps][kConvolvedChannels];
  auto line = [&](int at) { return lines[(at + op.tap_count) % op.tap_count]; };
  for (int at = span.position + 1 - op.tap_count; at < span.position; at++) {
    copy_padded(line(at), at < 0 ? op.taps : cached(at), at < 0 ? 0 : count, width);
  }
  for (int t = 0, at = span.position; t < span.count; t++, at++) {
    copy_padded(line(at), row_of(op.input, span.row + t) + first, count, width);
    if (float* own = cached(at)) std::memcpy(own, line(at), count * sizeof(float));
    float* out = op.output + size_t(span.row + t) * op.width + first;
    const float* inputs[kMaxTaps];
    const bool has_next = t + 2 < span.count;
    const float* next = row_of(op.input, span.row + t + 2 * has_next) + first;
    for (int tap = 0; tap < op.tap_count; tap++) inputs[tap] = line(at + 1 + tap);
    for (int i = 0; i < width; i += kLanes) {
      if (has_next && i % kPanel == 0) prefetch(next + i, 1), prefetch(out + 2 * op.width + i, 1);
      Floats sum = op.bias ? load(op.bias + first + i) : Floats{};
      for (int tap = 0; tap < op.tap_count; tap++) {
        sum = fma(load(op.taps + tap * op.width + first + i), load(inputs[tap] + i), sum);
      }
      store(out + i, op.silu ? silu(sum) : sum);
    }
  }
}

}  // namespace
}  // namespace tokenmill
