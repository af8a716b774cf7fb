// A short run of every kernel, by which an instruction set shows that it computes the same bits.
#pragma once

#include <vector>

#include "kernels.h"

namespace tokenmill {

// The results for fixed inputs. They are finite, and the same on every set.
std::vector<float> self_check(const Kernels& kernels);

}  // namespace tokenmill
