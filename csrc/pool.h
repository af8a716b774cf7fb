// The thread pool.
#pragma once

#include <atomic>
#include <cfenv>
#include <cstdint>
#include <mutex>
#include <thread>
#include <vector>

namespace tokenmill {

// While it lives, its thread rounds to nearest and keeps subnormals, whatever a library has set.
class StandardFloats {
 public:
  StandardFloats() { std::fegetenv(&before_), std::fesetenv(FE_DFL_ENV); }
  ~StandardFloats() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

// What a coming job reads: `streams` arrays one after another, each with a piece for every task.
struct Reads {
  const void* first = nullptr;
  size_t task_bytes = 0;
  int tasks = 0, streams = 0;
};

// Each thread starts on its own run of a job's tasks, so that it reads memory in order and can
// prefetch its next task, and then steals from the far end of a few others' runs. A job ends when
// its tasks do: a thread that the system has put aside delays nothing unless it holds a task.
class Pool {
 public:
  explicit Pool(int threads);
  ~Pool();

  int threads() const { return int(runs_.size()); }

  // Of any thread but 0, which is the caller.
  std::thread::native_handle_type handle(int thread) {
    return workers_.at(thread - 1).native_handle();
  }

  // Calls `task(0)` to `task(count - 1)` and waits for them. The caller works too.
  // Tasks must not throw.
  template <class Task>
  void run(size_t count, const Task& task) {
    if (count == 1) return task(0);
    dispatch(count, &task, [](const void* f, int i) { (*static_cast<const Task*>(f))(i); });
  }

  // Until that job starts, a thread that waits prefetches the start of its share.
  void expect(const Reads& reads);

 private:
  using Call = void (*)(const void*, int);
  struct alignas(64) Run {
    std::atomic<uint64_t> range{0};  // The first task in the low half, the end in the high.
  };

  class Waiter;

  void dispatch(size_t count, const void* task, Call call);
  void work(int thread, bool scan_all);
  void serve(int thread);
  void stop();

  std::vector<Run> runs_;
  std::vector<std::thread> workers_;
  std::mutex one_job_;
  const void* task_ = nullptr;
  Call call_ = nullptr;
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<uint32_t> jobs_{0};
  alignas(64) std::atomic<size_t> unfinished_{0};
  // Of the expected reads. A mix of two jobs' values is harmless, since a prefetch cannot fail.
  alignas(64) std::atomic<uintptr_t> next_first_{0};
  std::atomic<size_t> next_task_bytes_{0};
  std::atomic<int> next_tasks_{0}, next_streams_{0};
};

}  // namespace tokenmill
