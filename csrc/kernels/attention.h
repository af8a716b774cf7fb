// Rotary paged attention.
//
// Each segment of positions gives a Partial, and partials merge in position order, whichever thread
// made them and whatever else the step holds. What a query does not see adds exact zeros, so a
// tile may cover positions and segments that only its other queries see.
#pragma once

#include "pages.h"
#include "softmax.h"

namespace tokenmill {
namespace {

constexpr int kSegmentBlocks = kSegment / kBlock;

// A partial is [padded_dim] weighted values, then their largest score and the sum of weights.
int partial_size(const Attention& op) { return op.padded_dim + kPanel; }

void merge_partial(int n, float* total, const float* part) {
  float top = max(total[n], part[n]);
  Floats scales = exp2(Floats{total[n] - top, part[n] - top});
  for (int i = 0; i < n; i += kLanes) {
    store(total + i, fma(load(part + i), splat(scales[1]), load(total + i) * scales[0]));
  }
  total[n] = top;
  total[n + 1] = total[n + 1] * scales[0] + part[n + 1] * scales[1];
}

// Merges each row's later segments, which lie `stride` apart, into its first.
void merge_segments(int n, Rows<float> partials, int rows, int segments, size_t stride) {
  for (int s = 1; s < segments; s++) {
    for (int q = 0; q < rows; q++) merge_partial(n, partials[q], partials[q] + s * stride);
  }
}

// From the end of a partial that has all segments.
float total_weight(const float* end, const float* sinks, int head) {
  return sinks ? end[1] + exp2(splat(min(100.f, sinks[head] * kLog2E - end[0])))[0] : end[1];
}

void write_output(const Attention& op, const Queries& queries, Rows<float> totals) {
  int group = op.heads / op.kv_heads;
  for (int q = 0; q < queries.tokens.count * group; q++) {
    int row = queries.tokens.row + q / group, head = queries.head * group + q % group;
    float *out = op.output + size_t(row) * op.width + head * op.head_dim, *total = totals[q];
    if (op.gate.first) {
      alignas(64) float gate[kMaxHeadDim];
      copy_head(op, op.gate, row, head, gate);
      for (int i = 0; i < op.padded_dim; i += kLanes) {
        store(total + i, gated(load(total + i), load(gate + i)));
      }
    }
    float scale = 1 / total_weight(total + op.padded_dim, op.sinks, head);
    for (int i = 0; i < op.head_dim; i++) out[i] = total[i] * scale;
  }
}

// The K pages that the queries see in one segment.
struct Pages {
  const Pair* keys[kSegmentBlocks];
  int first, count;

  Pages(const Attention& op, const Queries& queries, int segment) {
    first = max(segment * kSegmentBlocks, oldest(queries.tokens, 0, op) / kBlock);
    int last = (horizon(queries.tokens, queries.tokens.count - 1, op) - 1) / kBlock;
    count = min(last + 1, (segment + 1) * kSegmentBlocks) - first;
    for (int p = 0; p < count; p++) {
      keys[p] = key_page(op, queries.head, queries.tokens.blocks[first + p]);
    }
  }
};

// A task's queries, as the multiply reads them.
template <int Bits>
struct QueryOperands {
  alignas(64) OperandFor<Bits> values[kMaxQueryFloats];
  float scales[kMaxQueryRows];  // Of the integers that meet an int8 cache.

  QueryOperands(const Attention& op, const Queries& task) {
    const int group = op.heads / op.kv_heads, dim = op.padded_dim;
    float scale = op.scale ? kLog2E * op.scale : kLog2E / __builtin_sqrtf(op.head_dim);
    for (int q = 0; q < task.tokens.count * group; q++) {
      alignas(64) float query[kMaxHeadDim];
      int head = task.head * group + q % group;
      read_head(op, op.query, task.tokens.row + q / group, head, op.query_norm, query);
      if constexpr (Bits == 8) {
        float top = largest_magnitude(query, dim);
        store_shorts(values + q * dim, query, dim, kLargestShort / top);
        scales[q] = top * scale / kLargestShort;
      } else {
        for (int i = 0; i < dim; i += kLanes) {
          store_operands(values + q * dim + i, round_to_bf16(load(query + i) * scale));
        }
      }
    }
  }
};

// While the keys are multiplied the values are prefetched, and then the keys of `next`.
template <int Bits>
void attend_segment(const Attention& op, const Tokens& tokens, int head,
                    const QueryOperands<Bits>& queries, const Pages& pages, const Pages& next,
                    Rows<float> partials) {
  const int group = op.heads / op.kv_heads, rows = tokens.count * group, dim = op.padded_dim;
  const int panels = dim / kPanel, width = pages.count * kBlock;
  constexpr int kValuePanel = kBlock / 2 * kPairWords<Bits>;
  constexpr int kMaxPanels = kSegmentBlocks * kMaxHeadDim / kPanel;
  const Pair *value_pages[kSegmentBlocks], *values[kMaxPanels], *next_keys[kMaxPanels];
  for (int p = 0; p < pages.count; p++) {
    value_pages[p] = pages.keys[p] + key_to_value(op);
    if (Bits == 8) {
      __builtin_prefetch(value_pages[p] + page_panels(op));
      __builtin_prefetch(pages.keys[p] + page_panels(op));
    }
  }
  // The multiply goes through all pages for each panel, and prefetches the next keys in order.
  for (int i = 0, next_page = 0, part = 0; i < panels; i++) {
    for (int p = 0; p < pages.count; p++) {
      values[p * panels + i] = value_pages[p] + i * kValuePanel;
      next_keys[p * panels + i] = next.keys[min(next_page, next.count - 1)] + part * kValuePanel;
      if (++part == panels) part = 0, next_page++;
    }
  }

  constexpr int kStride = kSegment + kPanel;
  alignas(64) float scores[kMaxQueryRows][kStride], key_scales[kSegment], value_scales[kSegment];
  alignas(64) OperandFor<Bits> weights[kMaxQueryRows][kStride];
  multiply<Bits>(rows, {queries.values, size_t(dim)},
                 {pages.keys, value_pages, pages.count, 1, dim / 2}, {scores[0], kStride});
  for (int p = 0; Bits == 8 && p < pages.count; p++) {
    std::memcpy(key_scales + p * kBlock, pages.keys[p] + page_panels(op), kBlock * sizeof(float));
    std::memcpy(value_scales + p * kBlock, value_pages[p] + page_panels(op),
                kBlock * sizeof(float));
  }

  // Each pass goes over all rows, because one row's passes are a chain of latencies.
  for (int q = 0; q < rows; q++) {
    for (int i = 0; Bits == 8 && i < width; i += kLanes) {
      store(scores[q] + i, load(scores[q] + i) * load(key_scales + i) * queries.scales[q]);
    }
    int start = pages.first * kBlock, first = oldest(tokens, q / group, op) - start;
    int end = max(horizon(tokens, q / group, op) - start, 0);
    if (op.bias) {
      const float* own = op.bias + (head * group + q % group) * size_t(2 * op.reach + 1);
      add_bias(scores[q], width, own + op.reach, op.reach, start - tokens.position - q / group);
    }
    partials[q][dim] = mask({scores[q], first, end, width}, op.cap * kLog2E);
  }
  float largest[kMaxQueryRows];
  for (int q = 0; q < rows; q++) {
    float top = partials[q][dim], &sum = partials[q][dim + 1];
    if constexpr (Bits == 8) {
      ScaledWeights scaled = scaled_weights(scores[q], width, top, value_scales);
      sum = scaled.sum, largest[q] = scaled.largest;
    } else {
      sum = float_weights(scores[q], width, top, weights[q]);
    }
  }
  if constexpr (Bits == 8) {
    for (int q = 0; q < rows; q++)
      store_shorts(weights[q], scores[q], width, kLargestShort / largest[q]);
  }

  multiply<Bits>(rows, {weights[0], kStride}, {values, next_keys, panels, pages.count, kBlock / 2},
                 partials);
  for (int q = 0; Bits == 8 && q < rows; q++) {
    float scale = largest[q] * (1 / kLargestShort);
    for (int i = 0; i < dim; i += kLanes) store(partials[q] + i, load(partials[q] + i) * scale);
  }
}

template <int Bits>
void attend_segments(const Attention& op, const Queries& task, const Queries& next) {
  const QueryOperands<Bits> queries(op, task);
  const int rows = task.tokens.count * (op.heads / op.kv_heads);
  const size_t size = partial_size(op);
  alignas(64) float scratch[2][kMaxQueryFloats + kMaxQueryRows * kPanel];
  Rows<float> totals{task.partials ? task.partials : scratch[0], size}, parts{scratch[1], size};
  for (int s = 0; s < task.segments; s++) {
    int segment = task.first_segment + s;
    Pages following =
        s + 1 < task.segments ? Pages(op, task, segment + 1) : Pages(op, next, next.first_segment);
    attend_segment(op, task.tokens, task.head, queries, Pages(op, task, segment), following,
                   s == 0 ? totals : parts);
    for (int q = 0; s > 0 && q < rows; q++) merge_partial(op.padded_dim, totals[q], parts[q]);
  }
  if (!task.partials) write_output(op, task, totals);
}

void attend(const Attention& op, const Queries& task, const Queries& next) {
  (op.cache_bits == 8 ? attend_segments<8> : attend_segments<16>)(op, task, next);
}

void merge(const Attention& op, const Queries& task) {
  int rows = task.tokens.count * (op.heads / op.kv_heads);
  Rows<float> partials{task.partials, size_t(partial_size(op))};
  merge_segments(op.padded_dim, partials, rows, task.segments, task.segment_stride);
  write_output(op, task, partials);
}

}  // namespace
}  // namespace tokenmill
