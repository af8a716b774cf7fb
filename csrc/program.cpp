#include "program.h"

#include <algorithm>
#include <cmath>
#include <optional>

#include "attention_plan.h"

namespace tokenmill {
namespace {

int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Returns the rows that the spans cover.
int64_t check_spans(const std::vector<Span>& spans, int cache_blocks) {
  int64_t rows = 0;
  for (const Span& span : spans) {
    require(span.position >= 0 && span.count > 0, "a span is empty or starts below 0");
    require(int64_t{span.position} + span.count <= int64_t(span.blocks.size()) * kBlock,
            "a span is longer than its blocks");
    for (int block : span.blocks) {
      require(block >= 0 && block < cache_blocks, "a block is outside the cache");
    }
    rows += span.count;
  }
  return rows;
}

}  // namespace

void Program::add(Attention op, const Rotary& rotary, int cache_blocks) {
  if (!rotary.frequencies.empty()) {
    auto found = std::ranges::find(rotations_, rotary, &Rotation::rotary);
    if (found == rotations_.end()) {
      found =
          rotations_.insert(found, {rotary, std::vector<float>(size_t(max_rows_) * op.head_dim)});
    }
    op.rotation = found->table.data();
  }
  cache_blocks_ = std::min(cache_blocks_, cache_blocks);
  ops_.push_back(op);
}

void Program::run(int rows, const std::vector<int>& tokens, const std::vector<Span>& spans) {
  require(rows > 0 && rows <= max_rows_, "the row count is outside the buffers");
  require(spans.empty() || check_spans(spans, cache_blocks_) == rows, "spans must cover the rows");
  rotate(spans);
  std::optional<AttentionPlan> plan;
  for (const auto& op : ops_) {
    if (auto* as_linear = std::get_if<Linear>(&op)) {
      linear(*as_linear, rows);
    } else if (auto* attention = std::get_if<Attention>(&op)) {
      require(!spans.empty(), "attention needs spans");
      if (!plan || !plan->fits(*attention))
        plan.emplace(*attention, spans, machine_.pool.threads());
      plan->run(machine_, *attention);
    } else {
      require(tokens.size() == size_t(rows), "each row needs a token");
      embed(std::get<Embed>(op), tokens);
    }
  }
}

void Program::rotate(const std::vector<Span>& spans) {
  for (auto& [rotary, table] : rotations_) {
    size_t half = rotary.frequencies.size();
    float* row = table.data();
    for (const Span& span : spans) {
      for (int at = span.position; at < span.position + span.count; at++, row += 2 * half) {
        for (size_t i = 0; i < half; i++) {
          float angle = float(at) * rotary.frequencies[i];  // Rounded, as it was in training.
          row[i] = std::cos(angle) * rotary.scale;
          row[half + i] = std::sin(angle) * rotary.scale;
        }
      }
    }
  }
}

void Program::embed(const Embed& op, const std::vector<int>& tokens) {
  for (int token : tokens) {
    require(token >= 0 && token / kPanel < op.table.panels, "a token is outside the vocabulary");
  }
  machine_.pool.run(tokens.size(), [&](int row) { machine_.kernels.embed(op, row, tokens[row]); });
}

void Program::linear(const Linear& op, int rows) {
  const Kernels& kernels = machine_.kernels;
  Pool& pool = machine_.pool;
  pool.run(rows, [&](int row) { kernels.prepare(op, row); });

  // Rows are cut into bands only as far as it takes to give each thread a few tasks.
  int groups = kernels.linear_groups(op), tiles = ceil_div(rows, kernels.tile_rows);
  int bands = std::max(ceil_div(rows, kMaxLinearRows),
                       std::min(ceil_div(4 * pool.threads(), groups), tiles / 2));
  pool.run(size_t(groups) * bands, [&](int i) {
    auto start = [&](int band) { return std::min(tiles * band / bands * kernels.tile_rows, rows); };
    int first = start(i % bands);
    kernels.linear(op, first, start(i % bands + 1) - first, i / bands);
  });
}

}  // namespace tokenmill
