// One head of a recurrence, a block of tokens at a time. backends/layers.py gives the recurrence.
//
// A token changes the state by one float32 step, S = S * decay + outer(key, change). A block keeps
// those three, so that a replay takes the same step with nothing to work out.
#pragma once

#include "../elementary.h"
#include "activations.h"
#include "multiply.h"

namespace tokenmill {
namespace {

struct RecurrentToken {
  alignas(64) float query[kMaxStateDim], out[kMaxStateDim];
  float *key, *change, *decay;  // In its row. The change is the value until `recur` has run.
  float beta;
};

// Gives `x` the length 1 / sqrt(divisor).
void set_length(const Recurrence& op, float* x, int divisor) {
  float scale = 1 / __builtin_sqrtf((sum_of_squares(x, op.shape.keys) + 1e-6f) * divisor);
  for (int i = 0; i < op.shape.keys; i += kLanes) store(x + i, load(x + i) * scale);
}

void prefetch_inputs(const Recurrence& op, int head, int row) {
  int key_at = head / (op.heads / op.key_heads) * op.key_dim;
  prefetch(row_of(op.query, row) + key_at, op.key_dim);
  prefetch(row_of(op.key, row) + key_at, op.key_dim);
  prefetch(row_of(op.value, row) + head * op.value_dim, op.value_dim);
}

void gather(const Recurrence& op, int head, int row, float* update, RecurrentToken& token) {
  const auto [keys, values, decays] = op.shape;
  int key_at = head / (op.heads / op.key_heads) * op.key_dim;
  token.key = update, token.change = update + keys, token.decay = token.change + values;
  copy_padded(token.query, row_of(op.query, row) + key_at, op.key_dim, keys);
  copy_padded(token.key, row_of(op.key, row) + key_at, op.key_dim, keys);
  copy_padded(token.change, row_of(op.value, row) + head * op.value_dim, op.value_dim, values);
  copy_padded(token.decay, row_of(op.decay, row) + head * decays, decays,
              decays > 1 ? keys : kPanel);
  token.beta = op.beta.first ? row_of(op.beta, row)[head] : 1;
  if (!op.rates) return;
  set_length(op, token.query, op.key_dim);
  set_length(op, token.key, 1);
  float decay = *token.decay + op.decay_biases[head];
  float softplus = decay > 20 ? decay : elementary::log1p(elementary::exp(decay));
  token.beta = gated(splat(1), splat(token.beta))[0];
  *token.decay = exp2(splat(-op.rates[head] * softplus * kLog2E))[0];
}

// The state after the first `count` of a block's updates. With no state `before`, it starts as
// zeros.
template <bool ByChannel>
void replay(StateShape shape, const float* before, const float* rows, int count, float* state) {
  constexpr int kVectors = 8, kRows = kVectors / kPanelVectors;
  for (int column = 0; column < shape.values; column += kPanel) {
    for (int i = 0, at = column * shape.keys; i < shape.keys; i += kRows, at += kRows * kPanel) {
      Floats s[kVectors];
      UNROLL for (int v = 0; v < kVectors; v++) s[v] =
          before ? load(before + at + v * kLanes) : Floats{};
      UNROLL for (int r = 0; r < kRows; r++) {
        if (before) __builtin_prefetch(before + at + r * kPanel + 2 * kLead);
      }
      for (int t = 0; t < count; t++) {
        const float *key = rows + t * update_floats(shape), *change = key + shape.keys;
        const float* decay = change + shape.values;
        UNROLL for (int v = 0; v < kVectors; v++) {
          const int row = i + v / kPanelVectors;
          s[v] = fma(splat(key[row]), load(change + column + v % kPanelVectors * kLanes),
                     s[v] * decay[ByChannel ? row : 0]);
        }
      }
      UNROLL for (int v = 0; v < kVectors; v++) store(state + at + v * kLanes, s[v]);
    }
  }
}

// Value columns do not meet, so two vectors of them go through all the tokens while they are in the
// nearest cache. One pass over them finishes a token, and recalls what they hold for the next key.
// Only an op with a beta `Corrects` its values by that.
template <bool Corrects, bool ByChannel>
void recur(const Recurrence& op, float* state, int column, RecurrentToken* tokens, int count) {
  const int rows = op.key_dim;
  float* columns[2];
  Floats recalled[2] = {};
  UNROLL for (int v = 0; v < 2; v++) {
    int at = column + v * kLanes;
    columns[v] = state + at / kPanel * op.shape.keys * kPanel + at % kPanel;
  }
  // A recall is of the decayed state. One decay for the whole head can wait until it is summed.
  auto probe = [](const float* key, const float* decay, int i) {
    return splat(ByChannel ? key[i] * decay[i] : key[i]);
  };
  for (int i = 0; Corrects && i < rows; i++) UNROLL for (int v = 0; v < 2; v++) {
      recalled[v] =
          fma(probe(tokens[0].key, tokens[0].decay, i), load(columns[v] + i * kPanel), recalled[v]);
    }
  for (int t = 0; t < count; t++) {
    RecurrentToken &token = tokens[t], &following = tokens[min(t + 1, count - 1)];
    const float *own_key = token.key, *own_decay = token.decay;
    const float *next_key = following.key, *next_decay = following.decay;
    Floats decay = splat(ByChannel ? 1 : *own_decay), change[2], out[2] = {};
    UNROLL for (int v = 0; v < 2; v++) {
      change[v] = (load(token.change + column + v * kLanes) - recalled[v] * decay) * token.beta;
      store(token.change + column + v * kLanes, change[v]);
      recalled[v] = Floats{};
    }
    for (int i = 0; i < rows; i++) {
      Floats key = splat(own_key[i]), query = splat(token.query[i]);
      Floats next = probe(next_key, next_decay, i);
      if (ByChannel) decay = splat(own_decay[i]);
      // They may lie a multiple of 4 KB apart, and then a load would wait for the other's store.
      const Floats before[] = {load(columns[0] + i * kPanel), load(columns[1] + i * kPanel)};
      UNROLL for (int v = 0; v < 2; v++) {
        Floats s = fma(key, change[v], before[v] * decay);
        store(columns[v] + i * kPanel, s);
        if (Corrects) recalled[v] = fma(next, s, recalled[v]);
        out[v] = fma(query, s, out[v]);
      }
    }
    UNROLL for (int v = 0; v < 2; v++) store(token.out + column + v * kLanes, out[v]);
  }
}

void recurrence(const Recurrence& op, const Tokens& span, int head) {
  const StateShape shape = op.shape;
  const bool by_channel = shape.decays > 1;
  const auto advance = by_channel      ? recur<true, true>
                       : op.beta.first ? recur<true, false>
                                       : recur<false, false>;
  auto cached = [&](int index) -> float* {
    float* block = block_of(op.states, span, index);
    return block ? block + head * delta_floats(shape) : nullptr;
  };
  const int stride = update_floats(shape), state_at = kBlock * stride;
  alignas(64) float state[kMaxStateFloats];
  alignas(64) float updates[kBlock * 3 * kMaxStateDim];
  RecurrentToken tokens[kBlock];

  const float* before = cached(span.position / kBlock - 1);
  (by_channel ? replay<true> : replay<false>)(shape, before ? before + state_at : nullptr,
                                              cached(span.position / kBlock),
                                              span.position % kBlock, state);

  for (int done = 0, count; done < span.count; done += count) {
    int at = span.position + done, row = span.row + done;
    count = min(span.count - done, kBlock - at % kBlock);
    for (int t = 0; t < count; t++) gather(op, head, row + t, updates + t * stride, tokens[t]);
    for (int i = 0, t = 0; i < shape.values; i += 2 * kLanes) {
      for (; t < count * (i + 2 * kLanes) / shape.values; t++) {
        prefetch(op.output + size_t(row + t) * op.width + head * op.value_dim, op.value_dim);
        if (done + count + t < span.count) prefetch_inputs(op, head, row + count + t);
      }
      advance(op, state, i, tokens, count);
    }
    for (int t = 0; t < count; t++) {
      std::memcpy(op.output + size_t(row + t) * op.width + head * op.value_dim, tokens[t].out,
                  op.value_dim * sizeof(float));
    }
    if (float* own = cached(at / kBlock)) {
      std::memcpy(own + at % kBlock * stride, updates, count * stride * sizeof(float));
      if ((at + count) % kBlock == 0)
        std::memcpy(own + state_at, state, shape.keys * shape.values * sizeof(float));
    }
  }
}

}  // namespace
}  // namespace tokenmill
