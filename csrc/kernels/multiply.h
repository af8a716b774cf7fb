// The microkernel for panels of pairs, in bf16, float16 or int8, and the tiling that both kernels
// share.
//
// A lane is an output column, and sums its products in the order of depth. Tile shapes decide
// only which sums advance together, so a row has the same bits among any number of others.
#pragma once

#include "integers.h"

namespace tokenmill {
namespace {

// How far ahead to prefetch a stream that is waited for, in Pairs. For one row a short lead is
// faster than fetching whole panels, which wins for several tiles.
constexpr int kLead = 192;
constexpr int kUnroll = kLanes == 16 ? 8 : 4;  // Pairs in one turn of the inner loop.

// The right-hand side. Its depth may come in pieces, as V's does in pages.
struct Panels {
  const Pair* const* starts;  // [pieces][count]
  const Pair* const* ahead;   // Like `starts`: what the caller reads next, to be prefetched.
  int count, pieces;
  int pairs;  // In each piece.
};

template <class T>
struct Rows {
  T* data;
  size_t stride;
  T* operator[](int row) const { return data + row * stride; }
  Rows from(int row) const { return {(*this)[row], stride}; }
};

// Each tile of rows prefetches its own share of what lies ahead, so memory is never idle.
struct Share {
  size_t first, step;  // In bytes; the step is for each line read.
};

// Calls `tile<R, P>(panel)` for one band of at most R rows, across all panels.
template <int R = kTileRows, class Tile>
inline void sweep(int rows, int panels, Tile tile) {
  if constexpr (R > 1) {
    if (rows < R) return sweep<R - 1>(rows, panels, tile);
  }
  constexpr int P = min(kAccumulators / (R * kPanelVectors), kTaskPanels);
  int panel = 0;
  for (; panel + P <= panels; panel += P) tile.template operator()<R, P>(panel);
  for (; panel < panels; panel++) tile.template operator()<R, 1>(panel);
}

// sums[r][v] = add(sums[r][v], row(r), column(v)). It holds the tile's shorter side in registers
// and streams the other past it.
template <class Sum, int R, int V, class Row, class Column, class Add>
[[gnu::always_inline]] inline void outer_product(Sum (&sums)[R][V], Row row, Column column,
                                                 Add add) {
  if constexpr (R < V) {
    decltype(row(0)) x[R];
    UNROLL for (int r = 0; r < R; r++) x[r] = row(r);
    UNROLL for (int v = 0; v < V; v++) {
      auto w = column(v);
      UNROLL for (int r = 0; r < R; r++) sums[r][v] = add(sums[r][v], x[r], w);
    }
  } else {
    decltype(column(0)) w[V];
    UNROLL for (int v = 0; v < V; v++) w[v] = column(v);
    UNROLL for (int r = 0; r < R; r++) {
      auto x = row(r);
      UNROLL for (int v = 0; v < V; v++) sums[r][v] = add(sums[r][v], x, w[v]);
    }
  }
}

// What a panel of pairs holds.
enum class Held { bf16, f16, int8 };

template <int Bits>
constexpr int kPairWords = kPanel * Bits / 16;  // A panel's words for one pair of its depth.

template <int Bits>
constexpr Held kUsual = Bits == 16 ? Held::bf16 : Held::int8;

template <int Bits, Held Kind = kUsual<Bits>>
using OperandFor = std::conditional_t<Kind == Held::bf16, Operand,
                                      std::conditional_t<Kind == Held::f16, float, int16_t>>;

// It prefetches at least once for each Gap lines that it reads.
template <int Bits, Held Kind, int R, int P, int Gap>
[[gnu::noinline]] void tile(Rows<const OperandFor<Bits, Kind>> a, const Panels& b, int panel,
                            Share share, Rows<float> out) {
  constexpr int V = P * kPanelVectors, kGap = min(Gap, kUnroll * Bits / 16);
  constexpr int kPairSteps = Kind == Held::bf16 ? kSteps : Kind == Held::f16 ? 2 : 1;
  using Sum = std::conditional_t<Bits == 16, Floats, Ints>;
  Sum sums[R][V];
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) sums[r][v] = Sum{};

  const OperandFor<Bits, Kind>* rows[R];
  UNROLL for (int r = 0; r < R; r++) rows[r] = a[r];

  size_t k = 0;
  for (int piece = 0; piece < b.pieces; piece++) {
    const Pair* starts[P];
    const char* ahead[P];
    UNROLL for (int p = 0; p < P; p++) {
      starts[p] = b.starts[piece * b.count + panel + p];
      ahead[p] = reinterpret_cast<const char*>(b.ahead[piece * b.count + panel + p]);
    }
    size_t next = share.first;
    const size_t end = k + b.pairs;
    do {
      asm("" : "+r"(k));  // Hidden, or the compiler spends a register on each address.
      UNROLL for (int i = 0; i < kUnroll * kPairSteps; i++) {
        const int pair = i / kPairSteps, step = i % kPairSteps;
        if (i % (kGap * kPairSteps * 16 / Bits) == 0) {
          asm("" : "+r"(next));
          UNROLL for (int p = 0; p < P; p++) __builtin_prefetch(ahead[p] + next, 0, 2);
          next += kGap * share.step;
        }
        auto line = [&](int v) { return starts[v / kPanelVectors] + pair * kPairWords<Bits>; };
        auto lane = [](int v) { return v % kPanelVectors * kLanes; };
        if constexpr (Kind == Held::f16) {
          outer_product(
              sums, [&](int r) { return splat(rows[r][2 * (k + pair) + step]); },
              [&](int v) {
                return from_halves(load<Halves>(line(v) + (step * kPanel + lane(v)) / 2));
              },
              [](Floats sum, Floats x, Floats w) { return accumulate_floats(sum, x, w); });
        } else if constexpr (Kind == Held::bf16) {
          outer_product(
              sums, [&](int r) { return load_activation(rows[r] + 2 * (k + pair), step); },
              [&](int v) {
                return load_weights(starts[v / kPanelVectors], pair * kPanel + lane(v), step);
              },
              [](Floats sum, Floats x, Floats w) { return accumulate(sum, x, w); });
        } else {
          outer_product(
              sums, [&](int r) { return Shorts(Words{} + load<Pair>(rows[r] + 2 * (k + pair))); },
              [&](int v) {
                return load_code_pairs(reinterpret_cast<const int8_t*>(line(v) + lane(v) / 2));
              },
              [](Ints sum, Shorts x, Shorts w) { return add_pairs(sum, x, w); });
        }
      }
      UNROLL for (int p = 0; p < P; p++) starts[p] += kUnroll * kPairWords<Bits>;
    } while ((k += kUnroll) < end);
  }
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
    store(out[r] + panel * kPanel + v * kLanes, __builtin_convertvector(sums[r][v], Floats));
  }
}

template <int Bits, Held Kind = kUsual<Bits>>
void multiply(int rows, Rows<const OperandFor<Bits, Kind>> a, const Panels& b, Rows<float> out) {
  int bands = (rows + kTileRows - 1) / kTileRows;
  size_t step = (kLineBytes + bands - 1) / bands, lines = b.pairs * Bits / 16;
  for (int band = 0, row = 0; band < bands; band++, row += kTileRows) {
    Share share{band * step * lines, step};
    sweep(rows - row, b.count, [&]<int R, int P>(int panel) {
      // With several bands, neighbouring prefetches would name one line, and take the FMAs' slots.
      if constexpr (R == kTileRows) {
        if (bands >= 4)
          return tile<Bits, Kind, R, P, 4>(a.from(row), b, panel, share, out.from(row));
      }
      tile<Bits, Kind, R, P, 1>(a.from(row), b, panel, share, out.from(row));
    });
  }
}

}  // namespace
}  // namespace tokenmill
