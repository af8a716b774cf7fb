// The integer microkernel: rows of int8 activations times quantised panels.
//
// A group's products add up exactly, and the groups add up as floats in the order of depth. So here
// too a row has the same bits among any number of others.
#pragma once

#include "multiply.h"

namespace tokenmill {
namespace {

// A tile's activations are one stream. For each group it has a header, and then a turn for each 16
// inputs. The rows of a tile start on a multiple of kTileRows.
struct GroupHeader {
  float scales[kTileRows];
  float sums[kTileRows];  // Of what the codes stand for, to be multiplied by the weights' offset.
  int code_sums[kTileRows];
};
using Turn = int8_t[kTileRows][kPanel];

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

template <int Bits, int R, int P, int Gap>
[[gnu::noinline]] void code_tile(const char* a, const CodedPanels& b, int panel, Share share,
                                 TaskSums* out) {
  constexpr int V = P * kPanelVectors, kHalves = 8 / Bits, kQuads = kPanel / 4;
  constexpr int kGap = min(Gap, kQuads / kHalves);
  const size_t turns = b.group / kPanel, group_size = (1 + turns * kQuads / kHalves) * kPanel;
  const Pair* lines[P];
  UNROLL for (int p = 0; p < P; p++) lines[p] = b.starts[panel + p];
  out = reinterpret_cast<TaskSums*>(out[0] + panel * kPanel);
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
    store(out[r] + v * kLanes, Floats{});
  }

  // From the lines being read to those being prefetched, in bytes.
  size_t ahead = b.lead * sizeof(Pair) + share.first;
  auto prefetch = [&](int count) {
    asm("" : "+r"(ahead));  // Hidden, or the compiler spends a register on each address.
    UNROLL for (int p = 0; p < P; p++) {
      __builtin_prefetch(reinterpret_cast<const char*>(lines[p]) + ahead, 0, 2);
    }
    ahead += count * share.step;
  };
  auto advance = [&](int count) {
    UNROLL for (int p = 0; p < P; p++) lines[p] += count * kPanel;
    ahead -= count * kPanel * sizeof(Pair);
  };

  for (int groups = b.groups; groups > 0; groups--) {
    auto* header = reinterpret_cast<const GroupHeader*>(a);
    Ints sums[R][V];
    UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
      sums[r][v] = Ints{} + kCodeShift<Bits> * header->code_sums[r];
    }
    prefetch(1);
    advance(1);
    auto *turn = reinterpret_cast<const Turn*>(header + 1), *end = turn + turns;
    do {
      UNROLL for (int quad = 0; quad < kQuads; quad++) {
        if (quad % (kGap * kHalves) == 0) prefetch(kGap);
        auto activations = [&](int r) { return Words{} + load<uint32_t>((*turn)[r] + 4 * quad); };
        auto codes = [&](int v) {
          int offset = quad / kHalves * kPanel + v % kPanelVectors * kLanes;
          return load_codes<Bits>(lines[v / kPanelVectors] + offset, quad % kHalves);
        };
        outer_product(sums, activations, codes,
                      [](Ints sum, Words x, Words w) { return add_quads<Bits>(sum, w, x); });
      }
      advance(kQuads / kHalves);
    } while (++turn < end);
    a = reinterpret_cast<const char*>(end);
    asm volatile("" : "+r"(out));  // Or the compiler keeps a second copy of the totals.

    UNROLL for (int v = 0; v < V; v++) {
      auto* halves = reinterpret_cast<const uint16_t*>(lines[v / kPanelVectors] - group_size) +
                     v % kPanelVectors * kLanes;
      Floats scale = from_halves(load<Halves>(halves));
      Floats offset = from_halves(load<Halves>(halves + kPanel));
      UNROLL for (int r = 0; r < R; r++) {
        float* to = out[r] + v * kLanes;
        Floats total = fma(offset, splat(header->sums[r]), load(to));
        store(to, fma(finish_quads<Bits>(sums[r][v]) * scale, splat(header->scales[r]), total));
      }
    }
  }
}

template <int Bits>
void multiply_codes(int rows, Rows<const char> tiles, const CodedPanels& b, TaskSums* out) {
  size_t lines = b.groups * (1 + b.group * Bits / 32);
  cover(rows, b.count, lines, [&]<int R, int P, int Gap>(int row, int panel, Share share) {
    code_tile<Bits, R, P, Gap>(tiles[row / kTileRows], b, panel, share, out + row);
  });
}

}  // namespace
}  // namespace tokenmill
