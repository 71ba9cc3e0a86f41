#include "runtime.h"

#ifdef __APPLE__
#include <dispatch/dispatch.h>
#endif
#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fsconv {

void parallel_for(Index tasks, int threads, const std::function<void(Index, int)>& work) {
  if (threads == 1 || tasks <= 1) {
    for (Index task = 0; task < tasks; ++task) work(task, 0);
    return;
  }
  std::atomic<Index> next{0};
  std::atomic<int> workers{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  auto drain = [&] {
    const int worker = workers++;
    if (worker >= threads) return;
    try {
      for (Index task; !failed && (task = next++) < tasks;) work(task, worker);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
#ifdef __APPLE__
  // A second copy of libomp beside torch's would crash the process.
  dispatch_apply_f(threads, DISPATCH_APPLY_AUTO, &drain,
                   [](void* body, size_t) { (*static_cast<decltype(drain)*>(body))(); });
#else
  // The whole team, whose size torch has set: asked for a smaller one, libgomp ends the spare threads.
#pragma omp parallel
  drain();
#endif
  if (failure) std::rethrow_exception(failure);
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePage = 2 << 20;
  const auto start = reinterpret_cast<std::uintptr_t>(data);
  const auto first = (start + kHugePage - 1) & -kHugePage, last = (start + bytes) & -kHugePage;
  if (first < last) madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

void* Scratch::reserve(Index bytes) {
  constexpr std::uintptr_t kLine = 64;
  if (bytes > capacity_) {
    memory_.reset();
    memory_.reset(new char[bytes + kLine]);
    capacity_ = bytes;
    prefer_huge_pages(memory_.get(), bytes);
  }
  return memory_.get() + (-reinterpret_cast<std::uintptr_t>(memory_.get()) & (kLine - 1));
}

}  // namespace fsconv
