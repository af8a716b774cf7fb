#include "pool.h"

#include <chrono>

namespace tokenmill {
namespace {

using Clock = std::chrono::steady_clock;

// Long enough to span Python's work between two steps, since waking a thread costs more.
constexpr auto kSpin = std::chrono::microseconds(500);

// Returns whether `ready` came true in time. Yields now and then: the server shares these cores.
template <class Ready>
bool spin(Ready ready) {
  for (auto start = Clock::now(); Clock::now() - start < kSpin; std::this_thread::yield()) {
    for (int i = 0; i < 256; i++) {
      if (ready()) return true;
#if defined(__x86_64__)
      __builtin_ia32_pause();
#elif defined(__aarch64__)
      asm volatile("yield");
#endif
    }
  }
  return false;
}

// Takes the first or the last task of a run. Returns -1 if it is empty.
int claim(std::atomic<uint64_t>& run, bool first) {
  uint64_t range = run.load(std::memory_order_relaxed);
  while (uint32_t(range) < range >> 32) {
    uint64_t rest = first ? range + 1 : range - (uint64_t{1} << 32);
    if (run.compare_exchange_weak(range, rest, std::memory_order_acquire)) {
      return int(first ? uint32_t(range) : rest >> 32);
    }
  }
  return -1;
}

}  // namespace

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
  work(0);
  while (!spin([&] { return unfinished_.load(std::memory_order_acquire) == 0; })) {
  }
}

void Pool::work(int thread) {
  size_t done = 0;
  for (int i = 0; i < threads(); i++) {
    auto& run = runs_[(thread + i) % threads()].range;
    // A claimed task keeps its job open, so `call_` and `task_` are that job's.
    for (int task; (task = claim(run, i == 0)) >= 0; done++) call_(task_, task);
  }
  if (done) unfinished_.fetch_sub(done, std::memory_order_release);
}

void Pool::serve(int thread) {
  StandardFloats standard;
  for (uint32_t seen = 0; !stopping_;) {
    work(thread);
    if (!spin([&] { return jobs_.load(std::memory_order_relaxed) != seen; })) jobs_.wait(seen);
    seen = jobs_;
  }
}

}  // namespace tokenmill
