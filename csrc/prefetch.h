// Fetching the next slab of a tensor while the tiles of the current one run.
#pragma once

#include <algorithm>

#include "problem.h"
#include "runtime.h"
#include "simd.h"

FSCONV_TARGET_BEGIN

// Asks for the cache lines of some feature maps a few at a time, so that they arrive during other work.
class Prefetcher {
 public:
  Prefetcher() = default;  // asks for nothing

  // `calls` is how often `advance` will be called.
  Prefetcher(const View& maps, Index calls) : row_(static_cast<const char*>(maps.data)) {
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
    lines_per_call_ = std::min<Index>(kMaxLinesPerCall, ceil_div(lines, calls));
  }

  FSCONV_INLINE void advance() {
    for (Index i = lines_per_call_; i != 0 && rows_left_ != 0; --i) {
      __builtin_prefetch(row_ + offset_, 0, 2);  // into L2
      offset_ += kCacheLineBytes;
      if (offset_ >= row_bytes_) {
        offset_ = 0;
        row_ += row_stride_;
        --rows_left_;
      }
    }
  }

 private:
  static constexpr Index kMaxLinesPerCall = 64;

  const char* row_ = nullptr;
  Index rows_left_ = 0, row_bytes_ = 0, row_stride_ = 0, lines_per_call_ = 0;
  Index offset_ = 0;
};

FSCONV_TARGET_END
