// Loops that do nothing but read or multiply, to measure what the machine can do.
#pragma once

#include "amx.h"

namespace tokenmill {
namespace {

// Reads four streams with software prefetch: a plainer loop is slower than the multiply.
uint32_t read(const Pair* words, size_t count) {
  constexpr int kStreams = 4, kAhead = 256;
  size_t length = count / kStreams / kPanel * kPanel;
  Words seen{};
  for (size_t i = 0; i < length; i += kPanel) {
    UNROLL for (int s = 0; s < kStreams; s++) {
      const Pair* line = words + s * length + i;
      __builtin_prefetch(line + kAhead, 0, 2);
      UNROLL for (int v = 0; v < kPanel; v += kLanes) seen |= load<Words>(line + v);
    }
  }
  uint32_t all = 0;
  for (int lane = 0; lane < kLanes; lane++) all |= seen[lane];
  return all;
}

double multiply_add_floats(int rounds) {
  volatile float opaque = 0;
  Floats sums[kAccumulators], x = splat(opaque);
  UNROLL for (Floats& sum : sums) sum = splat(opaque);
  for (int i = 0; i < rounds; i++) {
    UNROLL for (Floats& sum : sums) sum = accumulate(sum, sum, x);
  }
  UNROLL for (Floats sum : sums) opaque = reduce_sum(sum);
  return 4.0 / kSteps * kLanes * kAccumulators * rounds;
}

template <int Bits>
double multiply_add_codes(int rounds) {
  // Only assembly is safe from being hoisted out of the loop when its inputs do not change.
  constexpr bool kAssembly = kLanes > 4;
  volatile int opaque = 0;
  Ints sums[kAccumulators];
  Words x = Words{} + opaque;
  UNROLL for (Ints& sum : sums) sum = Ints{} + opaque;
  for (int i = 0; i < rounds; i++) {
    UNROLL for (Ints& sum : sums) sum = add_quads<Bits>(sum, kAssembly ? x : Words(sum), x);
  }
  UNROLL for (Ints sum : sums) opaque = int(reduce_sum(Floats(finish_quads<Bits>(sum))) > 0);
  return 8.0 * kLanes * kAccumulators * rounds;
}

double multiply_add(int rounds, int weight_bits) {
  if (weight_bits == 16) return multiply_add_floats(rounds);
#if defined(__AMX_INT8__)
  AmxTiles tiles(kLineBytes);
  for (int i = 0; i < rounds / 4; i++) tiles.for_panels([&]<int P>() { tiles.multiply<P>(); });
  return 2.0 * kAmxRows * kPanel * kLineBytes * rounds;
#endif
  return weight_bits == 8 ? multiply_add_codes<8>(rounds) : multiply_add_codes<4>(rounds);
}

}  // namespace
}  // namespace tokenmill
