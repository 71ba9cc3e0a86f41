// The sparse kernel: a fused block's backward pass over the non-zeros of its gradient alone.
//
// After ReLU and a max-pool, most of that gradient is zero. A non-zero at (pixel, output channel) scales one
// line of input channels for each tap. For the weight gradient those lines come from the input, and for the
// input gradient from the weights. Either way, the sums of several taps stay in registers while the non-zeros
// stream by.
//
// The loop nest, with what each loop keeps close and where:
//
//   in parallel, for each split and range of lines                                    run_task
//     for each image of the split          L2: the lists of its non-zeros             NonZeroLists
//       for each line                      L2: its padded plane
//         for each slab of pixels          L1: that part of the plane                 add_weight_grad
//           for each tile of taps
//             for each output channel      registers: taps x line sums                SparseTile
//               for each of its non-zeros
//         for each mask of channels        L1: their weights                          compute_input_grad
//           for each tile of taps
//             for each pixel               registers: taps x line sums                SparseTile
//               for each of its non-zeros
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "copy.h"
#include "kernels.h"
#include "reduce.h"
#include "runtime.h"
#include "sparse_lists.h"
#include "sparse_tasks.h"
#include "sparse_tiles.h"

FSCONV_TARGET_BEGIN

class SparseGrad {
 public:
  SparseGrad(const SparseBackward& problem, const Geometry& geometry, const KernelChoice& choice, int threads)
      : problem_(problem),
        tasks_(problem, threads),
        plane_(problem, geometry),
        tiles_(ceil_div(tasks_.taps, choice.rows)),
        channel_stride_(tasks_.taps * kLineChannels) {}

  // Returns false on a NaN or an infinity. The unfused layers spread those through the gradient's zeros too,
  // and only the dense kernels do the same.
  bool run() {
    const Index all_weights = tasks_.lines * tasks_.line_weights;
    Scratch weight_memory, sum_memory;
    weights_ = weight_memory.uninitialized(problem_.x_out ? all_weights : 0);
    sums_ = sum_memory.uninitialized(problem_.weight_out ? tasks_.splits * all_weights : 0);
    if (problem_.x_out)
      parallel_for(tasks_.lines, tasks_.threads, [&](Index line, int) { pack_weights(line); });

    // Every task sums the bias gradient of its images, and that of the first task of each split is used.
    const Index bias_stride = round_up(tasks_.out_channels, kLanes);
    std::vector<double> bias_sums(tasks_.count() * bias_stride);
    parallel_for(tasks_.count(), tasks_.threads, [&](Index task, int) {
      const Range lines = even_part(tasks_.lines, tasks_.line_parts, task % tasks_.line_parts);
      run_task(task / tasks_.line_parts, lines, &bias_sums[task * bias_stride]);
    });
    reduce_splits(bias_sums.data(), tasks_.out_channels, tasks_.splits, tasks_.line_parts * bias_stride);
    if (!is_finite_ || !all_finite(bias_sums.data(), tasks_.out_channels)) return false;
    if (!problem_.weight_out) return true;

    parallel_for(tasks_.lines, tasks_.threads, [&](Index line, int) {
      reduce_splits(sums(0, line), tasks_.line_weights, tasks_.splits, all_weights);
      const View weights = problem_.weight_out.slice(kIn, channels_of(line));
      copy(weights, line_view(sums(0, line), weights));
    });
    store_sums(problem_.bias_out, bias_sums.data());
    return true;
  }

 private:
  float* packed_weights(Index line) const { return weights_ + line * tasks_.line_weights; }
  float* sums(Index split, Index line) const {
    return sums_ + (split * tasks_.lines + line) * tasks_.line_weights;
  }

  Range channels_of(Index line) const {
    return {line * kLineChannels, std::min(problem_.weight.size[kIn], (line + 1) * kLineChannels)};
  }

  // The weights of one line at `data`, as [output channel][tap][input channel].
  View line_view(float* data, const View& like) const {
    return {data, Dtype::f32, like.size, {0, 0, channel_stride_, 1, 0, kLineChannels}};
  }

  void pack_weights(Index line) {
    float* packed = packed_weights(line);
    const View weights = problem_.weight.slice(kIn, channels_of(line));
    if (weights.size[kIn] < kLineChannels) std::fill_n(packed, tasks_.line_weights, 0.0f);
    copy(line_view(packed, weights), weights);
    if (!all_finite(packed, tasks_.line_weights)) is_finite_ = false;
  }

  void run_task(Index split, Range lines, double* bias_sums) {
    const Range images = even_part(problem_.x.size[kBatch], tasks_.splits, split);
    NonZeroLists lists;
    Scratch x_memory, x_grad_memory;
    float* const x_plane = x_memory.zeros(problem_.weight_out ? plane_.floats() : 0);
    for (Index image = images.begin; image < images.end && is_finite_; ++image) {
      lists.build(problem_, plane_, image, bias_sums);
      for (Index line = lines.begin; line < lines.end; ++line) {
        auto own_part = [&](const View& maps) {
          return maps.slice(kBatch, {image, image + 1}).slice(kChannel, channels_of(line));
        };
        if (problem_.weight_out) {
          if (image == images.begin) std::fill_n(sums(split, line), tasks_.line_weights, 0.0f);
          const View x = own_part(problem_.x);
          copy(plane_.inputs(x_plane, x), x);
          if (!all_finite(x_plane, plane_.floats())) is_finite_ = false;
          add_weight_grad(lists, x_plane, sums(split, line));
        }
        if (problem_.x_out) {
          float* const x_grad_plane = x_grad_memory.zeros(plane_.floats());
          compute_input_grad(lists, packed_weights(line), x_grad_plane);
          const View x_grad = own_part(problem_.x_out);
          copy(x_grad, plane_.inputs(x_grad_plane, x_grad));
        }
      }
    }
  }

  void add_weight_grad(const NonZeroLists& lists, float* x_plane, float* line_sums) const {
    const Index channels = tasks_.out_channels;
    const Index slabs = (lists.channel_starts.size() - 1) / channels;
    for (Index slab = 0; slab < slabs; ++slab) {
      for (Index tile = 0; tile < tiles_; ++tile) {
        const Range taps = even_part(tasks_.taps, tiles_, tile);
        const auto micro_kernel = sparse_micro_kernels(taps.size()).weight_grad;
        micro_kernel(lists.by_channel, &lists.channel_starts[slab * channels], channels, x_plane,
                     plane_.tap_shifts() + taps.begin, line_sums + taps.begin * kLineChannels,
                     channel_stride_);
      }
    }
  }

  void compute_input_grad(const NonZeroLists& lists, float* line_weights, float* x_grad_plane) const {
    for (size_t mask = 0; mask < lists.by_pixel.size(); ++mask) {
      float* const weights = line_weights + mask * kMaskChannels * channel_stride_;
      for (Index tile = 0; tile < tiles_; ++tile) {
        const Range taps = even_part(tasks_.taps, tiles_, tile);
        const auto micro_kernel = sparse_micro_kernels(taps.size()).input_grad;
        micro_kernel(lists.by_pixel[mask], lists.values, weights + taps.begin * kLineChannels,
                     channel_stride_, x_grad_plane, plane_.tap_shifts() + taps.begin);
      }
    }
  }

  const SparseBackward& problem_;
  const SparseTasks tasks_;
  const LinePlane plane_;
  const Index tiles_;           // into which the taps are divided
  const Index channel_stride_;  // from one output channel to the next, in packed weights and in their sums
  float* weights_;              // [line][line_weights]
  float* sums_;                 // [split][line][line_weights]
  std::atomic<bool> is_finite_{true};
};

FSCONV_TARGET_END
