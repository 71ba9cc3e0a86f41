// The micro-kernels of the implicit GEMM: one for the forward pass and the input gradient, and one for the
// weight gradient.
#pragma once

#include <algorithm>

#include "live_taps.h"
#include "prefetch.h"
#include "simd.h"
#include "tile.h"

FSCONV_TARGET_BEGIN

// The rows of a forward tile: any few output pixels that have the same live taps.
struct TilePixels {
  Index in[kMaxRows], out[kMaxRows];  // the offset of each in the input and in the output
  TapList live;
  int count;
};

// A part of one panel's K, small enough to stay in the cache while tiles pass over it.
struct KBlock {
  const float* x;           // at the block's first K step
  const float* weights;     // of tap 0, at the same step
  const Index* tap_shifts;  // in the input
  const float* bias;        // only in a panel's first block; the later ones add to the output
  float* out;
  Range taps;                  // which entries of a tile's list of live taps
  Index x_length, x_k_stride;  // floats of an input pixel in the block, and in one K step
  Index panel_tap_stride, panel_k_stride;
  bool relu;  // only in a panel's last block
  void (*const* micro_kernels)(const TilePixels&, const KBlock&, InlineFetch&);  // indexed by rows - 1
};

template <int kRows, int kColumns, Kernel kKernel>
struct GemmForwardTile {
  static void run(const TilePixels& tile, const KBlock& block, InlineFetch& shared_fetch) {
    InlineFetch fetch = shared_fetch;  // a copy stays in registers
    const float* pixels[kRows];
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) {
      pixels[i] = block.x + tile.in[i];
      __builtin_prefetch(block.out + tile.out[i], 1);
    }
    Vec sums[kRows][kColumns] = {};
    alignas(64) float totals[kRows][kColumns][kLanes];
    clear(totals);

    // The loop over K: the live taps, and for each its K steps.
    const Index x_k_stride = broadcasts_a(kKernel) ? 1 : block.x_k_stride;
    const int* const taps_end = tile.live.taps + std::min<Index>(tile.live.count, block.taps.end);
    Index summed = 0;  // floats of the input since the sums were last zero
    for (const int* tap = tile.live.taps + block.taps.begin; tap < taps_end; ++tap) {
      if (summed >= kMaxSumLength * x_k_stride) {
        move_to_totals(sums, totals);
        summed = 0;
      }
      summed += block.x_length;
      const float* weights = block.weights + *tap * block.panel_tap_stride;
      Index offset = block.tap_shifts[*tap];
      const Index end = offset + block.x_length;
      do {
        multiply_add<kRows, kColumns, kKernel>(sums, ShiftedRows<kRows>{pixels, offset}, weights);
        if constexpr (broadcasts_a(kKernel) && kColumns > 1) fetch.advance();
        weights += block.panel_k_stride;
        offset += x_k_stride;
      } while (offset != end);
    }
    shared_fetch = fetch;

    // The epilogue: add the bias, or what the earlier blocks left in the output, and apply ReLU.
    const float* const bias = block.bias;
    const bool apply_relu = block.relu;
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* out = block.out + tile.out[i];
      const float* addend = bias ? bias : out;
      if constexpr (kKernel == Kernel::gemm_dot) {
        const float value = sum_lanes(sums[i][0] + load(totals[i][0])) + *addend;
        *out = apply_relu ? relu(value) : value;
      } else {
        FSCONV_UNROLL
        for (int j = 0; j < kColumns; ++j) {
          const Vec value = sums[i][j] + load(totals[i][j]) + load(addend + j * kLanes);
          store(out + j * kLanes, apply_relu ? relu(value) : value);
        }
      }
    }
  }
};

// The pixels of a slab at which one tap is live, as four nested loops, the innermost first.
struct TapPixels {
  struct Loop {
    Index count, x_stride, grad_stride;
  };

  Index x_offset, grad_offset;  // of the first pixel
  Loop loops[4];
  Index max_sum_length = 0;  // only for the Winograd kernel; otherwise the slab bounds a sum

  bool empty() const { return loops[0].count == 0; }

  // Leaves as few loops as possible, with a long one innermost.
  void merge_loops() {
    int kept = 0;
    for (const Loop loop : loops) {
      Loop* const inner = kept ? &loops[kept - 1] : nullptr;
      const bool continues_inner = inner && loop.x_stride == inner->count * inner->x_stride &&
                                   loop.grad_stride == inner->count * inner->grad_stride;
      if (continues_inner) {
        inner->count *= loop.count;
      } else if (loop.count > 1) {
        loops[kept++] = loop;
      }
    }
    while (kept < 4) loops[kept++] = {1, 0, 1};
    // A short innermost loop would spend its time on leaving.
    if (loops[0].count < 8 && loops[1].count > loops[0].count) std::swap(loops[0], loops[1]);
  }
};

// The rows are K steps of one tap in a panel, and the sum runs over pixels.
template <int kRows, int kColumns, Kernel kKernel>
struct GemmWeightGradTile {
  // Adds to `out`, which is [row][width].
  static void run(const TapPixels& pixels, const float* x, Index x_k_stride, const float* grad, float* out,
                  Index width, InlineFetch& shared_fetch) {
    InlineFetch fetch = shared_fetch;  // a copy stays in registers
    constexpr bool kCutsSums = kKernel == Kernel::winograd;
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) prefetch_for_writing<kCutsSums ? kColumns : 1>(out + i * width);
    const Index row_stride = broadcasts_a(kKernel) ? 1 : x_k_stride;
    Vec sums[kRows][kColumns] = {};
    alignas(64) float totals[kRows][kColumns][kLanes];
    if constexpr (kCutsSums) clear(totals);
    const auto [loop0, loop1, loop2, loop3] = pixels.loops;
    const Index max_length = kCutsSums ? pixels.max_sum_length : loop0.count;
    Index summed = 0;  // pixels since the sums were last zero
    for (Index i3 = 0; i3 < loop3.count; ++i3) {
      for (Index i2 = 0; i2 < loop2.count; ++i2) {
        const float* x_first = x + pixels.x_offset + i3 * loop3.x_stride + i2 * loop2.x_stride;
        const float* grad_first = grad + pixels.grad_offset + i3 * loop3.grad_stride + i2 * loop2.grad_stride;
        for (Index left = loop1.count; left != 0; --left) {
          const float* a = x_first;
          const float* b = grad_first;
          for (Index in_row = loop0.count; in_row > 0; in_row -= max_length) {
            const Index length = std::min(in_row, max_length);
            if (kCutsSums && summed + length > max_length) {
              move_to_totals(sums, totals);
              summed = 0;
            }
            summed += length;
            const float* const end = b + length * loop0.grad_stride;
            do {
              multiply_add<kRows, kColumns, kKernel>(sums, StridedRows{a, row_stride}, b);
              fetch.advance();
              a += loop0.x_stride;
              b += loop0.grad_stride;
            } while (b != end);
          }
          x_first += loop1.x_stride;
          grad_first += loop1.grad_stride;
        }
      }
    }
    shared_fetch = fetch;
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FSCONV_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        if constexpr (kCutsSums) sums[i][j] += load(totals[i][j]);
        add_to(out + i * width + j * kLanes, sums[i][j]);
      }
    }
  }
};

FSCONV_TARGET_END
