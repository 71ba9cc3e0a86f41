// How the sparse kernel divides a problem into tasks. The kernel and its cost model both work from this.
#pragma once

#include <algorithm>

#include "problem.h"
#include "runtime.h"
#include "simd.h"

FSCONV_TARGET_BEGIN

// The sparse kernel takes the input channels a line at a time: as many as fill one cache line.
constexpr Index kLineChannels = kCacheLineBytes / sizeof(float);
constexpr int kLineVectors = kLineChannels / kLanes;
// The rows of its tile are taps. Each takes an address register, and two vector registers hold operands.
constexpr int kMaxSparseRows = std::min(9, (FSCONV_REGISTERS - 2) / kLineVectors);

// The positions along a spatial axis at which the outputs, before pooling, have their offset of zero.
Range strided_outputs(const SparseBackward& problem, const Geometry& geometry, int axis) {
  const Index outputs = problem.source.grad.spatial_size()[axis] * problem.source.pool[axis];
  return {0, (outputs - 1) * geometry.stride[axis] + 1};
}

// A task is a range of images, which is one split of the weight gradient's sum, and a range of lines.
// Each split needs its own partial sums, and each range of lines has to list the non-zeros again.
struct SparseTasks {
  static constexpr Index kMaxPartialSums = 1 << 25;

  const Index taps, out_channels, lines;
  const Index line_weights;  // the weights of one line: [output channel][tap][input channel]
  const int threads;
  const Index splits, line_parts;

  SparseTasks(const SparseBackward& problem, int available_threads)
      : taps(problem.weight.size[kTap]),
        out_channels(problem.weight.size[kChannel]),
        lines(ceil_div(problem.weight.size[kIn], kLineChannels)),
        line_weights(out_channels * taps * kLineChannels),
        threads(threads_for(static_cast<double>(problem.source.grad.pixels()) * lines * line_weights / kLanes,
                            available_threads)),
        splits(std::clamp<Index>(kMaxPartialSums / (lines * line_weights), 1,
                                 std::min<Index>(problem.x.size[kBatch], threads))),
        line_parts(std::min(lines, ceil_div(threads, splits))) {}

  Index count() const { return splits * line_parts; }
};

FSCONV_TARGET_END
