// Rounding to 4 bits with error feedback, as in GPTQ: the weights that are still to be rounded make
// up for the errors of the others, as far as their inputs are correlated.
#pragma once

#include <vector>

#include "machine.h"

namespace tokenmill {

// What a matrix read during calibration. Each value counts times its row's and its column's scale.
struct Activations {
  const float* values;  // [rows][depth]
  int rows, depth;
  const float *row_scales = nullptr, *column_scales = nullptr;
  const float* damping = nullptr;  // Added to the Hessian's diagonal, before the rotation.
};

// Sums of squares. The first ignores all scales, and the second the columns'.
std::vector<float> row_squares(Machine, const Activations&);
std::vector<float> column_squares(Machine, const Activations&);

// Rounds these groups of inputs of each panel, from the last listed to the first. If their Hessian
// is not positive definite, it writes nothing and returns false.
bool quantise_with_feedback(Machine, const Activations&, const std::vector<int>& groups,
                            const std::vector<Quantising>& panels);

}  // namespace tokenmill
