// Activations rounded to int8, laid out as the integer microkernels read them.
#pragma once

#include "multiply.h"

namespace tokenmill {
namespace {

// A tile's rows are interleaved in one stream, except for AMX, which loads rows at a stride.
#if defined(__AMX_INT8__)
constexpr int kStreamRows = 1;
#else
constexpr int kStreamRows = kTileRows;
#endif

// One group of inputs in a stream of `rows`. After a header it has a turn for each 16 inputs, with
// those of every row. The last stream of a step may have fewer rows, and is then as much shorter.
template <class Byte>
struct CodedGroup {
  Byte* start;
  int rows;

  static constexpr size_t bytes(int rows, int group) { return rows * (3 * sizeof(float) + group); }

  Byte* scale(int row) const { return start + row * sizeof(float); }
  // Of what the codes stand for, to be multiplied by the weights' offset.
  Byte* sum(int row) const { return scale(rows + row); }
  Byte* code_sum(int row) const { return scale(2 * rows + row); }  // An int.
  Byte* codes(int row) const { return scale(3 * rows) + row * kPanel; }
};
using ReadGroup = CodedGroup<const char>;

// Values that are rounded together. Each pass goes over all of their groups, because a single
// group's work is one long chain of latencies.
constexpr int kStretch = 4 * kMaxGroup;

// Rounds groups of activations. The scale is wide enough for the sets with no dot product, where no
// 16-bit sum may overflow: two 8-bit products in the one case, and half of a group's 4-bit ones in
// the other.
inline void quantise_activations(Rows<const float> x, int groups, const Coding coding, int row,
                                 CodedGroup<char> to) {
  float tops[kStretch / kPanel];
  for (int g = 0; g < groups; g++) {
    Floats top = splat(1e-30f);
    for (int i = 0; i < coding.group; i += kLanes) {
      Floats values = load(x[g] + i);
      top = max(top, abs(values));
      if (coding.bits == 8) top = max(top, abs(values + swapped<1>(values)));
    }
    tops[g] = reduce_max(top);
  }
  int most = coding.bits == 4 ? min(127, 32767 / (15 * coding.group / 2)) : 127;
  float inverses[kStretch / kPanel];
  for (int g = 0; g < groups; g++) inverses[g] = most / tops[g];
  for (int g = 0; g < groups; g++, to.start += to.bytes(to.rows, coding.group)) {
    Floats sum{}, inverse = splat(inverses[g]);
    for (int i = 0; i < coding.group; i += kPanel) {
      UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        Floats codes = round(load(x[g] + i + lane) * inverse);
        store(to.codes(row) + i * to.rows + lane, to_bytes(codes));
        sum += codes;
      }
    }
    float scale = tops[g] / most;
    store(to.scale(row), scale);
    store(to.sum(row), scale * reduce_sum(sum));
    store(to.code_sum(row), int(reduce_sum(sum)));
  }
}

struct CodedPanels {
  const Pair* const* starts;
  size_t lead;  // How far ahead to prefetch, in Pairs.
  int count, groups, group;
};

using TaskSums = float[kTaskPanels * kPanel];

// A group's scales and offsets, for one vector of columns.
struct GroupWeights {
  Floats scale, offset;

  GroupWeights(const Pair* line, int lane) {
    auto* halves = reinterpret_cast<const uint16_t*>(line) + lane;
    scale = from_halves(load<Halves>(halves)), offset = from_halves(load<Halves>(halves + kPanel));
  }

  // Adds the group's share, given the sum of its integer products with a row.
  void add_to(float* total, Floats products, ReadGroup x, int row) const {
    Floats with_offset = fma(offset, splat(load<float>(x.sum(row))), load(total));
    store(total, fma(products * scale, splat(load<float>(x.scale(row))), with_offset));
  }
};

}  // namespace
}  // namespace tokenmill
