// The weight and bias gradients as an implicit GEMM with split-K.
//
// The gradient is summed in the layout of packed weights (see gemm_layout.h), and the sum runs over pixels.
// Each tap sums over its own box of pixels, those at which it is live.
//
// gemm_bf16 sums over two images at once. It stages the input and the gradient as pairs of images.
//
// The loop nest, with what each loop keeps close and where:
//
//   for each chunk of the output's gradient   L2 or L3: its inputs, if staged       Chunks
//     for each split,                                                               run_chunk
//     and each range of panels
//       for each slab of the split            L2: the slab's gradient, packed       add_slab
//         for each strip of up to 8 tiles     L2: the strip's input channels
//           for each panel
//             for each tile of the strip      L1 or L2: the tile's input channels
//               for each tap                  registers: rows x columns sums        GemmWeightGradTile
//                 for each live pixel         one multiply-add for each sum
//   in parallel, for each panel: add up its splits, and unpack it                   finish_panel
//
// Threads divide the chunks, or the work within each (see chunks.h).
#pragma once

#include <algorithm>
#include <vector>

#include "boxes.h"
#include "chunks.h"
#include "copy.h"
#include "gemm_layout.h"
#include "gemm_tiles.h"
#include "live_taps.h"
#include "prefetch.h"
#include "reduce.h"
#include "runtime.h"
#include "staging.h"

FSCONV_TARGET_BEGIN

class GemmWeightGrad {
 public:
  GemmWeightGrad(const WeightGradient& problem, const Geometry& geometry, const KernelChoice& choice,
                 int threads)
      : problem_(problem),
        geometry_(geometry),
        field_(geometry, problem.x, false),
        layout_(problem.weight_out, choice),
        tile_rows_(choice.rows),
        pairs_(choice.kernel == Kernel::gemm_bf16 ? Pairs::images : Pairs::none),
        grad_(pairs_ == Pairs::images ? first_images(problem.grad) : problem.grad),
        threads_(threads_for(layout_.vector_operations(grad_.pixels() + kPackingCostInPixels), threads)),
        slab_pixels_(slab_pixels_for(layout_)),
        scratch_(threads_) {
    // Dividing the panels makes each task read the whole input, and split-K gives each its own partial sums.
    // So the panels are divided down to kTaskChannels, then the pixels, and then the panels again.
    const Index wanted_tasks = tasks_for(threads_, 4);
    const Index panels = layout_.panels();
    const Index min_panel_parts = ceil_div(panels * layout_.width, layout_.task_channels(kTaskChannels));
    const Index full_slabs = grad_.pixels() / slab_pixels_;
    splits_ = std::clamp<Index>(full_slabs, 1, ceil_div(wanted_tasks, min_panel_parts));
    if (splits_ > threads_) splits_ -= splits_ % threads_;
    panel_parts_ = std::min(panels, std::max(min_panel_parts, ceil_div(wanted_tasks, splits_)));
    sums_ = sum_memory_.uninitialized(splits_ * panels * layout_.panel_size());
    bias_sums_.resize(splits_ * panels * layout_.width);
  }

  void run() {
    // Pixels that lie a multiple of 2 kB apart fall into too few cache sets. For a wide layer, a copy with
    // one more cache line in each pixel is cheaper than the misses.
    PixelStrides strides = layout_.x_strides;
    if (strides.pixel % 512 == 0 && broadcasts_a(layout_.kernel) && layout_.n >= 128) strides.pixel += 16;

    auto inputs_of = [&](const Box& chunk) { return field_.inputs_of(chunk); };
    const Chunks chunks(problem_.x, grad_, strides, pairs_, inputs_of);
    splits_ = chunks.for_each(threads_, splits_, [&](const Chunk& chunk) { run_chunk(chunk); });

    const Index panels = layout_.panels();
    parallel_for(panels, threads_for(splits_ * panels * layout_.panel_size() / 4.0, threads_),
                 [&](Index panel, int) { finish_panel(panel); });
  }

 private:
  static constexpr Index kTaskChannels = 64;  // of the output's gradient
  static constexpr Index kStripTiles = 8;

  struct ThreadScratch {
    Scratch grad, partners, tap_pixels;
  };

  // A slab bounds the length of a float32 sum, and the input that must stay in L2.
  static Index slab_pixels_for(const GemmLayout& layout) {
    if (layout.x_strides.pixel < 256) return 512;
    return layout.kernel == Kernel::gemm_grouped ? 128 : 256;  // which also packs that many gradients
  }

  float* sums(Index split, Index panel) const {
    return sums_ + (split * layout_.panels() + panel) * layout_.panel_size();
  }
  double* bias_sums(Index split, Index panel) {
    return &bias_sums_[(split * layout_.panels() + panel) * layout_.width];
  }

  void run_chunk(const Chunk& chunk) {
    const Range splits = chunk.splits(splits_);
    const BoxPartition slabs(chunk.outputs, slab_pixels_, splits.size());
    chunk.run_tasks(splits.size() * panel_parts_, [&](Index task, int thread) {
      const Index split = splits.begin + task / panel_parts_;
      const Range panels = even_part(layout_.panels(), panel_parts_, task % panel_parts_);
      const Range own_slabs = even_part(slabs.count(), splits.size(), task / panel_parts_);
      if (chunk.is_first) std::fill(sums(split, panels.begin), sums(split, panels.end), 0.0f);
      for (Index i = own_slabs.begin; i < own_slabs.end; ++i) {
        const Box next_slab = slabs[std::min(i + 1, slabs.count() - 1)];
        add_slab(chunk.x, slabs[i], next_slab, split, panels, scratch_[thread]);
      }
    });
  }

  void add_slab(const View& x, const Box& slab, const Box& next_slab, Index split, Range panels,
                ThreadScratch& scratch) {
    const GemmLayout& layout = layout_;
    const Index width = layout.width;

    // Pack the slab's gradient as [panel][pixel][width]. Its sum over the pixels is the bias gradient.
    const View grad = crop(problem_.grad, slab);
    const Index floats_per_panel = volume(slab) * width;
    const View packed =
        channels_last(scratch.grad.uninitialized(panels.size() * floats_per_panel), grad, {0, 1, width});
    auto packed_grad = [&](Index panel) {
      return packed.floats() + (panel - panels.begin) * floats_per_panel;
    };
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      pack_grad(grad, panel, packed_grad(panel));
      add_rows(packed_grad(panel), volume(slab), width, bias_sums(split, panel));
      if (pairs_ == Pairs::none) continue;
      const View partners = partners_of(problem_.grad, slab);
      float* const packed_partners = scratch.partners.uninitialized(floats_per_panel);
      pack_grad(partners, panel, packed_partners);
      add_rows(packed_partners, partners.pixels(), width, bias_sums(split, panel));
      add_partners(packed_grad(panel), packed_partners, partners.pixels() * width);
    }

    TapPixels* const pixels = scratch.tap_pixels.uninitialized<TapPixels>(layout.taps);
    for (Index t = 0; t < layout.taps; ++t) pixels[t] = live_pixels(geometry_.offsets[t], x, packed, slab);

    // Run the tiles, and meanwhile prefetch the next slab.
    const Index tiles = ceil_div(layout.k_steps, tile_rows_);
    const Index calls = tiles * panels.size() * layout.taps;
    const View next_grad = covered_at_least(crop(problem_.grad, next_slab), panels);
    const View next_partners =
        pairs_ == Pairs::images ? covered_at_least(partners_of(problem_.grad, next_slab), panels) : View{};
    const View next_x = crop(x, field_.new_inputs(next_slab));
    Prefetcher prefetcher({next_grad, next_partners, next_x}, calls, calls * volume(slab));
    for (Index first_tile = 0; first_tile < tiles; first_tile += kStripTiles) {
      const Index strip_end = std::min(tiles, first_tile + kStripTiles);
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Index n_block = panel % layout.n_blocks;
        const auto* micro_kernels =
            gemm_micro_kernels<GemmWeightGradTile>(layout.kernel, layout.columns_of(n_block));
        const float* panel_x = x.floats() + layout.x_offset(panel / layout.n_blocks, n_block);
        for (Index tile = first_tile; tile < strip_end; ++tile) {
          const Range steps = even_part(layout.k_steps, tiles, tile);
          const float* tile_x = panel_x + steps.begin * layout.x_k_stride;
          float* out = sums(split, panel) + steps.begin * width;
          for (Index t = 0; t < layout.taps; ++t, out += layout.panel_tap_stride) {
            InlineFetch& fetch = prefetcher.advance();
            if (pixels[t].empty()) continue;
            micro_kernels[steps.size() - 1](pixels[t], tile_x, layout.x_k_stride, packed_grad(panel), out,
                                            width, fetch);
          }
        }
      }
    }
  }

  // Copies one panel's channels of the gradient to [pixel][width].
  void pack_grad(const View& grad, Index panel, float* packed) const {
    View source = layout_.covered(grad, panel);
    const Index width = layout_.width;
    if (layout_.kernel == Kernel::gemm_dot) {  // every lane gets the one channel
      source.size[kChannel] = width;
      source.stride[kChannel] = 0;
    }
    if (source.size[kChannel] < width) std::fill_n(packed, grad.pixels() * width, 0.0f);
    copy(channels_last(packed, source, {0, 1, width}), source);
  }

  // The pixels of a slab at which the tap with this offset is live, in as few loops as possible.
  TapPixels live_pixels(const Triple& offset, const View& x, const View& packed_grad, const Box& slab) const {
    TapPixels pixels{slab[0].begin * x.stride[kBatch], 0, {}};
    for (int i = 3; i >= 0; --i) {
      const int axis = kBoxAxes[i];
      TapPixels::Loop loop{slab[i].size(), x.stride[axis], packed_grad.stride[axis]};
      if (axis != kBatch) {
        const Index stride = geometry_.stride[i - 1];
        const Range live = live_outputs(offset[i - 1], stride, x.size[axis], slab[i]);
        if (live.size() == 0) return {};
        pixels.x_offset += (live.begin * stride + offset[i - 1]) * loop.x_stride;
        pixels.grad_offset += (live.begin - slab[i].begin) * loop.grad_stride;
        loop.count = live.size();
        loop.x_stride *= stride;
      }
      pixels.loops[3 - i] = loop;
    }
    pixels.merge_loops();
    return pixels;
  }

  // The part of `maps` that a range of panels covers, widened to whole matrices if it spans several.
  View covered_at_least(const View& maps, Range panels) const {
    const Index n_blocks = layout_.n_blocks;
    const Index last_panel = panels.end - 1;
    const Range matrices{panels.begin / n_blocks, last_panel / n_blocks + 1};
    if (matrices.size() > 1) return layout_.covered(maps, matrices, {0, n_blocks});
    return layout_.covered(maps, matrices, {panels.begin % n_blocks, last_panel % n_blocks + 1});
  }

  void finish_panel(Index panel) {
    reduce_splits(sums(0, panel), layout_.panel_size(), splits_, layout_.panels() * layout_.panel_size());
    const View weights = layout_.covered(problem_.weight_out, panel);
    copy(weights, layout_.panel_view(sums(0, panel), weights));

    reduce_splits(bias_sums(0, panel), layout_.width, splits_, layout_.panels() * layout_.width);
    store_sums(layout_.covered(problem_.bias_out, panel), bias_sums(0, panel));
  }

  const WeightGradient& problem_;
  const Geometry& geometry_;
  const ReceptiveField field_;
  const GemmLayout layout_;
  const int tile_rows_;
  const Pairs pairs_;
  const View grad_;  // what is cut into chunks and slabs
  const int threads_;
  const Index slab_pixels_;
  std::vector<ThreadScratch> scratch_;
  Index splits_, panel_parts_;
  Scratch sum_memory_;
  float* sums_;                    // [split][panel][panel_size]
  std::vector<double> bias_sums_;  // [split][panel][width]
};

FSCONV_TARGET_END
