// Linux's calls for NUMA. backends/native/numa.py decides what goes where.
#pragma once

#include <cerrno>
#include <system_error>
#include <vector>

#include "pool.h"

#if defined(__linux__)
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sys/syscall.h>
#include <unistd.h>

namespace tokenmill {

// A refusal costs only speed.
inline void pin(Pool& pool, int thread, const std::vector<int>& cpus) {
  cpu_set_t set;
  CPU_ZERO(&set);
  for (int cpu : cpus) CPU_SET(cpu, &set);
  pthread_setaffinity_np(pool.handle(thread), sizeof set, &set);
}

// Pages that another process maps too stay where they are.
inline void move_pages(size_t count, const uintptr_t* pages, const int* nodes) {
  std::vector<int> statuses(count);
  if (syscall(SYS_move_pages, 0, count, pages, nodes, statuses.data(), MPOL_MF_MOVE) < 0) {
    throw std::system_error(errno, std::generic_category());
  }
}

}  // namespace tokenmill
#endif
