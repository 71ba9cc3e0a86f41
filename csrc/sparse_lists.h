// The non-zeros of a fused block's gradient, listed in the two orders that the sparse kernel reads them in.
#pragma once

#include <algorithm>
#include <cstdint>
#include <vector>

#include "boxes.h"
#include "padded_plane.h"
#include "pool.h"
#include "reduce.h"
#include "runtime.h"
#include "simd.h"
#include "sparse_tasks.h"

FSCONV_TARGET_BEGIN

// The padded plane of one image's input, or of its gradient, with a line of channels in each pixel.
// A "place" is where an output pixel lies in it, in floats from the first.
class LinePlane {
 public:
  LinePlane(const SparseBackward& problem, const Geometry& geometry)
      : stride_(geometry.stride),
        plane_({Range{0, 1}, strided_outputs(problem, geometry, 0), strided_outputs(problem, geometry, 1),
                strided_outputs(problem, geometry, 2)},
               box_of(problem.x.slice(kBatch, {0, 1})), ReceptiveField(geometry, problem.x, false)) {
    for (const Triple& offset : geometry.offsets) {
      tap_shifts_.push_back((plane_.before + plane_.shift(offset)) * kLineChannels);
    }
  }

  Index floats() const {
    // A stride or a pool can leave inputs beyond the last one that is read.
    return (plane_.before + std::max(plane_.length + plane_.after, plane_.last_input + 1)) * kLineChannels;
  }

  Index place(Index d, Index h, Index w) const {
    return plane_.shift({d * stride_[0], h * stride_[1], w * stride_[2]}) * kLineChannels;
  }

  // For each tap, where it reads for the first output, in floats from the start of the plane's memory.
  const Index* tap_shifts() const { return tap_shifts_.data(); }

  // The inputs, without the padding, of the plane at `data`.
  View inputs(float* data, const View& like) const {
    return plane_.view(data + plane_.before * kLineChannels, like, kLineChannels, 1);
  }

 private:
  Triple stride_;
  PaddedPlane plane_;
  std::vector<Index> tap_shifts_;
};

// One non-zero of an output channel.
struct NonZero {
  std::int32_t place;
  float value;
};

// The output channels that one mask covers. Their weights stay in L1 together.
constexpr Index kMaskChannels = 64;

// The non-zeros of one pixel, among the channels of one mask.
struct PixelNonZeros {
  std::uint64_t mask;
  std::int32_t place;
  std::int32_t values;  // where the value of the mask's first channel lies in NonZeroLists::values
};

// The lists of one image.
class NonZeroLists {
 public:
  // For the weight gradient: the non-zeros by slab and then by output channel, and where each such run
  // starts.
  NonZero* by_channel;
  std::vector<Index> channel_starts;

  // For the input gradient: for each mask of channels, the pixels that have a non-zero among them.
  std::vector<std::vector<PixelNonZeros>> by_pixel;
  float* values;  // [pooled pixel][channel]

  // Also adds the image's bias gradient to `bias_sums`.
  void build(const SparseBackward& problem, const LinePlane& plane, Index image, double* bias_sums) {
    const PooledGradient& source = problem.source;
    const Triple& pool = source.pool;
    channels_ = source.grad.size[kChannel];
    pixel_stride_ = round_up(channels_, kLanes);
    cell_shifts_.clear();
    for (Index d = 0; d < pool[0]; ++d) {
      for (Index h = 0; h < pool[1]; ++h) {
        for (Index w = 0; w < pool[2]; ++w) cell_shifts_.push_back(plane.place(d, h, w));
      }
    }

    const Index pixels = source.grad.area();
    values = value_memory_.uninitialized(pixels * pixel_stride_);
    // One more, since list_by_channel writes an entry before it knows whether to keep it.
    by_channel = channel_memory_.uninitialized<NonZero>(problem.weight_out ? pixels * channels_ + 1 : 0);
    channel_starts.assign(1, 0);
    by_pixel.resize(ceil_div(channels_, kMaskChannels));
    for (auto& list : by_pixel) list.clear();

    const BoxPartition slabs(source.grad.slice(kBatch, {0, 1}), kSlabPixels / product(pool));
    Index first_pixel = 0;
    for (Index i = 0; i < slabs.count(); ++i) {
      Box slab = slabs[i];
      slab[0] = {image, image + 1};
      float* const slab_values = values + first_pixel * pixel_stride_;
      locate(source, plane, slab, slab_values);
      add_rows(slab_values, volume(slab), pixel_stride_, bias_sums);
      if (problem.weight_out) list_by_channel(slab_values);
      if (problem.x_out) {
        for (size_t mask = 0; mask < by_pixel.size(); ++mask) list_by_pixel(first_pixel, mask);
      }
      first_pixel += volume(slab);
    }
  }

 private:
  static constexpr Index kSlabPixels = 320;  // whose inputs stay in L1 while every output channel visits them

  // Writes a slab's values, and in `places_` the place of each, or -1 for a zero.
  void locate(const PooledGradient& source, const LinePlane& plane, const Box& slab, float* value) {
    staged_.stage(source, slab);
    window_places_.clear();
    places_ = place_memory_.uninitialized<std::int32_t>(volume(slab) * pixel_stride_);
    std::int32_t* place = places_;
    FSCONV_FOR_EACH_ROW(staged_.grad()) {
      for (Index w = 0; w < slab[3].size(); ++w, value += pixel_stride_, place += pixel_stride_) {
        const PooledPixel pixel = staged_.at(n, d, h, w);
        const std::int32_t window =
            plane.place((slab[1].begin + d) * source.pool[0], (slab[2].begin + h) * source.pool[1],
                        (slab[3].begin + w) * source.pool[2]);
        window_places_.push_back(window);
        for (Index c = 0; c < pixel_stride_; c += kLanes) {
          const Vec passed = pixel.passed_grad(c);
          const Vec best_cell = pixel.cell(c);
          IntVec best_place = IntVec{} - 1;
          Vec this_cell{};
          for (const std::int32_t shift : cell_shifts_) {
            best_place = best_cell == this_cell ? IntVec{} + (window + shift) : best_place;
            this_cell += 1.0f;
          }
          store(value + c, passed);
          *reinterpret_cast<IntVec*>(place + c) = best_place | (passed == 0);  // a true lane is -1
        }
      }
    }
  }

  void list_by_channel(const float* slab_values) {
    const Index stride = pixel_stride_;
    const Index length = window_places_.size() * stride;
    NonZero* next = by_channel + channel_starts.back();
    for (Index c = 0; c < channels_; ++c) {
      const std::int32_t* places = places_ + c;
      const float* channel_values = slab_values + c;
      // Every entry is written and only a non-zero is kept: a branch would be mispredicted half the time.
      for (Index i = 0; i < length; i += stride) {
        const std::int32_t place = places[i];
        *next = {place, channel_values[i]};
        next += place >= 0;
      }
      channel_starts.push_back(next - by_channel);
    }
  }

  // Sets bit i where places[i] is `wanted`, for up to 32 places.
  static FSCONV_INLINE std::uint32_t match(const std::int32_t* places, Index count, std::int32_t wanted) {
    IntVec bit, found{};
    FSCONV_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) bit[lane] = 1 << lane;
    for (Index c = 0; c < count; c += kLanes, bit <<= kLanes) {
      found |= (*reinterpret_cast<const IntVec*>(places + c) == wanted) & bit;
    }
    return or_lanes(found);
  }

  void list_by_pixel(Index first_pixel, size_t mask_index) {
    const Index first_channel = mask_index * kMaskChannels;
    const Index count = std::min(kMaskChannels, pixel_stride_ - first_channel);

    // Find the mask of each cell of each window, and count in starts[k + 1] those with k bits set.
    PixelNonZeros* const found =
        pixel_memory_.uninitialized<PixelNonZeros>(window_places_.size() * cell_shifts_.size());
    PixelNonZeros* found_end = found;
    Index starts[kMaskChannels + 2] = {};
    for (size_t i = 0; i < window_places_.size(); ++i) {
      const std::int32_t* places = places_ + i * pixel_stride_ + first_channel;
      const std::int32_t first_value = (first_pixel + i) * pixel_stride_ + first_channel;
      for (const std::int32_t shift : cell_shifts_) {
        const std::int32_t place = window_places_[i] + shift;
        std::uint64_t mask = match(places, std::min<Index>(count, 32), place);
        if (count > 32) mask |= std::uint64_t{match(places + 32, count - 32, place)} << 32;
        *found_end = {mask, place, first_value};
        starts[__builtin_popcountll(mask) + 1] += mask != 0;
        found_end += mask != 0;
      }
    }

    // A counting sort by the number of bits, so that the CPU predicts where the loop over them ends.
    std::vector<PixelNonZeros>& list = by_pixel[mask_index];
    starts[0] = list.size();
    for (Index bits = 1; bits <= kMaskChannels; ++bits) starts[bits] += starts[bits - 1];
    list.resize(list.size() + (found_end - found));
    for (const PixelNonZeros* pixel = found; pixel != found_end; ++pixel) {
      list[starts[__builtin_popcountll(pixel->mask)]++] = *pixel;
    }
  }

  Index channels_, pixel_stride_;
  std::vector<std::int32_t> cell_shifts_;    // from the place of a pooling window to each of its cells
  std::vector<std::int32_t> window_places_;  // of the slab
  std::int32_t* places_;                     // of the slab: [pooled pixel][channel]
  PooledSlab staged_;
  Scratch value_memory_, channel_memory_, place_memory_, pixel_memory_;
};

FSCONV_TARGET_END
