#include "runtime.h"

#include <atomic>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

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

struct Block {
  char* memory;
  Index bytes;  // that can be used once it is aligned
  std::thread::id user;
};

// Scratch memory that earlier calls have finished with. Nobody waits for the lock, since after a fork it
// might never open: a thread that finds it taken uses the heap.
class SpareBlocks {
 public:
  SpareBlocks() { blocks_.reserve(kMaxBytes / kMinBlockBytes + 1); }

  Block take(Index bytes) {
    const std::thread::id thread = std::this_thread::get_id();
    if (is_kept(bytes)) {
      const std::unique_lock lock(mutex_, std::try_to_lock);
      // A block that another thread has used may still lie in the cache of its core, which is slow to take
      // over.
      auto fits = [&](const Block& block) {
        return block.user == thread && bytes <= block.bytes && block.bytes <= 2 * bytes;
      };
      if (lock) {
        const auto newest = std::find_if(blocks_.rbegin(), blocks_.rend(), fits);
        if (newest != blocks_.rend()) return remove(newest.base() - 1);
      }
    }
    const Block block{new char[bytes + kCacheLineBytes], bytes, thread};
    prefer_huge_pages(block.memory, bytes);
    return block;
  }

  void give(Block block) {
    if (is_kept(block.bytes)) {
      const std::unique_lock lock(mutex_, std::try_to_lock);
      if (lock) {
        blocks_.push_back(block);
        bytes_ += block.bytes;
        while (bytes_ > kMaxBytes) delete[] remove(blocks_.begin()).memory;
        return;
      }
    }
    delete[] block.memory;
  }

 private:
  static constexpr Index kMinBlockBytes = 64 << 10, kMaxBytes = 64 << 20;

  static bool is_kept(Index bytes) { return kMinBlockBytes <= bytes && bytes <= kMaxBytes * 3 / 4; }

  Block remove(std::vector<Block>::iterator place) {
    const Block block = *place;
    blocks_.erase(place);
    bytes_ -= block.bytes;
    return block;
  }

  std::mutex mutex_;
  std::vector<Block> blocks_;  // the oldest first
  Index bytes_ = 0;
};

SpareBlocks& spare_blocks() {
  static SpareBlocks* const blocks = new SpareBlocks;  // never freed: a Scratch may outlive static objects
  return *blocks;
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

void Scratch::Recycle::operator()(char* memory) const { spare_blocks().give({memory, bytes, user}); }

void* Scratch::reserve(Index bytes) {
  if (!memory_ || bytes > memory_.get_deleter().bytes) {
    memory_.reset();  // first, so that the old and the new memory are never held together
    const Block block = spare_blocks().take(bytes);
    memory_ = {block.memory, Recycle{block.bytes, block.user}};
  }
  const auto address = reinterpret_cast<std::uintptr_t>(memory_.get());
  return memory_.get() + (align_up(address, kCacheLineBytes) - address);
}

}  // namespace fsconv
