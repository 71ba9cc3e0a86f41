// How the implicit GEMM and the Winograd kernel get an input that has another layout or dtype than they need.
// The output is cut into chunks, and the inputs of each are staged just before they are used.
#pragma once

#include <algorithm>
#include <optional>
#include <vector>

#include "boxes.h"
#include "copy.h"
#include "dot_bf16.h"
#include "runtime.h"
#include "staging.h"

FSCONV_TARGET_BEGIN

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

// A box of the output with its inputs, and who works on it: either all threads together, or one by itself.
struct Chunk {
  Box outputs;
  View x;      // indexed with the coordinates of the whole input
  Box inputs;  // the part of `x` that may be read
  int threads, first_thread;
  std::optional<Index> part;  // of the chunks, if one thread takes them one after another
  bool is_first;              // of that part, or of all

  // Which splits of a weight gradient it adds to. Each part has its own.
  Range splits(Index count) const { return part ? Range{*part, *part + 1} : Range{0, count}; }

  // As parallel_for, on this chunk's threads.
  template <class Work>
  void run_tasks(Index tasks, Work work) const {
    parallel_for(tasks, threads, [&](Index task, int thread) { work(task, first_thread + thread); });
  }
};

// `InputsOf` gives the box of `x` that a box of `out` reads.
template <class InputsOf>
class Chunks {
 public:
  // The chunks' inputs will have these strides, which count a pair as one float.
  Chunks(const View& x, const View& out, PixelStrides strides, Pairs pairs, InputsOf inputs_of)
      : x_(x), out_(out), strides_(strides), pairs_(pairs), inputs_of_(inputs_of) {}

  // Calls work(chunk) for each. Where small chunks suit, they are divided into at most `parts`, and one
  // thread stages and computes a part: it then waits for no other, and finds the inputs in its own L2.
  // Otherwise all threads share each chunk, which stays in L3.
  //
  // Returns how many splits of a weight gradient the chunks have added to: `parts`, or fewer.
  template <class Work>
  Index for_each(int threads, Index parts, Work work) const {
    if (has_layout(x_, strides_)) {
      work(Chunk{box_of(out_), x_, box_of(x_), threads, 0, {}, true});
    } else if (const std::optional<Division> own = own_chunks(threads, parts)) {
      parts = std::min(parts, own->chunks.count());
      run_in_parts(*own, threads, parts, work);
    } else {
      run_together(divide(kSharedFloatsPerThread * threads / strides_.pixel, 1), threads, work);
    }
    return parts;
  }

 private:
  static constexpr Index kOwnFloats = 1 << 16, kMaxOwnFloats = 1 << 19, kSharedFloatsPerThread = 1 << 19;
  static constexpr Index kMinOwnPixels = 512;  // each chunk reads all the weights
  static constexpr Index kFloatsPerCopyTask = 1 << 17, kMinPixelsPerCopyTask = 256;

  struct Division {
    BoxPartition chunks;
    Index floats;  // the most that one stages
  };

  Index input_pixels() const { return out_.size[kBatch] * x_.area(); }

  // Chunks for single threads, if there are enough of them to give each thread an equal load.
  std::optional<Division> own_chunks(int threads, Index parts) const {
    const Index share = ceil_div(input_pixels(), threads);
    if (parts < threads || share < kMinOwnPixels / 2) return std::nullopt;
    const Index pixels = std::max(kMinOwnPixels, kOwnFloats / strides_.pixel);
    const Division own = divide(std::min(pixels, share), threads);
    const bool is_even = own.chunks.count() % threads == 0 || own.chunks.count() >= 4 * threads;
    if (!is_even || own.floats > kMaxOwnFloats) return std::nullopt;
    return own;
  }

  // Into chunks of about so many input pixels. Neighbouring chunks read some of the same inputs, and many
  // with a tall shape. So chunks grow until at most a quarter of the input is staged twice.
  Division divide(double wanted_inputs, Index multiple) const {
    Index pixels = 1 + wanted_inputs * out_.area() / x_.area();
    for (;; pixels *= 2) {
      const BoxPartition chunks(out_, pixels, multiple);
      Index all_inputs = 0, most_inputs = 0;
      for (Index i = 0; i < chunks.count(); ++i) {
        const Index inputs = volume(inputs_of_(chunks[i]));
        most_inputs = std::max(most_inputs, inputs);
        all_inputs += inputs;
      }
      if (all_inputs <= input_pixels() * 5 / 4) return {chunks, most_inputs * strides_.pixel};
    }
  }

  template <class Work>
  void run_in_parts(const Division& division, int threads, Index parts, Work work) const {
    parallel_for(parts, threads, [&](Index part, int thread) {
      Scratch memory, partners;
      float* const data = allocate(division, memory);
      const Range own = even_part(division.chunks.count(), parts, part);
      for (Index i = own.begin; i < own.end; ++i) {
        const Box inputs = inputs_of_(division.chunks[i]);
        stage_box(data, x_, inputs, strides_, pairs_, partners);
        work(Chunk{division.chunks[i], staged(data, inputs), inputs, 1, thread, part, i == own.begin});
      }
    });
  }

  template <class Work>
  void run_together(const Division& division, int threads, Work work) const {
    Scratch memory;
    std::vector<Scratch> partners(threads);
    float* const data = allocate(division, memory);
    for (Index i = 0; i < division.chunks.count(); ++i) {
      const Box inputs = inputs_of_(division.chunks[i]);
      const View x = staged(data, inputs);
      if (volume(inputs) > 0) {
        const Index floats = std::min(kFloatsPerCopyTask, division.floats / tasks_for(threads, 2));
        const BoxPartition boxes(inputs, std::max(kMinPixelsPerCopyTask, floats / strides_.pixel), threads);
        parallel_for(boxes.count(), threads, [&](Index box, int thread) {
          stage_box(crop(x, boxes[box]).floats(), x_, boxes[box], strides_, pairs_, partners[thread]);
        });
      }
      work(Chunk{division.chunks[i], x, inputs, threads, 0, {}, i == 0});
    }
  }

  float* allocate(const Division& division, Scratch& memory) const {
    const Index channels_per_float = pairs_ == Pairs::channels ? 2 : 1;
    const bool is_padded = strides_.pixel * channels_per_float != x_.size[kGroup] * x_.size[kChannel];
    return is_padded ? memory.zeros(division.floats) : memory.uninitialized(division.floats);
  }

  // The copy at `data`, with its origin moved to that of the whole input.
  View staged(float* data, const Box& box) const {
    View view = channels_last(data, crop(x_, box), strides_);
    view.data = data - view.offset(box[0].begin, box[1].begin, box[2].begin, box[3].begin);
    view.size = x_.size;
    return view;
  }

  const View x_, out_;
  const PixelStrides strides_;
  const Pairs pairs_;
  const InputsOf inputs_of_;
};

FSCONV_TARGET_END
