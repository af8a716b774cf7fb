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
      : op_(op),
        token_floats_(size_t(op.heads / op.kv_heads) * (op.padded_dim + kPanel)),
        stores_(cut(spans, kBlock, kBlock, false)) {
    if (!op.query.first) return;
    int longest = std::max(1, kTileQueries / (op.heads / op.kv_heads));
    std::vector<Tokens> tiles = cut(spans, kSegment, longest, op.both_ways);
    bool few = int(tiles.size()) * op.kv_heads < threads;

    // Head by head, so that a thread meets the same pages again while its cache holds them.
    for (int head = 0; head < op.kv_heads; head++) {
      for (auto first = tiles.begin(), end = first; first != tiles.end(); first = end) {
        end = first + 1;
        while (end != tiles.end() && end - first < longest && shared(*first, *end) > 0) end++;
        // A lone token's segments are tasks of their own, and so are all if threads would idle.
        if (segments(*first) > 1 && (few || first->count == 1)) {
          split({first, end}, head);
        } else {
          tasks_.push_back({*first, head, first_segment(*first), segments(*first), nullptr, 0});
        }
      }
    }
  }

  bool fits(const Attention& op) const {
    return op.heads == op_.heads && op.kv_heads == op_.kv_heads && op.head_dim == op_.head_dim &&
           op.causal == op_.causal && op.window == op_.window && op.chunked == op_.chunked &&
           op.group == op_.group && op.both_ways == op_.both_ways && !op.bias == !op_.bias &&
           !op.query.first == !op_.query.first;
  }

  void run(Machine machine, const Attention& op) const {
    const Kernels& kernels = machine.kernels;
    int stores = op.key.first ? int(stores_.size()) : 0, last = int(tasks_.size()) - 1;
    machine.pool.run(stores * op.kv_heads,
                     [&](int i) { kernels.store(op, stores_[i % stores], i / stores); });
    machine.pool.run(tasks_.size(),
                     [&](int i) { kernels.attend(op, tasks_[i], tasks_[std::min(i + 1, last)]); });
    machine.pool.run(merges_.size(), [&](int i) { kernels.merge(op, merges_[i]); });
  }

 private:
  static constexpr int kTileQueries = 30;  // Whole tiles of 2, 5 or 6 rows.
  static_assert(kTileQueries * kMaxHeadDim <= kMaxQueryFloats);

  // Runs of at most `longest` tokens that cross no multiple of `boundary`, nor with `both_ways` a
  // change of mask.
  std::vector<Tokens> cut(const std::vector<Span>& spans, int boundary, int longest,
                          bool both_ways) const {
    std::vector<Tokens> runs;
    int row = 0;
    for (const Span& span : spans) {
      const int* table = span.tables[op_.group].data();
      for (int at = span.position, end = at + span.count; at < end;) {
        int count = std::min({end - at, boundary - at % boundary, longest});
        int open_end = op_.cross ? span.source_length : op_.causal ? 0 : end;
        for (auto [start, stop] : span.both_ways) {
          if (!both_ways || stop <= at) continue;
          count = std::min(count, (start <= at ? stop : start) - at);
          if (start <= at) open_end = stop;
          require(open_end <= end || !op_.key.first,
                  "a step ends within a run that attends both ways");
          break;
        }
        runs.push_back({row, at, count, table, open_end});
        row += count;
        at += count;
      }
    }
    return runs;
  }

  int first_segment(const Tokens& tile) const { return oldest(tile, 0, op_) / kSegment; }

  int segments(const Tokens& tile) const {
    return (horizon(tile, tile.count - 1, op_) - 1) / kSegment + 1 - first_segment(tile);
  }

  // How many segments, before their own, two lone tokens read from the same blocks.
  int shared(const Tokens& a, const Tokens& b) const {
    if (a.count > 1 || b.count > 1 || op_.window || op_.bias) return 0;
    int seen = op_.cross ? std::min(a.open_end, b.open_end) : std::min(a.position, b.position);
    const int* end = a.blocks + seen / kBlock;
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
      Tokens all{first.row, first.position, count, first.blocks, first.open_end};
      tasks_.push_back({all, head, s, 1, partials + s * stride, 0});
    }
    for (const Tokens& tile : tiles) {
      float* own = partials + (tile.row - first.row) * token_floats_;
      for (int s = common; s < segments(tile); s++) {
        tasks_.push_back({tile, head, first_segment(tile) + s, 1, own + s * stride, 0});
      }
      merges_.push_back({tile, head, 0, segments(tile), own, stride});
    }
  }

  Attention op_;
  size_t token_floats_;  // In one token's partials, for one head and segment.
  std::vector<Tokens> stores_;
  std::vector<Queries> tasks_, merges_;
  std::vector<std::vector<float>> partials_;
};

}  // namespace tokenmill
