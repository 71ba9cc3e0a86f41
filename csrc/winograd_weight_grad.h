// The weight and bias gradients by minimal filtering: the transpose of winograd_forward.h, with split-K.
//
// A term's gradient is the sum, over patches, of its transformed input times the gradient at its point. That
// in turn is the signed sum of the gradients of the outputs that the point adds to.
//
//   for each chunk of the output's gradient    L2 or L3: its inputs, if staged       Chunks
//     for each split,                                                                run_task
//     each group and each range of terms
//       for each slab of the split
//         transform its gradient               L2 or L3: a plane for each point      transform_grad
//         for each block of input channels                                           add_slab
//           transform the slab's inputs        L2 or L3: their planes                InputPlanes
//           for each point and panel           L1: the gradient at the point         add_point
//             for each term and tile           registers: rows x columns sums        GemmWeightGradTile
//   in parallel: add up the splits, and transform the terms' gradients into the taps'  finish
//
// Threads divide the chunks, or the work within each (see chunks.h).
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <vector>

#include "boxes.h"
#include "chunks.h"
#include "gemm_layout.h"
#include "gemm_tiles.h"
#include "prefetch.h"
#include "reduce.h"
#include "runtime.h"
#include "staging.h"
#include "winograd_cover.h"
#include "winograd_planes.h"
#include "winograd_transforms.h"

FSCONV_TARGET_BEGIN

class WinogradWeightGrad {
 public:
  WinogradWeightGrad(const WeightGradient& problem, const Geometry& geometry, const KernelChoice& choice,
                     int threads)
      : problem_(problem),
        field_(geometry, problem.x, false),
        cover_(*choice.cover),
        layout_(with_terms_as_taps(problem.weight_out, cover_), {Kernel::gemm, choice.rows, choice.columns}),
        tile_rows_(choice.rows),
        grid_(cover_, problem.x, problem.grad),
        x_strides_(vector_padded(problem.x)),
        patches_(grid_.units().pixels() * grid_.patches_in_unit()),
        sum_length_(problem.grad.pixels() < kFewGradientPixels ? kShortestSumLength : max_sum_length(cover_)),
        threads_(threads_for(layout_.vector_operations(patches_ + kPackingCostInPixels), threads)),
        zeros_(zero_memory_.zeros(std::max(kBlockChannels, layout_.width))),
        scratch_(threads_) {
    for (const WinogradTerm& term : cover_.terms) live_.push_back(grid_.live(term));
    // Each split has its own partial sums, which takes many patches to make up for. Dividing the terms
    // instead makes each thread read the whole input.
    constexpr Index kMinSplitPatches = 512;
    const Index threads_in_group = ceil_div(threads_, layout_.matrices);
    splits_ = std::clamp<Index>(patches_ / kMinSplitPatches, 1, threads_in_group);
    while (threads_in_group % splits_ != 0) --splits_;
    term_parts_ = std::min(layout_.taps, threads_in_group / splits_);
    sums_ = sum_memory_.uninitialized(splits_ * split_stride());
    bias_sums_.resize(splits_ * layout_.panels() * layout_.width);
  }

  // Returns false if a result is not finite. The transforms spread a NaN to other taps than those that read
  // it, and can overflow, so a GEMM then has to do the work.
  bool run() {
    auto inputs_of = [&](const Box& chunk) { return field_.inputs_of(grid_.outputs_of(chunk)); };
    const Chunks chunks(problem_.x, grid_.units(), x_strides_, Pairs::none, inputs_of);
    splits_ = chunks.for_each(threads_, splits_, [&](const Chunk& chunk) {
      const Index splits = chunk.splits(splits_).size();
      const BoxPartition slabs(chunk.outputs, kSlabPatches / grid_.patches_in_unit(), splits);
      chunk.run_tasks(splits * layout_.matrices * term_parts_,
                      [&](Index index, int thread) { run_task(index, chunk, slabs, scratch_[thread]); });
    });
    return finish();
  }

 private:
  static constexpr Index kSlabPatches = 128;  // with fewer, the tiles spend their time on loading their sums
  static constexpr Index kBlockChannels = 192;  // whole vectors, and whole tiles of 3, 4, 6 or 8 rows

  struct ThreadScratch {
    Scratch grad, grad_planes, input_planes, addresses, tap_pixels;
  };

  // Where a task keeps the gradient at its points: as [panel][point][patch][width].
  struct GradPlanes {
    StencilSet stencils;
    std::vector<Index> point_offset;  // within a panel's planes
    Index panel_stride = 0;
    float* data = nullptr;
  };

  struct Task {
    Index split, group;
    Range terms;
    PaddedMaps x;
    InputPlanes inputs;
    GradPlanes grads;
    Prefetcher prefetcher;

    bool sums_bias() const { return terms.begin == 0; }
    View own_group(const View& maps) const { return maps.slice(kGroup, {group, group + 1}); }
  };

  Index split_stride() const { return layout_.panels() * layout_.panel_size(); }
  float* sums(Index split, Index panel) const {
    return sums_ + split * split_stride() + panel * layout_.panel_size();
  }
  double* bias_sums(Index split, Index panel) {
    return &bias_sums_[(split * layout_.panels() + panel) * layout_.width];
  }

  // One point adds to every output with a plus, so the sum of its gradient is that of the bias. Its digits in
  // base 4 are all 1.
  size_t bias_point() const { return (cover_.points.size() - 1) / 3; }

  void run_task(Index index, const Chunk& chunk, const BoxPartition& slabs, ThreadScratch& scratch) {
    const View& x = chunk.x;
    const Range splits = chunk.splits(splits_);
    const Range terms = even_part(layout_.taps, term_parts_, index % term_parts_);
    const Index group = index / term_parts_ % layout_.matrices;
    const Index split = splits.begin + index / term_parts_ / layout_.matrices;
    const Box largest_slab = grid_.patches_of(slabs[0]);
    const PaddedMaps group_x{x.floats() + group * x_strides_.group, x.stride, chunk.inputs, 0, zeros_};
    const Index patch_stride = std::min(kBlockChannels, x_strides_.group);
    Task task{split, group, terms, group_x, InputPlanes(cover_, terms, largest_slab, patch_stride), {}, {}};
    lay_out_grads(task, volume(largest_slab), scratch.grad_planes);
    if (chunk.is_first) clear_sums(task);

    const Index tiles = terms.size() * layout_.n_blocks * ceil_div(layout_.k_steps, tile_rows_);
    const Range own_slabs = even_part(slabs.count(), splits.size(), split - splits.begin);
    for (Index i = own_slabs.begin; i < own_slabs.end; ++i) {
      const Box next = grid_.outputs_of(slabs[std::min(i + 1, slabs.count() - 1)]);
      const View next_grad = task.own_group(crop(problem_.grad, next));
      const View next_x = task.own_group(crop(x, field_.new_inputs(next)));
      task.prefetcher = Prefetcher({next_grad, next_x}, tiles, tiles * volume(grid_.patches_of(slabs[i])));
      transform_grad(task, slabs[i], scratch);
      add_slab(task, grid_.patches_of(slabs[i]), scratch);
    }
  }

  void lay_out_grads(Task& task, Index patches, Scratch& memory) const {
    GradPlanes& grads = task.grads;
    for (size_t index = 0; index < cover_.points.size(); ++index) {
      const Point& point = cover_.points[index];
      grads.point_offset.push_back(grads.panel_stride);
      const bool is_needed =
          overlap(point.terms, task.terms).size() > 0 || (index == bias_point() && task.sums_bias());
      if (!is_needed) continue;
      grads.stencils.add(point.outputs, grads.panel_stride);
      grads.panel_stride +=
          patches * layout_.width + kLanes;  // the extra vector spreads planes over cache sets
    }
    grads.data = memory.uninitialized(layout_.n_blocks * grads.panel_stride);
  }

  void clear_sums(const Task& task) {
    for (Index n_block = 0; n_block < layout_.n_blocks; ++n_block) {
      float* const panel = sums(task.split, task.group * layout_.n_blocks + n_block);
      std::fill(panel + task.terms.begin * layout_.panel_tap_stride,
                panel + task.terms.end * layout_.panel_tap_stride, 0.0f);
    }
  }

  // Fills the task's planes of the gradient, and adds the slab's part of the bias gradient.
  void transform_grad(const Task& task, const Box& slab, ThreadScratch& scratch) {
    const Box outputs = grid_.outputs_of(slab);
    const Box patches = grid_.patches_of(slab);
    const View grad = stage_input(task.own_group(crop(problem_.grad, outputs)), scratch.grad);
    const Index corner = grad.offset(outputs[0].begin, outputs[1].begin, outputs[2].begin, outputs[3].begin);
    PaddedMaps maps{grad.floats() - corner, grad.stride, outputs, 0, zeros_};

    const Index width = layout_.width;
    std::array<PatchAxis, 3> axes = cover_.axes;
    for (PatchAxis& axis : axes) axis.in_stride = 1;  // these stencils read the gradient, not the input
    View planes = patch_array(patches, width);
    for (Index n_block = 0; n_block < layout_.n_blocks; ++n_block, maps.origin += width) {
      planes.data = task.grads.data + n_block * task.grads.panel_stride;
      maps.channels = layout_.columns_of(n_block) * kLanes;
      float* const bias_plane = planes.floats() + task.grads.point_offset[bias_point()];
      if (task.sums_bias() && maps.channels < width) std::fill_n(bias_plane, volume(patches) * width, 0.0f);
      task.grads.stencils.apply(maps, axes, patches, planes, scratch.addresses);
      const Index panel = task.group * layout_.n_blocks + n_block;
      if (task.sums_bias()) add_rows(bias_plane, volume(patches), width, bias_sums(task.split, panel));
    }
  }

  void add_slab(Task& task, const Box& patches, ThreadScratch& scratch) const {
    const View grad_plane = patch_array(patches, layout_.width);
    TapPixels* const pixels = scratch.tap_pixels.uninitialized<TapPixels>(layout_.taps);
    for (Index t = task.terms.begin; t < task.terms.end; ++t) {
      pixels[t] = live_patches(t, patches, task.inputs, grad_plane);
    }

    float* const inputs = scratch.input_planes.uninitialized(task.inputs.floats());
    for (Index first = 0; first < layout_.k_steps; first += kBlockChannels) {
      const Range channels{first, std::min(first + kBlockChannels, layout_.k_steps)};
      PaddedMaps x = task.x;
      x.origin += first;
      x.channels = round_up(channels.size(), kLanes);
      task.inputs.fill(inputs, x, patches, scratch.addresses);
      for (size_t point = 0; point < cover_.points.size(); ++point)
        add_point(task, point, channels, inputs, pixels);
    }
  }

  // `inputs` has the planes of these input channels, and `pixels` the live patches of each term.
  void add_point(Task& task, size_t point, Range channels, const float* inputs,
                 const TapPixels* pixels) const {
    const Range terms = overlap(task.terms, cover_.points[point].terms);
    const Index width = layout_.width;
    const Index tiles = ceil_div(channels.size(), tile_rows_);
    for (Index n_block = 0; n_block < layout_.n_blocks; ++n_block) {
      const auto* micro_kernels =
          MicroKernelTable<GemmWeightGradTile, Kernel::winograd>::with_columns(layout_.columns_of(n_block));
      const float* const grad =
          task.grads.data + n_block * task.grads.panel_stride + task.grads.point_offset[point];
      float* const panel = sums(task.split, task.group * layout_.n_blocks + n_block);
      for (Index t = terms.begin; t < terms.end; ++t) {
        if (pixels[t].empty()) continue;
        float* const out = panel + t * layout_.panel_tap_stride + channels.begin * width;
        for (Index tile = 0; tile < tiles; ++tile) {
          const Range steps = even_part(channels.size(), tiles, tile);
          micro_kernels[steps.size() - 1](pixels[t], inputs + steps.begin, 1, grad, out + steps.begin * width,
                                          width, task.prefetcher.advance());
        }
      }
    }
  }

  TapPixels live_patches(Index term, const Box& slab, const InputPlanes& planes,
                         const View& point_grad) const {
    TapPixels pixels{planes.shift(term), 0, {}, sum_length_};
    for (int i = 0; i < 4; ++i) {
      const Range live = overlap(slab[i], live_[term][i]);
      if (live.size() == 0) return {};
      const TapPixels::Loop loop{live.size(), planes.layout().stride[kBoxAxes[i]],
                                 point_grad.stride[kBoxAxes[i]]};
      pixels.x_offset += (live.begin - slab[i].begin) * loop.x_stride;
      pixels.grad_offset += (live.begin - slab[i].begin) * loop.grad_stride;
      pixels.loops[3 - i] = loop;
    }
    pixels.merge_loops();
    return pixels;
  }

  bool finish() {
    const Index panels = layout_.panels();
    const Index parts = ceil_div(layout_.k_steps, kStepsPerTransform);
    std::atomic<bool> is_finite{true};
    parallel_for(
        panels * parts, threads_for(splits_ * split_stride() / 4.0, threads_), [&](Index task, int thread) {
          const Range steps = even_part(layout_.k_steps, parts, task % parts);
          const View weights = layout_.covered(problem_.weight_out, task / parts).slice(kIn, steps);
          const float* const terms = sums(0, task / parts) + steps.begin * layout_.width;
          Scratch& scratch = scratch_[thread].input_planes;
          if (!transform_weight_gradient(cover_, terms, layout_, splits_, split_stride(), weights, scratch)) {
            is_finite = false;
          }
        });

    reduce_splits(bias_sums_.data(), panels * layout_.width, splits_, panels * layout_.width);
    for (Index panel = 0; panel < panels; ++panel) {
      store_sums(layout_.covered(problem_.bias_out, panel), bias_sums(0, panel));
    }
    return is_finite && all_finite(bias_sums_.data(), panels * layout_.width);
  }

  const WeightGradient& problem_;
  const ReceptiveField field_;
  const WinogradCover& cover_;
  const GemmLayout layout_;
  const int tile_rows_;
  const PatchGrid grid_;
  const PixelStrides x_strides_;
  const Index patches_, sum_length_;
  const int threads_;
  Scratch zero_memory_;
  const float* const zeros_;
  std::vector<ThreadScratch> scratch_;
  std::vector<Box> live_;  // the patches at which each term is
  Index splits_, term_parts_;
  Scratch sum_memory_;
  float* sums_;                    // [split][panel][term][K step][width]
  std::vector<double> bias_sums_;  // [split][panel][width]
};

FSCONV_TARGET_END
