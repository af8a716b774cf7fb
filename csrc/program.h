// A recorded list of ops, replayed on the thread pool.
#pragma once

#include <climits>
#include <map>
#include <variant>
#include <vector>

#include "entry_runner.h"
#include "experts.h"
#include "machine.h"
#include "step.h"

namespace tokenmill {

struct Rotary {
  std::vector<float> frequencies;
  float scale;
  // LongRoPE: a span that is long, or that ends past `short_context`, turns by other frequencies.
  std::vector<float> long_frequencies = {};
  int short_context = INT_MAX;
  std::vector<int> axes = {};  // Which of a row's coordinates each frequency turns by, if any does.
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
  void add(const Convolution& op, int cache_blocks);
  void add(const Recurrence& op, int cache_blocks);
  // The entries of these need a call of `use`.
  void add(const StoreEntries& op) { ops_.push_back(op); }
  void add(const Pooling& op) { ops_.push_back(op); }
  void add(const Indexer& op) { ops_.push_back(op); }
  void add(const EntryAttention& op) { ops_.push_back(op); }
  void use(const Entries& entries, int cache_blocks);
  void add(const RowPass& op) { ops_.push_back(op); }
  void add(Experts op) { ops_.push_back(std::move(op)); }
  void add(Exchange op) { ops_.push_back(std::move(op)); }

  // For weights that stay on disk.
  void page(Pager& pager) { pager_ = &pager; }

  void run(const Step& step);
  // Only the op of that number, which is a mixture.
  void run_experts(int number, int rows);

 private:
  struct Rotation {
    Rotary rotary;
    std::vector<float> table;  // [max_rows][rotary_dim]
  };

  struct NumberedLinear : Linear {
    int number;
  };

  // What the ops need of a cache group. backends/cache_groups.py describes them.
  struct Group {
    int blocks;
    int lookback;  // How many tokens before its first a span reads.
    bool is_state;
    bool is_source = false;  // A span reads its source's positions there, and not its own.
  };

  void use(int number, Group group);
  void rotate(const std::vector<Span>& spans);
  void embed(const Embed& op, const Step& step);
  void embed_from_disk(const Embed& op, const std::vector<int>& ids);
  void linear(const Linear& op, int rows, const Linear* next);
  void grouped_linear(const Linear& op, int rows);
  const Linear* linear_after(size_t index) const;
  void row_pass(const RowPass& op, int rows);
  void check(const Span& span) const;
  Linear adapt(const NumberedLinear& op, const Step& step);

  Machine machine_;
  int max_rows_;
  std::map<int, Group> groups_;
  std::vector<
      std::variant<Embed, Normalise, NumberedLinear, RowPass, Attention, Convolution, Recurrence,
                   Experts, StoreEntries, Pooling, Indexer, EntryAttention, Exchange>>
      ops_;
  std::vector<Rotation> rotations_;
  std::vector<Adapted> adapted_;  // Of the Linear that is running.
  std::vector<float> low_, plain_operands_;
  ExpertRunner expert_runner_;
  EntryRunner entry_runner_;
  Pager* pager_ = nullptr;
};

}  // namespace tokenmill
