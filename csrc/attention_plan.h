// A step's attention, cut into tasks. Layers of one shape share a plan.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "program.h"

namespace tokenmill {

class AttentionPlan {
 public:
  AttentionPlan(const Attention& op, const std::vector<Span>& spans, int threads)
      : heads_(op.heads),
        kv_heads_(op.kv_heads),
        head_dim_(op.head_dim),
        causal_(op.causal),
        token_floats_(size_t(op.heads / op.kv_heads) * (op.padded_dim + kPanel)),
        stores_(cut(spans, kBlock, kBlock)) {
    int longest = std::max(1, kTileQueries / (heads_ / kv_heads_));
    std::vector<Tokens> tiles = cut(spans, kSegment, longest);
    bool few = int(tiles.size()) * kv_heads_ < threads;

    // Head by head, so that a thread meets the same pages again while its cache holds them.
    for (int head = 0; head < kv_heads_; head++) {
      for (auto first = tiles.begin(), end = first; first != tiles.end(); first = end) {
        end = first + 1;
        while (end != tiles.end() && end - first < longest && shared(*first, *end) > 0) end++;
        // A lone token's segments are tasks of their own, and so are all if threads would idle.
        if (segments(*first) > 1 && (few || first->count == 1)) {
          split({first, end}, head);
        } else {
          tasks_.push_back({*first, head, 0, segments(*first), nullptr, 0});
        }
      }
    }
  }

  bool fits(const Attention& op) const {
    return op.heads == heads_ && op.kv_heads == kv_heads_ && op.head_dim == head_dim_ &&
           op.causal == causal_;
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
  static constexpr int kTileQueries = 30;  // Whole tiles of 2, 5 or 6 rows.
  static_assert(kTileQueries <= kMaxQueryRows);

  // Runs of at most `longest` tokens that cross no multiple of `boundary`.
  static std::vector<Tokens> cut(const std::vector<Span>& spans, int boundary, int longest) {
    std::vector<Tokens> runs;
    int row = 0;
    for (const Span& span : spans) {
      for (int at = span.position, end = at + span.count; at < end;) {
        int count = std::min({end - at, boundary - at % boundary, longest});
        runs.push_back({row, at, count, span.blocks.data(), end});
        row += count;
        at += count;
      }
    }
    return runs;
  }

  int segments(const Tokens& tile) const { return (horizon(tile, 0, causal_) - 1) / kSegment + 1; }

  // How many segments, before their own, two lone tokens read from the same blocks.
  static int shared(const Tokens& a, const Tokens& b) {
    if (a.count > 1 || b.count > 1) return 0;
    const int* end = a.blocks + std::min(a.position, b.position) / kBlock;
    return int(std::mismatch(a.blocks, end, b.blocks).first - a.blocks) * kBlock / kSegment;
  }

  // A task for each segment of these neighbouring tiles. They read a shared segment together.
  void split(std::span<const Tokens> tiles, int head) {
    const Tokens& first = tiles.front();
    int count = tiles.back().row + tiles.back().count - first.row;
    int common = shared(first, first), most = 0;
    for (const Tokens& tile : tiles) {
      common = std::min(common, shared(first, tile));
      most = std::max(most, segments(tile));
    }
    size_t stride = count * token_floats_;
    float* partials = partials_.emplace_back(most * stride).data();
    for (int s = 0; s < common; s++) {
      Tokens all{first.row, first.position, count, first.blocks, first.sequence_end};
      tasks_.push_back({all, head, s, 1, partials + s * stride, 0});
    }
    for (const Tokens& tile : tiles) {
      float* own = partials + (tile.row - first.row) * token_floats_;
      for (int s = common; s < segments(tile); s++) {
        tasks_.push_back({tile, head, s, 1, own + s * stride, 0});
      }
      merges_.push_back({tile, head, 0, segments(tile), own, stride});
    }
  }

  int heads_, kv_heads_, head_dim_;
  bool causal_;
  size_t token_floats_;  // In one token's partials, for one head and segment.
  std::vector<Tokens> stores_;
  std::vector<Queries> tasks_, merges_;
  std::vector<std::vector<float>> partials_;
};

}  // namespace tokenmill
