// Elementary functions from the four exact operations, since each libm rounds in its own way.
// They are within 1e-13 of the truth. Static, for the reason that bf16.h gives.
#pragma once

#include <cstdint>

namespace tokenmill::elementary {

constexpr double kLn2 = 0.6931471805599453, kHalfPi = 1.5707963267948966;

// To the nearest integer, for |x| < 2^51.
static inline double nearest(double x) { return x + 0x1.8p52 - 0x1.8p52; }

static inline double exp(double x) {
  if (!(x > -700 && x < 700)) return x < 0 ? 0 : x * __builtin_inf();
  double twos = nearest(x / kLn2), rest = x - twos * kLn2, sum = 1;
  for (int n = 11; n > 0; n--) sum = 1 + sum * (rest * (1. / n));
  return sum * __builtin_bit_cast(double, uint64_t(twos + 1023) << 52);
}

// log((1 + s) / (1 - s)), for |s| <= 0.2.
static inline double log_of_ratio(double s) {
  double sum = 0;
  for (int n = 19; n > 0; n -= 2) sum = 1. / n + sum * (s * s);
  return 2 * s * sum;
}

// For normal numbers. Anything else gives NaN.
static inline double log(double x) {
  if (!(x >= 0x1p-1022 && x < __builtin_inf())) return __builtin_nan("");
  auto bits = __builtin_bit_cast(int64_t, x);
  int64_t twos = (bits - __builtin_bit_cast(int64_t, 0.75)) >> 52;
  double rest = __builtin_bit_cast(double, bits - (twos << 52));  // From 0.75 to 1.5.
  return twos * kLn2 + log_of_ratio((rest - 1) / (rest + 1));
}

static inline double log1p(double x) {
  return x > -0.25 && x < 0.5 ? log_of_ratio(x / (2 + x)) : log(1 + x);
}

struct Turn {
  double cos, sin;
};

// The error grows with the angle, to 2e-9 at ten million.
static inline Turn turn(double angle) {
  double quarters = nearest(angle * (1 / kHalfPi)), x = angle - quarters * kHalfPi;
  double cos = 1, sin = 1;
  for (int n = 14; n > 0; n -= 2) {
    cos = 1 - cos * (x * x * (1. / (n * (n - 1))));
    sin = 1 - sin * (x * x * (1. / (n * (n + 1))));
  }
  sin *= x;
  const double cosines[] = {cos, -sin, -cos, sin};
  return {cosines[int64_t(quarters) & 3], cosines[int64_t(quarters + 3) & 3]};
}

}  // namespace tokenmill::elementary
