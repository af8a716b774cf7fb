// A mixture of experts: rows are grouped by expert, and each group is an ordinary Linear's input.
//
// A row's products have the same bits in any group, and it adds them up in the order of its own
// scores. An expert that no row chose is not read.
#pragma once

#include <vector>

#include "machine.h"
#include "pager.h"

namespace tokenmill {

enum class Weighting { all, chosen, sigmoid, given };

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
};

// The space that mixtures run in, one at a time.
class Dispatch {
 public:
  void run(Machine machine, const Experts& op, int rows, Pager* pager);

 private:
  // Some of one expert's rows: as many as a task takes. Its slots start on a whole tile.
  struct Band {
    int expert, slot, count;
  };
  // One row's use of one expert.
  struct Use {
    int band, place;
    float weight;
  };

  void route(const Experts& op, int row);
  int group(const Experts& op, int tile_rows);
  void multiply(Machine machine, const Experts& op, int stage, int slots);

  std::vector<Use> uses_;  // [rows][chosen]
  std::vector<Band> bands_;
  std::vector<float> operands_, results_[2];
};

}  // namespace tokenmill
