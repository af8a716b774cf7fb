// The ops that read entries. backends/entries.py describes them.
#pragma once

#include "attention.h"
#include "gather.h"

namespace tokenmill {
namespace {

constexpr int kScoreStride = kSegment + kPanel;

struct alignas(64) EntryScratch {
  Operand queries[kMaxQueryRows * kMaxEntryDim], weights[kMaxQueryRows][kScoreStride];
  Pair pages[kSegmentBlocks][kMaxEntryDim / 2 * kPanel + kPanel];  // The keys, and then the values.
  float scores[kMaxQueryRows][kScoreStride];
  float partials[2][kMaxQueryRows * (kMaxEntryDim + kPanel)];

  Rows<Pair> page_rows() { return {pages[0], sizeof pages[0] / sizeof(Pair)}; }
};
static_assert(sizeof(EntryScratch) <= kEntryScratchBytes);

// Token by token, and head by head.
void read_queries(const Columns& query, const EntryTask& task, int dim, float scale, Operand* to) {
  for (int q = 0; q < task.count * task.heads; q++) {
    alignas(64) float x[kMaxEntryDim];
    const float* row = row_of(query, task.row + q / task.heads);
    copy_padded(x, row + (task.first_head + q % task.heads) * dim, dim, padded(dim));
    for (int i = 0; i < padded(dim); i += kLanes) {
      store_operands(to + q * padded(dim) + i, round_to_bf16(load(x + i) * scale));
    }
  }
}

void score_pages(int rows, int dim, int count, EntryScratch& scratch) {
  const Pair* pages[kSegmentBlocks];
  for (int p = 0; p < count; p++) pages[p] = scratch.pages[p];
  multiply<16>(rows, {scratch.queries, size_t(padded(dim))},
               {pages, pages, count, 1, padded(dim) / 2}, {scratch.scores[0], kScoreStride});
}

// Writes each token's scores for the task's segments, in whole pages.
void score_entries(const Indexer& op, const EntryTask& task, void* space) {
  auto& scratch = *static_cast<EntryScratch*>(space);
  const int seen = (task.position + task.count) / op.entries.every;
  read_queries(op.query, task, op.head_dim, 1, scratch.queries);
  for (int s = task.first_segment; s < task.first_segment + task.segments; s++) {
    Gathered segment(s * kSegment, min(seen, (s + 1) * kSegment),
                     [&](int i) { return entry_of(op.entries, task.blocks[0], i); });
    segment.keys(0, op.head_dim, 0, 0, scratch.page_rows());
    score_pages(task.count * op.heads, op.head_dim, segment.pages, scratch);
    for (int t = 0; t < task.count; t++) {
      const float* weights = op.weights.first ? row_of(op.weights, task.row + t) : nullptr;
      for (int i = 0; i < segment.pages * kBlock; i += kLanes) {
        Floats sum{};
        for (int head = 0; head < op.heads; head++) {
          Floats score = load(scratch.scores[t * op.heads + head] + i);
          sum = fma(max(Floats{}, score), splat(weights ? weights[head] : 1), sum);
        }
        store(task.results + t * task.stride + s * kSegment + i, sum);
      }
    }
  }
}

void attend_gathered(const EntryAttention& op, const EntryTask& task, int segment,
                     EntryScratch& scratch, Rows<float> partials) {
  // A task has several tokens only if each reads the same entries as the one before, and one more.
  const Readings readings(op, task, task.count - 1);
  const int first = segment * kSegment, kv_head = task.first_head / (op.heads / op.kv_heads);
  const Gathered gathered(first, min(readings.count, first + kSegment), readings);
  const int rows = task.count * task.heads, width = gathered.pages * kBlock;
  const int values_at = op.values_at + kv_head * op.value_dim, dim = padded(op.value_dim);

  gathered.keys(kv_head * op.key_dim, op.key_dim, values_at, op.values_at ? op.value_dim : 0,
                scratch.page_rows());
  score_pages(rows, op.key_dim, gathered.pages, scratch);
  for (int q = 0; q < rows; q++) {
    int end = readings.count - (task.count - 1 - q / task.heads) - first;
    partials[q][dim] = mask({scratch.scores[q], 0, max(end, 0), width}, 0);
  }
  for (int q = 0; q < rows; q++) {
    partials[q][dim + 1] =
        float_weights(scratch.scores[q], width, partials[q][dim], scratch.weights[q]);
  }

  gathered.values(values_at, op.value_dim, scratch.page_rows());
  const Pair* panels[kSegmentBlocks * kMaxEntryDim / kPanel];
  for (int p = 0, at = 0; p < gathered.pages; p++) {
    for (int i = 0; i < dim; i += kPanel) panels[at++] = scratch.pages[p] + i * kBlock / 2;
  }
  multiply<16>(rows, {scratch.weights[0], kScoreStride},
               {panels, panels, dim / kPanel, gathered.pages, kBlock / 2}, partials);
}

void write_output(const EntryAttention& op, const EntryTask& task, Rows<float> totals) {
  for (int q = 0; q < task.count * task.heads; q++) {
    int head = task.first_head + q % task.heads;
    float* out = op.output + size_t(task.row + q / task.heads) * op.width + head * op.value_dim;
    float scale = 1 / total_weight(totals[q] + padded(op.value_dim), op.sinks, head);
    for (int i = 0; i < op.value_dim; i++) out[i] = totals[q][i] * scale;
  }
}

void attend_entries(const EntryAttention& op, const EntryTask& task, void* space) {
  auto& scratch = *static_cast<EntryScratch*>(space);
  const int dim = padded(op.value_dim);
  Rows<float> totals{task.results ? task.results : scratch.partials[0], size_t(dim + kPanel)};
  Rows<float> parts{scratch.partials[1], totals.stride};
  read_queries(op.query, task, op.key_dim, kLog2E * op.scale, scratch.queries);
  for (int s = 0; s < task.segments; s++) {
    attend_gathered(op, task, task.first_segment + s, scratch, s == 0 ? totals : parts);
    for (int q = 0; s > 0 && q < task.count * task.heads; q++)
      merge_partial(dim, totals[q], parts[q]);
  }
  if (!task.results) write_output(op, task, totals);
}

void merge_entries(const EntryAttention& op, const EntryTask& task) {
  const int dim = padded(op.value_dim);
  Rows<float> partials{task.results, size_t(dim + kPanel)};
  merge_segments(dim, partials, task.count * task.heads, task.segments, task.stride);
  write_output(op, task, partials);
}

void pool(const Pooling& op, const Tokens& span, int token) {
  float* out = op.output + size_t(span.row + token) * op.width;
  const int end = span.position + token + 1, halves = 1 + op.overlaps;
  std::memset(out, 0, op.width * sizeof *out);
  if (end % op.size) return;
  const int first = max(0, end - halves * op.size);
  for (int column = 0; column < op.columns; column += kLanes) {
    const int count = min(kLanes, op.columns - column);
    auto offset = [&](int at) {
      return column + (op.overlaps && at >= end - op.size) * op.columns;
    };
    auto read = [&](int at, int part) {
      const uint16_t* entry = entry_of(op.entries, span.blocks, at);
      return Floats(load_widened(entry + part * halves * op.columns + offset(at), count) << 16);
    };
    auto gate = [&](int at) {
      if (!op.bias) return Floats{};
      Floats bias{};
      std::memcpy(&bias, op.bias + at % op.size * halves * op.columns + offset(at),
                  count * sizeof(float));
      return (read(at, 1) + bias) * kLog2E;
    };
    Floats top = gate(first), total{}, sum{};
    for (int at = first + 1; at < end; at++) top = max(top, gate(at));
    for (int at = first; at < end; at++) {
      Floats weight = exp2(gate(at) - top);
      total = fma(weight, read(at, 0), total), sum += weight;
    }
    store(out + column, total / sum);
  }
}

}  // namespace
}  // namespace tokenmill
