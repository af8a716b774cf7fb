// A mixture of experts: rows are grouped by expert, and each group is an ordinary Linear's input.
//
// A row's products have the same bits in any group, and it adds them up in the order of its own
// scores. An expert that no row chose is not read.
#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "machine.h"
#include "pager.h"

namespace tokenmill {

enum class Weighting { all, chosen, sigmoid, given };

// Trades a step's first so many rows with other ranks, through buffers that it knows.
using Exchange = std::function<void(int rows)>;

// A shard has only some of the experts that are scored.
struct ExpertShard {
  int first, scored;
  float* results;     // [rows][chosen][width]: receives those of its own experts.
  Exchange exchange;  // Fills in the others.
};

struct Experts {
  const float* input;   // [rows][width], as is the output. With `adds`, that holds the residual.
  const float* scores;  // [rows][the experts, padded]
  float* output;
  int* routes;  // [rows][chosen]: receives each row's experts, the best first.
  int chosen;
  Weighting weighting;
  // With no buffers: the first product, or gate and up apart, and then the one down.
  std::vector<std::vector<Linear>> each;
  const float* weights = nullptr;  // As the scores, if they are given.
  bool adds = true;
  std::optional<ExpertShard> shard = {};
};

// The space that mixtures run in, one at a time.
class ExpertRunner {
 public:
  void run(Machine machine, const Experts& op, int rows, Pager* pager);

 private:
  // Some of one expert's rows: as many as a task takes. Its slots start on a whole tile.
  struct Band {
    int expert, slot, count;
  };
  // One row's use of one expert.
  struct Use {
    int band, place;  // It has no band, -1, if another shard has its expert.
    float weight;
  };

  const float* result(const Use& use, size_t width) const;
  void route(const Experts& op, int row);
  int group(const Experts& op, int tile_rows);
  void multiply(Machine machine, const Experts& op, int stage, int slots);

  std::vector<Use> uses_;  // [rows][chosen]
  std::vector<Band> bands_;
  std::vector<float> operands_, results_[2];
};

}  // namespace tokenmill
