// From one row of logits to a token and its log-probabilities.
#pragma once

#include <optional>
#include <utility>
#include <vector>

#include "kernels.h"

namespace tokenmill {

using TokenValues = std::vector<std::pair<int, float>>;

// The fields are those of `SampleRequest` and `Draw` in backends/interface.py, which describes
// them.
struct Draw {
  float temperature, top_p, min_p;
  int top_k;
  uint64_t key;
  std::optional<std::vector<int>> allowed;
  TokenValues bias;
  float repetition_penalty;
  TokenValues seen;
  std::vector<uint32_t> mask;  // Empty for none.
  int timestamps_from = 0;
};

struct SampleRequest {
  int row;
  int top;
  std::optional<Draw> draw;
  int token;  // The token to score, if there is no draw.
  bool processed = false, logits = false;
};

struct SampledToken {
  int token = -1;  // -1 if the logits were not finite, or no token was left to draw.
  float logprob = 0;
  int rank = 0;
  TokenValues top;
};

// Raw log-probabilities are over all `size` logits. Only the first `usable` are drawn or listed.
SampledToken sample(const Kernels& kernels, const float* logits, int size, int usable,
                    const SampleRequest& request);

}  // namespace tokenmill
