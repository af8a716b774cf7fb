// Rotary paged attention.
//
// Each segment of positions gives a Partial, and partials merge in position order, whichever thread
// made them and whatever else the step holds. What a query does not see adds exact zeros, so a
// tile may cover positions and segments that only its other queries see.
#pragma once

#include "pages.h"

namespace tokenmill {
namespace {

constexpr int kSegmentBlocks = kSegment / kBlock;

// A partial is [padded_dim] weighted values, then their largest score and the sum of weights.
int partial_size(const Attention& op) { return op.padded_dim + kPanel; }

void merge_partial(const Attention& op, float* total, const float* part) {
  int n = op.padded_dim;
  float top = max(total[n], part[n]);
  Floats scales = exp2(Floats{total[n] - top, part[n] - top});
  for (int i = 0; i < n; i += kLanes) {
    store(total + i, fma(load(part + i), splat(scales[1]), load(total + i) * scales[0]));
  }
  total[n] = top;
  total[n + 1] = total[n + 1] * scales[0] + part[n + 1] * scales[1];
}

void write_output(const Attention& op, const Queries& queries, Rows<float> totals) {
  int group = op.heads / op.kv_heads;
  for (int q = 0; q < queries.tokens.count * group; q++) {
    int row = queries.tokens.row + q / group, head = queries.head * group + q % group;
    float *out = op.output + size_t(row) * op.width + head * op.head_dim, *total = totals[q];
    float top = total[op.padded_dim], sum = total[op.padded_dim + 1];
    if (op.sinks) sum += exp2(splat(min(100.f, op.sinks[head] * kLog2E - top)))[0];
    if (op.gate.first) {
      alignas(64) float gate[kMaxHeadDim];
      copy_head(op, op.gate, row, head, gate);
      for (int i = 0; i < op.padded_dim; i += kLanes) {
        store(total + i, gated(load(total + i), load(gate + i)));
      }
    }
    float scale = 1 / sum;
    for (int i = 0; i < op.head_dim; i++) out[i] = total[i] * scale;
  }
}

// Turns the scores from `first` to `end` into weights, and the rest of `width` into exact zeros.
// With an int8 cache, it applies the keys' scales to the former and the values' to the latter.
template <int Bits>
void soften(float* scores, int first, int end, int width, float cap,
            const float (*scales)[kSegment], Operand* weights, float* top_and_sum) {
  if (Bits == 8) {
    for (int i = 0; i < width; i += kLanes)
      store(scores + i, load(scores + i) * load(scales[0] + i));
  }
  for (int i = 0; cap && i < width; i += kLanes) store(scores + i, capped(load(scores + i), cap));
  for (int i = 0; i < min(first, width); i++) scores[i] = -kInfinity;
  for (int i = end; i < width; i++) scores[i] = -kInfinity;
  Floats tops[kPanelVectors];
  UNROLL for (Floats& top : tops) top = splat(-1e30f);  // Finite, even if none is seen.
  for (int i = 0; i < width; i += kPanel) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      tops[v] = max(tops[v], load(scores + i + v * kLanes));
    }
  }
  UNROLL for (int v = 1; v < kPanelVectors; v++) tops[0] = max(tops[0], tops[v]);
  float top = reduce_max(tops[0]);
  top_and_sum[0] = top;
  top_and_sum[1] = sum_of(width, [&](Floats sum, int i) {
    // Cutting to bf16 is quicker than rounding, and the division by the sum takes out its bias.
    Floats weight = Floats(Words(rough_exp2(load(scores + i) - top)) & 0xffff0000);
    store_operands(weights + i, Bits == 8 ? round_to_bf16(weight * load(scales[1] + i)) : weight);
    return sum + weight;
  });
}

// The K pages that the queries see in one segment.
struct Pages {
  const Pair* keys[kSegmentBlocks];
  int first, count;

  Pages(const Attention& op, const Queries& queries, int segment) {
    first = max(segment * kSegmentBlocks, oldest(queries.tokens, 0, op.window) / kBlock);
    int last = (horizon(queries.tokens, queries.tokens.count - 1, op.causal) - 1) / kBlock;
    count = min(last + 1, (segment + 1) * kSegmentBlocks) - first;
    for (int p = 0; p < count; p++) {
      keys[p] = key_page(op, queries.head, queries.tokens.blocks[first + p]);
    }
  }
};

// While the keys are multiplied the values are prefetched, and then the keys of `next`.
template <int Bits>
void attend_segment(const Attention& op, const Tokens& tokens, Rows<const Operand> queries,
                    const Pages& pages, const Pages& next, Rows<float> partials) {
  int group = op.heads / op.kv_heads, rows = tokens.count * group;
  int panels = op.padded_dim / kPanel;
  constexpr int kValuePanel = kBlock / 2 * kPairWords<Bits>;
  constexpr int kMaxPanels = kSegmentBlocks * kMaxHeadDim / kPanel;
  const Pair *value_pages[kSegmentBlocks], *values[kMaxPanels], *next_keys[kMaxPanels];
  for (int p = 0; p < pages.count; p++) {
    value_pages[p] = pages.keys[p] + key_to_value(op);
    if (Bits == 8) {
      __builtin_prefetch(value_pages[p] + page_panels(op));
      __builtin_prefetch(pages.keys[p] + page_panels(op));
    }
    for (int i = 0; i < panels; i++) {
      values[p * panels + i] = value_pages[p] + i * kValuePanel;
      int turn = i * pages.count + p;  // The multiply goes through all pages for each panel.
      next_keys[p * panels + i] =
          next.keys[min(turn / panels, next.count - 1)] + turn % panels * kValuePanel;
    }
  }

  constexpr int kStride = kSegment + kPanel;
  alignas(64) float scores[kMaxQueryRows][kStride];
  alignas(64) Operand weights[kMaxQueryRows][kStride];
  multiply<Bits>(rows, queries, {pages.keys, value_pages, pages.count, 1, op.padded_dim / 2},
                 {scores[0], kStride});
  alignas(64) float scales[2][kSegment];
  for (int p = 0; Bits == 8 && p < pages.count; p++) {
    std::memcpy(scales[0] + p * kBlock, pages.keys[p] + page_panels(op), kBlock * sizeof(float));
    std::memcpy(scales[1] + p * kBlock, value_pages[p] + page_panels(op), kBlock * sizeof(float));
  }
  for (int q = 0; q < rows; q++) {
    int first = oldest(tokens, q / group, op.window) - pages.first * kBlock;
    int end = horizon(tokens, q / group, op.causal) - pages.first * kBlock;
    soften<Bits>(scores[q], first, end, pages.count * kBlock, op.cap * kLog2E, scales, weights[q],
                 partials[q] + op.padded_dim);
  }
  multiply<Bits>(rows, {weights[0], kStride}, {values, next_keys, panels, pages.count, kBlock / 2},
                 partials);
}

void attend(const Attention& op, const Queries& task, const Queries& next) {
  int group = op.heads / op.kv_heads, rows = task.tokens.count * group;
  size_t size = partial_size(op);

  alignas(64) Operand operands[kMaxQueryRows * kMaxHeadDim];
  float scale = op.scale ? kLog2E * op.scale : kLog2E / __builtin_sqrtf(op.head_dim);
  for (int q = 0; q < rows; q++) {
    alignas(64) float query[kMaxHeadDim];
    int head = task.head * group + q % group;
    read_head(op, op.query, task.tokens.row + q / group, head, op.query_norm, query);
    for (int i = 0; i < op.padded_dim; i += kLanes) {
      store_operands(operands + q * op.padded_dim + i, round_to_bf16(load(query + i) * scale));
    }
  }

  alignas(64) float scratch[2][kMaxQueryRows * (kMaxHeadDim + kPanel)];
  Rows<float> totals{task.partials ? task.partials : scratch[0], size}, parts{scratch[1], size};
  for (int s = 0; s < task.segments; s++) {
    int segment = task.first_segment + s;
    Pages following =
        s + 1 < task.segments ? Pages(op, task, segment + 1) : Pages(op, next, next.first_segment);
    (op.cache_bits == 8 ? attend_segment<8>
                        : attend_segment<16>)(op, task.tokens, {operands, size_t(op.padded_dim)},
                                              Pages(op, task, segment), following,
                                              s == 0 ? totals : parts);
    if (s == 0) continue;
    for (int q = 0; q < rows; q++) merge_partial(op, totals[q], parts[q]);
  }
  if (!task.partials) write_output(op, task, totals);
}

void merge(const Attention& op, const Queries& task) {
  int rows = task.tokens.count * (op.heads / op.kv_heads);
  Rows<float> partials{task.partials, size_t(partial_size(op))};
  for (int s = 1; s < task.segments; s++) {
    for (int q = 0; q < rows; q++)
      merge_partial(op, partials[q], partials[q] + s * task.segment_stride);
  }
  write_output(op, task, partials);
}

}  // namespace
}  // namespace tokenmill
