// The forward pass and the input gradient as an implicit GEMM. gemm_layout.h says what M, N and K are.
//
// A tile holds any few output pixels that have the same live taps, from any rows or images. So taps that fall
// in the padding are never computed, the input needs no padded copy, and the phases of a transposed
// convolution are just more such sets of pixels.
//
// The loop nest, with what each loop keeps close and where:
//
//   pack the weights into panels                                                    pack_weights
//   for each chunk of the output           L2 or L3: its inputs, if staged          Chunks
//     for each slab of it,                                                          run_chunk
//     and each range of panels             L2: the slab's outputs, until pooled     run_task
//       for each strip of up to 48 tiles   L2: the inputs that the strip reads      make_tiles
//         for each K block of each panel   L1 or L2: the block's weights            run_strip
//           for each tile of the strip     registers: rows x columns sums           GemmForwardTile
//             for each live tap
//               for each K step            one multiply-add for each sum
//       pool the slab, and write it back                                            run_task
//
// Threads divide the chunks, or the work within each (see chunks.h).
// make_tiles fills the strips region by region. A region is a box of pixels with the same live taps.
#pragma once

#include <algorithm>
#include <memory>
#include <numeric>
#include <vector>

#include "boxes.h"
#include "chunks.h"
#include "copy.h"
#include "dot_bf16.h"
#include "gemm_layout.h"
#include "gemm_tiles.h"
#include "live_taps.h"
#include "panel_cache.h"
#include "pool.h"
#include "prefetch.h"
#include "runtime.h"
#include "staging.h"

FSCONV_TARGET_BEGIN

class GemmForward {
 public:
  GemmForward(const Convolution& problem, const Geometry& geometry, const KernelChoice& choice, int threads)
      : problem_(problem),
        weight_(problem.out_by_in()),
        tile_rows_(choice.rows),
        is_paired_(choice.kernel == Kernel::gemm_bf16),
        pixels_(problem.out.pixels() * product(problem.pool)),
        packing_(weight_, choice,
                 !is_paired_ && !problem.transposed && !problem.cache && pixels_ <= kFewPixels),
        layout_(is_paired_ ? packing_.paired() : packing_),
        threads_(threads_for(packing_.vector_operations(pixels_ + kPackingCostInPixels), threads)),
        axes_{axis_taps(geometry, 0), axis_taps(geometry, 1), axis_taps(geometry, 2)},
        field_(geometry, problem.x, problem.transposed),
        scratch_(threads_) {}

  void run() {
    pack_weights();
    sort_taps_by_phase();
    auto inputs_of = [&](const Box& chunk) { return field_.inputs_of(before_pooling(chunk, problem_.pool)); };
    const Chunks chunks(problem_.x, problem_.out, layout_.x_strides,
                        is_paired_ ? Pairs::channels : Pairs::none, inputs_of);
    chunks.for_each(threads_, tasks_for(threads_, 8), [&](const Chunk& chunk) { run_chunk(chunk); });
  }

 private:
  static constexpr Index kFewPixels = 1024;  // up to here, packing the weights is much of the work
  static constexpr Index kMaxSlabPixels = 4096, kMaxSlabFloats = 1 << 17, kMinPixelsToHalve = 192;
  static constexpr Index kMaxTaskChannels = 128;
  static constexpr int kMaxStripTiles = 48;
  static constexpr Index kMaxBlockSteps = 2048, kMaxBlockStepsPerTap = 256;
  static constexpr Index kL1Floats = 4096;

  struct ThreadScratch {
    Scratch out, pooling[2], tap_lists, k_blocks;
  };

  // A slab of the output, for some of the panels.
  struct Task {
    View x, out;              // `out` holds only the slab
    Box slab;                 // before pooling
    const Index* tap_shifts;  // in `x`
    Range matrices, n_blocks;
    TilePixels strip[kMaxStripTiles];
    int strip_size, strip_capacity;
    KBlock *k_blocks, *k_blocks_end;
    InlineFetch fetch;
    const char* x_end;  // where the fetch stops
  };

  AxisTaps axis_taps(const Geometry& geometry, int axis) const {
    const Index outputs = problem_.out.spatial_size()[axis] * problem_.pool[axis];
    return {geometry, axis, problem_.x.spatial_size()[axis], outputs, problem_.transposed};
  }

  const float* panel(Index index) const { return panels_->data + index * packing_.panel_size(); }
  float* panel_bias(Index index) const { return biases_ + index * packing_.width; }

  void pack_weights() {
    const Index size = packing_.panel_size();
    const Index count = packing_.panels();
    panels_ =
        find_or_pack(problem_.cache, packing_.key(problem_.transposed), count * size, [&](float* panels) {
          parallel_for(count, threads_for(count * size / 2.0, threads_), [&](Index index, int) {
            float* const panel = panels + index * size;
            const View weights = packing_.covered(weight_, index);
            if (weights.elements() < size) std::fill_n(panel, size, 0.0f);
            copy(packing_.panel_view(panel, weights), weights);
            if (is_paired_) interleave_rows_as_pairs(panel, size / packing_.width, packing_.width);
          });
        });

    biases_ = bias_memory_.uninitialized(count * packing_.width);
    for (Index index = 0; index < count; ++index) {
      pack_bias(panel_bias(index), packing_.width,
                problem_.bias ? packing_.covered(problem_.bias, index) : View{});
    }
  }

  void sort_taps_by_phase() {
    auto phase = [&](int tap) {
      return Triple{axes_[0].taps[tap].phase, axes_[1].taps[tap].phase, axes_[2].taps[tap].phase};
    };
    sorted_taps_.resize(layout_.taps);
    std::iota(sorted_taps_.begin(), sorted_taps_.end(), 0);
    if (problem_.transposed) {
      std::stable_sort(sorted_taps_.begin(), sorted_taps_.end(),
                       [&](int a, int b) { return phase(a) < phase(b); });
    }
    Index first_of_phase = 0;
    for (Index i = 0; i < layout_.taps; ++i) {
      if (phase(sorted_taps_[i]) != phase(sorted_taps_[first_of_phase])) first_of_phase = i;
      max_live_taps_ = std::max(max_live_taps_, i - first_of_phase + 1);
    }
  }

  void run_chunk(const Chunk& chunk) {
    std::vector<Index> tap_shifts(layout_.taps);
    for (Index t = 0; t < layout_.taps; ++t) {
      tap_shifts[t] =
          chunk.x.offset(0, axes_[0].taps[t].shift, axes_[1].taps[t].shift, axes_[2].taps[t].shift);
    }

    const View inputs = crop(chunk.x, chunk.inputs);
    const char* const x_end = static_cast<const char*>(inputs.data) + stretch_bytes(inputs);

    // Size the tasks. A large slab has enough border pixels to fill whole tiles with them, so a task shrinks
    // only to give every thread work.
    const Index window_cells = product(problem_.pool);
    const Index pixels = volume(chunk.outputs) * window_cells;
    const Index channels = layout_.panels() * layout_.block_n;
    const Index wanted_tasks = tasks_for(chunk.threads, 8);
    Index task_channels = std::min(layout_.task_channels(kMaxTaskChannels), channels);
    Index slab_pixels = std::min<Index>({kMaxSlabPixels, kMaxSlabFloats / task_channels, pixels});
    auto tasks = [&] { return ceil_div(pixels, slab_pixels) * ceil_div(channels, task_channels); };
    while (tasks() < wanted_tasks && task_channels >= 4 * layout_.width) task_channels /= 2;
    while (tasks() < wanted_tasks && slab_pixels >= kMinPixelsToHalve) slab_pixels = ceil_div(slab_pixels, 2);
    while (tasks() < chunk.threads && task_channels >= 2 * layout_.block_n) task_channels /= 2;

    // A task takes some blocks of one matrix, or several whole matrices.
    const Index task_panels = std::max<Index>(1, task_channels / layout_.block_n);
    const Index task_matrices = std::max<Index>(1, task_panels / layout_.n_blocks);
    const Index n_parts = ceil_div(layout_.n_blocks, task_panels);
    const Index matrix_parts = ceil_div(layout_.matrices, task_matrices);
    const Index parts = n_parts * matrix_parts;
    const BoxPartition slabs(chunk.outputs, slab_pixels / window_cells,
                             parts % chunk.threads == 0 ? 1 : chunk.threads);
    chunk.run_tasks(slabs.count() * parts, [&](Index index, int thread) {
      const Index part = index % parts;
      Task task;
      task.x = chunk.x;
      task.x_end = x_end;
      task.tap_shifts = tap_shifts.data();
      task.matrices = even_part(layout_.matrices, matrix_parts, part / n_parts);
      task.n_blocks = even_part(layout_.n_blocks, n_parts, part % n_parts);
      run_task(task, slabs[index / parts], scratch_[thread]);
    });
  }

  void run_task(Task& task, const Box& pooled_slab, ThreadScratch& scratch) const {
    auto own_part = [&](const View& maps) {
      return crop(layout_.covered(maps, task.matrices, task.n_blocks), pooled_slab);
    };
    const View target = own_part(problem_.out);
    const bool stores_scalars = layout_.block_n == 1;
    task.slab = before_pooling(pooled_slab, problem_.pool);
    if (problem_.is_pooled()) {
      View unpooled = target;
      for (int i = 1; i < 4; ++i) unpooled.size[kBoxAxes[i]] = task.slab[i].size();
      const PixelStrides strides = vector_padded(unpooled);
      const Index floats = unpooled.pixels() * strides.pixel;
      // Pooling reads whole vectors, of which scalar stores fill only some lanes.
      float* data = stores_scalars ? scratch.out.zeros(floats) : scratch.out.uninitialized(floats);
      task.out = channels_last(data, unpooled, strides);
      compute_slab(task, scratch);
      max_pool(task.out, problem_.pool, target, own_part(problem_.positions), scratch.pooling);
    } else {
      const bool any_layout_suits = stores_scalars && target.dtype == Dtype::f32;
      task.out = any_layout_suits ? target : stage_output(target, scratch.out);
      compute_slab(task, scratch);
      write_back(target, task.out);
    }
  }

  // The tiles go through a slab in the order of its pixels, so this keeps ahead of what they read. Where a
  // strip runs once for each of several K blocks, the first of them reads all its inputs.
  InlineFetch input_fetch(const Task& task) const {
    constexpr Index kTilesAhead = 4;
    const View inputs = crop(task.x, field_.new_inputs(task.slab));
    const Index bytes = stretch_bytes(inputs);
    const Index tiles = ceil_div(volume(task.slab), tile_rows_);
    const Index tiles_ahead = task.k_blocks_end - task.k_blocks > 1 ? task.strip_capacity : kTilesAhead;
    if (tiles <= tiles_ahead) return InlineFetch::idle();
    const Index panels = task.matrices.size() * task.n_blocks.size();
    const Index k_steps = tiles * panels * max_live_taps_ * layout_.k_steps;
    return {static_cast<const char*>(inputs.data) + bytes * tiles_ahead / tiles, fetch_step(bytes, k_steps)};
  }

  // Visits the regions of a slab. Each is the product of one segment of each axis.
  void compute_slab(Task& task, ThreadScratch& scratch) const {
    make_k_blocks(task, scratch);
    task.fetch = input_fetch(task);

    // A strip spans at most kMaxStripTiles regions, so their lists of live taps can take turns in a ring.
    constexpr Index kRingSize = kMaxStripTiles + 1;
    const Index taps = layout_.taps;
    int* const depth_list = scratch.tap_lists.uninitialized<int>(2 * taps + kRingSize * max_live_taps_);
    int* const height_list = depth_list + taps;
    int* const ring = height_list + taps;
    Index regions = 0;

    const TapList all_taps{sorted_taps_.data(), static_cast<int>(taps)};
    Segment region[3];
    for (const Segment& depth : axes_[0].segments) {
      region[0] = axes_[0].clip(depth, task.slab[1]);
      if (region[0].indices.size() <= 0) continue;
      const TapList live_in_depth = axes_[0].select_live(depth, all_taps, depth_list);
      for (const Segment& height : axes_[1].segments) {
        region[1] = axes_[1].clip(height, task.slab[2]);
        if (region[1].indices.size() <= 0) continue;
        const TapList live_in_height = axes_[1].select_live(height, live_in_depth, height_list);
        for (const Segment& width : axes_[2].segments) {
          region[2] = axes_[2].clip(width, task.slab[3]);
          if (region[2].indices.size() <= 0) continue;
          int* const list = ring + (regions % kRingSize) * max_live_taps_;
          make_tiles(task, region, axes_[2].select_live(width, live_in_height, list));
          ++regions;
        }
      }
    }
    run_strip(task);
  }

  // The last two or three tiles of a region share what is left evenly, since a tile with few rows would wait
  // on the latency of its multiply-adds.
  FSCONV_INLINE int next_tile_rows(Index pixels_left) const {
    if (pixels_left > 3 * tile_rows_) return tile_rows_;
    if (pixels_left > 2 * tile_rows_) return ceil_div(pixels_left, 3);
    if (pixels_left > tile_rows_) return ceil_div(pixels_left, 2);
    return pixels_left;
  }

  // Deals the pixels of a region out to tiles, and runs the strip whenever it is full.
  void make_tiles(Task& task, const Segment (&region)[3], TapList live) const {
    const Range images = task.slab[0];
    const Range depths = region[0].indices, heights = region[1].indices, widths = region[2].indices;
    auto in_position = [&](int axis, Index index) { return index * axes_[axis].in_stride; };
    auto out_position = [&](int axis, Index index) {
      return index * axes_[axis].out_stride + region[axis].phase - task.slab[axis + 1].begin;
    };
    const Index in_stride = axes_[2].in_stride * task.x.stride[kWidth];
    const Index out_stride = axes_[2].out_stride * task.out.stride[kWidth];

    Index pixels_left = images.size() * depths.size() * heights.size() * widths.size();
    TilePixels* tile = nullptr;
    int row = 0, rows = 0;
    for (Index n = images.begin; n < images.end; ++n) {
      for (Index d = depths.begin; d < depths.end; ++d) {
        for (Index h = heights.begin; h < heights.end; ++h) {
          Index in = task.x.offset(n, in_position(0, d), in_position(1, h), in_position(2, widths.begin));
          Index out = task.out.offset(n - images.begin, out_position(0, d), out_position(1, h),
                                      out_position(2, widths.begin));
          for (Index left = widths.size(); left != 0; --left) {
            if (row == rows) {
              if (task.strip_size == task.strip_capacity) run_strip(task);
              rows = next_tile_rows(pixels_left);
              pixels_left -= rows;
              row = 0;
              tile = &task.strip[task.strip_size++];
              tile->count = rows;
              tile->live = live;
            }
            tile->in[row] = in;
            tile->out[row] = out;
            ++row;
            in += in_stride;
            out += out_stride;
          }
        }
      }
    }
  }

  static void run_strip(Task& task) {
    for (const KBlock* block = task.k_blocks; block != task.k_blocks_end; ++block) {
      for (int i = 0; i < task.strip_size; ++i) {
        const TilePixels& tile = task.strip[i];
        if (task.fetch.next >= task.x_end) task.fetch = InlineFetch::idle();
        block->micro_kernels[tile.count - 1](tile, *block, task.fetch);
      }
    }
    task.strip_size = 0;
  }

  // Cuts the K of the task's panels into blocks, by K steps and by taps, and starts an empty strip.
  void make_k_blocks(Task& task, ThreadScratch& scratch) const {
    const GemmLayout& layout = layout_;
    const Index step_parts = ceil_div(layout.k_steps, kMaxBlockStepsPerTap);
    const Index block_taps = std::max<Index>(1, kMaxBlockSteps / ceil_div(layout.k_steps, step_parts));
    const Index tap_parts = ceil_div(max_live_taps_, block_taps);
    const Index blocks_per_panel = step_parts * tap_parts;
    const Index panels = task.matrices.size() * task.n_blocks.size();

    // Weights that stay in L1 anyway need no long strips, and short strips stream through the input.
    task.strip_capacity = panels * layout.panel_size() <= kL1Floats ? kMaxStripTiles / 4 : kMaxStripTiles;
    task.strip_size = 0;
    task.k_blocks = scratch.k_blocks.uninitialized<KBlock>(panels * blocks_per_panel);
    task.k_blocks_end = task.k_blocks;

    KBlock block;
    block.tap_shifts = task.tap_shifts;
    block.x_k_stride = layout.x_k_stride;
    block.panel_k_stride = layout.panel_k_stride;
    block.panel_tap_stride = layout.panel_tap_stride;
    for (Index matrix = task.matrices.begin; matrix < task.matrices.end; ++matrix) {
      float* const out = task.out.floats() + (matrix - task.matrices.begin) * task.out.stride[kGroup];
      for (Index index = 0; index < blocks_per_panel; ++index) {
        const Range steps = even_part(layout.k_steps, step_parts, index / tap_parts);
        block.taps = even_part(max_live_taps_, tap_parts, index % tap_parts);
        block.x_length = steps.size() * layout.x_k_stride;
        block.relu = problem_.relu && index == blocks_per_panel - 1;
        for (Index n_block = task.n_blocks.begin; n_block < task.n_blocks.end; ++n_block) {
          const Index panel_index = matrix * layout.n_blocks + n_block;
          block.x = task.x.floats() + layout.x_offset(matrix, n_block) + steps.begin * layout.x_k_stride;
          block.weights = panel(panel_index) + steps.begin * layout.panel_k_stride;
          block.bias = index == 0 ? panel_bias(panel_index) : nullptr;
          block.out = out + (n_block - task.n_blocks.begin) * layout.block_n * task.out.stride[kChannel];
          block.micro_kernels =
              gemm_micro_kernels<GemmForwardTile>(layout.kernel, layout.columns_of(n_block));
          *task.k_blocks_end++ = block;
        }
      }
    }
  }

  const Convolution& problem_;
  const View weight_;
  const int tile_rows_;
  const bool is_paired_;
  const Index pixels_;        // of the output, before pooling
  const GemmLayout packing_;  // of the float32 weights, as they are first packed
  const GemmLayout layout_;   // as the micro-kernels read them; the same, unless they are paired
  const int threads_;
  const AxisTaps axes_[3];
  const ReceptiveField field_;
  std::vector<ThreadScratch> scratch_;
  std::vector<int> sorted_taps_;
  Index max_live_taps_ = 0;  // the most taps that one phase has
  std::shared_ptr<const Panels> panels_;
  Scratch bias_memory_;
  float* biases_ = nullptr;
};

FSCONV_TARGET_END
