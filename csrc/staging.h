// Staging: a tensor that does not have the layout or the dtype that a kernel needs goes through a float32
// copy in scratch memory, a cache-sized part at a time.
#pragma once

#include <algorithm>
#include <vector>

#include "boxes.h"
#include "copy.h"
#include "dot_bf16.h"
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

// What the two bfloat16 values are that share the room of one float in a staged copy.
enum class Pairs {
  none,      // the copy is float32
  channels,  // two neighbouring channels
  images,    // the same item of two images: one from the first half of the batch, and its partner
};

// With an odd batch, the last of these has no partner.
View first_images(const View& maps) { return maps.slice(kBatch, {0, ceil_div(maps.size[kBatch], 2)}); }

// The partners of a box of the first images.
View partners_of(const View& maps, Box box) {
  const Index half = ceil_div(maps.size[kBatch], 2);
  box[0] = overlap({box[0].begin + half, box[0].end + half}, {0, maps.size[kBatch]});
  return crop(maps, box);
}

// Copies a box of `x` to `data`, where its pixels follow one another.
void stage_box(float* data, const View& x, const Box& box, PixelStrides strides, Pairs pairs,
               Scratch& scratch) {
  const View source = crop(x, box);
  View target = channels_last(data, source, strides);
  if (pairs == Pairs::channels) {
    target = channels_last(data, source, {2 * strides.group, 1, 2 * strides.pixel});
    target.dtype = Dtype::bf16;
  }
  copy(target, source);
  if (pairs == Pairs::images) {
    const View partners = partners_of(x, box);
    const Index floats = partners.pixels() * strides.pixel;
    const View staged = channels_last(scratch.uninitialized(floats), partners, strides);
    copy(staged, partners);
    add_partners(data, staged.floats(), floats);
  }
}

// Cuts `out` into chunks and calls work(chunk, x) for each, where x has these strides. inputs_of(chunk) is
// the box of x that a chunk reads, and only that much is staged, so that it stays in the shared cache.
// The strides count a pair as one float.
template <class InputsOf, class Work>
void for_each_chunk(const View& x, const View& out, PixelStrides strides, Pairs pairs, int threads,
                    InputsOf inputs_of, Work work) {
  constexpr double kFloatsPerThread = 1 << 19;
  constexpr Index kFloatsPerCopyTask = 1 << 15, kMinPixelsPerCopyTask = 256;
  if (has_layout(x, strides)) return work(box_of(out), x);

  // Neighbouring chunks read some of the same inputs, and many with a tall shape. So chunks grow until at
  // most a quarter of the input is staged twice.
  const Index input_pixels = out.size[kBatch] * x.area();
  Index chunk_pixels = 1 + kFloatsPerThread * threads / strides.pixel * out.area() / x.area();
  Index most_inputs;
  while (true) {
    const BoxPartition chunks(out, chunk_pixels);
    Index all_inputs = 0;
    most_inputs = 0;
    for (Index i = 0; i < chunks.count(); ++i) {
      const Index inputs = volume(inputs_of(chunks[i]));
      most_inputs = std::max(most_inputs, inputs);
      all_inputs += inputs;
    }
    if (all_inputs <= input_pixels * 5 / 4) break;
    chunk_pixels *= 2;
  }

  Scratch scratch;
  std::vector<Scratch> thread_scratch(threads);
  const Index channels_per_float = pairs == Pairs::channels ? 2 : 1;
  const bool is_padded = strides.pixel * channels_per_float != x.size[kGroup] * x.size[kChannel];
  const Index floats = most_inputs * strides.pixel;
  float* const data = is_padded ? scratch.zeros(floats) : scratch.uninitialized(floats);

  const BoxPartition chunks(out, chunk_pixels);
  for (Index chunk = 0; chunk < chunks.count(); ++chunk) {
    const Box box = inputs_of(chunks[chunk]);
    // Move the origin, so that the copy is indexed with the coordinates of the whole input.
    View staged = channels_last(data, crop(x, box), strides);
    staged.data = data - staged.offset(box[0].begin, box[1].begin, box[2].begin, box[3].begin);
    staged.size = x.size;
    if (volume(box) > 0) {
      const Index task_pixels = std::max(kMinPixelsPerCopyTask, kFloatsPerCopyTask / strides.pixel);
      const BoxPartition parts(box, task_pixels, threads);
      parallel_for(parts.count(), threads, [&](Index i, int thread) {
        stage_box(crop(staged, parts[i]).floats(), x, parts[i], strides, pairs, thread_scratch[thread]);
      });
    }
    work(chunks[chunk], staged);
  }
}

FSCONV_TARGET_END
