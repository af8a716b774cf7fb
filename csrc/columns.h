// What the arguments of all ops are made of.
#pragma once

#include "coding.h"

namespace tokenmill {

constexpr int kBlock = kPanel;  // Tokens in a KV block, so that a K page is one panel.
constexpr int kSlab = 16;       // Blocks whose pages lie side by side for each layer and head.
constexpr int kSegment = 256;   // Positions under one softmax. Changing it changes the bits.

// Some neighbouring columns of a buffer.
struct Columns {
  const float* first = nullptr;  // Null for none.
  size_t stride = 0;             // From one row to the next.
};

static inline const float* row_of(const Columns& x, int row) { return x.first + row * x.stride; }

}  // namespace tokenmill
