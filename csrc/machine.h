// What the runner's parts share.
#pragma once

#include <stdexcept>
#include <vector>

#include "kernels.h"
#include "pool.h"

namespace tokenmill {

// The kernels and the threads that run them.
struct Machine {
  const Kernels& kernels;
  Pool& pool;
};

inline void require(bool holds, const char* what) {
  if (!holds) throw std::invalid_argument(what);
}

inline int ceil_div(int a, int b) { return (a + b - 1) / b; }

// Scratch space that only grows.
template <class T>
T* at_least(std::vector<T>& buffer, size_t size) {
  if (buffer.size() < size) buffer.resize(size);
  return buffer.data();
}

}  // namespace tokenmill
