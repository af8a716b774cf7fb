// From a bf16 panel to a rotated, quantised one. A lane is a column here too.
#pragma once

#include "hadamard.h"
#include "integers.h"

namespace tokenmill {
namespace {

// Code `c` stands for scale * c + offset.
struct Grid {
  Floats scale, offset;
  float most;

  // Calls `use(i, code)` with the nearest code to each weight.
  template <class Use>
  void encode(const Floats* weights, int count, Use use) const {
    Floats inverse = scale > 0 ? 1 / scale : Floats{};
    for (int i = 0; i < count; i++) {
      use(i, round(min(max((weights[i] - offset) * inverse, Floats{}), splat(most))));
    }
  }
};

// Tries ever narrower parts of the weights' range, and fits a line to the codes that each gives.
Grid best_grid(const Floats* weights, int count, int bits) {
  Floats low = splat(kInfinity), high = -low, mean{};
  for (int i = 0; i < count; i++) {
    low = min(low, weights[i]), high = max(high, weights[i]), mean += weights[i] * (1.f / count);
  }
  float most = (1 << bits) - 1;
  Grid best{(high - low) / most, low + mean * 0, most};  // A weight that is not finite spoils it.
  if (bits == 8) return best;

  Floats most_explained{};
  constexpr float kCuts[] = {-0.02f, 0.015f, 0.05f, 0.09f};
  for (float below : kCuts) {
    for (float above : kCuts) {
      Grid grid{(high - low) * ((1 - below - above) / most), low + (high - low) * below, most};
      Floats sum{}, squares{}, covariance{};
      grid.encode(weights, count, [&](int i, Floats code) {
        sum += code;
        squares = fma(code, code, squares);
        covariance = fma(code, weights[i] - mean, covariance);
      });
      Floats scale = covariance / (squares - sum * sum / float(count));
      auto better = scale * covariance > most_explained;
      most_explained = better ? scale * covariance : most_explained;
      best.scale = better ? scale : best.scale;
      best.offset = better ? mean - scale * sum / float(count) : best.offset;
    }
  }
  return best;
}

// Where one group of a rotated panel lies.
struct GroupPlace {
  char *scales, *offsets, *codes;
};

GroupPlace place_of(const Coding& coding, int depth, int first_input, Pair* panel) {
  int inputs = block_inputs(coding), block = first_input / inputs;
  int group = first_input % inputs / coding.group;
  char* start = reinterpret_cast<char*>(panel) + size_t(block) * block_layout(coding, inputs).size;
  BlockLayout layout =
      block_layout(coding, min(inputs, coded_depth(coding, depth) - block * inputs));
  char* scales = start + group * kPanel * sizeof(uint16_t);
  return {scales, scales + layout.offsets,
          start + layout.low + group * coding.group * coding.bits / kUnit * kLineBytes};
}

void quantise(const Pair* panel, int depth, const float* input_scales, Coding coding, Pair* to) {
  for (int first = 0; first < depth; first += coding.group) {
    GroupPlace place = place_of(coding, depth, first, to);
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Floats weights[kMaxGroup];
      for (int i = 0, k = first; i < coding.group; i++, k++) {
        Words pair = k < depth ? load<Words>(panel + k / 2 * kPanel + lane) : Words{};
        float scale =
            __builtin_sqrtf(kRotation) * (input_scales && k < depth ? input_scales[k] : 1);
        weights[i] = Floats(k % 2 ? pair & 0xffff0000 : pair << 16) * (1 / scale);
      }
      for (int i = 0; i < coding.group; i += kRotation) butterflies<kRotation>(weights + i);

      Grid grid = best_grid(weights, coding.group, coding.bits);
      Halves scale = to_halves(grid.scale), offset = to_halves(grid.offset);
      store(place.scales + 2 * lane, scale);
      store(place.offsets + 2 * lane, offset);
      Grid stored{from_halves(scale), from_halves(offset), grid.most};
      Words word{};
      stored.encode(weights, coding.group, [&](int i, Floats code) {
        int shift = i % 4 * 8 + (coding.bits == 4 ? i & 4 : 0);
        word = (shift ? word : Words{}) | Words(__builtin_convertvector(code, Ints)) << shift;
        store(place.codes + i * coding.bits / kUnit * kLineBytes + 4 * lane, word);
      });
    }
  }
}

}  // namespace
}  // namespace tokenmill
