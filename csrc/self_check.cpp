#include "self_check.h"

#include <list>
#include <numeric>
#include <random>

#include "bf16.h"
#include "program.h"

namespace tokenmill {
namespace {

// The rows fill more than one block, and tiles of several heights. The last step is past the first
// segment of attention.
constexpr int kRows = 19, kWidth = 64, kBlocks = kSegment / kBlock + 1;

// Every op reads the same rows, and has an output of its own.
class Trial {
 public:
  explicit Trial(const Kernels& kernels) : kernels_(kernels), program_({kernels, pool_}, kRows) {}

  std::vector<float> run() {
    for (const Coding& coding : codings()) add_linear(coding);
    for (int bits : {16, 8}) add_attention(bits);
    add_recurrences();
    add_entries();
    program_.add(Normalise{x_, norm(), x_, output(), kWidth});
    std::vector<std::vector<int>> tables(2, std::vector<int>(kBlocks));
    tables[0][1] = tables[1][1] = 1;  // The others are all block 0.
    std::vector<float> results;
    for (Span span : {Span{0, kRows, tables}, Span{kSegment, 1, tables}}) {
      std::vector<int> tokens(span.count);
      std::iota(tokens.begin(), tokens.end(), 1);
      program_.run({span.count, tokens, {span}});
      for (float* out : outputs_) results.insert(results.end(), out, out + span.count * kWidth);
    }
    results.push_back(kernels_.sum_exp(x_, 999, kernels_.maximum(x_, 999), 1, nullptr));
    return results;
  }

 private:
  template <class T = float>
  T* zeros(size_t words) {
    return reinterpret_cast<T*>(buffers_.emplace_back(words).data());
  }

  // Of many sizes, so that the order of a sum shows in its rounding.
  float number() {
    int digits = int(generator_() % 20001) - 10000;
    return digits / 5000.f / (1 << generator_() % 8);
  }

  float* random(size_t count) {
    float* values = zeros(count);
    for (size_t i = 0; i < count; i++) values[i] = number();
    return values;
  }

  float* output() { return outputs_.emplace_back(zeros(kRows * kWidth)); }
  Norm norm() const { return {x_, kWidth, 1e-5f}; }
  Columns from(int column) const { return {x_ + column, kWidth}; }

  // Between them they take each microkernel, and each way of widening but a grid's.
  static std::vector<Coding> codings() {
    static constexpr uint8_t kBook[] = {1,   24,  45,  63,  79,  93,  106, 118,
                                        129, 141, 153, 166, 181, 197, 217, 241};
    return {{},
            {.dtype = Dtype::F16},
            rotated_coding(8, 64),
            rotated_coding(4, 64),
            {.bits = 4,
             .group = 16,
             .span = 64,
             .dtype = Dtype::F16,
             .zero = 32,
             .high_bits = 2,
             .scale_steps = {6}},
            {.bits = 4, .group = 32, .span = 32, .dtype = Dtype::F16, .zero = 128, .book = kBook},
            {.bits = 8, .group = 32, .span = 32, .dtype = Dtype::F16, .e4m3 = true}};
  }

  Weights weights(Coding coding) {
    constexpr int kPanels = kWidth / kPanel, kPlainSize = kWidth / 2 * kPanel;
    Pair* plain = zeros<Pair>(kPanels * kPlainSize);
    for (int i = 0; i < 2 * kPanels * kPlainSize; i++) {
      plain[i / 2] = plain[i / 2] << 16 | to_bf16(number());
    }
    if (coding.bits == 16) return {plain, kPanels, kPlainSize, coding};

    size_t size = panel_lines(coding, kWidth) * kPanel;
    Pair* codes = zeros<Pair>(kPanels * size);
    for (int p = 0; coding.rotated && p < kPanels; p++) {
      kernels_.quantise(plain + p * kPlainSize, kWidth, nullptr, coding, codes + p * size);
    }
    // As from a file: any codes, under scales and offsets that are small in float16.
    for (size_t i = 0; !coding.rotated && i < kPanels * size; i++) {
      bool is_scale = i % size * sizeof(Pair) < size_t(block_layout(coding, kWidth).steps);
      codes[i] = is_scale ? plain[i] & 0xafff'afff : plain[i] * 0x9e37'79b9;
    }
    return {codes, kPanels, size, coding};
  }

  void add_linear(Coding coding) {
    Linear op{};
    op.input = x_, op.depth = kWidth, op.norm = norm(), op.weights = weights(coding);
    op.epilogue = coding.bits == 4 ? Epilogue::swiglu : Epilogue::store;
    op.output = output(), op.width = kWidth;
    op.operands = zeros((kRows + kPanel) * (kWidth + kMaxGroup));
    program_.add(op);
    program_.add(Embed{op.weights, kWidth, output(), kWidth});

    op.output = output();  // And all rows in one task, where the program would make two.
    for (int row = 0; row < kRows; row++) kernels_.prepare(op, row, kRows, row);
    for (int group = 0; group < kernels_.linear_groups(op); group++)
      kernels_.linear(op, 0, kRows, group);
  }

  void add_attention(int bits) {
    Attention op{};
    op.query = from(0), op.key = from(1), op.value = from(2);
    op.heads = 2, op.kv_heads = 1, op.head_dim = op.padded_dim = kWidth / 2;
    op.cache_bits = bits, op.slab_stride = 2 * kSlab * page_words(op.padded_dim, bits);
    op.cache = zeros<Pair>(op.slab_stride);
    op.output = output(), op.width = kWidth;
    program_.add(op, {.frequencies = {1, 0.1f}, .scale = 1}, 2);
  }

  void add_recurrences() {
    auto states = [&](size_t floats) { return States{zeros(2 * floats), floats, 1}; };
    Convolution convolution{};
    convolution.input = from(0), convolution.channels = kWidth, convolution.silu = true;
    convolution.taps = x_, convolution.tap_count = 2, convolution.states = states(kBlock * kWidth);
    convolution.output = output(), convolution.width = kWidth;
    program_.add(convolution, 2);

    static constexpr float kRate = 0.1f;
    Recurrence rule{};
    rule.query = from(0), rule.key = from(1), rule.value = from(2);
    rule.beta = from(3), rule.decay = from(4), rule.rates = rule.decay_biases = &kRate;
    rule.key_heads = rule.heads = 1, rule.key_dim = 8, rule.value_dim = 2 * kPanel;
    rule.shape = {kPanel, 2 * kPanel, 1};
    rule.states = states(delta_floats(rule.shape)), rule.output = output(), rule.width = kWidth;
    program_.add(rule, 2);
  }

  void add_entries() {
    constexpr int kDim = kWidth / 2, kSlabSize = kSlab * kBlock * kDim;
    Entries entries{zeros<uint16_t>(kSlabSize / 2), kSlabSize, kDim, 1, 0, 0};
    program_.use(entries, 2);
    program_.add(StoreEntries{from(3), entries});
    float* chosen = output();
    program_.add(Indexer{from(0), from(2), entries, 2, kDim, 5, chosen, kWidth});
    EntryAttention op{};
    op.query = from(0), op.chosen = {chosen, kWidth}, op.budget = 5, op.run = 1;
    op.sources[0] = entries, op.source_count = 1, op.scale = 1;
    op.heads = 2, op.kv_heads = 1, op.key_dim = op.value_dim = kDim;
    op.output = output(), op.width = kWidth;
    program_.add(op);
  }

  const Kernels& kernels_;
  Pool pool_{1};
  Program program_;
  std::minstd_rand generator_;
  std::list<std::vector<float>> buffers_;
  std::vector<float*> outputs_;
  const float* x_ = random(kRows * kWidth);
};

}  // namespace

std::vector<float> self_check(const Kernels& kernels) { return Trial(kernels).run(); }

}  // namespace tokenmill
