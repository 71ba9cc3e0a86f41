// How the implicit GEMM lays out its weights and its input.
//
// A convolution is the matrix product out[M, N] = A[M, K] * B[K, N], where M counts output pixels, N output
// channels, and K pairs of a tap and an input channel. It is implicit because A is never built: its rows are
// read from a channels-last input, at the offset of each tap.
//
// B, the weight, is packed into panels. A panel holds all of K for the columns of one tile, as
// [tap][K step][width]. What a lane and a K step are depends on the kernel:
//
//   kernel        a lane is          a K step is                 one matrix product for each
//   gemm          an output channel  an input channel            group
//   gemm_bf16     an output channel  two input channels          group
//   gemm_grouped  a group            an input channel            output channel of a group
//   gemm_dot      an input channel   a vector of input channels  group
#pragma once

#include <algorithm>

#include "kernels.h"
#include "panel_cache.h"
#include "runtime.h"
#include "simd.h"
#include "staging.h"

FSCONV_TARGET_BEGIN

// Packing a panel costs about as much as multiplying this many pixels by it.
constexpr Index kPackingCostInPixels = 8;

// The N of each matrix product, for a weight of (output channels, input channels).
Index gemm_n(Kernel kernel, const View& weight) {
  return weight.size[kernel == Kernel::gemm_grouped ? kGroup : kChannel];
}

// The K steps of each tap. For gemm_bf16, that is before the input channels are paired.
Index gemm_k_steps(Kernel kernel, const View& weight) {
  return kernel == Kernel::gemm_dot ? ceil_div(weight.size[kIn], kLanes) : weight.size[kIn];
}

struct GemmLayout {
  Kernel kernel;
  Index taps;
  Index matrices;  // independent matrix products
  Index n;         // of each
  Index k_steps;   // of each tap
  Index width;     // floats in a K step of a panel
  Index block_n;   // outputs that a panel gives for each pixel
  Index n_blocks;  // panels in each matrix; panel `matrix * n_blocks + n_block` is one of them
  Index panel_tap_stride, panel_k_stride;
  Index x_k_stride;
  PixelStrides x_strides;

  // With `taps_inside`, a panel is [K step][tap][width]. That is closer to how torch stores the weight, so
  // it is quicker to pack, but it is slower to read many times.
  GemmLayout(const View& weight, const KernelChoice& choice, bool taps_inside = false)
      : kernel(choice.kernel),
        taps(weight.size[kTap]),
        matrices(weight.size[kernel == Kernel::gemm_grouped ? kChannel : kGroup]),
        n(gemm_n(kernel, weight)),
        k_steps(gemm_k_steps(kernel, weight)),
        width(choice.columns * kLanes),
        block_n(kernel == Kernel::gemm_dot ? 1 : width),
        n_blocks(ceil_div(n, block_n)) {
    if (taps_inside && kernel != Kernel::gemm_dot) {
      panel_tap_stride = width;
      panel_k_stride = taps * width;
    } else {
      panel_tap_stride = k_steps * width;
      panel_k_stride = width;
    }
    const Index groups = weight.size[kGroup];
    if (kernel == Kernel::gemm_grouped) {  // a pixel is [channel][group]
      x_k_stride = round_up(groups, kLanes);
      x_strides = {1, x_k_stride, k_steps * x_k_stride};
    } else {  // a pixel is [group][channel]
      x_k_stride = kernel == Kernel::gemm_dot ? kLanes : 1;
      x_strides = {k_steps * x_k_stride, 1, groups * k_steps * x_k_stride};
    }
  }

  // The layout once each two input channels have become one pair of bfloat16 values.
  GemmLayout paired() const {
    GemmLayout half = *this;
    half.k_steps /= 2;
    half.panel_tap_stride /= 2;
    half.x_strides.group /= 2;
    half.x_strides.pixel /= 2;
    return half;
  }

  Index panels() const { return matrices * n_blocks; }
  Index panel_size() const { return taps * k_steps * width; }
  double vector_operations(Index pixels) const {
    return static_cast<double>(pixels) * panels() * panel_size() / kLanes;
  }

  // `cover` is the id of a Winograd cover whose terms are the taps, or zero.
  Panels::Key key(bool transposed, Index cover = 0) const {
    return {static_cast<Index>(kernel), kLanes, width, matrices, transposed, cover};
  }

  // The most output channels for one task. In gemm_grouped they also divide the input, which comes from
  // memory fastest in whole pixels, and their weights are few.
  Index task_channels(Index usual) const { return kernel == Kernel::gemm_grouped ? 512 : usual; }

  Range n_range(Range blocks) const { return {blocks.begin * block_n, std::min(n, blocks.end * block_n)}; }

  // The columns of a tile; the last block of a matrix may need fewer than the others.
  int columns_of(Index n_block) const { return ceil_div(n_range({n_block, n_block + 1}).size(), kLanes); }

  // Where a panel's inputs start within a pixel.
  Index x_offset(Index matrix, Index n_block) const {
    return kernel == Kernel::gemm_grouped ? n_block * width : matrix * x_strides.group;
  }

  // The part of a weight, a bias or the output maps that some panels cover. Its group axis counts the
  // matrices, and its channel axis N.
  View covered(const View& tensor, Range some_matrices, Range some_n_blocks) const {
    const View by_matrix = kernel == Kernel::gemm_grouped ? tensor.swapped(kGroup, kChannel) : tensor;
    return by_matrix.slice(kGroup, some_matrices).slice(kChannel, n_range(some_n_blocks));
  }
  View covered(const View& tensor, Index panel) const {
    const Index matrix = panel / n_blocks;
    const Index n_block = panel % n_blocks;
    return covered(tensor, {matrix, matrix + 1}, {n_block, n_block + 1});
  }

  // The panel at `data`, seen with the sizes of the weights that it covers.
  View panel_view(float* data, const View& weights) const {
    const Index input_stride = kernel == Kernel::gemm_dot ? 1 : panel_k_stride;
    return {data, Dtype::f32, weights.size, {0, 0, 1, input_stride, 0, panel_tap_stride}};
  }
};

FSCONV_TARGET_END
