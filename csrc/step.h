// What a program is given for one run.
#pragma once

#include <array>
#include <climits>
#include <vector>

#include "kernels.h"

namespace tokenmill {

// One sequence's rows in a step. backends/interface.py describes the fields.
struct Span {
  int position, count;
  std::vector<std::vector<int>> tables;  // Its blocks in each cache group, with -1 for a gap.
  bool is_long = false;  // Whether its sequence has outgrown a rotary's short context.
  std::vector<std::pair<int, int>> both_ways = {};   // Starts and ends, in order.
  std::vector<std::array<int, 3>> coordinates = {};  // For each row, or none.
  int source_length = 0;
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
