#include "sampler.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <numeric>

#include "elementary.h"

namespace tokenmill {
namespace {

// Returns the logits after the draw's rules, in `edited` if there are any.
const float* apply_rules(const float* logits, int count, const Draw& draw,
                         std::vector<float>& edited) {
  if (!draw.allowed && draw.bias.empty() && draw.seen.empty() && draw.mask.empty()) return logits;
  if (draw.allowed) {
    edited.assign(count, -INFINITY);
    for (int token : *draw.allowed) edited[token] = logits[token];
  } else {
    edited.assign(logits, logits + count);
  }
  for (int word = 0; word < int(draw.mask.size()); word++) {
    uint32_t banned = ~draw.mask[word];
    for (int token = 32 * word; banned && token < count; token++, banned >>= 1) {
      if (banned & 1) edited[token] = -INFINITY;
    }
  }
  for (auto [token, bias] : draw.bias) edited[token] += bias;
  for (auto [token, penalty] : draw.seen) {
    float& x = edited[token];
    x = (x > 0 ? x / draw.repetition_penalty : x * draw.repetition_penalty) - penalty;
  }
  return edited.data();
}

// Whether the tokens from `first` on are together likelier than any one before them.
bool outweigh(const Kernels& kernels, const float* x, int first, int count) {
  float best = kernels.maximum(x, first);
  if (kernels.maximum(x + first, count - first) > best) return true;
  return std::isfinite(best) && kernels.sum_exp(x + first, count - first, best, 1, nullptr) > 1;
}

// In units of 2^-40. Integers have one sum, in whatever order a library's nth_element leaves them.
int64_t mass_of(auto first, auto last) {
  return std::accumulate(first, last, int64_t{0},
                         [](int64_t sum, float weight) { return sum + int64_t(weight * 0x1p40f); });
}

// The smallest of the fewest largest weights whose sum reaches `mass`. Linear time.
float nucleus_bound(std::vector<float>& weights, int64_t mass) {
  auto first = weights.begin(), last = weights.end();
  while (last - first > 1) {
    auto middle = first + (last - first) / 2;
    std::nth_element(first, middle, last, std::greater());
    int64_t upper = mass_of(first, middle);
    if (upper >= mass) {
      last = middle;
    } else {
      mass -= upper;
      first = middle;
    }
  }
  return *first;
}

// The least weight that min_p, top_k and top_p keep, in that order. The largest weight is 1.
float least_weight(const std::vector<float>& weights, const Draw& draw) {
  float least = draw.min_p;
  if (draw.top_k <= 0 && draw.top_p >= 1) return least;
  thread_local std::vector<float> kept;
  kept.clear();
  std::ranges::copy_if(weights, std::back_inserter(kept), [&](float w) { return w >= least; });
  if (draw.top_k > 0 && size_t(draw.top_k) < kept.size()) {
    std::ranges::nth_element(kept, kept.begin() + draw.top_k - 1, std::greater());
    least = kept[draw.top_k - 1];
    std::erase_if(kept, [&](float w) { return w < least; });
  }
  if (draw.top_p >= 1) return least;
  double total = mass_of(kept.begin(), kept.end());
  // Weights below this cannot add up to the share that is cut, so none of them is needed.
  double negligible = std::min((1 - draw.top_p) * total * 0x1p-40 / kept.size(), 1.0);
  std::erase_if(kept, [&](float w) { return w < negligible; });
  return nucleus_bound(kept, draw.top_p * total);
}

// SplitMix64's output at the token's place in the key's stream.
uint64_t noise(uint64_t key, int token) {
  uint64_t x = key + (token + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
  x = (x ^ x >> 27) * 0x94d049bb133111eb;
  return x ^ x >> 31;
}

// Gumbel-max, as the equivalent race: the winner has the least -log(1 - u) / weight.
int race(const std::vector<float>& weights, float least, uint64_t key) {
  int winner = -1;
  double best = INFINITY;
  for (int token = 0; token < int(weights.size()); token++) {
    double weight = weights[token];
    if (weight < least || weight == 0) continue;
    double u = (int64_t(noise(key, token) >> 12) + 0.5) * 0x1p-52;
    if (u >= best * weight) continue;  // -log(1 - u) >= u, which spares nearly every logarithm.
    if (double time = -elementary::log1p(-u) / weight; time < best) best = time, winner = token;
  }
  return winner;
}

// A token, and what it was drawn from. The pointers last until the thread's next draw.
struct Drawn {
  int token = -1;
  const float* logits = nullptr;  // After the rules.
  float top = 0;
  const float* weights = nullptr;  // None at a temperature of 0.
  float least = 0;
};

Drawn draw_token(const Kernels& kernels, const float* logits, int count, const Draw& draw) {
  thread_local std::vector<float> edited, weights;
  const float* x = apply_rules(logits, count, draw, edited);
  if (int first = draw.timestamps_from; first && outweigh(kernels, x, first, count)) {
    if (x == logits) edited.assign(logits, logits + count);
    std::fill_n(edited.begin(), first, -INFINITY);
    x = edited.data();
  }
  float top = kernels.maximum(x, count);
  if (!std::isfinite(top)) return {};
  if (draw.temperature == 0) return {int(std::find(x, x + count, top) - x), x, top};
  weights.resize(count + kPanel);
  if (std::isnan(kernels.sum_exp(x, count, top, 1 / draw.temperature, weights.data()))) return {};
  weights.resize(count);
  float least = least_weight(weights, draw);
  return {race(weights, least, draw.key), x, top, weights.data(), least};
}

// The logits after the temperature too, with minus infinity for tokens that could not be drawn.
// Taking `shift` away first keeps their differences exact at a low temperature.
const float* processed_logits(const Drawn& drawn, int count, float temperature, float shift) {
  if (!drawn.weights) return drawn.logits;
  thread_local std::vector<float> scaled;
  scaled.resize(count);
  for (int token = 0; token < count; token++) {
    float value = (drawn.logits[token] - shift) / temperature;
    scaled[token] = drawn.weights[token] < drawn.least ? -INFINITY : value;
  }
  return scaled.data();
}

// The `n` largest logits, largest first; the lower id wins a tie.
TokenValues largest(const float* logits, int count, int n) {
  auto better = [](auto a, auto b) {
    return a.second > b.second || (a.second == b.second && a.first < b.first);
  };
  TokenValues heap;
  for (int token = 0; token < n; token++) heap.emplace_back(token, logits[token]);
  std::ranges::make_heap(heap, better);
  for (int token = n; n > 0 && token < count; token++) {
    if (logits[token] <= heap.front().second) continue;
    std::ranges::pop_heap(heap, better);
    heap.back() = {token, logits[token]};
    std::ranges::push_heap(heap, better);
  }
  std::ranges::sort_heap(heap, better);
  return heap;
}

// The log of a row's sum of exponentials, in two parts.
struct Normaliser {
  float top = 0, log_sum = 0;
};

Normaliser normaliser_of(const Kernels& kernels, const float* logits, int count) {
  float top = kernels.maximum(logits, count);
  return {top, float(elementary::log(kernels.sum_exp(logits, count, top, 1, nullptr)))};
}

}  // namespace

SampledToken sample(const Kernels& kernels, const float* logits, int size, int usable,
                    const SampleRequest& request) {
  Normaliser normaliser = normaliser_of(kernels, logits, size);
  if (!std::isfinite(normaliser.log_sum)) return {};
  const auto& draw = request.draw;
  Drawn drawn = draw ? draw_token(kernels, logits, usable, *draw) : Drawn{request.token};
  int token = drawn.token;
  if (token < 0) return {};
  if (request.processed && draw) {
    logits = processed_logits(drawn, usable, draw->temperature, request.logits ? 0 : drawn.top);
    if (!request.logits) normaliser = normaliser_of(kernels, logits, usable);
  }
  if (!std::isfinite(logits[token])) return {};
  if (request.processed && !draw) {
    float score = request.logits ? logits[token] : 0;
    return {token, score, 1, TokenValues(request.top > 0, {token, score})};
  }

  auto [top, log_sum] = request.logits ? Normaliser{} : normaliser;
  SampledToken sampled{token, logits[token] - top - log_sum,
                       1 + kernels.count_above(logits, usable, logits[token]),
                       largest(logits, usable, std::min(request.top, usable))};
  std::erase_if(sampled.top, [](auto listed) { return listed.second == -INFINITY; });
  for (auto& [_, value] : sampled.top) value = value - top - log_sum;
  return sampled;
}

}  // namespace tokenmill
