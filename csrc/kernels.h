// The boundary between the runner and the kernels, which are compiled once per instruction set.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill {

// Two bf16 values that are neighbours along the reduced axis, the even one in the low half.
using Pair = uint32_t;

// A panel is [pairs][kPanel] Pairs: 16 output columns, one cache line for each pair.
// Weights, K pages and V pages are all panels, on every instruction set.
constexpr int kPanel = 16;
constexpr int kBlock = kPanel;  // Tokens in a KV block, so that a K page is one panel.
constexpr int kSlab = 16;       // Blocks whose pages lie side by side for each layer and head.
constexpr int kSegment = 256;   // Positions under one softmax. Changing it changes the bits.

// Bounds on one task, whose scratch space is on the stack.
constexpr int kMaxLinearRows = 120;
constexpr int kMaxQueryRows = 64;
constexpr int kMaxHeadDim = 256;

struct Norm {
  const float* weight;  // Null for none.
  int size;
  float epsilon;
};

enum class Epilogue {
  store,
  add,   // Onto the output, which holds the residual.
  gate,  // Half of the panels are gate and half up; the output is silu(gate) * up.
};

// All widths are padded with zeros to a multiple of kPanel.
struct Linear {
  const float* input;  // [rows][depth]
  int depth;
  Norm norm;
  const Pair* weights;  // [panels][depth / 2][kPanel]
  int panels;
  const float* bias;  // [panels][kPanel], or null.
  Epilogue epilogue;
  float* output;  // [rows][width]
  int width;
  void* operands;  // [rows][depth + kPanel] of up to 4 bytes: the input as the multiply reads it.
};

struct Attention {
  const float* qkv;  // [rows][qkv_width]: query heads, then key heads, then value heads.
  int qkv_width;
  int heads, kv_heads, head_dim;
  int padded_dim;
  Norm query_norm, key_norm;
  const float* rotation;  // [rows][head_dim]: cosines, then sines. Null for none.
  Pair* cache;            // This layer's part of [slabs][layers][kv_heads][K, V][kSlab][page].
  size_t slab_stride;
  float* output;  // [rows][width]
  int width;
};

// Neighbouring tokens of one sequence.
struct Tokens {
  int row, position, count;
  const int* blocks;
};

// One KV head's queries against some segments of the cache. Each query sees part of every one.
struct Queries {
  Tokens tokens;
  int head;
  int first_segment, segments;
  float* partials;        // [query][padded_dim + kPanel]. If set, results wait here for `merge`.
  size_t segment_stride;  // From one segment's partials to the next one's.
};

struct Kernels {
  const char* name;
  int tile_rows;

  void (*prepare)(const Linear&, int row);
  int (*linear_groups)(const Linear&);  // Groups of columns; a call of `linear` does one.
  void (*linear)(const Linear&, int first_row, int rows, int group);

  void (*store)(const Attention&, const Tokens& within_block, int head);
  void (*attend)(const Attention&, const Queries&, const Queries& next);
  void (*merge)(const Attention&, const Queries&);

  float (*maximum)(const float* x, int count);
  int (*count_above)(const float* x, int count, float bound);
  // The sum of exp((x - top) * scale). `terms` receives each, unless null.
  float (*sum_exp)(const float* x, int count, float top, float scale, float* terms);

  // Probes of the machine's limit. `multiply_add` returns the operations that it did.
  uint32_t (*read)(const Pair* words, size_t count);
  double (*multiply_add)(int rounds);
};

}  // namespace tokenmill
