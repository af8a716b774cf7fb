// Linear layers, with the norm before them and the bias, residual or activation after them.
#pragma once

#include "activations.h"
#include "hadamard.h"
#include "low_rank.h"
#include "multiply_codes.h"
#include "norm.h"

namespace tokenmill {
namespace {

Rows<Operand> operands(const Linear& op) { return padded_rows(op.operands, op.depth); }

// For float16 and FP8 weights.
Rows<float> float_operands(const Linear& op) {
  return {static_cast<float*>(op.operands), size_t(op.depth + kPanel)};
}

bool is_bf16(const Coding& coding) { return coding.bits == 16 && coding.dtype == Dtype::BF16; }

int input_groups(const Linear& op) {
  return coded_depth(op.weights.coding, op.depth) / op.weights.coding.group;
}

// Entry `i` is the stream of the kStreamRows rows from `i * kStreamRows` on.
template <class Byte>
Rows<Byte> coded_streams(const Linear& op) {
  return {static_cast<Byte*>(op.operands),
          input_groups(op) * ReadGroup::bytes(kStreamRows, op.weights.coding.group)};
}

void prepare(const Linear& op, int row, int rows, int input_row) {
  const float* x = op.input + size_t(input_row) * op.depth;
  const float *weight = op.norm.weight, *scales = op.input_scales;
  if (rows == 1) {  // Then all threads wait for these, and the weights have pushed them out.
    prefetch(x, op.depth);
    if (weight) prefetch(weight, op.depth);
    if (scales) prefetch(scales, op.depth);
  }
  float scale = weight ? inverse_rms(x, op.norm) : 1;
  auto input = [&](int i) { return weight ? load(x + i) * scale * load(weight + i) : load(x + i); };

  const Coding& coding = op.weights.coding;
  const int depth = op.depth;
  if (is_bf16(coding)) {
    Operand* to = operands(op)[row];
    for (int i = 0; i < depth; i += kLanes) store_operands(to + i, round_to_bf16(input(i)));
    return;
  }
  if (!has_integers(coding)) {  // With a float16's 11 bits, a product then just fits a float.
    float* to = float_operands(op)[row];
    for (int i = 0; i < depth; i += kLanes) store(to + i, round_to<13>(input(i)));
    return;
  }
  const int place = row % kStreamRows, stream_rows = min(kStreamRows, rows - (row - place));
  Rows<char> to{coded_streams<char>(op)[row / kStreamRows],
                ReadGroup::bytes(stream_rows, coding.group)};
  for (int done = 0, all = input_groups(op), groups; done < all; done += groups) {
    groups = min(all - done, kStretch / coding.group);
    int first = done * coding.group, count = groups * coding.group;
    alignas(64) float values[kStretch];
    for (int i = first; i < first + count; i += kLanes) {
      store(values + i - first, i >= depth || op.order ? Floats{}
                                : scales               ? input(i) * load(scales + i)
                                                       : input(i));
    }
    for (int i = first; op.order && i < min(depth, first + count); i++) {
      int from = op.order[i];
      values[i - first] = weight ? x[from] * scale * weight[from] : x[from];
    }
    if (coding.rotated) hadamard<kRotation>(values, count);
    quantise_activations({values, size_t(coding.group)}, groups, coding, place,
                         {to[done], stream_rows});
  }
}

// Prefetches `lead` Pairs ahead of each panel.
void products(const Linear& op, int first_row, int rows, const int* panels, int count, size_t lead,
              TaskSums* out) {
  const Weights& weights = op.weights;
  const Coding& coding = weights.coding;
  const Pair *starts[kTaskPanels], *ahead[kTaskPanels];
  TaskPanels coded{{}, count, op.depth, lead * sizeof(Pair)};
  for (int p = 0; p < kTaskPanels; p++) {
    starts[p] = weights.words + panels[min(p, count - 1)] * weights.panel_size;
    ahead[p] = starts[p] + lead;
    coded.starts[p] = reinterpret_cast<const char*>(starts[p]);
  }
  const Panels plain{starts, ahead, count, 1, op.depth / 2};
  const Rows<float> sums{out[0], kTaskPanels * kPanel};
  const Rows<const float> floats{float_operands(op)[first_row], float_operands(op).stride};
  if (is_bf16(coding)) {
    multiply<16>(rows, {operands(op)[first_row], operands(op).stride}, plain, sums);
  } else if (coding.bits == 16) {
    multiply<16, Held::f16>(rows, floats, plain, sums);
  } else if (coding.e4m3) {
    multiply_e4m3(coding, rows, floats, coded, out);
  } else {
    auto streams = coded_streams<const char>(op).from(first_row / kStreamRows);
    (is_affine(coding) ? multiply_codes<true> : multiply_codes<false>)(coding, rows, streams, coded,
                                                                       out);
  }
}

int linear_groups(const Linear& op) { return (op.weights.panels + kTaskPanels - 1) / kTaskPanels; }

// One tile of rows waits for memory. So the panels are cut into kTaskPanels runs, a group takes one
// from each, and successive groups read a few long streams with a short lead. More tiles have the
// time to fetch the next group whole, and take neighbouring panels, whose outputs then lie
// together.
void linear(const Linear& op, int first_row, int rows, int group) {
  int parts = parts_of(op), outputs = op.weights.panels / parts;
  bool streams = rows <= kTileRows;
  int each = kTaskPanels / parts, panels[kTaskPanels], count = 0;
  for (int i = 0; i < each; i++) {
    int panel = streams ? i * linear_groups(op) + group : group * each + i;
    for (int part = 0; panel < outputs && part < parts; part++) {
      panels[count++] = panel + part * outputs;
    }
  }

  auto output = [&](int p) {
    return Rows<float>{op.output + size_t(first_row) * op.width + panels[p] * kPanel,
                       size_t(op.width)};
  };
  for (int p = 0; p < count; p += parts) {
    for (int r = 0; r < rows; r++) __builtin_prefetch(output(p)[r], 1, 2);
  }

  alignas(64) TaskSums sums[kMaxLinearRows];
  size_t lead = streams ? kLead : each * op.weights.panel_size;
  products(op, first_row, rows, panels, count, lead, sums);
  for (int p = 0; op.adapted && p < count; p++) {
    expand(op, first_row, rows, panels[p], {sums[0] + p * kPanel, kTaskPanels * kPanel});
  }

  for (int p = 0; p < count; p += parts) {
    Rows<float> out = output(p);
    // Not zeroed and then copied, which stalls a one-row task.
    Floats biases[2][kPanelVectors];
    UNROLL for (int part = 0; part < 2; part++) UNROLL for (int v = 0; v < kPanelVectors; v++) {
      bool has_bias = op.bias && part < parts;
      biases[part][v] =
          has_bias ? load(op.bias + panels[p + part] * kPanel + v * kLanes) : Floats{};
    }
    auto write = [&](auto result) {
      for (int r = 0; r < rows; r++) UNROLL for (int v = 0; v < kPanelVectors; v++) {
          float* to = out[r] + v * kLanes;
          auto sum = [&](int part) {
            return load(sums[r] + (p + part) * kPanel + v * kLanes) + biases[part][v];
          };
          store(to, result(sum, to));
        }
    };
    auto write_gated = [&](auto gated) {
      write([=](auto sum, float* stored) {
        return parts == 2 ? gated(sum(0), sum(1)) : gated(load(stored), sum(0));
      });
    };
    const float scale = op.scale, cap = op.cap;
    switch (op.epilogue) {
      case Epilogue::store:
        write([=](auto sum, float*) { return sum(0) * scale; });
        break;
      case Epilogue::add:
        write([=](auto sum, float* residual) { return load(residual) + sum(0) * scale; });
        break;
      case Epilogue::capped:
        write([=](auto sum, float*) { return capped(sum(0) * scale, cap); });
        break;
      case Epilogue::gelu:
        write([](auto sum, float*) { return gelu(sum(0)); });
        break;
      case Epilogue::gelu_tanh:
        write([](auto sum, float*) { return gelu_tanh(sum(0)); });
        break;
      case Epilogue::relu2:
        write([](auto sum, float*) { return relu2(sum(0)); });
        break;
      case Epilogue::limited_swiglu:
        write_gated([=](Floats gate, Floats up) { return limited_swiglu(gate, up, cap); });
        break;
      case Epilogue::swiglu:
        write_gated([](Floats gate, Floats up) { return silu(gate) * up; });
        break;
      case Epilogue::geglu:
        write_gated([](Floats gate, Floats up) { return gelu_tanh(gate) * up; });
        break;
      case Epilogue::exact_geglu:
        write_gated([](Floats gate, Floats up) { return gelu(gate) * up; });
        break;
      case Epilogue::clamped_swiglu:
        write_gated([](Floats gate, Floats up) { return clamped_swiglu(gate, up); });
        break;
    }
  }
}

}  // namespace
}  // namespace tokenmill
