#include "program.h"

#include <algorithm>
#include <deque>

#include "attention_plan.h"
#include "elementary.h"

namespace tokenmill {
namespace {

std::vector<int> positions(const std::vector<Span>& spans) {
  std::vector<int> all;
  for (const Span& span : spans) {
    for (int i = 0; i < span.count; i++) all.push_back(span.position + i);
  }
  return all;
}

// Runs a task for each part of each span, with its block table in one cache group.
template <class Task>
void for_spans(Pool& pool, const std::vector<Span>& spans, int group, int parts, Task task) {
  std::vector<Tokens> all;
  int row = 0, count = int(spans.size());
  for (const Span& span : spans) {
    all.push_back({row, span.position, span.count, span.tables[group].data(), 0});
    row += span.count;
  }
  pool.run(size_t(count) * parts, [&](int i) { task(all[i % count], i / count); });
}

// Runs a task for each token of each span.
template <class Task>
void for_tokens(Pool& pool, const std::vector<Span>& spans, int group, Task task) {
  std::vector<std::pair<Tokens, int>> all;
  for (const Span& span : spans) {
    Tokens own{int(all.size()), span.position, span.count, span.tables[group].data(), 0};
    for (int token = 0; token < span.count; token++) all.emplace_back(own, token);
  }
  pool.run(all.size(), [&](int i) { task(all[i].first, all[i].second); });
}

}  // namespace

void Program::add(Attention op, const Rotary& rotary, int cache_blocks) {
  if (!rotary.frequencies.empty()) {
    op.rotary_dim = 2 * int(rotary.frequencies.size());
    auto found = std::ranges::find(rotations_, rotary, &Rotation::rotary);
    if (found == rotations_.end()) {
      found =
          rotations_.insert(found, {rotary, std::vector<float>(size_t(max_rows_) * op.rotary_dim)});
    }
    op.rotation = found->table.data();
  }
  use(op.group,
      {cache_blocks, op.window ? op.window - 1 : INT_MAX, false, op.cross && op.query.first});
  ops_.push_back(op);
}

void Program::add(const Convolution& op, int cache_blocks) {
  use(op.states.group, {cache_blocks, kBlock, true});
  ops_.push_back(op);
}

void Program::add(const Recurrence& op, int cache_blocks) {
  use(op.states.group, {cache_blocks, kBlock, true});
  ops_.push_back(op);
}

void Program::use(const Entries& entries, int cache_blocks) {
  use(entries.group, {cache_blocks, entries.window ? entries.window - 1 : INT_MAX, false});
}

void Program::use(int number, Group group) {
  Group& known = groups_.try_emplace(number, group).first->second;
  require(known.lookback == group.lookback && known.is_state == group.is_state &&
              known.is_source == group.is_source,
          "the layers of a cache group differ");
  known.blocks = std::min(known.blocks, group.blocks);
}

void Program::check(const Span& span) const {
  require(span.position >= 0 && span.count > 0, "a span is empty or starts below 0");
  require(span.coordinates.empty() || int(span.coordinates.size()) == span.count,
          "each row needs its coordinates");
  int64_t last = int64_t{span.position} + span.count;
  for (auto [start, end] : span.both_ways) {
    if (start < span.position + int64_t{span.count}) last = std::max<int64_t>(last, end);
  }
  for (auto [number, group] : groups_) {
    require(size_t(number) < span.tables.size(), "a span lacks a block table");
    const std::vector<int>& table = span.tables[number];
    int64_t length = group.is_source ? span.source_length : last;
    require(length > 0 && length <= int64_t(table.size()) * kBlock,
            "a span is longer than its blocks");
    for (int block : table) require(block < group.blocks, "a block is outside the cache");
    int first = std::max(0, span.position - group.lookback) / kBlock;
    int end = ceil_div(group.is_state ? span.position : int(length), kBlock);
    for (int i = first; i < end; i++) require(table[i] >= 0, "a span lacks a block");
  }
}

void Program::run_experts(int number, int rows) {
  require(0 < rows && rows <= max_rows_, "a step has too few or too many rows");
  expert_runner_.run(machine_, std::get<Experts>(ops_.at(number)), rows, pager_);
}

void Program::run(const Step& step) {
  const auto& spans = step.spans;
  require(step.rows > 0 && step.rows <= max_rows_, "the row count is outside the buffers");
  int64_t covered = 0;
  for (const Span& span : spans) check(span), covered += span.count;
  require(spans.empty() || covered == step.rows, "spans must cover the rows");
  int free_row = 0;
  for (auto [row, count, adapter] : step.adapted) {
    require(row >= free_row && count > 0 && count <= step.rows - row && adapter,
            "an adapter's rows are outside the step");
    free_row = row + count;
  }
  rotate(spans);
  std::deque<AttentionPlan> plans;
  for (const auto& op : ops_) {
    if (auto* as_linear = std::get_if<NumberedLinear>(&op)) {
      const Linear* next = linear_after(&op - ops_.data());
      if (as_linear->groups > 1) {
        grouped_linear(*as_linear, step.rows);
      } else if (step.adapted.empty()) {
        // A copy on this stack would share lines with busy variables.
        linear(*as_linear, step.rows, next);
      } else {
        linear(adapt(*as_linear, step), step.rows, next);
      }
    } else if (auto* attention = std::get_if<Attention>(&op)) {
      require(!spans.empty(), "attention needs spans");
      auto plan = std::ranges::find_if(plans, [&](auto& one) { return one.fits(*attention); });
      if (plan == plans.end())
        plan = plans.emplace(plan, *attention, spans, machine_.pool.threads());
      plan->run(machine_, *attention);
    } else if (auto* pass = std::get_if<RowPass>(&op)) {
      row_pass(*pass, step.rows);
    } else if (auto* convolution = std::get_if<Convolution>(&op)) {
      int parts = ceil_div(convolution->channels, kConvolvedChannels);
      for_spans(machine_.pool, spans, convolution->states.group, parts, [&](auto& span, int part) {
        machine_.kernels.convolve(*convolution, span, part * kConvolvedChannels);
      });
    } else if (auto* rule = std::get_if<Recurrence>(&op)) {
      for_spans(machine_.pool, spans, rule->states.group, rule->heads,
                [&](auto& span, int head) { machine_.kernels.recurrence(*rule, span, head); });
    } else if (auto* store = std::get_if<StoreEntries>(&op)) {
      for_tokens(machine_.pool, spans, store->entries.group,
                 [&](auto& span, int token) { machine_.kernels.store_entry(*store, span, token); });
    } else if (auto* pooling = std::get_if<Pooling>(&op)) {
      for_tokens(machine_.pool, spans, pooling->entries.group,
                 [&](auto& span, int token) { machine_.kernels.pool(*pooling, span, token); });
    } else if (auto* indexer = std::get_if<Indexer>(&op)) {
      entry_runner_.run(machine_, *indexer, spans);
    } else if (auto* over_entries = std::get_if<EntryAttention>(&op)) {
      entry_runner_.run(machine_, *over_entries, spans);
    } else if (auto* experts = std::get_if<Experts>(&op)) {
      expert_runner_.run(machine_, *experts, step.rows, pager_);
    } else if (auto* norm = std::get_if<Normalise>(&op)) {
      machine_.pool.run(step.rows, [&](int row) { machine_.kernels.normalise(*norm, row); });
    } else if (auto* exchange = std::get_if<Exchange>(&op)) {
      (*exchange)(step.rows);
    } else {
      embed(std::get<Embed>(op), step);
    }
  }
}

const Linear* Program::linear_after(size_t index) const {
  for (size_t i = index + 1; i < ops_.size(); i++) {
    if (auto* found = std::get_if<NumberedLinear>(&ops_[i])) return found;
  }
  return nullptr;
}

void Program::rotate(const std::vector<Span>& spans) {
  for (auto& [rotary, table] : rotations_) {
    size_t half = rotary.frequencies.size();
    float* row = table.data();
    for (const Span& span : spans) {
      bool is_long = !rotary.long_frequencies.empty() &&
                     (span.is_long || span.position + span.count > rotary.short_context);
      const auto& frequencies = is_long ? rotary.long_frequencies : rotary.frequencies;
      bool has_axes = !rotary.axes.empty() && !span.coordinates.empty();
      for (int token = 0; token < span.count; token++, row += 2 * half) {
        for (size_t i = 0; i < half; i++) {
          int at = has_axes ? span.coordinates[token][rotary.axes[i]] : span.position + token;
          float angle = float(at) * frequencies[i];  // Rounded, as it was in training.
          auto [cos, sin] = elementary::turn(angle);
          row[i] = cos * rotary.scale, row[half + i] = sin * rotary.scale;
        }
      }
    }
  }
}

void Program::embed(const Embed& op, const Step& step) {
  std::vector<int> ids = op.index == Index::token  ? step.tokens
                         : op.index == Index::type ? step.types
                                                   : positions(step.spans);
  require(ids.size() == size_t(step.rows), "each row needs a token");
  for (int id : ids) {
    require(id == kGiven || (id >= 0 && id < op.table.panels * kPanel - op.offset),
            "a token is outside the vocabulary");
  }
  if (pager_ && pager_->has_table(op.table.words)) return embed_from_disk(op, ids);
  machine_.pool.run(step.rows, [&](int row) {
    if (ids[row] != kGiven) machine_.kernels.embed(op, row, ids[row] + op.offset);
  });
}

// A row at a time, so that little of the table is ever mapped.
void Program::embed_from_disk(const Embed& op, const std::vector<int>& ids) {
  auto panel = [&](int id) {
    return op.table.words + (id + op.offset) / kPanel * op.table.panel_size;
  };
  size_t bytes = op.table.panel_size * sizeof(Pair);
  for (int id : ids) {
    if (id != kGiven) pager_->use_rows(panel(id), bytes);
  }
  for (int row = 0; row < int(ids.size()); row++) {
    if (ids[row] == kGiven) continue;
    machine_.kernels.embed(op, row, ids[row] + op.offset);
    pager_->release_rows(panel(ids[row]), bytes);
  }
}

void Program::row_pass(const RowPass& op, int rows) {
  machine_.pool.run(rows, [&](int row) {
    thread_local std::vector<float> scratch;
    thread_local std::vector<const float*> results;
    float* first = at_least(scratch, size_t(op.count + 1) * (op.group + kPanel));
    float* aligned = first + -uintptr_t(first) % kLineBytes / sizeof(float);
    machine_.kernels.row_pass(op, row, aligned, at_least(results, op.count));
  });
}

// Takes the first of the adapters' two products, and gives the op that adds the second.
Linear Program::adapt(const NumberedLinear& op, const Step& step) {
  adapted_.clear();
  for (auto [row, count, adapter] : step.adapted) {
    const LowRank& change = adapter->at(op.number);
    for (int done = 0; change.down && done < count; done += kMaxAdaptedRows) {
      adapted_.push_back({row + done, std::min(count - done, kMaxAdaptedRows), change});
    }
  }
  if (adapted_.empty()) return op;

  auto rows_of = [&](std::vector<float>& buffer, int depth) {
    return at_least(buffer, size_t(step.rows) * (depth + kPanel));
  };
  Linear whole = op;
  whole.adapted = adapted_.data(), whole.adapted_end = whole.adapted + adapted_.size();
  whole.low = rows_of(low_, kMaxRanks);
  Linear plain = whole;
  plain.weights.coding = {}, plain.operands = rows_of(plain_operands_, op.depth);
  const Kernels& kernels = machine_.kernels;
  machine_.pool.run(adapted_.size(), [&](int i) {
    const Adapted& run = adapted_[i];
    for (int row = run.row; row < run.row + run.count; row++)
      kernels.prepare(plain, row, step.rows, row);
    kernels.shrink(plain, run);
  });
  return whole;
}

void Program::linear(const Linear& op, int rows, const Linear* next) {
  const Kernels& kernels = machine_.kernels;
  Pool& pool = machine_.pool;
  pool.run(rows, [&](int row) { kernels.prepare(op, row, rows, row); });

  // Only a step of one tile waits for memory. kernels/linear.h says how it reads.
  if (next && rows <= kernels.tile_rows) {
    pool.expect({next->weights.words, next->weights.panel_size * sizeof(Pair),
                 kernels.linear_groups(*next), kernels.task_panels});
  } else {
    pool.expect({});
  }

  // Rows are cut into bands only as far as it takes to give each thread several tasks.
  int groups = kernels.linear_groups(op), tiles = ceil_div(rows, kernels.tile_rows);
  int bands = std::max(ceil_div(rows, kMaxLinearRows),
                       std::min(ceil_div(8 * pool.threads(), groups), tiles / 2));
  pool.run(size_t(groups) * bands, [&](int i) {
    auto start = [&](int band) { return std::min(tiles * band / bands * kernels.tile_rows, rows); };
    int first = start(i % bands);
    kernels.linear(op, first, start(i % bands + 1) - first, i / bands);
  });
}

// Each group is a Linear of its own, with its share of the panels, the operands and the output.
void Program::grouped_linear(const Linear& op, int rows) {
  const Kernels& kernels = machine_.kernels;
  auto share = [&](size_t group) {
    Linear one = op;
    one.weights.panels /= op.groups;
    one.weights.words += group * one.weights.panels * one.weights.panel_size;
    one.output += group * one.weights.panels * kPanel;
    one.operands =
        static_cast<float*>(op.operands) + group * (rows + kPanel) * (op.depth + kMaxGroup);
    return one;
  };
  machine_.pool.run(size_t(rows) * op.groups, [&](int i) {
    kernels.prepare(share(i / rows), i % rows, rows, i % rows * op.groups + i / rows);
  });
  int each = kernels.linear_groups(share(0));
  machine_.pool.run(size_t(each) * op.groups, [&](int i) {
    for (int first = 0; first < rows; first += kMaxLinearRows) {
      kernels.linear(share(i / each), first, std::min(rows - first, kMaxLinearRows), i % each);
    }
  });
}

}  // namespace tokenmill
