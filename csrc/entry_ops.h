// The arguments of the ops on entries. backends/entries.py describes them.
#pragma once

#include "columns.h"

namespace tokenmill {

constexpr int kMaxEntryDim = 640;  // Of a key or a value.
constexpr size_t kEntryScratchBytes = 1 << 20;

// One layer's part of [slabs][layers][kSlab][a block's entries][size, padded], in bf16.
struct Entries {
  uint16_t* first;
  size_t slab_stride;
  int size, every, window;  // A window of 0 is none.
  int group;
};

static inline uint16_t* entry_of(const Entries& entries, const int* blocks, int index) {
  unsigned position = (index + 1) * entries.every - 1, block = blocks[position / kBlock];
  unsigned slot = block % kSlab * kBlock + position % kBlock;
  if (unsigned every = entries.every; every > 1) {
    slot = block % kSlab * ((kBlock - 1) / every + 1) + position % kBlock / every;
  }
  size_t stride = (entries.size + kPanel - 1) / kPanel * kPanel;
  return entries.first + block / kSlab * entries.slab_stride + slot * stride;
}

struct StoreEntries {
  Columns input;
  Entries entries;
};

struct Pooling {
  Entries entries;
  int columns, size;
  bool overlaps;
  const float* bias;  // Null for a plain mean.
  float* output;      // [rows][width]
  int width;
};

struct Indexer {
  Columns query, weights;
  Entries entries;
  int heads, head_dim, budget;
  float* output;  // [rows][width]
  int width;
};

struct EntryAttention {
  Columns query, chosen;
  Entries sources[2];
  int source_count;
  int budget, run;  // Of what is chosen among the last source's entries.
  int heads, kv_heads, key_dim, value_dim, values_at;
  float scale;
  const float* sinks;  // [heads], or null.
  float* output;       // [rows][width]
  int width;
};

// Some heads of neighbouring tokens, against some segments of the entries that they read.
struct EntryTask {
  int row, position, count;
  const int* blocks[2];  // For each source.
  int first_head, heads;
  int first_segment, segments;
  // An indexer's scores, a token to a `stride`. Or, if they are to wait for a merge, attention's
  // partials: [query][value_dim, padded, + kPanel], a segment to a `stride`.
  float* results;
  size_t stride;
};

namespace {  // For the reason that kernels.cpp gives.

// The entries that one of a task's tokens reads, in order: each source's chosen ones, and its rest.
struct Readings {
  const EntryAttention& op;
  const EntryTask& task;
  const float* chosen = nullptr;
  int count = 0;
  struct {
    int listed, rest, end;  // How many are chosen, the first of the rest, and the count so far.
  } of[2] = {};

  Readings(const EntryAttention& op, const EntryTask& task, int token) : op(op), task(task) {
    const int end = task.position + token + 1;
    for (int s = 0; s < op.source_count; s++) {
      const Entries& source = op.sources[s];
      const int seen = end / source.every;
      if (s + 1 == op.source_count && op.budget && seen / op.run > op.budget) {
        chosen = row_of(op.chosen, task.row + token);
        of[s].listed = op.budget * op.run, of[s].rest = seen / op.run * op.run;
      } else if (source.window && end > source.window) {
        of[s].rest = (end - source.window) / source.every;
      }
      of[s].end = count += of[s].listed + seen - of[s].rest;
    }
  }

  const uint16_t* operator()(int i) const {
    const int s = i >= of[0].end;
    i -= s ? of[0].end : 0;
    int index = of[s].rest + i - of[s].listed;
    if (i < of[s].listed) {
      float first = chosen[i / op.run] * op.run;  // Whatever it is, only seen entries are read.
      index = (first >= 0 && first <= of[s].rest - op.run ? int(first) : 0) + i % op.run;
    }
    return entry_of(op.sources[s], task.blocks[s], index);
  }
};

}  // namespace
}  // namespace tokenmill
