// A step's attention, cut into tasks. Layers of one shape share a plan.
#pragma once

#include <algorithm>
#include <vector>

#include "program.h"

namespace tokenmill {

class AttentionPlan {
 public:
  AttentionPlan(const Attention& op, const std::vector<Span>& spans, int threads)
      : heads_(op.heads), kv_heads_(op.kv_heads), head_dim_(op.head_dim) {
    int group = op.heads / op.kv_heads;
    stores_ = cut(spans, kBlock, kBlock);
    std::vector<Tokens> tiles = cut(spans, kSegment, std::max(1, kTileQueries / group));

    // A lone token's segments become tasks of their own, and so do all if threads would idle.
    bool few = int(tiles.size()) * op.kv_heads < threads;
    auto segments = [](const Tokens& tile) { return tile.position / kSegment + 1; };
    auto split = [&](const Tokens& tile) { return segments(tile) > 1 && (few || tile.count == 1); };
    auto size = [&](const Tokens& tile) {
      return size_t(tile.count) * group * (op.padded_dim + kPanel);
    };
    size_t total = 0;
    for (const Tokens& tile : tiles) total += split(tile) ? segments(tile) * size(tile) : 0;
    partials_.resize(total * op.kv_heads);

    // Head by head, so that a thread meets the same pages again while its cache holds them.
    float* free = partials_.data();
    for (int head = 0; head < op.kv_heads; head++) {
      for (const Tokens& tile : tiles) {
        if (!split(tile)) {
          tasks_.push_back({tile, head, 0, segments(tile), nullptr});
          continue;
        }
        merges_.push_back({tile, head, 0, segments(tile), free});
        for (int s = 0; s < segments(tile); s++, free += size(tile)) {
          tasks_.push_back({tile, head, s, 1, free});
        }
      }
    }
  }

  bool fits(const Attention& op) const {
    return op.heads == heads_ && op.kv_heads == kv_heads_ && op.head_dim == head_dim_;
  }

  void run(Machine machine, const Attention& op) const {
    const Kernels& kernels = machine.kernels;
    int stores = int(stores_.size()), last = int(tasks_.size()) - 1;
    machine.pool.run(stores * kv_heads_,
                     [&](int i) { kernels.store(op, stores_[i % stores], i / stores); });
    machine.pool.run(tasks_.size(),
                     [&](int i) { kernels.attend(op, tasks_[i], tasks_[std::min(i + 1, last)]); });
    machine.pool.run(merges_.size(), [&](int i) { kernels.merge(op, merges_[i]); });
  }

 private:
  static constexpr int kTileQueries = 60;  // Whole tiles of 2, 5 or 6 rows.
  static_assert(kTileQueries <= kMaxQueryRows);

  // Runs of at most `longest` tokens that cross no multiple of `boundary`.
  static std::vector<Tokens> cut(const std::vector<Span>& spans, int boundary, int longest) {
    std::vector<Tokens> runs;
    int row = 0;
    for (const Span& span : spans) {
      for (int at = span.position, end = at + span.count; at < end;) {
        int count = std::min({end - at, boundary - at % boundary, longest});
        runs.push_back({row, at, count, span.blocks.data()});
        row += count;
        at += count;
      }
    }
    return runs;
  }

  int heads_, kv_heads_, head_dim_;
  std::vector<Tokens> stores_;
  std::vector<Queries> tasks_, merges_;
  std::vector<float> partials_;
};

}  // namespace tokenmill
