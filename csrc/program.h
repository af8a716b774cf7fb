// A recorded list of ops, replayed on the thread pool.
#pragma once

#include <climits>
#include <stdexcept>
#include <variant>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace tokenmill {

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

// The kernels and the threads that run them.
struct Machine {
  const Kernels& kernels;
  Pool& pool;
};

// One sequence's rows in a step.
struct Span {
  int position, count;
  std::vector<int> blocks;
};

struct Rotary {
  std::vector<float> frequencies;
  float scale;
  bool operator==(const Rotary&) const = default;
};

// Ops point into memory that the caller owns, and whose sizes the caller has checked.
class Program {
 public:
  Program(Machine machine, int max_rows) : machine_(machine), max_rows_(max_rows) {}

  int max_rows() const { return max_rows_; }

  void add(const Embed& op) { ops_.push_back(op); }
  void add(const Linear& op) { ops_.push_back(op); }
  // `rotary` has no frequencies if the layer does not rotate.
  void add(Attention op, const Rotary& rotary, int cache_blocks);

  // Embed reads `tokens` and attention reads `spans`; a program without them needs neither.
  void run(int rows, const std::vector<int>& tokens, const std::vector<Span>& spans);

 private:
  struct Rotation {
    Rotary rotary;
    std::vector<float> table;  // [max_rows][head_dim]
  };

  void rotate(const std::vector<Span>& spans);
  void embed(const Embed& op, const std::vector<int>& tokens);
  void linear(const Linear& op, int rows);

  Machine machine_;
  int max_rows_;
  int cache_blocks_ = INT_MAX;
  std::vector<std::variant<Embed, Linear, Attention>> ops_;
  std::vector<Rotation> rotations_;
};

}  // namespace tokenmill
