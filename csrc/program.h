// A recorded list of ops, replayed on the thread pool.
#pragma once

#include <climits>
#include <variant>
#include <vector>

#include "experts.h"
#include "machine.h"

namespace tokenmill {

// One sequence's rows in a step.
struct Span {
  int position, count;
  std::vector<int> blocks;
  std::vector<int> recent = {};  // The entry of each of the blocks, or -1.
  bool is_long = false;          // Whether its sequence has outgrown a rotary's short context.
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

struct Rotary {
  std::vector<float> frequencies;
  float scale;
  // LongRoPE: a span that is long, or that ends past `short_context`, turns by other frequencies.
  std::vector<float> long_frequencies = {};
  int short_context = INT_MAX;
  bool operator==(const Rotary&) const = default;
};

// Ops point into memory that the caller owns, and whose sizes the caller has checked.
class Program {
 public:
  Program(Machine machine, int max_rows) : machine_(machine), max_rows_(max_rows) {}

  int max_rows() const { return max_rows_; }

  void add(const Embed& op) { ops_.push_back(op); }
  void add(const Normalise& op) { ops_.push_back(op); }
  // `number` is the place of its change in an Adapter.
  void add(const Linear& op, int number = 0) { ops_.push_back(NumberedLinear{op, number}); }
  // `rotary` has no frequencies if the layer does not rotate.
  void add(Attention op, const Rotary& rotary, int cache_blocks);
  void add(const Delta& op, int entries);
  void add(Experts op) { ops_.push_back(std::move(op)); }

  void run(const Step& step);

 private:
  struct Rotation {
    Rotary rotary;
    std::vector<float> table;  // [max_rows][rotary_dim]
  };

  struct NumberedLinear : Linear {
    int number;
  };

  void rotate(const std::vector<Span>& spans);
  void embed(const Embed& op, const Step& step);
  void linear(const Linear& op, int rows);
  void delta(const Delta& op, const std::vector<Span>& spans);
  void check(const Span& span) const;
  Linear adapt(const NumberedLinear& op, const Step& step);

  Machine machine_;
  int max_rows_;
  int cache_blocks_ = INT_MAX, entries_ = INT_MAX;
  int window_ = 0;  // The longest that is in recent entries.
  std::vector<std::variant<Embed, Normalise, NumberedLinear, Attention, Delta, Experts>> ops_;
  std::vector<Rotation> rotations_;
  std::vector<Adapted> adapted_;  // Of the Linear that is running.
  std::vector<float> low_, plain_operands_;
  Dispatch dispatch_;
};

}  // namespace tokenmill
