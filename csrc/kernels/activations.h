// Activations. Each keeps a NaN, and those that follow a product keep its padding zero.
#pragma once

#include "vector.h"

namespace tokenmill {
namespace {

// x * sigmoid(gate)
inline Floats gated(Floats x, Floats gate) {
  return x / (1 + exp2(min(splat(100), gate * -kLog2E)));
}

inline Floats silu(Floats x) { return gated(x, x); }

// cap * tanh(x / cap)
inline Floats capped(Floats x, float cap) { return gated(splat(2 * cap), x * (2 / cap)) - cap; }

inline Floats clamped_swiglu(Floats gate, Floats up) {
  gate = min(splat(7), gate);
  return gated(gate, gate * 1.702f) * (max(splat(-7), min(splat(7), up)) + 1);
}

inline Floats limited_swiglu(Floats gate, Floats up, float limit) {
  return silu(min(splat(limit), gate)) * max(splat(-limit), min(splat(limit), up));
}

inline Floats relu2(Floats x) { return max(Floats{}, x) * max(Floats{}, x); }

// 0 below 2^-56, and at most 2^127.
inline Floats exp(Floats x) { return exp2(min(splat(127), x * kLog2E)); }

// max(x, 0) + log(1 + e), where e = exp(-|x|). That logarithm is twice the artanh of e / (2 + e).
inline Floats softplus(Floats x) {
  Floats e = exp(-abs(x)), s = e / (2 + e), sum{};
  UNROLL for (int n = 13; n > 0; n -= 2) sum = fma(sum, s * s, splat(2.f / n));
  return fma(sum, s, max(Floats{}, x));
}

// x * sigmoid(a x + b x^3 + c x^5). Past 6 the sigmoid is 0 or 1, and the fifth power is held back.
inline Floats odd_gate(Floats x, float a, float b, float c) {
  Floats square = min(x * x, splat(36));
  Floats slope =
      fma(fma(square, splat(c * -kLog2E), splat(b * -kLog2E)), square, splat(a * -kLog2E));
  return x / (1 + exp2(min(splat(100), x * slope)));
}

// The first is a minimax fit to the error function's form, within 3e-5. The second is exact.
inline Floats gelu(Floats x) { return odd_gate(x, 1.59501568f, 0.0740113723f, -0.000703045959f); }
inline Floats gelu_tanh(Floats x) { return odd_gate(x, 1.59576912f, 0.0713548163f, 0); }

}  // namespace
}  // namespace tokenmill
