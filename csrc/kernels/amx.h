// The integer microkernel on Intel's tile registers, for 16 rows at a time.
//
// A panel's lines of quads are the layout that AMX wants. It is assembly because GCC's intrinsics
// do not tell the compiler what memory they read.
#pragma once

#include "coded_rows.h"

#if defined(__AMX_INT8__)
namespace tokenmill {
namespace {

constexpr int kAmxRows = 16;

// Tiles 0 to 3 are the sums of a task's panels. Tile 4 has `depth` activations of each row, and
// tiles 5 and 6 take turns at as many codes of each column.
class AmxTiles {
 public:
  static_assert(kTaskPanels == 4);

  explicit AmxTiles(int depth) {
    struct alignas(64) {
      uint8_t palette = 1, reserved[15] = {};
      uint16_t row_bytes[16] = {};
      uint8_t rows[16] = {};
    } config;
    for (int tile = 0; tile < 7; tile++) {
      config.row_bytes[tile] = tile == 4 ? depth : kLineBytes;
      config.rows[tile] = tile > 4 ? depth / 4 : kAmxRows;
    }
    asm volatile("ldtilecfg %0" : : "m"(config));
  }
  ~AmxTiles() { asm volatile("tilerelease"); }

  template <int Tile>
  void load(const void* from, size_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" : : "r"(from), "r"(stride), "i"(Tile) : "memory");
  }

  template <int Panel>
  void multiply() {
    asm volatile("tdpbsud %%tmm%c0, %%tmm4, %%tmm%c1" : : "i"(5 + Panel % 2), "i"(Panel));
  }

  // Stores a panel's sums and clears them.
  template <int Panel>
  void take(Ints* to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1); tilezero %%tmm%c2"
                 :
                 : "r"(to), "r"(sizeof *to), "i"(Panel)
                 : "memory");
  }

  template <class Use>
  static void for_panels(Use use) {
    use.template operator()<0>(), use.template operator()<1>();
    use.template operator()<2>(), use.template operator()<3>();
  }
};

// It reads up to 15 rows past the last, and drops their sums.
template <bool IsAffine>
void multiply_with_amx(int rows, Rows<const char> a, const CodedPanels& b, Prefetcher ahead,
                       TaskSums* out) {
  const int depth = min(b.group & -b.group, kLineBytes);
  const size_t group_bytes = ReadGroup::bytes(1, b.group);
  AmxTiles tiles(depth);
  a.data += b.first_group * group_bytes;
  for (int g = 0; g < b.groups; g++, a.data += group_bytes) {
    ahead.fetch<kTaskPanels>(0);
    for (int first = 0; first < rows; first += kAmxRows) {
      for (int i = 0; i < b.group; i += depth) {
        tiles.load<4>(ReadGroup{a[first], 1}.codes(0) + i, a.stride);
        tiles.for_panels([&]<int P>() {
          const char* codes = b.codes[min(P, b.count - 1)];
          tiles.load<5 + P % 2>(codes + (g * b.group + i) * kPanel, kLineBytes);
          tiles.multiply<P>();
        });
      }
      Ints sums[kTaskPanels][kAmxRows];
      tiles.for_panels([&]<int P>() { tiles.take<P>(sums[P]); });
      for (int p = 0; p < b.count; p++) {
        GroupWeights<IsAffine> weights(b.scales[p][g], 0);
        for (int r = first; r < min(rows, first + kAmxRows); r++) {
          ReadGroup x{a[r], 1};
          weights.add_to(out[r] + p * kPanel, sums[p][r - first] + load<int>(x.first_sum(0)), x, 0);
        }
      }
    }
  }
}

}  // namespace
}  // namespace tokenmill
#endif
