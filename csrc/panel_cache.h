// Packed weights: for one call, or kept from call to call for a weight that never changes.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <memory>
#include <vector>

#include "problem.h"
#include "runtime.h"

namespace fsconv {

// All the panels of one weight.
struct Panels {
  using Key = std::array<Index, 6>;  // every number on which their layout depends

  Key key;
  Scratch memory;
  float* data;
};

// What has been worked out from one constant weight. Any number of threads may use it at once: where two do
// the same work, the result of one of them is kept.
class PanelCache {
 public:
  enum class Zeros { unknown, few, many };
  std::atomic<Zeros> zeros{Zeros::unknown};

  std::shared_ptr<const Panels> find(const Panels::Key& key) const {
    const std::shared_ptr<const Layouts> layouts = std::atomic_load(&layouts_);
    for (const std::shared_ptr<const Panels>& panels : *layouts) {
      if (panels->key == key) return panels;
    }
    return nullptr;
  }

  void add(std::shared_ptr<const Panels> panels) {
    Layouts layouts = *std::atomic_load(&layouts_);
    if (layouts.size() == kMaxLayouts) layouts.erase(layouts.begin());
    layouts.push_back(std::move(panels));
    std::atomic_store(&layouts_, std::make_shared<const Layouts>(std::move(layouts)));
  }

  size_t size() const { return std::atomic_load(&layouts_)->size(); }

 private:
  static constexpr size_t kMaxLayouts = 3;  // inputs of different sizes may run different kernels
  using Layouts = std::vector<std::shared_ptr<const Panels>>;  // the oldest first

  std::shared_ptr<const Layouts> layouts_ = std::make_shared<const Layouts>();
};

// Panels of so many floats, which `pack` fills unless the cache has them. The cache may be null.
inline std::shared_ptr<const Panels> find_or_pack(PanelCache* cache, const Panels::Key& key, Index floats,
                                                  const std::function<void(float*)>& pack) {
  if (cache) {
    if (auto found = cache->find(key)) return found;
  }
  const auto panels = std::make_shared<Panels>();
  panels->key = key;
  panels->data = panels->memory.uninitialized(floats);
  pack(panels->data);
  if (cache) cache->add(panels);
  return panels;
}

}  // namespace fsconv
