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

// For each group a stream has a header, and then a turn for each 16 inputs.
struct GroupHeader {
  float scales[kStreamRows];
  float sums[kStreamRows];  // Of what the codes stand for, to be multiplied by the weights' offset.
  int code_sums[kStreamRows];
};
using Turn = int8_t[kStreamRows][kPanel];

inline size_t group_bytes(int group) { return sizeof(GroupHeader) + group / kPanel * sizeof(Turn); }

// Values that are rounded together. Each pass goes over all of their groups, because a single
// group's work is one long chain of latencies.
constexpr int kStretch = 4 * kMaxGroup;

// Rounds groups of activations. The scale is wide enough for the sets with no dot product, where no
// 16-bit sum may overflow: two 8-bit products in the one case, and half of a group's 4-bit ones in
// the other.
inline void quantise_activations(Rows<const float> x, int groups, const Coding coding, int row,
                                 Rows<char> to) {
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
  for (int g = 0; g < groups; g++) {
    auto* header = reinterpret_cast<GroupHeader*>(to[g]);
    auto* turn = reinterpret_cast<Turn*>(header + 1);
    Floats sum{}, inverse = splat(inverses[g]);
    for (int i = 0; i < coding.group; i += kPanel, turn++) {
      UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        Floats codes = round(load(x[g] + i + lane) * inverse);
        store((*turn)[row] + lane, to_bytes(codes));
        sum += codes;
      }
    }
    float scale = tops[g] / most;
    header->scales[row] = scale;
    header->code_sums[row] = reduce_sum(sum);
    header->sums[row] = scale * reduce_sum(sum);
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
  void add_to(float* total, Floats products, const GroupHeader& header, int row) const {
    Floats with_offset = fma(offset, splat(header.sums[row]), load(total));
    store(total, fma(products * scale, splat(header.scales[row]), with_offset));
  }
};

}  // namespace
}  // namespace tokenmill
