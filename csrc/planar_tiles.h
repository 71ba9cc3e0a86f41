// The micro-kernels of the planar kernel. The lanes of a vector are neighbouring pixels of a plane, and the
// columns of a tile are output channels.
#pragma once

#include <algorithm>

#include "simd.h"
#include "tile.h"

FSCONV_TARGET_BEGIN

// One term of an output's sum: an input channel and a tap.
struct Term {
  Index shift;   // in the input planes of a group
  Index weight;  // its index among the weights of an output channel
};

// The few output channels of one group that are the columns of a tile.
struct ChannelBlock {
  const float* x;  // the input planes of the group
  const Term* terms;
  Index term_count;
  Index weight_stride;  // from one output channel to the next
  float* planes;        // of the output, or of its gradient
  Index plane_stride;
};

// The rows are vectors of pixels, one after another.
template <int kRows, int kColumns, Kernel>
struct PlanarForwardTile {
  // `pixels` holds a whole number of tiles.
  static void run(const ChannelBlock& block, const float* weights, const float* bias, bool apply_relu,
                  Range pixels) {
    const auto [x, terms, term_count, weight_stride, planes, plane_stride] = block;
    for (Index pixel = pixels.begin; pixel < pixels.end; pixel += kRows * kLanes) {
      // This runs once even for a phase that has no terms, which still needs its bias.
      for (Index begin = 0; begin < term_count || begin == 0; begin += kMaxSumLength) {
        const Index end = std::min(term_count, begin + kMaxSumLength);
        // Weights are broadcast and pixels loaded, so it is the transpose of the GEMM's tile.
        Vec sums[kColumns][kRows] = {};
        for (const Term* term = terms + begin; term != terms + end; ++term) {
          multiply_add<kColumns, kRows, Kernel::gemm>(
              sums, StridedRows{weights + term->weight, weight_stride}, x + pixel + term->shift);
        }
        FSCONV_UNROLL
        for (int j = 0; j < kColumns; ++j) {
          FSCONV_UNROLL
          for (int i = 0; i < kRows; ++i) {
            float* out = planes + j * plane_stride + pixel + i * kLanes;
            const Vec value = sums[j][i] + (begin != 0 ? load(out) : broadcast(bias[j]));
            store(out, apply_relu && end == term_count ? relu(value) : value);
          }
        }
      }
    }
  }
};

// The rows are terms. Each sum is the dot product of a shifted input plane with a plane of the gradient.
template <int kRows, int kColumns, Kernel>
struct PlanarWeightGradTile {
  // Adds to `out`, which is laid out as the block's weights are.
  static void run(const ChannelBlock& block, const Term* terms, Index length, double* out) {
    const StridedRows grad{block.planes, block.plane_stride};
    const float* x[kRows];
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) x[i] = block.x + terms[i].shift;
    alignas(64) float totals[kRows][kColumns][kLanes] = {};
    for (Index begin = 0; begin < length; begin += kMaxSumLength * kLanes) {
      keep_in_memory(totals);
      const Index end = std::min(length, begin + kMaxSumLength * kLanes);
      Vec sums[kRows][kColumns] = {};
      for (Index pixel = begin; pixel < end; pixel += kLanes) {
        // The order is such that the operand with fewer vectors waits in registers.
        FSCONV_UNROLL
        for (int k = 0; k < kRows * kColumns; ++k) {
          const int i = kRows > kColumns ? k / kColumns : k % kRows;
          const int j = kRows > kColumns ? k % kColumns : k / kRows;
          sums[i][j] += load(x[i] + pixel) * load(grad[j] + pixel);
        }
      }
      FSCONV_UNROLL
      for (int i = 0; i < kRows; ++i) {
        FSCONV_UNROLL
        for (int j = 0; j < kColumns; ++j) add_to(totals[i][j], sums[i][j]);
      }
    }
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FSCONV_UNROLL
      for (int j = 0; j < kColumns; ++j) {
        out[j * block.weight_stride + terms[i].weight] += sum_lanes(load(totals[i][j]));
      }
    }
  }
};

FSCONV_TARGET_END
