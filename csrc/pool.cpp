#include "pool.h"

#include <chrono>

namespace tokenmill {
namespace {

using Clock = std::chrono::steady_clock;

constexpr auto kRelaxed = std::memory_order_relaxed;

// Long enough to span Python's work between two steps, since waking a thread costs more.
constexpr auto kSpin = std::chrono::microseconds(500);
// After this long the caller looks for tasks that were left, by threads that are asleep.
constexpr auto kPatience = std::chrono::microseconds(20);
constexpr size_t kLine = 64, kMostAhead = 256 << 10;  // Half of a small second-level cache.

struct Tasks {
  uint32_t first, end;
};

// The owner takes a quarter of its run at a time, since each claim waits for its earlier stores.
// Another thread takes the last task.
Tasks claim(std::atomic<uint64_t>& run, bool is_owner) {
  for (uint64_t range = run.load(kRelaxed);;) {
    uint32_t first = uint32_t(range), end = range >> 32, count = (end - first + 3) / 4;
    if (first >= end) return {};
    uint64_t rest = is_owner ? range + count : range - (uint64_t{1} << 32);
    if (run.compare_exchange_weak(range, rest, std::memory_order_acquire)) {
      return is_owner ? Tasks{first, first + count} : Tasks{end - 1, end};
    }
  }
}

}  // namespace

// Spins for one thread, and keeps its path to memory busy meanwhile.
class Pool::Waiter {
 public:
  Waiter(const Pool& pool, int thread) : pool_(pool), thread_(thread) {}

  // Returns whether `ready` came true in time. Yields now and then: the server shares these cores.
  template <class Ready>
  bool spin(Clock::duration limit, Ready ready) {
    for (auto start = Clock::now(); Clock::now() - start < limit; std::this_thread::yield()) {
      for (int i = 0; i < 256; i++) {
        if (ready()) return true;
        if (prefetch()) continue;
#if defined(__x86_64__)
        __builtin_ia32_pause();
#elif defined(__aarch64__)
        asm volatile("yield");
#endif
      }
    }
    return false;
  }

 private:
  // Returns whether there was anything left to fetch.
  bool prefetch() {
    uintptr_t first = pool_.next_first_.load(kRelaxed);
    if (first != first_) first_ = first, done_ = 0;
    size_t bytes = pool_.next_task_bytes_.load(kRelaxed), tasks = pool_.next_tasks_.load(kRelaxed);
    size_t streams = pool_.next_streams_.load(kRelaxed), threads = pool_.threads();
    if (done_ * streams >= kMostAhead || done_ * threads >= tasks * bytes) return false;
    uintptr_t own = first + tasks * thread_ / threads * bytes;
    for (size_t end = done_ + 4 * kLine; done_ < end; done_ += kLine) {
      for (size_t i = 0; i < streams; i++) {
        __builtin_prefetch(reinterpret_cast<const void*>(own + i * tasks * bytes + done_), 0, 2);
      }
    }
    return true;
  }

  const Pool& pool_;
  int thread_;
  uintptr_t first_ = 0;
  size_t done_ = 0;  // Of each stream.
};

Pool::Pool(int threads) : runs_(threads) {
  try {
    for (int t = 1; t < threads; t++) workers_.emplace_back([this, t] { serve(t); });
  } catch (...) {
    stop();
    throw;
  }
}

Pool::~Pool() { stop(); }

void Pool::stop() {
  stopping_ = true;
  jobs_++;
  jobs_.notify_all();
  for (auto& worker : workers_) worker.join();
}

void Pool::dispatch(size_t count, const void* task, Call call) {
  if (count == 0) return;
  std::lock_guard lock(one_job_);
  task_ = task;
  call_ = call;
  unfinished_.store(count, std::memory_order_relaxed);
  for (uint64_t t = 0, n = runs_.size(); t < n; t++) {
    runs_[t].range.store(count * t / n | count * (t + 1) / n << 32, std::memory_order_release);
  }
  jobs_++;
  jobs_.notify_all();
  Waiter waiter(*this, 0);
  auto finished = [&] { return unfinished_.load(std::memory_order_acquire) == 0; };
  for (work(0, false); !waiter.spin(kPatience, finished);) work(0, true);
}

void Pool::expect(const Reads& reads) {
  next_task_bytes_.store(reads.task_bytes, kRelaxed);
  next_tasks_.store(reads.tasks, kRelaxed);
  next_streams_.store(reads.streams, kRelaxed);
  next_first_.store(reinterpret_cast<uintptr_t>(reads.first), kRelaxed);
}

// It steals from the threads 1, 2, 4 and so on further along, or from all.
void Pool::work(int thread, bool scan_all) {
  size_t done = 0;
  for (int i = 0; i < threads(); i = scan_all || i == 0 ? i + 1 : 2 * i) {
    auto& run = runs_[(thread + i) % threads()].range;
    // A claimed task keeps its job open, so `call_` and `task_` are that job's.
    for (Tasks tasks; tasks = claim(run, i == 0), tasks.end; done += tasks.end - tasks.first) {
      for (uint32_t task = tasks.first; task < tasks.end; task++) call_(task_, task);
    }
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  StandardFloats standard;
  Waiter waiter(*this, thread);
  for (uint32_t seen = 0; !stopping_;) {
    work(thread, false);
    if (!waiter.spin(kSpin, [&] { return jobs_.load(kRelaxed) != seen; })) jobs_.wait(seen);
    seen = jobs_;
  }
}

}  // namespace tokenmill
