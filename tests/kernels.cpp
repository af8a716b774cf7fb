// The kernels against plain double arithmetic, with no Python, so that an emulator can run it.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstring>
#include <numeric>
#include <random>
#include <string>

#include "../csrc/elementary.h"
#include "../csrc/feedback.h"
#include "../csrc/isa.h"
#include "../csrc/pack.h"
#include "../csrc/program.h"
#include "../csrc/self_check.h"

using namespace tokenmill;
using Values = std::vector<float>;

namespace {

// Deeper than the stretch of activations that is rounded at once.
constexpr int kRows = 23, kDepth = 1152, kColumns = 5 * kPanel;
std::mt19937 generator(0);
int failures = 0;
std::vector<Values> results;  // All that one set has computed.

void expect(bool holds, Machine machine, const std::string& what) {
  if (!holds) failures++, std::printf("FAILED on %s: %s\n", machine.kernels.name, what.c_str());
}

Values normal(size_t count) {
  Values values(count);
  for (float& x : values) x = from_bf16(to_bf16(std::normal_distribution<float>()(generator)));
  return values;
}

double relative_error(const Values& got, const Values& exact) {
  results.push_back(got);
  double error = 0, size = 0;
  for (size_t i = 0; i < exact.size(); i++) {
    error += std::pow(got[i] - exact[i], 2), size += std::pow(exact[i], 2);
  }
  return std::sqrt(error / size);
}

// Panels, and the [kColumns][kDepth] weights that they stand for.
struct Matrix {
  Coding coding;
  Values values = normal(kColumns * kDepth);
  size_t panel_size = kPanel * panel_lines(coding, kDepth);
  std::vector<Pair> words = std::vector<Pair>(panel_size * kColumns / kPanel);

  Pair* panel(int column) { return &words[column / kPanel * panel_size]; }
  Weights weights() const { return {words.data(), kColumns / kPanel, panel_size, coding}; }
};

Matrix plain(Dtype held = Dtype::BF16) {
  Matrix m{{.dtype = held}};
  for (int c = 0; c < kColumns; c++) {
    pack_column(reinterpret_cast<uint8_t*>(&m.values[c * kDepth]), Dtype::F32, kDepth, m.panel(c),
                c % kPanel, held);
  }
  return m;
}

// Any codes and steps, or the largest. They are read back a weight at a time, as coding.h says.
Matrix coded(Coding coding, bool largest) {
  Matrix m{coding};
  for (Pair& word : m.words) word = largest ? ~0u : generator();
  for (int c = 0; c < kColumns; c++) {
    for_blocks(coding, kDepth, [&](int first, size_t offset, const BlockLayout& at) {
      uint8_t* block = reinterpret_cast<uint8_t*>(m.panel(c)) + offset;
      auto field = [&](int part, int bit, int bits) {
        int value = 0;
        for (int i = bit + bits - 1; i >= bit; i--)
          value = 2 * value +
                  (block[part + i / 32 * kLineBytes + c % kPanel * 4 + i % 32 / 8] >> i % 8 & 1);
        return value;
      };
      auto plane = [&](int part, int bits, int i) {
        return field(part, i * bits / 32 * 32 + i % 4 * 8 + i / 4 * bits % 8, bits);
      };
      auto number = [&](int part, int i, uint16_t least) {
        uint8_t* place = block + part + 2 * (i / coding.span * kPanel + c % kPanel);
        uint16_t half = least + generator() % 0x400;
        i % coding.span ? std::memcpy(&half, place, 2) : std::memcpy(place, &half, 2);
        return from_f16(half);
      };
      for (int i = 0, steps = coding.scale_steps.bits; i < at.inputs; i++) {
        int code = plane(at.low, coding.bits, i), high = plane(at.high, coding.high_bits, i);
        code = coding.book ? coding.book[code | high << 3] : code | high << coding.bits;
        float step = steps ? field(at.steps, i / coding.group * steps, steps) : 1;
        m.values[c * kDepth + first + i] = number(0, i, 0x2000) * step * (code - coding.zero) +
                                           (coding.has_offsets ? number(at.offsets, i, 0xb000) : 0);
      }
    });
  }
  return m;
}

// With `scales`, the weights are divided by them and the inputs multiplied.
Matrix quantised(Machine machine, Coding coding, const float* scales) {
  Matrix source = plain(), m{coding, source.values};
  for (int c = 0; c < kColumns; c += kPanel) {
    machine.kernels.quantise(source.panel(c), kDepth, scales, coding, m.panel(c));
  }
  return m;
}

void check_linear(Machine machine, const Matrix& m, const Values& x, const float* scales,
                  double tolerance) {
  auto name =
      std::to_string(m.coding.bits) + " bits in groups of " + std::to_string(m.coding.group);
  Values operands((kRows + kPanel) * (kDepth + kMaxGroup));
  auto in_steps_of = [&](int step) {
    Values out(kRows * kColumns);
    for (int row = 0; row < kRows; row += step) {
      Program program(machine, kRows);
      program.add(Linear{&x[row * kDepth],
                         kDepth,
                         {},
                         scales,
                         m.weights(),
                         nullptr,
                         Epilogue::store,
                         &out[row * kColumns],
                         kColumns,
                         operands.data()});
      program.run({std::min(step, kRows - row)});
    }
    return out;
  };
  Values whole = in_steps_of(kRows), exact;
  for (int row = 0; row < kRows; row++) {
    for (const float* w = m.values.data(); w < &m.values.back(); w += kDepth) {
      exact.push_back(std::inner_product(w, w + kDepth, &x[row * kDepth], 0.0));
    }
  }
  expect(relative_error(whole, exact) < tolerance, machine, "products at " + name);
  for (int step = 1; step < 8; step++)
    expect(in_steps_of(step) == whole, machine, "same bits at " + name);
}

void check_embed(Machine machine, const Matrix& m, double tolerance) {
  Values out(kColumns * kDepth);
  for (int c = 0; c < kColumns; c++)
    machine.kernels.embed({m.weights(), kDepth, out.data(), kDepth}, c, c);
  expect(relative_error(out, m.values) <= tolerance, machine, "an embedding");
}

// Inputs that differ mostly in one direction, along which feedback leaves hardly any error.
void check_feedback(Machine machine) {
  Matrix source = plain(), m{rotated_coding(4, kRotation), source.values};
  Values x = normal(kRows * kDepth), direction = normal(kDepth), ones(kDepth, 1);
  for (size_t i = 0; i < x.size(); i++) x[i] = x[i] / 32 + direction[i % kDepth];
  std::vector<Quantising> panels;
  for (int c = 0; c < kColumns; c += kPanel) {
    panels.push_back({source.panel(c), kDepth, nullptr, m.panel(c)});
  }
  Activations seen{x.data(), kRows, kDepth, ones.data(), ones.data(), ones.data()};
  for (int g = 0; g < kDepth / kRotation; g += 3) {
    expect(quantise_with_feedback(machine, seen, {g + 1, g + 2, g}, panels), machine, "a Hessian");
  }
  check_linear(machine, m, x, nullptr, 0.03);
}

void check_attention(Machine machine, int bits, int dim, int window, double tolerance) {
  constexpr int kTokens = 300, kHeads = 3, kBlocks = 2 * kSlab;
  int width = kHeads * dim, qkv_width = width + 2 * dim;
  Values qkv = normal(kTokens * qkv_width), exact(kTokens * width);
  for (int t = 0; t < kTokens; t++) {
    for (int at = 0; at < width; at += dim) {
      const float* query = &qkv[t * qkv_width + at];
      float *out = &exact[t * width + at], total = 0;
      for (const float* key = &qkv[width + (window ? std::max(0, t + 1 - window) : 0) * qkv_width];
           key < &qkv[t * qkv_width + width + 1]; key += qkv_width) {
        double weight = std::exp(std::inner_product(key, key + dim, query, 0.0) / std::sqrt(dim));
        total += weight;
        for (int i = 0; i < dim; i++) out[i] += weight * key[dim + i];
      }
      for (int i = 0; i < dim; i++) out[i] /= total;
    }
  }
  std::vector<int> blocks(kBlocks);
  std::iota(blocks.rbegin(), blocks.rend(), 0);
  auto in_steps_of = [&](int step) {
    size_t slab = 2 * kSlab * page_words(dim, bits);
    std::vector<Pair> cache(2 * slab);
    Values out(exact.size());
    for (int t = 0; t < kTokens; t += step) {
      Program program(machine, step);
      program.add(Attention{{&qkv[t * qkv_width], size_t(qkv_width)},
                            {&qkv[t * qkv_width + width], size_t(qkv_width)},
                            {&qkv[t * qkv_width + width + dim], size_t(qkv_width)},
                            {},
                            kHeads,
                            1,
                            dim,
                            dim,
                            {},
                            {},
                            nullptr,
                            cache.data(),
                            slab,
                            bits,
                            &out[t * width],
                            width,
                            true,
                            0,
                            window},
                  {}, kBlocks);
      program.run({step, {}, {{t, step, {blocks}}}});
    }
    return out;
  };
  auto name = "attention at " + std::to_string(bits) + " bits";
  Values whole = in_steps_of(kTokens);
  expect(relative_error(whole, exact) < tolerance, machine, name);
  expect(in_steps_of(1) == whole, machine, "same bits of " + name);
}

double sigmoid(double x) { return 1 / (1 + std::exp(-x)); }

void check_experts(Machine machine) {
  constexpr int kTokens = 200, kExperts = 3, kWidth = 32, kInner = 16;
  auto product = [](const Values& weights, int depth, Epilogue epilogue, std::vector<Pair>& words) {
    int columns = int(weights.size()) / depth;
    words.resize(weights.size() / 2);
    for (int c = 0; c < columns; c++) {
      pack_column(reinterpret_cast<const uint8_t*>(&weights[c * depth]), Dtype::F32, depth,
                  &words[c / kPanel * depth / 2 * kPanel], c % kPanel);
    }
    Weights packed{words.data(), columns / kPanel, size_t(depth / 2 * kPanel), {}};
    return Linear{nullptr,  depth,   {},
                  nullptr,  packed,  nullptr,
                  epilogue, nullptr, columns / (1 + is_gate(epilogue)),
                  nullptr};
  };
  Values x = normal(kTokens * kWidth), scores = normal(kTokens * kPanel), exact(x.size());
  std::vector<Pair> words[kExperts][2];
  std::vector<std::vector<Linear>> each;
  for (int e = 0; e < kExperts; e++) {
    Values inner = normal(2 * kInner * kWidth), down = normal(kWidth * kInner);
    each.push_back({product(inner, kWidth, Epilogue::swiglu, words[e][0]),
                    product(down, kInner, Epilogue::store, words[e][1])});
    for (int t = 0; t < kTokens; t++) {
      const float *row = &x[t * kWidth], *own = &scores[t * kPanel];
      int worst = own[0] < std::min(own[1], own[2]) ? 0 : own[1] < own[2] ? 1 : 2;
      double weight = e == worst ? 0 : sigmoid(own[e] - own[3 - e - worst]);
      for (int i = 0; i < kInner; i++) {
        double gate = std::inner_product(row, row + kWidth, &inner[i * kWidth], 0.0);
        double up = std::inner_product(row, row + kWidth, &inner[(kInner + i) * kWidth], 0.0);
        for (int c = 0; c < kWidth; c++)
          exact[t * kWidth + c] += weight * gate * sigmoid(gate) * up * down[c * kInner + i];
      }
    }
  }
  auto in_steps_of = [&](int step) {
    Values out(x.size());
    std::vector<int> routes(2 * step);
    for (int t = 0; t < kTokens; t += step) {
      Program program(machine, step);
      program.add(Experts{&x[t * kWidth], &scores[t * kPanel], &out[t * kWidth], routes.data(), 2,
                          Weighting::chosen, each});
      program.run({step});
    }
    return out;
  };
  Values whole = in_steps_of(kTokens);
  expect(relative_error(whole, exact) < 0.005, machine, "experts");
  expect(in_steps_of(1) == whole, machine, "same bits of experts");
}

// Latent attention over the pairs of tokens that an indexer chooses, by each pair's mean.
void check_entries(Machine machine, int dim) {
  constexpr int kTokens = 290, kHeads = 2, kBlocks = 2 * kSlab, kBudget = 136, kChosen = 144;
  const int padded = ceil_div(dim, kPanel) * kPanel, width = kHeads * dim;
  Values x = normal(kTokens * dim), queries = normal(kTokens * width);
  Values means(kTokens * padded), chosen(kTokens * kChosen), exact(queries.size());
  std::vector<int> blocks(kBlocks);
  std::iota(blocks.rbegin(), blocks.rend(), 0);
  auto in_steps_of = [&](int step) {
    size_t slab = kSlab * kBlock * padded;
    std::vector<uint16_t> each(2 * slab), pooled(slab);
    Entries tokens{each.data(), slab, dim, 1, 0, 0}, pairs{pooled.data(), slab / 2, dim, 2, 0, 0};
    Values out(exact.size());
    for (int t = 0; t < kTokens; t += step) {
      Columns query{&queries[t * width], size_t(width)}, listed{&chosen[t * kChosen], kChosen};
      Program program(machine, step);
      program.use(tokens, kBlocks);
      program.add(StoreEntries{{&x[t * dim], size_t(dim)}, tokens});
      program.add(Pooling{tokens, dim, 2, false, nullptr, &means[t * padded], padded});
      program.add(StoreEntries{{&means[t * padded], size_t(padded)}, pairs});
      program.add(Indexer{query, {}, pairs, kHeads, dim, kBudget, &chosen[t * kChosen], kChosen});
      program.add(EntryAttention{query,
                                 listed,
                                 {tokens},
                                 1,
                                 kBudget,
                                 2,
                                 kHeads,
                                 1,
                                 dim,
                                 dim,
                                 0,
                                 1 / std::sqrt(float(dim)),
                                 nullptr,
                                 &out[t * width],
                                 width});
      program.run({step, {}, {{t, step, {blocks}}}});
    }
    return out;
  };
  Values whole = in_steps_of(kTokens);
  for (int t = 0; t < kTokens; t++) {
    const float* listed = &chosen[t * kChosen];
    for (int at = t * width; at < (t + 1) * width; at += dim) {
      double total = 0;
      for (int seen = 0; seen <= t; seen++) {
        bool is_chosen = std::binary_search(listed, listed + kBudget, seen / 2);
        if ((t + 1) / 2 > kBudget && seen / 2 < (t + 1) / 2 && !is_chosen) continue;
        const float* key = &x[seen * dim];
        double weight =
            std::exp(std::inner_product(key, key + dim, &queries[at], 0.0) / std::sqrt(dim));
        total += weight;
        for (int i = 0; i < dim; i++) exact[at + i] += weight * key[i];
      }
      for (int i = 0; i < dim; i++) exact[at + i] /= total;
    }
  }
  expect(relative_error(whole, exact) < 0.005, machine, "attention over entries");
  expect(in_steps_of(1) == whole, machine, "same bits of attention over entries");
}

// One head of a gated delta net: a convolution, the delta rule, and a row pass after each.
// A row is its query, key, value and gate, and then beta and decay.
void check_delta_net(Machine machine) {
  constexpr int kTokens = 60, kDim = 32, kTaps = 4, kWidth = 4 * kDim + kPanel;
  constexpr int kGate = 3 * kDim, kBeta = 4 * kDim, kDecay = kBeta + 1;
  const float rate = 0.1f, decay_bias = 0.5f;
  Values x = normal(kTokens * kWidth), taps = normal(kTaps * 3 * kDim), norm = normal(kDim), exact;
  double state[kDim][kDim] = {};
  for (int t = 0; t < kTokens; t++) {
    double mixed[3 * kDim] = {}, *query = mixed, *key = query + kDim, out[kDim] = {};
    for (int i = 0; i < 3 * kDim; i++) {
      for (int back = 0; back < std::min(kTaps, t + 1); back++) {
        mixed[i] += x[(t - back) * kWidth + i] * taps[(kTaps - 1 - back) * 3 * kDim + i];
      }
      mixed[i] *= sigmoid(mixed[i]);
    }
    auto length = [](double* v) { return std::sqrt(std::inner_product(v, v + kDim, v, 1e-6)); };
    const float* row = &x[t * kWidth];
    double decay = std::pow(1 + std::exp(row[kDecay] + decay_bias), -rate);
    for (int c = 0; c < kDim; c++) {
      double change = mixed[2 * kDim + c];
      for (int i = 0; i < kDim; i++) change -= key[i] / length(key) * (state[c][i] *= decay);
      for (int i = 0; i < kDim; i++) {
        state[c][i] += key[i] / length(key) * change * sigmoid(row[kBeta]);
        out[c] += query[i] * state[c][i];
      }
    }
    for (int c = 0; c < kDim; c++) {
      double gate = row[kGate + c];
      exact.push_back(out[c] / length(out) * std::sqrt(kDim) * norm[c] * gate * sigmoid(gate));
    }
  }
  auto in_steps_of = [&](int step) {
    constexpr StateShape kShape{kDim, kDim, 1};
    Values out(exact.size()), inputs(4 * kBlock * kGate), states(4 * delta_floats(kShape));
    Values convolved(step * kGate), parts(step * kGate), answers(step * kDim);
    for (int t = 0; t < kTokens; t += step) {
      auto given = [&](int column) { return Columns{&x[t * kWidth + column], kWidth}; };
      auto part = [&](int index) { return Columns{&parts[index * kDim], kGate}; };
      auto load = [](Columns from) { return Instruction{Function::load, 0, 0, 0, from, nullptr}; };
      auto apply = [](Function f, int a, int b = 0) {
        return Instruction{f, a, b, 0, {}, nullptr};
      };
      Instruction activate[] = {load({convolved.data(), kGate}), apply(Function::silu, 0)};
      Instruction gate[] = {load({answers.data(), kDim}),
                            apply(Function::normalise, 0),
                            load({norm.data(), 0}),
                            apply(Function::multiply, 1, 2),
                            load(given(kGate)),
                            apply(Function::silu, 4),
                            apply(Function::multiply, 3, 5)};
      Program program(machine, step);
      program.add(Convolution{given(0),
                              kGate,
                              taps.data(),
                              kTaps,
                              {inputs.data(), kBlock * kGate, 1},
                              convolved.data(),
                              kGate},
                  4);
      program.add(RowPass{activate, 2, kGate, 40, parts.data(), kGate});
      program.add(Recurrence{part(0),
                             part(1),
                             part(2),
                             given(kBeta),
                             given(kDecay),
                             1,
                             1,
                             kDim,
                             kDim,
                             kShape,
                             &rate,
                             &decay_bias,
                             {states.data(), delta_floats(kShape), 1},
                             answers.data(),
                             kDim},
                  4);
      program.add(RowPass{gate, 7, kDim, kDim, &out[t * kDim], kDim});
      program.run({step, {}, {{t, step, {{}, {2, 0, 3, 1}}}}});
    }
    return out;
  };
  Values whole = in_steps_of(kTokens);
  expect(relative_error(whole, exact) < 1e-3, machine, "a delta net");
  for (int step : {1, 20}) expect(in_steps_of(step) == whole, machine, "same bits of a delta net");
}

void check_elementary(Machine machine) {
  auto near = [](double got, double exact) { return std::abs(got / exact - 1) < 1e-13; };
  bool right = elementary::exp(-1e9) == 0 && std::isnan(elementary::log(0));
  for (double x = -99.99; x < 100; x += 0.0137) {
    double y = std::exp(x), below_one = y / (2 + 2 * y);
    auto [cos, sin] = elementary::turn(x * 1e5);
    right &= near(elementary::exp(x), y) && near(elementary::log(y), std::log(y)) &&
             near(elementary::log1p(y), std::log1p(y)) &&
             near(elementary::log1p(-below_one), std::log1p(-below_one)) &&
             std::hypot(cos - std::cos(x * 1e5), sin - std::sin(x * 1e5)) < 2e-9;
  }
  expect(right, machine, "elementary functions");
}

// Jobs of every small size, from two callers at once, and workers that have gone to sleep.
void check_pool(Machine machine) {
  bool right[2] = {true, true};
  auto call = [&](int caller) {
    for (int job = 0; job < 2000; job++) {
      std::vector<int> runs(job % 19);
      machine.pool.run(runs.size(), [&](int task) { runs[task]++; });
      right[caller] &= runs == std::vector<int>(runs.size(), 1);
      if (job % 500 == 0) std::this_thread::sleep_for(std::chrono::milliseconds(3));
    }
  };
  std::thread other(call, 1);
  call(0);
  other.join();
  expect(right[0] && right[1], machine, "each task once");
}

void check(Machine machine) {
  Values x = normal(kRows * kDepth), extreme(x.size()), scales(kDepth);
  // Rows of one sign, which would overflow 16-bit sums if anything did.
  for (size_t i = 0; i < x.size(); i++) extreme[i] = i / kDepth % 2 ? -3 : 3;
  for (int i = 0; i < kDepth; i++) scales[i] = 1 + i % 3 * 0.1f;

  check_linear(machine, plain(), x, nullptr, 1e-5);
  check_embed(machine, plain(), 0);
  check_linear(machine, plain(Dtype::F16), x, nullptr, 1e-5);
  check_embed(machine, plain(Dtype::F16), 1e-7);
  static constexpr uint8_t kBook[] = {0,  9, 3,  77, 128, 5, 200, 31,
                                      64, 1, 99, 17, 250, 8, 140, 255};
  const Coding codings[] = {{8, 32, 32, Dtype::F16, 128},
                            {8, 16, 64, Dtype::F16, 0, 0, true},
                            {4, 32, 32, Dtype::F16, 8},
                            {4, 64, 64, Dtype::F16, 0, 0, true},
                            {4, 32, 128, Dtype::F16, 16, 1},
                            {4, 16, 256, Dtype::F16, 32, 2, false, false, {6}},
                            {2, 16, 256, Dtype::F16, 0, 0, true, false, {4}},
                            {2, 16, 256, Dtype::F16, 4, 1},
                            {4, 32, 256, Dtype::F16, 128, 0, false, false, {7}, {}, kBook},
                            {2, 32, 256, Dtype::F16, 43, 1, false, false, {}, {}, kBook},
                            {1, 32, 128, Dtype::F16, 1, 0, false, false, {}, {}, kBook}};
  for (const Coding& coding : codings) {
    Matrix m = coded(coding, false);
    check_linear(machine, m, x, nullptr, 0.014);
    check_embed(machine, m, 1e-6);
    if (coding.group > kPanel) check_linear(machine, coded(coding, true), extreme, nullptr, 0.014);
  }
  for (int bits : {4, 8}) {
    // Rounding to `n` steps over six deviations errs by 1.7 / n; activations have at least 128.
    double rounding = 1.7 / ((1 << bits) - 1);
    for (int group : {64, 192}) {
      Coding coding = rotated_coding(bits, group);
      check_linear(machine, quantised(machine, coding, scales.data()), x, scales.data(),
                   rounding + 0.01);
      check_embed(machine, quantised(machine, coding, nullptr), rounding);
    }
  }
  for (int dim : {48, 64}) {
    int window = dim == 48 ? 0 : 21;
    check_attention(machine, 16, dim, window, 0.005);
    check_attention(machine, 8, dim, window, 0.015);
  }
  for (int dim : {20, 576}) check_entries(machine, dim);
  check_feedback(machine);
  check_experts(machine);
  check_delta_net(machine);
}

}  // namespace

int main() {
  Pool pool(3), many(7);  // Of seven, a thread steals from only three.
  check_pool({portable, pool});
  check_pool({portable, many});
  check_elementary({portable, pool});
  std::vector<Values> portable_results;
  for (const Kernels* kernels : usable_kernels()) {
    generator.seed(0);
    results = {self_check(*kernels)};
    check({*kernels, pool});
    if (kernels == &portable) portable_results = results;
    for (size_t i = 0; i < results.size(); i++) {
      expect(results[i] == portable_results[i], {*kernels, pool},
             "the portable bits in result " + std::to_string(i));
    }
    std::printf("%s: done, with %d failures so far\n", kernels->name, failures);
  }
  return failures > 0;
}
