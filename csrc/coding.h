// How a matrix's weights are held. weights/coding.py explains each field.
#pragma once

#include <cstddef>
#include <cstdint>

namespace tokenmill {

// Two bf16 values that are neighbours along the reduced axis, the even one in the low half.
using Pair = uint32_t;

// A panel is 16 output columns, and a line has one word of each. In bf16 a panel is a line for each
// pair of inputs, and so are K and V pages. In float16 it is half a line for each input.
constexpr int kPanel = 16;
constexpr int kLineBytes = kPanel * sizeof(Pair);

constexpr int kRotation = 64;  // Inputs under one Hadamard matrix.
constexpr int kMaxGroup = 256;
constexpr int kUnit = 32;  // The inputs whose single bits fill a line.

enum class Dtype { BF16, F16, F32 };
enum class StepForm { integer, e4m3, e8m0 };

struct Steps {
  int bits = 0;
  float times = 1, plus = 0;
  StepForm form = StepForm::integer;
};

struct Coding {
  int bits = 16, group = 0, span = 0;
  Dtype dtype = Dtype::BF16;
  int zero = 0, high_bits = 0;
  bool has_offsets = false, rotated = false;
  Steps scale_steps = {}, offset_steps = {};
  const uint8_t* book = nullptr;  // [16]
  // [2^index_bits + 1]. An entry's nibbles are, from the lowest, those of its inputs 0, 2, 1 and 3.
  // With codes of 2 bits, a nibble's upper half is the input four further on.
  const uint16_t* grid = nullptr;
  int index_bits = 0;
  bool shares_high = false, e4m3 = false;
};

// The kinds of planes that there are kernels for: low bits, high bits, and whether with a book.
#define TOKENMILL_PLANES(X) \
  X(8, 0, false)            \
  X(4, 0, false)            \
  X(4, 1, false)            \
  X(4, 2, false)            \
  X(2, 0, false) X(2, 1, false) X(4, 0, true) X(4, 1, true) X(2, 1, true) X(1, 0, true)

static constexpr Coding rotated_coding(int bits, int group) {
  return {bits, group, group, Dtype::F16, 0, 0, true, true};
}

static inline bool has_integers(const Coding& coding) { return coding.bits < 16 && !coding.e4m3; }

// Whether every code is below 16.
static inline bool is_narrow(const Coding& coding) {
  return !coding.book && coding.bits + coding.high_bits <= 4;
}

// Whether some code is 128 or more.
static inline bool has_large_codes(const Coding& coding) {
  bool found = coding.bits == 8;
  for (int i = 0; coding.book && i < 16; i++) found |= coding.book[i] >= 128;
  return found;
}

// Whether a group's weights have a term that is no whole multiple of its scale.
static inline bool is_affine(const Coding& coding) {
  return coding.has_offsets || coding.offset_steps.bits;
}

// A quantised panel has room for whole units, or for whole groups if those are longer.
static inline int coded_depth(const Coding& coding, int depth) {
  int run = coding.group > kUnit ? coding.group : kUnit;
  return (depth + run - 1) / run * run;
}

// It is a run of blocks of so many inputs. The last one may be shorter.
static inline int block_inputs(const Coding& coding) {
  return kMaxGroup / coding.span * coding.span;
}

// Where a block's parts start, in bytes. Each part takes the columns in turn, an item at a time.
//   scales, offsets  one of `dtype` for each span
//   steps            words of bit fields: each group's scale step, and then each one's offset step
//   low, high        planes of words. A word's bytes are four inputs, and their next bits the next
//                    four. An item of e4m3 is one input's byte.
// With a grid, the low plane's words are two streams of 16-bit fields: the even indices and the
// odd. Shared high bits are one word, with a bit for each index.
struct BlockLayout {
  int inputs, groups, offsets, steps, low, high, size;
};

static inline BlockLayout block_layout(const Coding& coding, int inputs) {
  int spans = (inputs + coding.span - 1) / coding.span, groups = inputs / coding.group;
  int step_bits = groups * (coding.scale_steps.bits + coding.offset_steps.bits);
  int low_lines = inputs / kUnit * coding.bits;
  BlockLayout at{inputs, groups, spans * kPanel * (coding.dtype == Dtype::F32 ? 4 : 2), 0, 0, 0, 0};
  at.steps = at.offsets * (1 + coding.has_offsets);
  at.low = at.steps + (step_bits + 31) / 32 * kLineBytes;
  at.high = at.low + (coding.grid ? low_lines * coding.index_bits / 16 : low_lines) * kLineBytes;
  at.size = at.high + (coding.shares_high ? 1 : inputs / kUnit * coding.high_bits) * kLineBytes;
  return at;
}

// Calls `use(first input, offset in bytes, layout)` for each block of a panel. Gives its size.
template <class Use>
static inline size_t for_blocks(const Coding& coding, int depth, Use use) {
  BlockLayout layout = block_layout(coding, block_inputs(coding));
  size_t offset = 0;
  for (int first = 0, end = coded_depth(coding, depth); first < end; first += layout.inputs) {
    if (end - first < layout.inputs) layout = block_layout(coding, end - first);
    use(first, offset, layout);
    offset += layout.size;
  }
  return offset;
}

static inline size_t panel_lines(const Coding& coding, int depth) {
  if (coding.bits == 16) return depth / 2;
  return (for_blocks(coding, depth, [](auto...) {}) + kLineBytes - 1) / kLineBytes;
}

}  // namespace tokenmill
