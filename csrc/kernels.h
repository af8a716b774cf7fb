// The boundary between the runner and the kernels, which are compiled once per instruction set.
#pragma once

#include "entry_ops.h"

namespace tokenmill {

// Raise it with any change to the bits of a result. docs/arithmetic.md defines them.
constexpr int kArithmeticVersion = 2;

// Bounds on one task, whose scratch space is on the stack.
constexpr int kMaxLinearRows = 120;  // Whole tiles of 2, 5 or 6 rows.
constexpr int kMaxQueryRows = 64;
constexpr int kMaxHeadDim = 512;
constexpr int kMaxQueryFloats = kMaxQueryRows * 256;  // So the widest heads have fewer rows.
constexpr int kMaxAdaptedRows = 30;
constexpr int kMaxStateDim = 256, kMaxStateFloats = 256 * 96;
constexpr int kMaxTaps = kBlock;
constexpr int kMaxTop = 64;
constexpr int kConvolvedChannels = 512;

constexpr int kMaxRanks = 768;  // Of an adapter's matrices for one Linear, together.

struct Weights {
  const Pair* words;
  int panels;
  size_t panel_size;
  Coding coding;
};

// What chooses a row's entry in a table.
enum class Index { token, position, type };

struct Embed {
  Weights table;  // Packed as a Linear's, so that a tied head shares it.
  int size;
  float* output;  // [rows][width]
  int width;
  Index index = Index::token;
  int offset = 0;     // Of the entries.
  bool adds = false;  // Onto the output, which holds the residual.
  float scale = 1;
};

struct Norm {
  const float* weight;  // Null for none.
  int size;
  float epsilon;
};

// A norm whose result is kept. With a bias it first subtracts the mean, as a layer norm does.
struct Normalise {
  const float* input;  // [rows][width], as is the output.
  Norm norm;
  const float* bias;
  float* output;
  int width;
  bool adds = false;  // Onto the output. Never with a bias.
};

enum class Epilogue {
  store,
  add,  // Onto the output, which holds the residual.
  capped,
  gelu,
  gelu_tanh,
  relu2,
  // From here on, half of the panels are gate and half up.
  swiglu,
  geglu,
  exact_geglu,
  clamped_swiglu,
  limited_swiglu,  // By the cap.
};

static inline bool is_gate(Epilogue epilogue) { return epilogue >= Epilogue::swiglu; }

// An adapter's change to a Linear is (input * down) * up, in panels of bf16. Matrices that are side
// by side have their own ranks, so a panel of `up` reads only a window of the first product.
struct LowRank {
  const Pair* down = nullptr;  // Null for no change.
  int ranks = 0;
  const Pair* up = nullptr;
  int window = 0;
  const int* window_starts = nullptr;  // For each panel.
};

// Neighbouring rows with one adapter.
struct Adapted {
  int row, count;
  LowRank change;
};

// All widths are padded with zeros to a multiple of kPanel.
struct Linear {
  const float* input;  // [rows][depth]
  int depth;
  Norm norm;
  const float* input_scales;  // For quantised weights that were divided by them, or null.
  Weights weights;
  const float* bias;  // [panels][kPanel], or null.
  Epilogue epilogue;
  float* output;  // [rows][width]
  int width;
  void* operands;   // The input as the multiply reads it: [rows + kPanel][depth + kMaxGroup] words.
  float scale = 1;  // Of what is stored, added or capped.
  float cap = 0;
  const int* order = nullptr;  // [depth]: the input that each row of the weights meets.
  bool has_gates = false;      // The output holds them already, and all panels are up.
  int groups = 1;  // With more, the input is [rows][groups][depth], and each has its own panels.

  const Adapted *adapted = nullptr, *adapted_end = nullptr;  // In this step.
  void* low = nullptr;  // Their inputs times `down`: [rows][kMaxRanks + kPanel] words.
};

// Of its panels, that make one panel of output.
static inline int parts_of(const Linear& op) { return 1 + (is_gate(op.epilogue) && !op.has_gates); }

// An int8 page has pairs of bytes, and ends with a line of its tokens' float scales.
static inline size_t page_words(int padded_dim, int bits) {
  return kBlock * (padded_dim * bits / 32 + (bits == 8));
}

// backends/row_ops.py describes these.
// clang-format off
#define TOKENMILL_FUNCTIONS(F)                                                       \
  F(load) F(constant) F(add) F(multiply) F(divide) F(maximum)                        \
  F(sigmoid) F(silu) F(softplus) F(exp) F(log) F(sqrt) F(floor) F(cos) F(sin)        \
  F(mean) F(largest) F(normalise) F(top) F(balance)
// clang-format on
#define NAME(name) name,
enum class Function { TOKENMILL_FUNCTIONS(NAME) };
#undef NAME

// Lists the places of the `wanted` largest, from the largest down, and of equal ones the first.
static inline void find_top(const float* x, int count, int wanted, int* best) {
  for (int i = 0; i < count; i++) {
    int k = i < wanted ? i : wanted;
    for (; k > 0 && x[i] > x[best[k - 1]]; k--) {
      if (k < wanted) best[k] = best[k - 1];
    }
    if (k < wanted) best[k] = i;
  }
}

// How the indices of one group go.
enum class Pattern : char { scattered, rising, repeated };

struct Instruction {
  Function function;
  int first, second;  // The earlier instructions whose results it reads.
  float number;
  Columns source;      // Of a load.
  const int* indices;  // [size] into the source, or -1 for a zero. Null to read it in order.
  const Pattern* patterns = nullptr;  // For each group, if they are known.
};

// Row ops, fused: each run of `group` columns goes through all the instructions in turn.
struct RowPass {
  const Instruction* instructions;
  int count, size, group;
  float* output;  // [rows][width]
  int width;
};

struct Attention {
  Columns query, key, value;  // Without keys and values it only reads, and without queries writes.
  Columns gate;               // If there is one, its sigmoid scales the result.
  int heads, kv_heads, head_dim;
  int padded_dim;
  Norm query_norm, key_norm;
  const float* rotation;  // [rows][rotary_dim]: cosines, then sines. Null for none.
  Pair* cache;            // This layer's part of [slabs][layers][kv_heads][K, V][kSlab][page].
  size_t slab_stride;
  int cache_bits;  // 16 or 8.
  float* output;   // [rows][width]
  int width;
  bool causal = true;
  int rotary_dim = 0;
  int window = 0;                // 0 for none.
  int group = 0;                 // Of the cache.
  float scale = 0, cap = 0;      // Of the scores. 0 for the usual scale, and for no cap.
  const float* sinks = nullptr;  // [heads]
  bool chunked = false;          // A window starts at the last multiple of its length.
  bool both_ways = false;        // It heeds those runs of a span.
  bool cross = false;            // Its queries see a span's source.
  const float* bias = nullptr;   // [heads][2 * reach + 1], by a key's position less the query's.
  int reach = 0;
};

// Neighbouring tokens of one sequence.
struct Tokens {
  int row, position, count;
  const int* blocks;
  int open_end;  // Positions before this are not hidden for being later. 0 if all later ones are.
};

// One past the last position that token `index` of them sees.
static inline int horizon(const Tokens& tokens, int index, const Attention& op) {
  int own = tokens.position + index, end = tokens.open_end;
  if (op.causal) return own < end ? end : own + 1;
  return op.window && end - own > op.window ? own + op.window : end;
}

// The first position that it sees.
static inline int oldest(const Tokens& tokens, int index, const Attention& op) {
  int end = tokens.position + index + 1, window = op.window;
  if (window && op.chunked) return (end - 1) / window * window;
  return window && end > window ? end - window : 0;
}

// One KV head's queries against some segments of the cache.
struct Queries {
  Tokens tokens;
  int head;
  int first_segment, segments;
  float* partials;        // [query][padded_dim + kPanel]. If set, results wait here for `merge`.
  size_t segment_stride;  // From one segment's partials to the next one's.
};

// One layer's part of a state cache, which is [blocks][layers][floats].
struct States {
  float* first;
  size_t stride;
  int group;
};

// Null where the block table has a gap.
static inline float* block_of(const States& states, const Tokens& span, int index) {
  bool absent = index < 0 || span.blocks[index] < 0;
  return absent ? nullptr : states.first + span.blocks[index] * states.stride;
}

struct Convolution {
  Columns input;
  int channels;
  const float* taps;  // [tap_count][width], the oldest first.
  int tap_count;
  States states;  // A block has its tokens' inputs: [kBlock][width].
  float* output;  // [rows][width]
  int width;
  bool silu = false;
  const float* bias = nullptr;  // [width]
};

// A head's state, padded: its rows to kPanel, and its columns to twice that.
struct StateShape {
  int keys, values;
  int decays;  // 1, or one for each row.
};

// A token's update: its key, change and decays.
static constexpr int update_floats(StateShape shape) {
  return shape.keys + shape.values + (shape.decays > 1 ? shape.keys : kPanel);
}
// A head's part of a block: each token's update, and then the state as panels of value columns.
static constexpr int delta_floats(StateShape shape) {
  return kBlock * update_floats(shape) + shape.keys * shape.values;
}

// backends/layers.py describes it. With `rates` it is a `DeltaRule`.
struct Recurrence {
  Columns query, key, value, beta, decay;
  int key_heads, heads, key_dim, value_dim;
  StateShape shape;
  const float *rates, *decay_biases;  // [heads]
  States states;                      // A block is [heads][delta_floats].
  float* output;                      // [rows][width]
  int width;
};

// A part of a larger matrix, for error feedback. A side is one group of inputs, or four panels.
struct alignas(64) Square {
  float at[kRotation][kRotation];
};

// A panel on its way from bf16 to 4 bits.
struct Quantising {
  const Pair* source;
  int depth;
  const float* input_scales;
  Pair* to;
};

struct Kernels {
  const char* name;
  int tile_rows, task_panels;

  // `input_scales` may be null. The result is rotated.
  void (*quantise)(const Pair* bf16_panel, int depth, const float* input_scales, Coding, Pair* to);
  // The parts of csrc/feedback.cpp. The first adds transpose(left[i]) * right[i], for each i.
  void (*add_products)(Square& sum, const Square* left, const Square* right, int count);
  void (*rotate)(float* x, int count);
  void (*quantise_group)(const Quantising&, int group, const Square& factor, Square& errors,
                         int first_column);

  void (*embed)(const Embed&, int row, int entry);
  void (*normalise)(const Normalise&, int row);
  // `scratch` is [count][group, padded], and `results` has a place for each instruction.
  void (*row_pass)(const RowPass&, int row, float* scratch, const float** results);
  void (*prepare)(const Linear&, int row, int rows, int input_row);
  void (*shrink)(const Linear& in_16_bits, const Adapted&);
  int (*linear_groups)(const Linear&);  // Groups of columns; a call of `linear` does one.
  void (*linear)(const Linear&, int first_row, int rows, int group);  // From a tile's first row.

  void (*store)(const Attention&, const Tokens& within_block, int head);
  void (*attend)(const Attention&, const Queries&, const Queries& next);
  void (*merge)(const Attention&, const Queries&);

  // `scratch` has kEntryScratchBytes.
  void (*store_entry)(const StoreEntries&, const Tokens&, int token);
  void (*pool)(const Pooling&, const Tokens&, int token);
  void (*score_entries)(const Indexer&, const EntryTask&, void* scratch);
  void (*attend_entries)(const EntryAttention&, const EntryTask&, void* scratch);
  void (*merge_entries)(const EntryAttention&, const EntryTask&);

  void (*convolve)(const Convolution&, const Tokens&, int first_channel);
  void (*recurrence)(const Recurrence&, const Tokens&, int head);

  float (*maximum)(const float* x, int count);
  int (*count_above)(const float* x, int count, float bound);
  // The sum of exp((x - top) * scale). `terms` receives each, and up to kPanel zeros, unless null.
  float (*sum_exp)(const float* x, int count, float top, float scale, float* terms);

  // Probes of the machine's limit. The second returns the operations that it did.
  uint32_t (*read)(const Pair* words, size_t count);
  double (*multiply_add)(int rounds, int weight_bits);
};

}  // namespace tokenmill
