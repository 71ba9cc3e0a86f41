// Staging: a tensor that does not have the layout or the dtype that a kernel needs goes through a float32
// copy in scratch memory, a cache-sized part at a time.
#pragma once

#include "boxes.h"
#include "copy.h"
#include "runtime.h"
#include "simd.h"

FSCONV_TARGET_BEGIN

// The strides of a channels-last layout.
struct PixelStrides {
  Index group, channel, pixel;
};

// Floats at `data`, with the sizes of `like`, one pixel after another.
View channels_last(float* data, const View& like, PixelStrides strides) {
  const Index height = strides.pixel * like.size[kWidth];
  const Index depth = height * like.size[kHeight];
  const Index batch = depth * like.size[kDepth];
  return {data, Dtype::f32, like.size, {batch, strides.group, strides.channel, depth, height, strides.pixel}};
}

// Floats at `data`, with the sizes of `like`, in the order of its axes.
View contiguous(float* data, const View& like) {
  View view{data, Dtype::f32, like.size, {}};
  Index stride = 1;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    view.stride[axis] = stride;
    stride *= like.size[axis];
  }
  return view;
}

// Channels-last, with the channels of each group padded to whole vectors.
PixelStrides vector_padded(const View& maps) {
  const Index group = round_up(maps.size[kChannel], kLanes);
  return {group, 1, group * maps.size[kGroup]};
}

// Whether code that expects these strides within a pixel can work on `maps` where it lies.
bool has_layout(const View& maps, PixelStrides strides) {
  const bool needs_no_padding = strides.pixel == maps.size[kGroup] * maps.size[kChannel];
  const bool groups_fit = maps.size[kGroup] == 1 || maps.stride[kGroup] == strides.group;
  const bool channels_fit = maps.size[kChannel] == 1 || maps.stride[kChannel] == strides.channel;
  return maps.dtype == Dtype::f32 && needs_no_padding && groups_fit && channels_fit;
}

// `maps` in the vector-padded layout: itself if it has that, and otherwise a copy in `scratch`.
View stage_input(const View& maps, Scratch& scratch) {
  const PixelStrides strides = vector_padded(maps);
  if (has_layout(maps, strides)) return maps;
  const Index count = maps.pixels() * strides.pixel;
  const bool is_padded = maps.size[kChannel] % kLanes != 0;
  const View staged =
      channels_last(is_padded ? scratch.zeros(count) : scratch.uninitialized(count), maps, strides);
  copy(staged, maps);
  return staged;
}

// Where to compute `maps` in the vector-padded layout. Call write_back when that is done.
View stage_output(const View& maps, Scratch& scratch) {
  const PixelStrides strides = vector_padded(maps);
  if (has_layout(maps, strides)) return maps;
  return channels_last(scratch.uninitialized(maps.pixels() * strides.pixel), maps, strides);
}

void write_back(const View& maps, const View& staged) {
  if (maps.data != staged.data) copy(maps, staged);
}

// Fills `count` floats with a bias, and with zeros beyond its end or if it is absent.
void pack_bias(float* packed, Index count, const View& bias) {
  std::fill_n(packed, count, 0.0f);
  if (bias) copy(contiguous(packed, bias), bias);
}

FSCONV_TARGET_END
