// Threads, scratch memory and integer helpers.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <exception>
#include <functional>
#include <memory>
#include <new>

#include "problem.h"

namespace fsconv {

inline Index floor_div(Index a, Index b) { return a / b - (a % b < 0); }
inline Index ceil_div(Index a, Index b) { return floor_div(a + b - 1, b); }
inline Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
inline Index product(const Triple& t) { return t[0] * t[1] * t[2]; }

// Part `part` of `parts` nearly equal parts of [0, total).
inline Range share(Index total, Index parts, Index part) {
  const Index each = total / parts, extra = total % parts;
  return {part * each + std::min(part, extra), (part + 1) * each + std::min(part + 1, extra)};
}

// Calls work(task, worker) for each task, with worker < threads, and passes on an exception.
void parallel_for(Index tasks, int threads, const std::function<void(Index, int)>& work);

// Waking a thread costs about as much as this many vector operations.
inline int threads_for(double operations, int threads) {
  return static_cast<int>(std::clamp(operations / 30000, 1.0, static_cast<double>(threads)));
}

// A fresh large tensor otherwise takes a page fault every 4 kB, which can cost more than filling it.
void prefer_huge_pages(void* data, Index bytes);

// Uninitialised memory, aligned to a cache line, that only grows.
class Scratch {
 public:
  template <class T = float>
  T* get(Index count) {
    return static_cast<T*>(reserve(count * static_cast<Index>(sizeof(T))));
  }
  float* zeros(Index count) { return std::fill_n(get(count), count, 0.0f) - count; }

 private:
  void* reserve(Index bytes);

  std::unique_ptr<char[]> memory_;
  Index capacity_ = -1;
};

}  // namespace fsconv
