// A gated delta net's head, a block of tokens at a time. backends/ops.py gives the recurrence.
//
// Every token goes through the same float32 steps, whether it is new or replayed from an entry.
#pragma once

#include "activations.h"
#include "norm.h"

namespace tokenmill {
namespace {

// A token's inputs, ready for the recurrence, and its result.
struct DeltaToken {
  alignas(64) float query[kMaxDeltaDim], key[kMaxDeltaDim], value[kMaxDeltaDim], out[kMaxDeltaDim];
  float beta, decay;
};

void copy_padded(float* to, const float* from, int count, int padded) {
  std::memcpy(to, from, count * sizeof *to);
  for (int i = count; i < padded; i++) to[i] = 0;
}

void gather(const Delta& op, const DeltaHead& head, int row, float* to) {
  const float* x = op.input + size_t(row) * op.input_width;
  copy_padded(to, x + head.query, op.key_dim, op.dim);
  copy_padded(to + op.dim, x + head.key, op.key_dim, op.dim);
  copy_padded(to + 2 * op.dim, x + head.value, op.value_dim, op.dim + kPanel);
  float decay = x[head.decay] + head.decay_bias;
  float softplus = decay > 20 ? decay : __builtin_log1pf(__builtin_expf(decay));
  to[3 * op.dim] = gated(splat(1), splat(x[head.beta]))[0];
  to[3 * op.dim + 1] = exp2(splat(-head.rate * softplus * kLog2E))[0];
}

// `inputs` is the token's own row. Those of the tokens before it lie before it.
void convolve(const Delta& op, const float* taps, const float* inputs, DeltaToken& token) {
  const float* first = inputs - (op.tap_count - 1) * delta_row(op.dim);
  float* parts[] = {token.query, token.key, token.value};
  for (int part = 0; part < 3; part++) {
    Floats squares{};
    for (int i = 0; i < op.dim; i += kLanes) {
      Floats x{};
      for (int tap = 0, at = part * op.dim + i; tap < op.tap_count; tap++) {
        x = fma(load(taps + tap * 3 * op.dim + at), load(first + tap * delta_row(op.dim) + at), x);
      }
      x = silu(x);
      store(parts[part] + i, x);
      squares = fma(x, x, squares);
    }
    if (part == 2) break;
    float scale = 1 / __builtin_sqrtf((reduce_sum(squares) + 1e-6f) * (part ? 1 : op.key_dim));
    for (int i = 0; i < op.dim; i += kLanes) store(parts[part] + i, load(parts[part] + i) * scale);
  }
  token.beta = inputs[3 * op.dim], token.decay = inputs[3 * op.dim + 1];
}

// Value columns do not meet, so two vectors of them go through all the tokens while they are in the
// nearest cache. One pass over them finishes a token, and recalls what they hold for the next key.
void recur(const Delta& op, float* state, int column, DeltaToken* tokens, int replayed, int count) {
  const int rows = op.key_dim;
  float* columns[2];
  Floats recalled[2] = {};
  UNROLL for (int v = 0; v < 2; v++) {
    int at = column + v * kLanes;
    columns[v] = state + at / kPanel * op.dim * kPanel + at % kPanel;
  }
  for (int i = 0; i < rows; i++) UNROLL for (int v = 0; v < 2; v++) {
      recalled[v] = fma(splat(tokens[0].key[i]), load(columns[v] + i * kPanel), recalled[v]);
    }
  auto pass = [&]<bool Answers>(DeltaToken& token, const float* next_key) {
    Floats decay = splat(token.decay), change[2], out[2] = {};
    UNROLL for (int v = 0; v < 2; v++) {
      change[v] = (load(token.value + column + v * kLanes) - recalled[v] * decay) * token.beta;
      recalled[v] = Floats{};
    }
    for (int i = 0; i < rows; i++) {
      Floats key = splat(token.key[i]), query = splat(token.query[i]), next = splat(next_key[i]);
      UNROLL for (int v = 0; v < 2; v++) {
        Floats s = fma(key, change[v], load(columns[v] + i * kPanel) * decay);
        store(columns[v] + i * kPanel, s);
        recalled[v] = fma(next, s, recalled[v]);
        if (Answers) out[v] = fma(query, s, out[v]);
      }
    }
    UNROLL for (int v = 0; v < 2; v++) store(token.out + column + v * kLanes, out[v]);
  };
  for (int t = 0; t < replayed; t++) pass.operator()<false>(tokens[t], tokens[t + 1].key);
  for (int t = replayed; t < count; t++)
    pass.operator()<true>(tokens[t], tokens[min(t + 1, count - 1)].key);
}

void write_gated(const Delta& op, int head, int row, float* x) {
  alignas(64) float gate[kMaxDeltaDim];
  copy_padded(gate, op.input + size_t(row) * op.input_width + op.head[head].gate, op.value_dim,
              op.dim);
  float scale = inverse_rms(x, op.norm);
  for (int i = 0; i < op.value_dim; i += kLanes) {
    store(x + i, load(x + i) * scale * load(op.norm.weight + i) * silu(load(gate + i)));
  }
  std::memcpy(op.output + size_t(row) * op.width + head * op.value_dim, x,
              op.value_dim * sizeof *x);
}

void delta(const Delta& op, const Tokens& span, int head) {
  auto entry = [&](int block) -> float* {
    if (!op.entries || block < 0 || span.blocks[block] < 0) return nullptr;
    return op.entries + span.blocks[block] * op.entry_stride + head * delta_floats(op.dim);
  };
  auto copy = [](float* to, const float* from, int count) {
    from ? std::memcpy(to, from, count * sizeof *to) : std::memset(to, 0, count * sizeof *to);
  };
  const int stride = delta_row(op.dim), history = (op.tap_count - 1) * stride;
  const int state_at = kBlock * stride, end = span.position + span.count;
  alignas(64) float state[kMaxDeltaDim * kMaxDeltaDim];
  alignas(64) float lines[(kMaxTaps + kBlock) * delta_row(kMaxDeltaDim)];
  float* inputs = lines + history;
  DeltaToken tokens[kBlock];

  const float* before = entry(span.position / kBlock - 1);
  copy(lines, before ? before + state_at - history : nullptr, history);
  copy(state, before ? before + state_at : nullptr, op.dim * op.dim);
  for (int start = span.position / kBlock * kBlock; start < end; start += kBlock) {
    int replayed = max(span.position - start, 0), count = min(end - start, kBlock);
    int row = span.row + start - span.position;
    float* own = entry(start / kBlock);
    copy(inputs, own, replayed * stride);
    for (int t = replayed; t < count; t++) gather(op, op.head[head], row + t, inputs + t * stride);
    for (int t = 0; t < count; t++) {
      convolve(op, op.taps + head * op.tap_count * 3 * op.dim, inputs + t * stride, tokens[t]);
    }
    for (int i = 0; i < op.dim; i += 2 * kLanes) recur(op, state, i, tokens, replayed, count);
    for (int t = replayed; t < count; t++) write_gated(op, head, row + t, tokens[t].out);
    if (own) copy(own + replayed * stride, inputs + replayed * stride, (count - replayed) * stride);
    if (count < kBlock) break;
    if (own) copy(own + state_at, state, op.dim * op.dim);
    copy(lines, inputs + state_at - history, history);
  }
}

}  // namespace
}  // namespace tokenmill
