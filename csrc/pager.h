// Keeps the most used experts of a mapped file in memory, and leaves the rest on disk.
//
// It only advises the system. Any weight can be read at any time, so the output cannot change.
#pragma once

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace tokenmill {

class Pager {
 public:
  using Extent = std::pair<uintptr_t, uintptr_t>;  // Its first address, and its end.

  // A fault may map all that the system has cached of the huge page around it.
  static constexpr uintptr_t kFaultBytes = 2 << 20;

  // The experts are in order. Between mixtures, at most `budget` bytes of them are mapped.
  Pager(const std::vector<Extent>& experts, std::vector<Extent> tables, size_t budget);

  // Starts to read the expert with these weights, unless it is resident or is none of ours.
  void use_expert(const void* weights, int rows);
  // For when the experts in use have run. Each stays if it is used more than one that it displaces.
  void settle();

  // Tables are never resident: their common rows stay in the system's own cache.
  bool has_table(const void* weights) const;
  void use_rows(const void* first, size_t bytes) const;
  void release_rows(const void* first, size_t bytes) const;

 private:
  struct Expert {
    Extent extent;
    uint64_t uses = 0;  // By rows. Older ones count for less.
    bool resident = false;

    size_t bytes() const { return extent.second - extent.first; }
  };

  std::vector<Expert>::iterator first_past(uintptr_t address);
  void admit(Expert& expert);

  std::vector<Expert> experts_;
  std::vector<Extent> tables_;
  std::vector<Expert*> in_use_;  // Since the last `settle`.
  size_t budget_, held_ = 0;
  uint64_t recent_uses_ = 0;
};

}  // namespace tokenmill
