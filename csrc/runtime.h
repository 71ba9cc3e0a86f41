// Threads, scratch memory and integer helpers.
#pragma once

#include <algorithm>
#include <functional>
#include <memory>
#include <thread>

#include "problem.h"

namespace fsconv {

constexpr Index kCacheLineBytes = 64;

// These three take a positive b.
inline Index floor_div(Index a, Index b) { return a / b - (a % b < 0); }
inline Index ceil_div(Index a, Index b) { return floor_div(a + b - 1, b); }
inline Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

inline Index product(const Triple& t) { return t[0] * t[1] * t[2]; }

// Cuts [0, total) into `parts` ranges whose sizes differ by at most one, and returns the one at `index`.
inline Range even_part(Index total, Index parts, Index index) {
  const Index size = total / parts;
  const Index longer = total % parts;  // so many of the first parts have one more
  return {index * size + std::min(index, longer), (index + 1) * size + std::min(index + 1, longer)};
}

// Calls work(task, thread) for each task, with thread < threads, and passes on an exception.
void parallel_for(Index tasks, int threads, const std::function<void(Index, int)>& work);

// How many of the available threads are worth waking for so many vector operations.
inline int threads_for(double operations, int available) {
  constexpr double kWakeUpCost = 30000;
  return static_cast<int>(std::clamp(operations / kWakeUpCost, 1.0, static_cast<double>(available)));
}

// Several tasks for each thread even out the load; a single thread needs no more than one.
inline Index tasks_for(int threads, Index per_thread) { return threads == 1 ? 1 : per_thread * threads; }

// A fresh large tensor otherwise takes a page fault every 4 kB, which can cost more than filling it.
void prefer_huge_pages(void* data, Index bytes);

// Memory that is aligned to a cache line and only grows. Each request ends the use of the one before it.
// Large blocks go on to later calls, since fresh memory takes a page fault every 4 kB.
class Scratch {
 public:
  template <class T = float>
  T* uninitialized(Index count) {
    return static_cast<T*>(reserve(count * static_cast<Index>(sizeof(T))));
  }

  float* zeros(Index count) {
    float* data = uninitialized(count);
    std::fill_n(data, count, 0.0f);
    return data;
  }

 private:
  struct Recycle {
    Index bytes;
    std::thread::id user;  // the thread that asked for the memory
    void operator()(char* memory) const;
  };

  void* reserve(Index bytes);

  std::unique_ptr<char[], Recycle> memory_{nullptr, Recycle{0, {}}};
};

}  // namespace fsconv
