// Boxes of pixels: how one is cut into smaller ones, and which inputs a box of outputs reads.
#pragma once

#include <algorithm>
#include <array>

#include "problem.h"
#include "runtime.h"

// Loops n, d and h over the batch, the depth and the height of some feature maps.
#define FSCONV_FOR_EACH_ROW(maps)                   \
  for (Index n = 0; n < (maps).size[kBatch]; ++n)   \
    for (Index d = 0; d < (maps).size[kDepth]; ++d) \
      for (Index h = 0; h < (maps).size[kHeight]; ++h)

namespace fsconv {

// Ranges of (batch, depth, height, width). So spatial axis i is box[i + 1].
using Box = std::array<Range, 4>;
constexpr int kBoxAxes[4] = {kBatch, kDepth, kHeight, kWidth};

inline bool contains(Range range, Index index) { return (range.begin <= index) & (index < range.end); }

// What two ranges have in common. Its size is zero if that is nothing.
inline Range overlap(Range a, Range b) {
  const Index begin = std::max(a.begin, b.begin);
  return {begin, std::max(begin, std::min(a.end, b.end))};
}

inline Index volume(const Box& box) { return box[0].size() * box[1].size() * box[2].size() * box[3].size(); }

inline Box box_of(const View& maps) {
  return {{{0, maps.size[kBatch]}, {0, maps.size[kDepth]}, {0, maps.size[kHeight]}, {0, maps.size[kWidth]}}};
}

inline View crop(View view, const Box& box) {
  for (int i = 0; i < 4; ++i) view = view.slice(kBoxAxes[i], box[i]);
  return view;
}

// The pixels that the pooling windows of a box of pooled pixels cover.
inline Box before_pooling(Box box, const Triple& pool) {
  for (int i = 0; i < 3; ++i) box[i + 1] = {box[i + 1].begin * pool[i], box[i + 1].end * pool[i]};
  return box;
}

// Cuts a box into nearly equal ones of about `pixels` pixels or fewer, cutting the outer axes first.
class BoxPartition {
 public:
  // Where the sizes allow, the count is a multiple of `multiple`, so that threads get equal work.
  BoxPartition(const Box& box, Index pixels, Index multiple = 1) : box_(box) {
    Index room = std::max<Index>(pixels, 1);  // the largest extent that a part may have along this axis
    bool inner_axis_is_cut = false;
    for (int i = 3; i >= 0; --i) {
      parts_[i] = ceil_div(box[i].size(), room);
      if (!inner_axis_is_cut && parts_[i] > 1) {
        inner_axis_is_cut = true;
        Index outer_parts = 1;
        for (int j = 0; j < i; ++j) outer_parts *= box[j].size();
        if (outer_parts % multiple != 0) parts_[i] = std::min(box[i].size(), round_up(parts_[i], multiple));
      }
      room = std::max<Index>(room / box[i].size(), 1);
    }
  }
  BoxPartition(const View& maps, Index pixels, Index multiple = 1)
      : BoxPartition(box_of(maps), pixels, multiple) {}
  // Into so many parts along each axis.
  BoxPartition(const Box& box, const std::array<Index, 4>& parts) : box_(box), parts_(parts) {}

  Index count() const { return parts_[0] * parts_[1] * parts_[2] * parts_[3]; }

  Box operator[](Index index) const {
    Box result;
    for (int i = 3; i >= 0; --i) {
      const Range part = even_part(box_[i].size(), parts_[i], index % parts_[i]);
      result[i] = {box_[i].begin + part.begin, box_[i].begin + part.end};
      index /= parts_[i];
    }
    return result;
  }

  Box middle() const { return (*this)[count() / 2]; }

 private:
  Box box_;
  std::array<Index, 4> parts_;
};

// The extent of the taps, and from that the box of inputs that a box of outputs reads.
class ReceptiveField {
 public:
  ReceptiveField(const Geometry& geometry, const View& x, bool transposed)
      : furthest_(input_offset(geometry.offsets[0], transposed)),
        min_offset_(geometry.offsets[0]),
        max_offset_(geometry.offsets[0]),
        stride_(geometry.stride),
        input_size_(x.spatial_size()),
        transposed_(transposed) {
    for (const Triple& offset : geometry.offsets) {
      furthest_ = std::max(furthest_, input_offset(offset, transposed));
      for (int i = 0; i < 3; ++i) {
        min_offset_[i] = std::min(min_offset_[i], offset[i]);
        max_offset_[i] = std::max(max_offset_[i], offset[i]);
      }
    }
  }

  // How far the offsets go below zero along a spatial axis, and how far above.
  Index back(int axis) const { return std::max<Index>(-min_offset_[axis], 0); }
  Index ahead(int axis) const { return std::max<Index>(max_offset_[axis], 0); }

  Box inputs_of(const Box& outputs) const {
    Box inputs = outputs;
    for (int i = 0; i < 3; ++i) {
      const Index first = outputs[i + 1].begin;
      const Index last = outputs[i + 1].end - 1;
      Range read;
      if (transposed_) {
        read.begin = ceil_div(first - max_offset_[i], stride_[i]);
        read.end = floor_div(last - min_offset_[i], stride_[i]) + 1;
      } else {
        read.begin = first * stride_[i] + min_offset_[i];
        read.end = last * stride_[i] + max_offset_[i] + 1;
      }
      inputs[i + 1] = {std::clamp<Index>(read.begin, 0, input_size_[i]),
                       std::clamp<Index>(read.end, 0, input_size_[i])};
    }
    return inputs;
  }

  // About those inputs of a slab that the slabs before it have not read: the ones of its furthest tap.
  Box new_inputs(const Box& slab) const {
    Box inputs = slab;
    for (int i = 0; i < 3; ++i) {
      auto in_inputs = [&](Index outputs) {
        return transposed_ ? outputs / stride_[i] : outputs * stride_[i];
      };
      const Index length = std::min(input_size_[i], in_inputs(slab[i + 1].size()));
      const Index first = transposed_ ? in_inputs(slab[i + 1].begin + furthest_[i])
                                      : in_inputs(slab[i + 1].begin) + furthest_[i];
      const Index begin = std::clamp<Index>(first, 0, input_size_[i] - length);
      inputs[i + 1] = {begin, begin + length};
    }
    return inputs;
  }

 private:
  Triple furthest_;  // the last tap in row-major order
  Triple min_offset_, max_offset_, stride_, input_size_;
  bool transposed_;
};

}  // namespace fsconv
