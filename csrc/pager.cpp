#include "pager.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace tokenmill {
namespace {

using Extent = Pager::Extent;

constexpr uintptr_t kReadBytes = 512 << 10;  // Linux cuts one advice down to one disk request.
constexpr uint64_t kHalfLife = 64;           // In uses for each expert.
const uintptr_t kPage = sysconf(_SC_PAGESIZE);

Extent outer(Extent extent, uintptr_t unit) {
  return {extent.first / unit * unit, (extent.second + unit - 1) / unit * unit};
}

Extent overlap(Extent a, Extent b) {
  return {std::max(a.first, b.first), std::min(a.second, b.second)};
}

// Spares the pages that it shares with its neighbours. A refusal costs only speed or memory.
void advise(Extent extent, int advice) {
  uintptr_t first = (extent.first + kPage - 1) / kPage * kPage, end = extent.second / kPage * kPage;
  if (first < end) madvise(reinterpret_cast<void*>(first), end - first, advice);
}

void read_ahead(Extent extent) {
  auto [first, end] = outer(extent, kPage);
  for (; first < end; first += kReadBytes) {
    advise({first, std::min(first + kReadBytes, end)}, MADV_WILLNEED);
  }
}

// The pages stay in the system's cache while it has room, but are the first that it takes.
void evict(Extent extent) {
#ifdef MADV_COLD
  advise(extent, MADV_COLD);
#endif
  advise(extent, MADV_DONTNEED);
}

}  // namespace

Pager::Pager(const std::vector<Extent>& experts, std::vector<Extent> tables, size_t budget)
    : tables_(std::move(tables)), budget_(budget) {
  std::vector<Extent> runs = tables_;
  for (Extent extent : experts) {
    experts_.push_back({extent});
    if (runs.empty() || extent.first - runs.back().second >= kPage) runs.push_back(extent);
    runs.back().second = extent.second;
  }
  for (Extent run : runs) {
#ifdef MADV_NOHUGEPAGE
    advise(run, MADV_NOHUGEPAGE);  // This also keeps faults in other weights from reaching in.
#endif
    advise(run, MADV_DONTNEED);
  }
}

std::vector<Pager::Expert>::iterator Pager::first_past(uintptr_t address) {
  return std::partition_point(experts_.begin(), experts_.end(),
                              [&](const Expert& one) { return one.extent.second <= address; });
}

void Pager::use_expert(const void* weights, int rows) {
  auto expert = first_past(uintptr_t(weights));
  if (expert == experts_.end() || uintptr_t(weights) < expert->extent.first) return;
  expert->uses += rows, recent_uses_ += rows;
  if (!in_use_.empty() && in_use_.back() == &*expert) return;
  in_use_.push_back(&*expert);
  if (!expert->resident) read_ahead(expert->extent);
}

void Pager::settle() {
  for (Expert* expert : in_use_) admit(*expert);
  for (Expert* expert : in_use_) {
    if (!expert->resident) evict(expert->extent);
    // A resident one may have faulted too, if the system had taken its pages.
    Extent reach = outer(expert->extent, kFaultBytes);
    for (auto near = first_past(reach.first);
         near != experts_.end() && near->extent.first < reach.second; near++) {
      if (!near->resident && &*near != expert) advise(near->extent, MADV_DONTNEED);
    }
  }
  in_use_.clear();
  if (recent_uses_ >= kHalfLife * experts_.size()) {
    for (Expert& expert : experts_) expert.uses /= 2;
    recent_uses_ = 0;
  }
}

void Pager::admit(Expert& expert) {
  if (expert.resident) return;
  while (held_ + expert.bytes() > budget_) {
    Expert* least = &expert;
    for (Expert& one : experts_) {
      if (one.resident && one.uses < least->uses) least = &one;
    }
    if (least == &expert) return;
    least->resident = false, held_ -= least->bytes();
    evict(least->extent);
  }
  expert.resident = true, held_ += expert.bytes();
}

bool Pager::has_table(const void* weights) const {
  return std::ranges::find(tables_, uintptr_t(weights), &Extent::first) != tables_.end();
}

void Pager::use_rows(const void* first, size_t bytes) const {
  read_ahead({uintptr_t(first), uintptr_t(first) + bytes});
}

void Pager::release_rows(const void* first, size_t bytes) const {
  Extent reach = outer({uintptr_t(first), uintptr_t(first) + bytes}, kFaultBytes);
  for (Extent table : tables_) advise(overlap(reach, table), MADV_DONTNEED);
}

}  // namespace tokenmill
