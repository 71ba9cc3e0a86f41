#include "runtime.h"

#include <atomic>
#include <exception>

#ifdef __linux__
#include <sys/mman.h>
#endif

#ifdef __APPLE__
#include <dispatch/dispatch.h>
#else
// What GCC turns `#pragma omp parallel` into. It is called by name because Clang turns that pragma into
// calls of LLVM's runtime, which would start a second pool of threads beside that of torch's libgomp, and
// one that torch.set_num_threads does not size. LLVM's and Intel's runtimes have this function too.
extern "C" void GOMP_parallel(void (*body)(void*), void* argument, unsigned threads, unsigned flags);
#endif

namespace fsconv {
namespace {

// Runs `body` once on each thread of the process's pool.
template <class Body>
void run_on_pool([[maybe_unused]] int threads, Body& body) {
#ifdef __APPLE__
  // A second copy of libomp beside torch's would crash the process.
  dispatch_apply_f(threads, DISPATCH_APPLY_AUTO, &body,
                   [](void* argument, size_t) { (*static_cast<Body*>(argument))(); });
#else
  // Zero asks for the whole team, whose size torch has set. Asked for a smaller one, libgomp would end the
  // spare threads, and have to start them again for torch's next operator.
  GOMP_parallel([](void* argument) { (*static_cast<Body*>(argument))(); }, &body, 0, 0);
#endif
}

std::uintptr_t align_down(std::uintptr_t address, std::uintptr_t unit) { return address / unit * unit; }
std::uintptr_t align_up(std::uintptr_t address, std::uintptr_t unit) {
  return align_down(address + unit - 1, unit);
}

}  // namespace

void parallel_for(Index tasks, int threads, const std::function<void(Index, int)>& work) {
  if (threads == 1 || tasks <= 1) {
    for (Index task = 0; task < tasks; ++task) work(task, 0);
    return;
  }
  std::atomic<Index> next_task{0};
  std::atomic<int> next_thread{0};
  std::atomic<bool> failed{false};
  std::exception_ptr failure;
  auto take_tasks = [&] {
    const int thread = next_thread++;
    if (thread >= threads) return;
    try {
      for (Index task = next_task++; task < tasks && !failed; task = next_task++) work(task, thread);
    } catch (...) {
      if (!failed.exchange(true)) failure = std::current_exception();
    }
  };
  run_on_pool(threads, take_tasks);
  if (failure) std::rethrow_exception(failure);
}

void prefer_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  constexpr std::uintptr_t kHugePageBytes = 2 << 20;
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const auto begin = align_up(address, kHugePageBytes);
  const auto end = align_down(address + bytes, kHugePageBytes);
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

void* Scratch::reserve(Index bytes) {
  if (bytes > capacity_) {
    memory_.reset();  // first, so that the old and the new memory are never held together
    memory_.reset(new char[bytes + kCacheLineBytes]);
    capacity_ = bytes;
    prefer_huge_pages(memory_.get(), bytes);
  }
  const auto address = reinterpret_cast<std::uintptr_t>(memory_.get());
  return memory_.get() + (align_up(address, kCacheLineBytes) - address);
}

}  // namespace fsconv
