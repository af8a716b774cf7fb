// The one microkernel: rows of activations times panels.
//
// A lane is an output column, and sums its products in the order of depth. Tile shapes decide
// only which sums advance together, so a row has the same bits among any number of others.
#pragma once

#include "vector.h"

namespace tokenmill {
namespace {

constexpr int kPanelVectors = kPanel / kLanes;
constexpr int kLead = 192;  // How far ahead to prefetch a stream that is waited for, in Pairs.
constexpr int kUnroll = 4;  // Pairs in one turn of the inner loop.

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
};

// Each tile of rows prefetches its own share of what lies ahead, so memory is never idle.
struct Share {
  size_t offset, step;
};

template <int R, int P>
[[gnu::noinline]] void tile(Rows<const Operand> a, const Panels& b, int panel, Share share,
                            Rows<float> out) {
  constexpr int V = P * kPanelVectors;
  Floats sums[R][V];
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) sums[r][v] = Floats{};

  const Operand* rows[R];
  UNROLL for (int r = 0; r < R; r++) rows[r] = a[r];

  size_t k = 0;
  for (int piece = 0; piece < b.pieces; piece++) {
    const Pair* starts[P];
    const char* ahead[P];
    UNROLL for (int p = 0; p < P; p++) {
      starts[p] = b.starts[piece * b.count + panel + p];
      ahead[p] = reinterpret_cast<const char*>(b.ahead[piece * b.count + panel + p]);
    }
    size_t next = share.offset;
    for (size_t end = k + b.pairs; k < end; k += kUnroll) {
      asm("" : "+r"(k));  // Hidden, or the compiler spends a register on each address.
      UNROLL for (int i = 0; i < kUnroll * kSteps; i++) {
        const int pair = i / kSteps, step = i % kSteps;
        if (step == 0) {
          UNROLL for (int p = 0; p < P; p++) __builtin_prefetch(ahead[p] + next, 0, 2);
          next += share.step;
        }
        auto activation = [&](int r) { return load_activation(rows[r] + 2 * (k + pair), step); };
        auto weights = [&](int v) {
          int offset = pair * kPanel + v % kPanelVectors * kLanes;
          return load_weights(starts[v / kPanelVectors], offset, step);
        };
        // Hold the tile's shorter side in registers and stream the other past it.
        if constexpr (R < V) {
          Floats x[R];
          UNROLL for (int r = 0; r < R; r++) x[r] = activation(r);
          UNROLL for (int v = 0; v < V; v++) {
            Floats w = weights(v);
            UNROLL for (int r = 0; r < R; r++) sums[r][v] = accumulate(sums[r][v], x[r], w);
          }
        } else {
          Floats w[V];
          UNROLL for (int v = 0; v < V; v++) w[v] = weights(v);
          UNROLL for (int r = 0; r < R; r++) {
            Floats x = activation(r);
            UNROLL for (int v = 0; v < V; v++) sums[r][v] = accumulate(sums[r][v], x, w[v]);
          }
        }
      }
      UNROLL for (int p = 0; p < P; p++) starts[p] += kUnroll * kPanel;
    }
  }
  UNROLL for (int r = 0; r < R; r++) UNROLL for (int v = 0; v < V; v++) {
    store(out[r] + panel * kPanel + v * kLanes, sums[r][v]);
  }
}

// One tile of at most R rows, across all panels.
template <int R = kTileRows>
void sweep(int rows, Rows<const Operand> a, const Panels& b, Share share, Rows<float> out) {
  if constexpr (R > 1) {
    if (rows < R) return sweep<R - 1>(rows, a, b, share, out);
  }
  constexpr int P = min(kAccumulators / (R * kPanelVectors), kTaskPanels);
  int panel = 0;
  for (; panel + P <= b.count; panel += P) tile<R, P>(a, b, panel, share, out);
  for (; panel < b.count; panel++) tile<R, 1>(a, b, panel, share, out);
}

void multiply(int rows, Rows<const Operand> a, const Panels& b, Rows<float> out) {
  int tiles = (rows + kTileRows - 1) / kTileRows;
  size_t step = (kPanel * sizeof(Pair) + tiles - 1) / tiles;
  for (int t = 0, row = 0; t < tiles; t++) {
    int height = (rows - row) / (tiles - t);
    sweep(height, {a[row], a.stride}, b, {t * step * b.pairs, step}, {out[row], out.stride});
    row += height;
  }
}

}  // namespace
}  // namespace tokenmill
