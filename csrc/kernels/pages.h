// The KV cache's pages, and how tokens get into them.
//
// A K page is one panel whose columns are the block's tokens. A V page is one panel for each 16
// dimensions, with the tokens as its depth. An int8 cache has a scale for each token and head, and
// its keys and their queries get a Hadamard rotation.
#pragma once

#include "../bf16.h"
#include "linear.h"

namespace tokenmill {
namespace {

// Words in a page's panels, and in the whole page.
size_t page_panels(const Attention& op) { return op.padded_dim * kBlock * op.cache_bits / 32; }
size_t page_size(const Attention& op) { return page_words(op.padded_dim, op.cache_bits); }

Pair* key_page(const Attention& op, int head, int block) {
  return op.cache + block / kSlab * op.slab_stride +
         (head * 2 * kSlab + block % kSlab) * page_size(op);
}

// A slab's K pages are one stream for the prefetcher, and its V pages another.
size_t key_to_value(const Attention& op) { return kSlab * page_size(op); }

// One head of one row, padded with zeros.
void copy_head(const Attention& op, const Columns& from, int row, int head, float* x) {
  copy_padded(x, row_of(from, row) + head * op.head_dim, op.head_dim, op.padded_dim);
}

// A query or key: also normalised and rotated.
void read_head(const Attention& op, const Columns& from, int row, int head, const Norm& norm,
               float* x) {
  copy_head(op, from, row, head, x);
  if (norm.weight) {
    float scale = inverse_rms(x, norm);
    for (int i = 0; i < op.head_dim; i++) x[i] = x[i] * scale * norm.weight[i];
  }
  if (op.rotation) {
    int half = op.rotary_dim / 2;
    const float *cos = op.rotation + size_t(row) * op.rotary_dim, *sin = cos + half;
    for (int i = 0; i < half; i++) {
      float a = x[i], b = x[half + i];
      x[i] = a * cos[i] - b * sin[i];
      x[half + i] = b * cos[i] + a * sin[i];
    }
  }
  if (op.cache_bits == 8) {
    (op.padded_dim % kRotation ? hadamard<kPanel> : hadamard<kRotation>)(x, op.padded_dim);
  }
}

bool all_finite(const float* x, int count) {
  Floats zeros{};
  for (int i = 0; i < count; i += kLanes) zeros += load(x + i) * 2 * 0;  // Or as bf16 it is not.
  return reduce_sum(zeros) == 0;
}

void store_bf16(const Attention& op, const float* key, const float* value, int slot, Pair* keys,
                Pair* values) {
  for (int i = 0; i < op.head_dim; i += 2) {
    keys[i / 2 * kPanel + slot] = to_bf16(key[i]) | Pair{to_bf16(key[i + 1])} << 16;
  }
  for (int first = 0; first < op.padded_dim; first += kPanel) {
    Pair* pairs = values + first * kBlock / 2 + slot / 2 * kPanel;
    for (int i = 0; i < kPanel; i++) {
      Pair bits = to_bf16(value[first + i]);
      pairs[i] = slot % 2 ? (pairs[i] & 0xffff) | bits << 16 : bits;
    }
  }
}

// It is above 0, and is not finite if any value is not.
float largest_magnitude(const float* x, int count) {
  Floats tops = splat(1e-30f);
  for (int i = 0; i < count; i += kLanes) tops = max(tops, abs(load(x + i)));
  return all_finite(x, count) ? reduce_max(tops) : __builtin_nanf("");
}

// Returns the codes' scale.
float to_int8(const float* x, int count, int8_t* codes) {
  float top = largest_magnitude(x, count);
  for (int i = 0; i < count; i += kLanes)
    store(codes + i, to_bytes(round(load(x + i) * (127 / top))));
  return top / 127;
}

void store_int8(const Attention& op, const float* key, const float* value, int slot, Pair* keys,
                Pair* values) {
  int8_t codes[kMaxHeadDim];
  const int dim = op.padded_dim;
  store(keys + page_panels(op) + slot, to_int8(key, dim, codes));
  auto* to = reinterpret_cast<int8_t*>(keys) + 2 * slot;
  for (int i = 0; i < dim; i += 2) std::memcpy(to + i * kBlock, codes + i, 2);
  store(values + page_panels(op) + slot, to_int8(value, dim, codes));
  to = reinterpret_cast<int8_t*>(values) + slot / 2 * 2 * kPanel + slot % 2;
  for (int first = 0; first < dim; first += kPanel) {
    UNROLL for (int i = 0; i < kPanel; i++) to[first * kBlock + 2 * i] = codes[first + i];
  }
}

void store_tokens(const Attention& op, const Tokens& tokens, int head) {
  Pair* keys = key_page(op, head, tokens.blocks[tokens.position / kBlock]);
  for (int t = 0; t < tokens.count; t++) {
    int row = tokens.row + t, slot = (tokens.position + t) % kBlock;
    alignas(64) float key[kMaxHeadDim], value[kMaxHeadDim];
    read_head(op, op.key, row, head, op.key_norm, key);
    copy_head(op, op.value, row, head, value);
    // A query multiplies the slots past its own by zero, so V must stay finite. A token that is
    // not spoils its key instead, which reaches only the queries that see it.
    if (!all_finite(value, op.padded_dim)) {
      std::memset(value, 0, sizeof value);
      key[0] = __builtin_nanf("");
    }
    (op.cache_bits == 8 ? store_int8 : store_bf16)(op, key, value, slot, keys,
                                                   keys + key_to_value(op));
  }
}

}  // namespace
}  // namespace tokenmill
