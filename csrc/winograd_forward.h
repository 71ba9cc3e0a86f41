// The forward pass and the input gradient by minimal filtering. winograd_cover.h explains the method.
//
// Each point is an implicit GEMM whose pixels are patches and whose taps are terms, with the same tile.
//
//   transform the weights, and pack them into panels                                 pack_weights
//   for each chunk of the output            L2 or L3: its inputs, if staged          Chunks
//     for each slab of it,                                                           run_chunk
//     each group and each range of panels
//       transform the slab's inputs         L2 or L3: the planes                     InputPlanes
//       for each panel                      L2: its sums at every point              run_slab
//         for each point and K block        L1 or L2: the block's weights            multiply
//           for each tile of patches        registers: rows x columns sums           WinogradTile
//         transform the sums into outputs, pool them, and write them back            finish_panel
//
// Threads divide the chunks, or the work within each (see chunks.h).
#pragma once

#include <algorithm>
#include <cmath>
#include <memory>
#include <vector>

#include "boxes.h"
#include "chunks.h"
#include "copy.h"
#include "gemm_forward.h"
#include "gemm_layout.h"
#include "gemm_tiles.h"
#include "panel_cache.h"
#include "pool.h"
#include "prefetch.h"
#include "runtime.h"
#include "staging.h"
#include "winograd_cover.h"
#include "winograd_planes.h"
#include "winograd_tiles.h"
#include "winograd_transforms.h"

FSCONV_TARGET_BEGIN

class WinogradForward {
 public:
  WinogradForward(const Convolution& problem, const Geometry& geometry, const KernelChoice& choice,
                  int threads)
      : problem_(problem),
        geometry_(geometry),
        cover_(*choice.cover),
        gemm_{Kernel::gemm, choice.rows, choice.columns},
        weight_(problem.out_by_in()),
        layout_(with_terms_as_taps(weight_, cover_), gemm_),
        grid_(cover_, problem.x, problem.out, problem.pool),
        field_(geometry, problem.x, problem.transposed),
        liveness_(cover_, grid_),
        sums_(cover_, layout_.width),
        x_strides_(vector_padded(problem.x)),
        threads_(threads_for(layout_.vector_operations(grid_.units().pixels() * grid_.patches_in_unit() +
                                                       kPackingCostInPixels),
                             threads)),
        zeros_(zero_memory_.zeros(x_strides_.group)),
        scratch_(threads_) {}

  void run() {
    panels_ =
        find_or_pack(problem_.cache, layout_.key(problem_.transposed, cover_.id),
                     layout_.panels() * layout_.panel_size(), [&](float* panels) { pack_weights(panels); });
    auto inputs_of = [&](const Box& chunk) { return field_.inputs_of(grid_.outputs_of(chunk)); };
    const Chunks chunks(problem_.x, grid_.units(), x_strides_, Pairs::none, inputs_of);
    chunks.for_each(threads_, tasks_for(threads_, 8), [&](const Chunk& chunk) { run_chunk(chunk); });
  }

 private:
  static constexpr Index kSlabFloats = 1 << 17, kCachedWeights = 1 << 16;
  static constexpr Index kMinPatches = 24, kMinPatchesToFetch = 96;
  static constexpr Index kMaxBlockSteps = 1024, kMaxBlockStepsPerTerm = 512;

  // Some slabs, for some panels of one group.
  struct Task {
    Index group;
    Range n_blocks;
    PaddedMaps x;
    const InputPlanes& planes;
    View next_x;  // the new inputs of the next slab, if there is one
  };

  struct ThreadScratch {
    Scratch planes, addresses, sums, out, direct, pooling[2];
    PatchTiles tiles;
  };

  const float* panel(Index index) const { return panels_->data + index * layout_.panel_size(); }

  void pack_weights(float* panels) {
    const Index parts = ceil_div(layout_.k_steps, kStepsPerTransform);
    const int threads = threads_for(layout_.panels() * layout_.panel_size() / 2.0, threads_);
    parallel_for(layout_.panels() * parts, threads, [&](Index task, int thread) {
      const Range steps = even_part(layout_.k_steps, parts, task % parts);
      const View weights = layout_.covered(weight_, task / parts).slice(kIn, steps);
      float* const target = panels + task / parts * layout_.panel_size() + steps.begin * layout_.width;
      transform_weights(cover_, weights, layout_, target, scratch_[thread].sums);
    });
  }

  // A slab's planes and sums should stay in L2. But each slab reads all the weights, so where those do not
  // stay there either, it has to be large enough to make up for fetching them.
  Index slab_patches() const {
    const Index patch_floats = cover_.families.size() * x_strides_.group + sums_.patch_stride;
    const bool weights_stay = layout_.n_blocks * layout_.panel_size() <= kCachedWeights;
    return std::max(kSlabFloats / patch_floats, weights_stay ? kMinPatches : kMinPatchesToFetch);
  }

  void run_chunk(const Chunk& chunk) {
    const View& x = chunk.x;
    // Threads that share a slab each transform its inputs, so they do that only if it is too small to cut.
    const Index groups = layout_.matrices;
    const Index unit_patches = grid_.patches_in_unit();
    const Index threads_in_group = ceil_div(chunk.threads, groups);
    const Index share =
        std::max(kMinPatches, ceil_div(volume(chunk.outputs) * unit_patches, threads_in_group));
    const bool shares_slabs = layout_.n_blocks >= 2 * threads_in_group;
    const Index patches = shares_slabs ? slab_patches() : std::min(slab_patches(), share);
    const BoxPartition slabs(chunk.outputs, patches / unit_patches, threads_in_group);
    const Index parts = std::min(layout_.n_blocks, ceil_div(threads_in_group, slabs.count()));

    const InputPlanes planes(cover_, {0, layout_.taps}, grid_.patches_of(slabs[0]), x_strides_.group);
    // A task takes slabs that follow one another, so that it can fetch the inputs of the next ahead of time.
    const Index slab_parts = std::min(slabs.count(), tasks_for(chunk.threads, 8));
    chunk.run_tasks(slab_parts * groups * parts, [&](Index index, int thread) {
      const Index group = index / parts % groups;
      const PaddedMaps group_x{x.floats() + group * x_strides_.group, x.stride, chunk.inputs,
                               x_strides_.group, zeros_};
      Task task{group, even_part(layout_.n_blocks, parts, index % parts), group_x, planes, {}};
      const Range own_slabs = even_part(slabs.count(), slab_parts, index / parts / groups);
      for (Index i = own_slabs.begin; i < own_slabs.end; ++i) {
        task.next_x = {};
        if (i + 1 < own_slabs.end) {
          const Box next_inputs = field_.new_inputs(grid_.outputs_of(slabs[i + 1]));
          task.next_x = crop(x, next_inputs).slice(kGroup, {group, group + 1});
        }
        run_slab(task, slabs[i], scratch_[thread]);
      }
    });
  }

  void run_slab(const Task& task, const Box& slab, ThreadScratch& scratch) const {
    const Box patches = grid_.patches_of(slab);
    float* const inputs = scratch.planes.uninitialized(task.planes.floats());
    task.planes.fill(inputs, task.x, patches, scratch.addresses);

    View sums = patch_array(patches, sums_.patch_stride);
    sums.data = scratch.sums.uninitialized(volume(patches) * sums_.patch_stride);
    scratch.tiles.deal(cover_, liveness_, patches, task.planes.layout(), sums, gemm_.rows);
    const Index tiles = std::max<Index>(1, scratch.tiles.count());
    const Index panels = task.n_blocks.size();
    const View out = layout_.covered(problem_.out, {task.group, task.group + 1}, task.n_blocks);
    const Index k_steps = ceil_div(volume(patches), gemm_.rows) * layout_.taps * layout_.k_steps;
    Prefetcher prefetcher({crop(out, grid_.pooled_outputs_of(slab)), task.next_x}, panels * tiles,
                          panels * k_steps);
    for (Index n_block = task.n_blocks.begin; n_block < task.n_blocks.end; ++n_block) {
      const Index panel_index = task.group * layout_.n_blocks + n_block;
      multiply(scratch.tiles, inputs, task.planes, panel_index, sums.floats(), prefetcher);
      finish_panel(slab, panel_index, sums, scratch);
    }
  }

  // The part of the output, or of its positions, that one panel gives for a slab.
  View own_part(const View& maps, const Box& slab, Index panel_index) const {
    return crop(layout_.covered(maps, panel_index), grid_.pooled_outputs_of(slab));
  }

  // Computes one panel's sums at every point.
  void multiply(const PatchTiles& tiles, const float* inputs, const InputPlanes& planes, Index panel_index,
                float* sums, Prefetcher& prefetcher) const {
    const Index step_parts = ceil_div(layout_.k_steps, kMaxBlockStepsPerTerm);
    const Index block_terms = std::max<Index>(1, kMaxBlockSteps / ceil_div(layout_.k_steps, step_parts));
    const int columns = layout_.columns_of(panel_index % layout_.n_blocks);
    const auto* micro_kernels = MicroKernelTable<WinogradTile, Kernel::winograd>::with_columns(columns);
    TermBlock block{};
    block.term_shifts = planes.shifts();
    block.max_sum_length = max_sum_length(cover_);
    block.width = layout_.width;
    block.panel_term_stride = layout_.panel_tap_stride;
    for (size_t point = 0; point < cover_.points.size(); ++point) {
      const Range terms = cover_.points[point].terms;
      const Index term_parts = ceil_div(terms.size(), block_terms);
      for (Index index = 0; index < step_parts * term_parts; ++index) {
        const Range steps = even_part(layout_.k_steps, step_parts, index % step_parts);
        block.terms = even_part(terms.size(), term_parts, index / step_parts);
        block.planes = inputs + steps.begin;
        block.steps = steps.size();
        block.weights = panel(panel_index) + steps.begin * layout_.width;
        block.sums = sums + sums_.offset[point];
        block.is_first = index == 0;
        for (const TilePixels* tile = tiles.begin(point); tile != tiles.end(point); ++tile) {
          micro_kernels[tile->count - 1](*tile, block, prefetcher.advance());
        }
      }
    }
  }

  void finish_panel(const Box& slab, Index panel_index, const View& sums, ThreadScratch& scratch) const {
    const Box outputs = grid_.outputs_of(slab);
    const View target = own_part(problem_.out, slab, panel_index);
    View full = target;
    if (problem_.is_pooled()) {
      for (int i = 1; i < 4; ++i) full.size[kBoxAxes[i]] = outputs[i].size();
      const PixelStrides strides = vector_padded(full);
      full = channels_last(scratch.out.uninitialized(full.pixels() * strides.pixel), full, strides);
    } else {
      full = stage_output(target, scratch.out);
    }

    float bias[kMaxColumns * kLanes];
    pack_bias(bias, layout_.width, own_bias(panel_index));
    if (!transform_outputs(cover_, sums_, sums, bias, problem_.relu, full)) {
      replace_nans(full, outputs, panel_index, scratch.direct);
    }

    if (problem_.is_pooled()) {
      max_pool(full, problem_.pool, target, own_part(problem_.positions, slab, panel_index), scratch.pooling);
    } else {
      write_back(target, full);
    }
  }

  View own_bias(Index panel_index) const {
    return problem_.bias ? layout_.covered(problem_.bias, panel_index) : View{};
  }

  // A transform can overflow, or subtract one infinity from another, where the direct sum would not. So the
  // outputs that are not finite take the direct sum's value. The others keep their bits, which therefore
  // depend on nothing but the inputs under their own taps.
  void replace_nans(const View& full, const Box& outputs, Index panel_index, Scratch& scratch) const {
    const Index group = panel_index / layout_.n_blocks;
    const PixelStrides strides = vector_padded(full);
    Convolution direct;
    direct.x = problem_.x.slice(kBatch, outputs[0]).slice(kGroup, {group, group + 1});
    direct.transposed = problem_.transposed;
    direct.weight = layout_.covered(weight_, panel_index);
    if (direct.transposed) direct.weight = direct.weight.swapped(kChannel, kIn);
    direct.bias = own_bias(panel_index);
    direct.out = channels_last(scratch.uninitialized(full.pixels() * strides.pixel), full, strides);
    direct.relu = problem_.relu;
    Geometry from_slab{geometry_.offsets, geometry_.stride};
    for (Triple& offset : from_slab.offsets) {
      for (int i = 0; i < 3; ++i)
        offset[i] += outputs[i + 1].begin * (direct.transposed ? -1 : geometry_.stride[i]);
    }
    GemmForward(direct, from_slab, gemm_, 1).run();

    FSCONV_FOR_EACH_ROW(full) {
      for (Index w = 0; w < full.size[kWidth]; ++w) {
        float* const pixel = full.floats() + full.offset(n, d, h, w);
        const float* const direct_pixel = direct.out.floats() + direct.out.offset(n, d, h, w);
        for (Index c = 0; c < full.size[kChannel]; ++c) {
          if (std::isnan(pixel[c])) pixel[c] = direct_pixel[c];
        }
      }
    }
  }

  const Convolution& problem_;
  const Geometry& geometry_;
  const WinogradCover& cover_;
  const KernelChoice gemm_;
  const View weight_;
  const GemmLayout layout_;
  const PatchGrid grid_;
  const ReceptiveField field_;
  const TermLiveness liveness_;
  const PointSums sums_;
  const PixelStrides x_strides_;
  const int threads_;
  Scratch zero_memory_;
  const float* const zeros_;
  std::vector<ThreadScratch> scratch_;
  std::shared_ptr<const Panels> panels_;
};

FSCONV_TARGET_END
