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

  Floats inverse() const { return scale > 0 ? 1 / scale : Floats{}; }
  Floats nearest(Floats weight, Floats inverse) const {
    return round(min(max((weight - offset) * inverse, Floats{}), splat(most)));
  }
  Floats decode(Floats code) const { return fma(code, scale, offset); }

  Grid in_halves() const {
    return {from_halves(to_halves(scale)), from_halves(to_halves(offset)), most};
  }

  // Calls `use(i, code)` with the nearest code to each weight.
  template <class Use>
  void encode(const Floats* weights, int count, Use use) const {
    Floats per_step = inverse();
    for (int i = 0; i < count; i++) use(i, nearest(weights[i], per_step));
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

// Reads a group of a vector of columns, divides it by the inputs' scales and rotates it.
void load_group(const Pair* panel, int depth, const float* input_scales, Coding coding, int group,
                int lane, Floats* weights) {
  for (int i = 0, k = group * coding.group; i < coding.group; i++, k++) {
    Words pair = k < depth ? load<Words>(panel + k / 2 * kPanel + lane) : Words{};
    float scale = __builtin_sqrtf(kRotation) * (input_scales && k < depth ? input_scales[k] : 1);
    weights[i] = Floats(k % 2 ? pair & 0xffff0000 : pair << 16) * (1 / scale);
  }
  for (int i = 0; i < coding.group; i += kRotation) butterflies<kRotation>(weights + i);
}

// Writes a finished group of a vector of columns. No other part of the quantiser knows the layout.
void store_group(Pair* panel, int depth, Coding coding, int group, int lane, const Grid& grid,
                 const Floats* codes) {
  const int inputs = block_inputs(coding), in_block = inputs / coding.group;
  const int before = group / in_block, left = coded_depth(coding, depth) - before * inputs;
  const BlockLayout layout = block_layout(coding, min(inputs, left));
  char* block = reinterpret_cast<char*>(panel) + size_t(before) * block_layout(coding, inputs).size;
  char* scales = block + (group % in_block * kPanel + lane) * sizeof(uint16_t);
  store(scales, to_halves(grid.scale));
  store(scales + layout.offsets, to_halves(grid.offset));
  Words word{};
  for (int i = 0, k = group % in_block * coding.group; i < coding.group; i++, k++) {
    int shift = k % 4 * 8 + k / 4 * coding.bits % 8;
    word = (shift ? word : Words{}) | Words(__builtin_convertvector(codes[i], Ints)) << shift;
    store(block + layout.low + k * coding.bits / kUnit * kLineBytes + lane * sizeof(Pair), word);
  }
}

void quantise(const Pair* panel, int depth, const float* input_scales, Coding coding, Pair* to) {
  for (int group = 0; group * coding.group < depth; group++) {
    for (int lane = 0; lane < kPanel; lane += kLanes) {
      Floats weights[kMaxGroup], codes[kMaxGroup];
      load_group(panel, depth, input_scales, coding, group, lane, weights);
      Grid grid = best_grid(weights, coding.group, coding.bits).in_halves();
      grid.encode(weights, coding.group, [&](int i, Floats code) { codes[i] = code; });
      store_group(to, depth, coding, group, lane, grid, codes);
    }
  }
}

}  // namespace
}  // namespace tokenmill
