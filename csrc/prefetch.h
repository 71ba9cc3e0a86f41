// Fetching feature maps into L2 while the tiles work on earlier ones.
#pragma once

#include <algorithm>
#include <initializer_list>

#include "problem.h"
#include "runtime.h"
#include "simd.h"

FSCONV_TARGET_BEGIN

// Walks through memory from inside a micro-kernel, with one request in each K step. A burst of requests
// between two tiles would fill the CPU's queue of misses, and stall it.
struct InlineFetch {
  const char* next;
  Index step;  // in bytes; if it is small, a line is asked for several times

  // It stays on a line that is in the cache. Asking for an address that is not mapped would be slow.
  static InlineFetch idle() { return {"", 0}; }

  FSCONV_INLINE void advance() {
    __builtin_prefetch(next, 0, 2);
    next += step;
  }
};

// The bytes from the first pixel of channels-last maps to beyond the last, if the pixels follow one another.
Index stretch_bytes(const View& maps) { return maps.pixels() * maps.stride[kWidth] * size_of(maps.dtype); }

// The step that takes a fetch through so many bytes somewhat before the K steps end, since some may be dead.
Index fetch_step(Index bytes, Index k_steps) {
  return std::min(kCacheLineBytes, ceil_div(bytes * 3 / 2, std::max<Index>(1, k_steps)));
}

// Asks for maps that lie in many short rows, a few lines between each two tiles.
class RowFetch {
 public:
  RowFetch() = default;  // asks for nothing

  RowFetch(const View& maps, Index tiles) : row_(static_cast<const char*>(maps.data)) {
    // A row is contiguous: the pixels of one channel, or the channels of one pixel.
    const Index item_bytes = size_of(maps.dtype);
    const Index channels = maps.size[kGroup] * maps.size[kChannel];
    if (maps.stride[kWidth] == 1) {
      rows_left_ = channels;
      row_bytes_ = maps.area() * item_bytes;
      row_stride_ = maps.stride[kChannel] * item_bytes;
    } else {
      rows_left_ = maps.pixels();
      row_bytes_ = channels * item_bytes;
      row_stride_ = maps.stride[kWidth] * item_bytes;
    }
    const Index lines = rows_left_ * ceil_div(row_bytes_, kCacheLineBytes);
    lines_per_tile_ = std::min<Index>(kMaxLinesPerTile, ceil_div(lines, tiles));
  }

  FSCONV_INLINE void advance() {
    for (Index i = lines_per_tile_; i != 0 && rows_left_ != 0; --i) {
      __builtin_prefetch(row_ + offset_, 0, 2);
      offset_ += kCacheLineBytes;
      if (offset_ >= row_bytes_) {
        offset_ = 0;
        row_ += row_stride_;
        --rows_left_;
      }
    }
  }

 private:
  static constexpr Index kMaxLinesPerTile = 64;

  const char* row_ = nullptr;
  Index rows_left_ = 0, row_bytes_ = 0, row_stride_ = 0, lines_per_tile_ = 0;
  Index offset_ = 0;
};

// Fetches up to three maps. Those that are one stretch of memory take turns in the tiles' InlineFetch.
class Prefetcher {
 public:
  Prefetcher() = default;  // asks for nothing

  // Absent maps are left out. `k_steps` is the count in all the tiles together.
  Prefetcher(std::initializer_list<View> all_maps, Index tiles, Index k_steps) {
    Index bytes = 0;
    for (const View& maps : all_maps) {
      if (!maps || maps.pixels() == 0) continue;
      if (maps.stride[kWidth] == maps.size[kGroup] * maps.size[kChannel]) {
        const char* const first = static_cast<const char*>(maps.data);
        stretches_[stretch_count_++] = {first, first + stretch_bytes(maps)};
        bytes += stretch_bytes(maps);
      } else {
        row_fetches_[row_fetch_count_++] = RowFetch(maps, tiles);
      }
    }
    step_ = fetch_step(bytes, k_steps);
  }

  // Call it before each tile, and give the result to the micro-kernel.
  FSCONV_INLINE InlineFetch& advance() {
    for (int i = 0; i < row_fetch_count_; ++i) row_fetches_[i].advance();
    if (fetch_.next >= end_) start_next_stretch();
    return fetch_;
  }

 private:
  static constexpr int kMaxMaps = 3;

  struct Stretch {
    const char *begin, *end;
  };

  void start_next_stretch() {
    if (started_ == stretch_count_) {
      fetch_ = InlineFetch::idle();
      end_ = fetch_.next + 1;  // which it never reaches
      return;
    }
    fetch_ = {stretches_[started_].begin, step_};
    end_ = stretches_[started_].end;
    ++started_;
  }

  RowFetch row_fetches_[kMaxMaps];
  Stretch stretches_[kMaxMaps];
  int row_fetch_count_ = 0, stretch_count_ = 0, started_ = 0;
  InlineFetch fetch_ = InlineFetch::idle();
  const char* end_ = fetch_.next;  // of the stretch that is being fetched
  Index step_ = 0;
};

FSCONV_TARGET_END
