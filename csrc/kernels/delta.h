// A gated delta net's head, a block of tokens at a time. backends/ops.py gives the recurrence.
//
// A token changes the state by one float32 step, S = S * decay + outer(key, change). An entry keeps
// those three, so that a replay takes the same step with nothing to work out.
#pragma once

#include "activations.h"
#include "multiply.h"
#include "norm.h"

namespace tokenmill {
namespace {

struct DeltaToken {
  alignas(64) float query[kMaxDeltaDim], out[kMaxDeltaDim];
  float *key, *change;  // In its row. The change is the value until `recur` has run.
  float beta, decay;
};

void copy_padded(float* to, const float* from, int count, int padded) {
  std::memcpy(to, from, count * sizeof *to);
  for (int i = count; i < padded; i++) to[i] = 0;
}

void gather(const Delta& op, const DeltaHead& head, int row, float* to, DeltaToken& token) {
  const float* x = op.input + size_t(row) * op.input_width;
  copy_padded(to, x + head.query, op.key_dim, op.dim);
  copy_padded(to + op.dim, x + head.key, op.key_dim, op.dim);
  copy_padded(to + 2 * op.dim, x + head.value, op.value_dim, op.dim);
  float decay = x[head.decay] + head.decay_bias;
  float softplus = decay > 20 ? decay : __builtin_log1pf(__builtin_expf(decay));
  token.beta = gated(splat(1), splat(x[head.beta]))[0];
  token.decay = exp2(splat(-head.rate * softplus * kLog2E))[0];
  token.key = to + 3 * op.dim, token.change = to + 4 * op.dim;
  copy_padded(to + 5 * op.dim, &token.decay, 1, kPanel);
}

// `inputs` is the token's own row. Those of the tokens before it lie before it.
void convolve(const Delta& op, const float* taps, const float* inputs, DeltaToken& token) {
  const float* first = inputs - (op.tap_count - 1) * delta_row(op.dim);
  float* parts[] = {token.query, token.key, token.change};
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
}

// The state after the first `count` of an entry's rows. With no state `before`, it starts as zeros.
void replay(const Delta& op, const float* before, const float* rows, int count, float* state) {
  constexpr int kVectors = 8, kRows = kVectors / kPanelVectors;
  for (int column = 0; column < op.dim; column += kPanel) {
    for (int i = 0, at = column * op.dim; i < op.dim; i += kRows, at += kRows * kPanel) {
      Floats s[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) s[v] =
          before ? load(before + at + v * kLanes) : Floats{};
      UNROLL for (int r = 0; r < kRows; r++) {
        if (before) __builtin_prefetch(before + at + r * kPanel + 2 * kLead);
      }
      for (int t = 0; t < count; t++) {
        const float *key = rows + t * delta_row(op.dim) + 3 * op.dim, *change = key + op.dim;
        UNROLL for (int v = 0; v < kVectors; v++) {
          s[v] = fma(splat(key[i + v / kPanelVectors]),
                     load(change + column + v % kPanelVectors * kLanes), s[v] * change[op.dim]);
        }
      }
      UNROLL for (int v = 0; v < kVectors; v++) store(state + at + v * kLanes, s[v]);
    }
  }
}

// Value columns do not meet, so two vectors of them go through all the tokens while they are in the
// nearest cache. One pass over them finishes a token, and recalls what they hold for the next key.
void recur(const Delta& op, float* state, int column, DeltaToken* tokens, int count) {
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
  for (int t = 0; t < count; t++) {
    DeltaToken& token = tokens[t];
    const float *own_key = token.key, *next_key = tokens[min(t + 1, count - 1)].key;
    Floats decay = splat(token.decay), change[2], out[2] = {};
    UNROLL for (int v = 0; v < 2; v++) {
      change[v] = (load(token.change + column + v * kLanes) - recalled[v] * decay) * token.beta;
      store(token.change + column + v * kLanes, change[v]);
      recalled[v] = Floats{};
    }
    for (int i = 0; i < rows; i++) {
      Floats key = splat(own_key[i]), query = splat(token.query[i]), next = splat(next_key[i]);
      UNROLL for (int v = 0; v < 2; v++) {
        Floats s = fma(key, change[v], load(columns[v] + i * kPanel) * decay);
        store(columns[v] + i * kPanel, s);
        recalled[v] = fma(next, s, recalled[v]);
        out[v] = fma(query, s, out[v]);
      }
    }
    UNROLL for (int v = 0; v < 2; v++) store(token.out + column + v * kLanes, out[v]);
  }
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
  const int stride = delta_row(op.dim), history = op.tap_count - 1, state_at = kBlock * stride;
  alignas(64) float state[kMaxDeltaDim * kMaxDeltaDim];
  alignas(64) float lines[(kMaxTaps + kBlock) * delta_row(kMaxDeltaDim)];
  float* rows = lines + history * stride;
  DeltaToken tokens[kBlock];

  std::memset(lines, 0, history * stride * sizeof(float));
  for (int at = max(span.position - history, 0); at < span.position; at++) {
    std::memcpy(rows + (at - span.position) * stride, entry(at / kBlock) + at % kBlock * stride,
                3 * op.dim * sizeof(float));
  }
  const float* before = entry(span.position / kBlock - 1);
  replay(op, before ? before + state_at : nullptr, entry(span.position / kBlock),
         span.position % kBlock, state);

  for (int done = 0, count; done < span.count; done += count) {
    int at = span.position + done, row = span.row + done;
    count = min(span.count - done, kBlock - at % kBlock);
    for (int t = 0; t < count; t++) {
      gather(op, op.head[head], row + t, rows + t * stride, tokens[t]);
      convolve(op, op.taps + head * op.tap_count * 3 * op.dim, rows + t * stride, tokens[t]);
    }
    for (int i = 0; i < op.dim; i += 2 * kLanes) recur(op, state, i, tokens, count);
    for (int t = 0; t < count; t++) write_gated(op, head, row + t, tokens[t].out);
    if (float* own = entry(at / kBlock)) {
      std::memcpy(own + at % kBlock * stride, rows, count * stride * sizeof(float));
      if ((at + count) % kBlock == 0)
        std::memcpy(own + state_at, state, op.dim * op.dim * sizeof(float));
    }
    std::memmove(lines, lines + count * stride, history * stride * sizeof(float));
  }
}

}  // namespace
}  // namespace tokenmill
