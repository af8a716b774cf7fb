// What a program is given for one run.
#pragma once

#include <climits>
#include <vector>

#include "kernels.h"

namespace tokenmill {

// One sequence's rows in a step.
struct Span {
  int position, count;
  std::vector<std::vector<int>> tables;  // Its blocks in each cache group, with -1 for a gap.
  bool is_long = false;  // Whether its sequence has outgrown a rotary's short context.
};

// In place of a token: the caller has written the row's embedding already.
constexpr int kGiven = INT_MIN;

// An adapter's changes, in the order of the Linears that they are for.
using Adapter = std::vector<LowRank>;

struct AdaptedRows {
  int row, count;
  const Adapter* adapter;
};

// A program needs only those of the lists that its ops read.
struct Step {
  int rows;
  std::vector<int> tokens = {};
  std::vector<Span> spans = {};
  std::vector<int> types = {};
  std::vector<AdaptedRows> adapted = {};  // In order of row.
};

}  // namespace tokenmill
