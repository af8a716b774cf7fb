// Fused row ops. An instruction works on a whole run of columns, which pays for interpreting it.
#pragma once

#include "../elementary.h"
#include "activations.h"
#include "norm.h"

namespace tokenmill {
namespace {

// Most indices come in runs, such as whole heads, or repeat. Those move a vector at a time.
void gather(const float* x, const int* indices, int count, float* out) {
  Ints lanes;
  UNROLL for (int lane = 0; lane < kLanes; lane++) lanes[lane] = lane;
  for (int i = 0; i < count; i += kLanes) {
    const int first = indices[i];
    auto are = [&](Ints run) {
      return i + kLanes <= count && !std::memcmp(&run, indices + i, sizeof run);
    };
    if (first >= 0 && are(lanes + first)) {
      store(out + i, load(x + first));
    } else if (are(Ints{} + first)) {
      store(out + i, splat(first >= 0 ? x[first] : 0));
    } else {
      for (int j = i; j < i + kLanes; j++)
        out[j] = j < count && indices[j] >= 0 ? x[indices[j]] : 0;
    }
  }
}

void mark_top(const float* x, int count, int wanted, float* out) {
  int best[kMaxTop];
  find_top(x, count, wanted, best);
  std::memset(out, 0, count * sizeof *out);
  for (int k = 0; k < min(wanted, count); k++) out[best[k]] = 1;
}

void balance(const float* x, int count, float epsilon, float* out) {
  const int side = int(__builtin_sqrtf(count));
  for (int column = 0; column < side; column++) {
    float sum = 0;
    for (int i = 0; i < side; i++) sum += x[i * side + column];
    for (int i = 0; i < side; i++) out[column * side + i] = x[i * side + column] / (sum + epsilon);
  }
}

elementary::Turn turn(float angle) {
  return elementary::turn(__builtin_fabsf(angle) < 1e15f ? angle : 0);
}

// Gives `count` columns from `first` on. Where it can, that is without a copy into `out`.
const float* load_columns(const Instruction& in, int row, int group, int first, int count,
                          float* out) {
  const float* x = row_of(in.source, row);
  const Pattern pattern = !in.indices   ? Pattern::rising
                          : in.patterns ? in.patterns[group]
                                        : Pattern::scattered;
  const int index = in.indices ? in.indices[first] : first;
  if (pattern == Pattern::rising && count % kPanel == 0) return x + index;
  if (pattern == Pattern::repeated) {
    for (int i = 0; i < count; i += kLanes) store(out + i, splat(index >= 0 ? x[index] : 0));
  } else if (pattern == Pattern::rising) {
    std::memcpy(out, x + index, count * sizeof *out);
  } else {
    gather(x, in.indices + first, count, out);
  }
  return out;
}

// Its operands are padded with zeros.
void execute(const Instruction& in, const float* a, const float* b, int count, float* out) {
  auto write = [&](auto value) {
    for (int i = 0; i < count; i += kLanes) store(out + i, value(i));
  };
  auto one_by_one = [&](auto function) {
    for (int i = 0; i < count; i++) out[i] = function(a[i]);
  };
  switch (in.function) {
    case Function::load:
      return;
    case Function::constant:
      return write([&](int) { return splat(in.number); });
    case Function::add:
      return write([=](int i) { return load(a + i) + load(b + i); });
    case Function::multiply:
      return write([=](int i) { return load(a + i) * load(b + i); });
    case Function::divide:
      return write([=](int i) { return load(a + i) / load(b + i); });
    case Function::maximum:
      return write([=](int i) { return max(load(b + i), load(a + i)); });
    case Function::softplus:
      return write([=](int i) { return softplus(load(a + i)); });
    case Function::exp:
      return write([=](int i) { return exp(load(a + i)); });
    case Function::log:
      return one_by_one(elementary::log);
    case Function::sqrt:
      return one_by_one([](float x) { return __builtin_sqrtf(x); });
    case Function::floor:
      return one_by_one([](float x) { return __builtin_floorf(x); });
    case Function::cos:
      return one_by_one([](float x) { return turn(x).cos; });
    case Function::sin:
      return one_by_one([](float x) { return turn(x).sin; });
    case Function::largest: {
      float top = a[0];
      for (int i = 1; i < count; i++) top = max(top, a[i]);
      return write([=](int) { return splat(top); });
    }
    case Function::top:
      return mark_top(a, count, int(in.number), out);
    case Function::balance:
      return balance(a, count, in.number, out);
    case Function::sigmoid:
      return write([=](int i) { return gated(splat(1), load(a + i)); });
    case Function::silu:
      return write([=](int i) { return silu(load(a + i)); });
    case Function::mean:
      return write([value = splat(mean(a, count))](int) { return value; });
    case Function::normalise: {
      float scale = inverse_rms(a, {nullptr, count, in.number});
      return write([=](int i) { return load(a + i) * scale; });
    }
  }
}

void row_pass(const RowPass& op, int row, float* scratch, const float** results) {
  const int stride = padded(op.group);
  float* out = op.output + size_t(row) * op.width;
  for (int first = 0, group = 0; first < op.size; first += op.group, group++) {
    const int count = min(op.group, op.size - first);
    for (int i = 0; i < op.count; i++) {
      const Instruction& in = op.instructions[i];
      float* own = i + 1 == op.count && count % kPanel == 0 ? out + first : scratch + i * stride;
      if (in.function == Function::load) {
        results[i] = load_columns(in, row, group, first, count, own);
      } else {
        execute(in, results[in.first], results[in.second], count, own), results[i] = own;
      }
      for (int at = count; at % kPanel; at++) own[at] = 0;
    }
    if (const float* last = results[op.count - 1]; last != out + first) {
      std::memcpy(out + first, last, count * sizeof *out);
    }
  }
  for (int i = op.size; i < op.width; i++) out[i] = 0;  // An earlier step may have left NaN there.
}

}  // namespace
}  // namespace tokenmill
