// Activations rounded to int8, laid out as the integer microkernels read them.
#pragma once

#include "multiply.h"
#include "widen.h"

namespace tokenmill {
namespace {

// With 32 wide registers, half of a tile's go to its float totals, and it has half the rows. On Ice
// Lake, loading and storing them for each group takes as long as the group's products.
constexpr bool kHoldsTotals = kLanes == 16;
constexpr int kCodeRows = kTileRows / (1 + kHoldsTotals);

// A tile's rows are interleaved in one stream, except for AMX, which loads rows at a stride.
#if defined(__AMX_INT8__)
constexpr int kStreamRows = 1;
#else
constexpr int kStreamRows = kCodeRows;
#endif

// Adding an integer below 2^22 to this float's bits adds it to its value, so that a sum which
// starts from those bits needs no conversion.
constexpr float kFloatBias = 0x1.8p23f;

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
  // An int to start the sum of products from. It takes off the weights' zero, and adds kFloatBias.
  Byte* first_sum(int row) const { return scale(2 * rows + row); }
  Byte* codes(int row) const { return scale(3 * rows) + row * kPanel; }
};
using ReadGroup = CodedGroup<const char>;

// Values that are rounded together. Each pass goes over all of their groups, because a single
// group's work is one long chain of latencies.
constexpr int kStretch = 4 * kMaxGroup;

// Rounds groups of activations. The scale is wide enough for the sets with no dot product, where no
// 16-bit sum may overflow: two products with large codes, or half of a group's with narrow ones.
inline void quantise_activations(Rows<const float> x, int groups, const Coding& coding, int row,
                                 CodedGroup<char> to) {
  const bool narrow = is_narrow(coding), large = has_large_codes(coding);
  const int group = coding.group, shift = (narrow ? 0 : kCodeShift<8>)-coding.zero;
  float tops[kStretch / kPanel];
  for (int g = 0; g < groups; g++) {
    Floats top = splat(1e-30f);
    for (int i = 0; i < group; i += kLanes) {
      Floats values = load(x[g] + i);
      top = max(top, abs(values));
      if (large) top = max(top, abs(values + swapped<1>(values)));
    }
    tops[g] = reduce_max(top);
  }
  int most = narrow ? min(127, 32767 / (15 * group / 2)) : 127;
  float inverses[kStretch / kPanel];
  for (int g = 0; g < groups; g++) inverses[g] = most / tops[g];
  for (int g = 0; g < groups; g++, to.start += to.bytes(to.rows, group)) {
    Floats sum{}, inverse = splat(inverses[g]);
    for (int i = 0; i < group; i += kPanel) {
      UNROLL for (int lane = 0; lane < kPanel; lane += kLanes) {
        Floats codes = round(load(x[g] + i + lane) * inverse);
        store(to.codes(row) + i * to.rows + lane, to_bytes(codes));
        sum += codes;
      }
    }
    float scale = tops[g] / most;
    store(to.scale(row), scale);
    store(to.sum(row), scale * reduce_sum(sum));
    store(to.first_sum(row), __builtin_bit_cast(int, kFloatBias) + shift * int(reduce_sum(sum)));
  }
}

// One block of each of a task's panels, ready to multiply.
struct CodedPanels {
  BlockScales scales[kTaskPanels];
  const char* codes[kTaskPanels];
  int count, first_group, groups, group;
};

using TaskSums = float[kTaskPanels * kPanel];

// A scale times kFloatBias must be exact, or every group errs the same way. That leaves a scale 22
// significant bits, and only those from float32 have more.
inline void shorten(GroupScales* groups, int count) {
  for (GroupScales* one = groups; one < groups + count; one++) {
    for (int i = 0; i < kPanel; i += kLanes)
      store(one->scales + i, load<Words>(one->scales + i) & ~3u);
  }
}

// A group's scales and offsets, for one vector of columns.
template <bool IsAffine>
struct GroupWeights {
  Floats scale, offset, unbias;

  GroupWeights(const GroupScales& of, int lane)
      : scale(load(of.scales + lane)),
        offset(IsAffine ? load(of.offsets + lane) : Floats{}),
        unbias(scale * -kFloatBias) {}

  // Adds the group's share, given a row's first sum plus its integer products.
  Floats add(Floats total, Ints sum, ReadGroup x, int row) const {
    if (IsAffine) total = fma(offset, splat(load<float>(x.sum(row))), total);
    return fma(fma(Floats(sum), scale, unbias), splat(load<float>(x.scale(row))), total);
  }
};

}  // namespace
}  // namespace tokenmill
