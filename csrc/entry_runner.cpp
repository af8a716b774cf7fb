#include "entry_runner.h"

#include <algorithm>
#include <bit>
#include <span>

namespace tokenmill {
namespace {

constexpr int kTileQueries = 60;  // Whole tiles of 2, 5 or 6 rows.
constexpr int kTasksAThread = 4;

void* scratch() {
  struct alignas(64) Line {
    char bytes[64];
  };
  thread_local std::vector<Line> lines(kEntryScratchBytes / sizeof(Line));
  return lines.data();
}

// Lists the places of the `budget` highest scores, in order. Of equal ones it takes the first.
void choose(std::span<const float> scores, int budget, float* chosen) {
  auto rank = [](float score) {  // It orders as the scores do, and gives a NaN a place too.
    int bits = std::bit_cast<int>(score);
    return bits < 0 ? bits ^ INT_MAX : bits;
  };
  thread_local std::vector<int> ranks;
  ranks.resize(scores.size());
  std::ranges::transform(scores, ranks.begin(), rank);
  const auto first_chosen = ranks.end() - budget;
  std::nth_element(ranks.begin(), first_chosen, ranks.end());
  const int least = *first_chosen;
  int ties = int(std::count(first_chosen, ranks.end(), least));
  for (size_t i = 0; i < scores.size(); i++) {
    int own = rank(scores[i]);
    if (own > least || (own == least && ties-- > 0)) *chosen++ = float(i);
  }
}

}  // namespace

void EntryRunner::run(Machine machine, const Indexer& op, const std::vector<Span>& spans) {
  const int every = op.entries.every, longest = std::max(1, kTileQueries / op.heads);
  const int64_t first_to_choose = int64_t(op.budget + 1) * every - 1;
  tiles_.clear();
  int row = 0, most = 0;
  for (const Span& span : spans) {
    const int* blocks = span.tables[op.entries.group].data();
    const int end = span.position + span.count;
    for (int at = int(std::clamp<int64_t>(first_to_choose, span.position, end)); at < end;
         at += longest) {
      int count = std::min(longest, end - at), segments = ceil_div((at + count) / every, kSegment);
      tiles_.push_back(
          {row + at - span.position, at, count, {blocks}, 0, op.heads, 0, segments, nullptr, 0});
      most = std::max(most, segments);
    }
    row += span.count;
  }

  // A few tiles at a time, which bounds the memory of their scores.
  const size_t wave = kTasksAThread * machine.pool.threads(), stride = size_t(most) * kSegment;
  float* scores = at_least(results_, std::min(wave, tiles_.size()) * longest * stride);
  for (size_t first = 0; first < tiles_.size(); first += wave) {
    std::span tiles(&tiles_[first], std::min(wave, tiles_.size() - first));
    const int parts = ceil_div(int(wave), int(tiles.size()));
    for (size_t i = 0; i < tiles.size(); i++) {
      tiles[i].results = scores + i * longest * stride, tiles[i].stride = stride;
    }
    machine.pool.run(tiles.size() * parts, [&](int i) {
      EntryTask task = tiles[i / parts];
      task.first_segment = task.segments * (i % parts) / parts;
      task.segments = task.segments * (i % parts + 1) / parts - task.first_segment;
      if (task.segments) machine.kernels.score_entries(op, task, scratch());
    });
    machine.pool.run(tiles.size() * longest, [&](int i) {
      const EntryTask& tile = tiles[i / longest];
      if (int token = i % longest; token < tile.count) {
        choose({tile.results + token * stride, size_t((tile.position + token + 1) / every)},
               op.budget, op.output + size_t(tile.row + token) * op.width);
      }
    });
  }
}

void EntryRunner::run(Machine machine, const EntryAttention& op, const std::vector<Span>& spans) {
  const int group = op.heads / op.kv_heads, longest = std::max(1, kTileQueries / group);
  // Before this position each token reads all entries up to its own, so tokens share a gather.
  int64_t dense_end = op.budget ? int64_t(op.budget + 1) * op.run - 1 : INT_MAX;
  if (op.source_count > 1 || op.sources[0].window) dense_end = 0;
  tiles_.clear();
  for (int head = 0, heads; head < op.heads; head += heads) {
    heads = std::min(kMaxQueryRows, group - head % group);
    int row = 0;
    for (const Span& span : spans) {
      for (int at = span.position, end = at + span.count, count; at < end; at += count) {
        count = int(std::clamp<int64_t>(dense_end - at, 1, std::min(longest, end - at)));
        EntryTask tile{row, at, count, {}, head, heads, 0, 0, nullptr, 0};
        for (int s = 0; s < op.source_count; s++) {
          tile.blocks[s] = span.tables[op.sources[s].group].data();
        }
        tile.segments = ceil_div(Readings(op, tile, count - 1).count, kSegment);
        tiles_.push_back(tile);
        row += count;
      }
    }
  }
  auto attend = [&](const std::vector<EntryTask>& tasks) {
    machine.pool.run(tasks.size(),
                     [&](int i) { machine.kernels.attend_entries(op, tasks[i], scratch()); });
  };
  if (int(tiles_.size()) >= kTasksAThread * machine.pool.threads()) return attend(tiles_);

  // With so few tiles, each segment is a task of its own.
  size_t floats = 0;
  for (EntryTask& tile : tiles_) {
    tile.stride = size_t(tile.count) * tile.heads * (ceil_div(op.value_dim, kPanel) + 1) * kPanel;
    floats += tile.segments * tile.stride;
  }
  tasks_.clear();
  float* free = at_least(results_, floats);
  for (EntryTask& tile : tiles_) {
    tile.results = free;
    for (int s = 0; s < tile.segments; s++, free += tile.stride) {
      EntryTask& task = tasks_.emplace_back(tile);
      task.first_segment = s, task.segments = 1, task.results = free;
    }
  }
  attend(tasks_);
  machine.pool.run(tiles_.size(), [&](int i) { machine.kernels.merge_entries(op, tiles_[i]); });
}

}  // namespace tokenmill
