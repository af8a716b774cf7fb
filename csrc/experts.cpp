#include "experts.h"

#include <algorithm>

#include "elementary.h"

namespace tokenmill {

void ExpertRunner::run(Machine machine, const Experts& op, int rows, Pager* pager) {
  uses_.resize(size_t(rows) * op.chosen);
  machine.pool.run(rows, [&](int row) { route(op, row); });
  int slots = group(op, machine.kernels.tile_rows);
  if (pager) {
    for (Band band : bands_) pager->use_expert(op.each[band.expert][0].weights.words, band.count);
  }
  for (int stage = 0; stage < int(op.each[0].size()); stage++) multiply(machine, op, stage, slots);
  if (pager) pager->settle();
  size_t width = op.each[0][0].depth;
  if (op.shard) {
    machine.pool.run(uses_.size(), [&](int i) {
      if (uses_[i].band < 0) return;
      std::copy_n(result(uses_[i], width), width, op.shard->results + i * width);
    });
    op.shard->exchange(rows);
  }
  machine.pool.run(rows, [&](int row) {
    float* out = op.output + row * width;
    if (!op.adds) std::fill_n(out, width, 0.f);
    for (int use = row * op.chosen; use < (row + 1) * op.chosen; use++) {
      const float* values = op.shard ? op.shard->results + use * width : result(uses_[use], width);
      float weight = uses_[use].weight;
      for (size_t i = 0; i < width; i++) out[i] += weight * values[i];
    }
  });
}

const float* ExpertRunner::result(const Use& use, size_t width) const {
  return &results_[1][(bands_[use.band].slot + use.place) * width];
}

// Scores that are not finite give some routes, and weights that are not finite either.
void ExpertRunner::route(const Experts& op, int row) {
  int count = op.shard ? op.shard->scored : int(op.each.size());
  int* best = op.routes + row * op.chosen;
  const float* scores = op.scores + size_t(row) * ceil_div(count, kPanel) * kPanel;
  find_top(scores, count, op.chosen, best);
  if (op.weighting == Weighting::given) {
    for (int k = 0; k < op.chosen; k++) {
      uses_[row * op.chosen + k].weight = op.weights[scores - op.scores + best[k]];
    }
    return;
  }
  auto term = [&](int expert) { return elementary::exp(scores[expert] - scores[best[0]]); };
  double sum = 0;
  for (int i = 0; i < (op.weighting == Weighting::all ? count : op.chosen); i++) {
    sum += term(op.weighting == Weighting::all ? i : best[i]);
  }
  for (int k = 0; k < op.chosen; k++) {
    uses_[row * op.chosen + k].weight = op.weighting == Weighting::sigmoid
                                            ? 1 / (1 + elementary::exp(-scores[best[k]]))
                                            : term(best[k]) / sum;
  }
}

// Gives each use its place, and returns the count of slots.
int ExpertRunner::group(const Experts& op, int tile_rows) {
  std::vector<int> counts(op.each.size()), open(op.each.size());
  // Among those of `each`. Another shard's is past their end.
  auto expert_of = [&](size_t use) {
    return size_t(op.routes[use] - (op.shard ? op.shard->first : 0));
  };
  for (size_t i = 0; i < uses_.size(); i++) {
    if (expert_of(i) < counts.size()) counts[expert_of(i)]++;
  }
  bands_.clear();
  int slots = 0;
  for (int expert = 0; expert < int(counts.size()); expert++) {
    open[expert] = int(bands_.size());
    for (int left = counts[expert]; left > 0; left -= kMaxLinearRows) {
      bands_.push_back({expert, slots, 0});
      slots += ceil_div(std::min(left, kMaxLinearRows), tile_rows) * tile_rows;
    }
  }
  for (size_t i = 0; i < uses_.size(); i++) {
    uses_[i].band = -1;
    if (expert_of(i) >= counts.size()) continue;
    int& band = open[expert_of(i)];
    if (bands_[band].count == kMaxLinearRows) band++;
    uses_[i].band = band, uses_[i].place = bands_[band].count++;
  }
  return slots;
}

void ExpertRunner::multiply(Machine machine, const Experts& op, int stage, int slots) {
  const Linear& shape = op.each[0][stage];
  bool is_down = stage + 1 == int(op.each[0].size());
  size_t stride = shape.depth + kMaxGroup, width = shape.width;
  float* operands = at_least(operands_, (slots + kPanel) * stride);
  float* results = at_least(results_[is_down], slots * width);
  auto linear = [&](const Band& band) {
    Linear one = op.each[band.expert][stage];
    one.input = is_down ? results_[0].data() : op.input;
    one.operands = operands + band.slot * stride, one.output = results + band.slot * width;
    return one;
  };
  const Kernels& kernels = machine.kernels;
  machine.pool.run(uses_.size(), [&](int i) {
    if (uses_[i].band < 0) return;
    const Band& band = bands_[uses_[i].band];
    int place = uses_[i].place;
    kernels.prepare(linear(band), place, band.count, is_down ? band.slot + place : i / op.chosen);
  });
  int groups = kernels.linear_groups(shape);
  machine.pool.run(bands_.size() * groups, [&](int i) {
    const Band& band = bands_[i / groups];
    kernels.linear(linear(band), 0, band.count, i % groups);
  });
}

}  // namespace tokenmill
