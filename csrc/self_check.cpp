#include "self_check.h"

#include <list>
#include <numeric>
#include <random>

#include "bf16.h"
#include "program.h"

namespace tokenmill {
namespace {

// The rows fill more than one block, and tiles of several heights.
constexpr int kRows = 19, kWidth = 64, kBlocks = 2;

// Every op reads the same rows, and has an output of its own.
class Trial {
 public:
  explicit Trial(const Kernels& kernels) : kernels_(kernels), program_({kernels, pool_}, kRows) {}

  std::vector<float> run() {
    for (int bits : {16, 8, 4}) add_linears(bits);
    for (int bits : {16, 8}) add_attention(bits);
    add_recurrences();
    program_.add(Normalise{x_, norm(), x_, output(), kWidth});
    std::vector<float> results;
    for (Span span : {Span{0, kRows, {{0, 1}, {0, 1}}}, Span{kRows, 1, {{0, 1}, {0, 1}}}}) {
      std::vector<int> tokens(span.count);
      std::iota(tokens.begin(), tokens.end(), span.position);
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

  void add_linears(int bits) {
    constexpr int kPanels = kWidth / kPanel, kPlainSize = kWidth / 2 * kPanel;
    Pair* words = zeros<Pair>(kPanels * kPlainSize);
    for (int i = 0; i < 2 * kPanels * kPlainSize; i++) {
      words[i / 2] = words[i / 2] << 16 | to_bf16(number());
    }
    Weights weights{words, kPanels, kPlainSize, {}};
    if (bits < 16) {
      Coding coding{bits, kRotation, true};
      size_t size = group_lines(coding) * kPanel;
      Pair* codes = zeros<Pair>(kPanels * size);
      for (int p = 0; p < kPanels; p++) {
        kernels_.quantise(words + p * kPlainSize, kWidth, nullptr, coding, codes + p * size);
      }
      weights = {codes, kPanels, size, coding};
    }
    program_.add(Embed{weights, kWidth, output(), kWidth});
    program_.add(Linear{x_, kWidth, norm(), nullptr, weights, nullptr,
                        bits == 4 ? Epilogue::swiglu : Epilogue::store, output(), kWidth,
                        zeros((kRows + kPanel) * (kWidth + kMaxGroup))});
  }

  void add_attention(int bits) {
    constexpr int kDim = kWidth / 2;
    size_t slab = 2 * kSlab * page_words(kDim, bits);
    program_.add(Attention{from(0),
                           from(1),
                           from(2),
                           {},
                           2,
                           1,
                           kDim,
                           kDim,
                           {},
                           {},
                           nullptr,
                           zeros<Pair>(slab),
                           slab,
                           bits,
                           output(),
                           kWidth},
                 {}, kBlocks);
  }

  void add_recurrences() {
    constexpr int kDim = 2 * kPanel;
    static constexpr float kRate = 0.1f;
    auto states = [&](size_t floats) { return States{zeros(kBlocks * floats), floats, 1}; };
    program_.add(
        Convolution{from(0), kWidth, x_, 2, states(kBlock * kWidth), output(), kWidth, true},
        kBlocks);
    program_.add(DeltaRule{from(0), from(1), from(2), from(3), from(4), 1, 1, 8, kDim, kDim, &kRate,
                           &kRate, states(delta_floats(kDim)), output(), kWidth},
                 kBlocks);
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
