// The Winograd kernel's transforms of the weights, of their gradient, and of the sums into outputs.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "boxes.h"
#include "copy.h"
#include "gemm_layout.h"
#include "runtime.h"
#include "simd.h"
#include "winograd_cover.h"

FSCONV_TARGET_BEGIN

// ---- Weights ----

// Weights are transformed for so many input channels at a time, which stay in L1.
constexpr Index kStepsPerTransform = 8;

// The part of a panel for these weights, as [K step][tap][width]. That is quick to copy to and from torch's.
View taps_inside(const View& weights, Index width, Scratch& scratch) {
  const Index step_stride = weights.size[kTap] * width;
  float* const data = scratch.uninitialized(weights.size[kIn] * step_stride);
  if (weights.size[kChannel] < width) std::fill_n(data, weights.size[kIn] * step_stride, 0.0f);
  return {data, Dtype::f32, weights.size, {0, 0, 1, step_stride, 0, width}};
}

// Fills the K steps of a panel that `weights` covers. `panel` points at the first of them, in the first term.
void transform_weights(const WinogradCover& cover, const View& weights, const GemmLayout& layout,
                       float* panel, Scratch& scratch) {
  const Index width = layout.width;
  const View taps = taps_inside(weights, width, scratch);
  copy(taps, weights);
  const Index steps = weights.size[kIn];
  const Index step_stride = taps.stride[kIn];
  for (const WinogradTerm& term : cover.terms) {
    for (Index c = 0; c < width; c += kLanes) {
      Vec sums[kStepsPerTransform] = {};
      for (const WinogradTerm::Share& share : term.taps) {
        const float* const tap = taps.floats() + share.tap * width + c;
        FSCONV_UNROLL
        for (int k = 0; k < kStepsPerTransform; ++k) {
          if (k < steps) sums[k] += share.factor * load(tap + k * step_stride);
        }
      }
      FSCONV_UNROLL
      for (int k = 0; k < kStepsPerTransform; ++k) {
        if (k < steps) store(panel + k * width + c, sums[k]);
      }
    }
    panel += layout.panel_tap_stride;
  }
}

// The transpose: from the gradients of the terms, in `splits` partial sums, to those of the taps.
// Returns whether they are all finite.
bool transform_weight_gradient(const WinogradCover& cover, const float* panel, const GemmLayout& layout,
                               Index splits, Index split_stride, const View& weights, Scratch& scratch) {
  const Index width = layout.width;
  const View taps = taps_inside(weights, width, scratch);
  const Index steps = weights.size[kIn];
  const Index step_stride = taps.stride[kIn];
  std::fill_n(taps.floats(), steps * step_stride, 0.0f);
  for (const WinogradTerm& term : cover.terms) {
    for (Index c = 0; c < width; c += kLanes) {
      Vec sums[kStepsPerTransform] = {};
      for (Index split = 0; split < splits; ++split) {
        FSCONV_UNROLL
        for (int k = 0; k < kStepsPerTransform; ++k) {
          if (k < steps) sums[k] += load(panel + split * split_stride + k * width + c);
        }
      }
      for (const WinogradTerm::Share& share : term.taps) {
        float* const tap = taps.floats() + share.tap * width + c;
        const Vec factor = broadcast(share.factor);
        FSCONV_UNROLL
        for (int k = 0; k < kStepsPerTransform; ++k) {
          if (k < steps) add_to(tap + k * step_stride, factor * sums[k]);
        }
      }
    }
    panel += layout.panel_tap_stride;
  }
  copy(weights, taps);
  return all_finite(taps.floats(), steps * step_stride);
}

// ---- Outputs ----

// Where the sums of a patch lie: a panel's width of them for each point that has terms.
struct PointSums {
  static constexpr Index kAbsent = -1;
  std::vector<Index> offset;  // by point
  Index patch_stride = 0;

  PointSums(const WinogradCover& cover, Index width) {
    for (const Point& point : cover.points) {
      offset.push_back(point.terms.size() > 0 ? patch_stride : kAbsent);
      if (point.terms.size() > 0) patch_stride += width;
    }
    patch_stride += kLanes;  // which spreads the rows of a tile over cache sets
  }
};

// The 2**kLevels outputs from the sums at 4**kLevels points.
template <int kLevels>
FSCONV_INLINE void combine_points(const float* sums, const Index* offsets, Vec* outputs) {
  if constexpr (kLevels == 0) {
    *outputs = *offsets == PointSums::kAbsent ? Vec{} : load(sums + *offsets);
  } else {
    constexpr int kHalf = 1 << (kLevels - 1);
    Vec m[kLevelPoints][kHalf];
    FSCONV_UNROLL
    for (int point = 0; point < kLevelPoints; ++point) {
      combine_points<kLevels - 1>(sums, offsets + point * kHalf * kHalf, m[point]);
    }
    FSCONV_UNROLL
    for (int i = 0; i < kHalf; ++i) {
      outputs[i] = (m[1][i] + m[2][i]) + m[0][i];
      outputs[kHalf + i] = (m[1][i] - m[2][i]) + m[3][i];
    }
  }
}

template <int kLevels>
bool transform_phase(const WinogradCover& cover, Index phase, const PointSums& points, const View& sums,
                     const float* bias, bool apply_relu, const View& out) {
  constexpr int kOutputs = 1 << kLevels;
  Index point_offsets[kOutputs * kOutputs], output_offsets[kOutputs];
  std::copy_n(&points.offset[phase * kOutputs * kOutputs], kOutputs * kOutputs, point_offsets);
  const Triple* const phase_outputs = &cover.outputs[phase * kOutputs];
  for (int i = 0; i < kOutputs; ++i) {
    output_offsets[i] = out.offset(0, phase_outputs[i][0], phase_outputs[i][1], phase_outputs[i][2]);
  }
  const Index channels = out.size[kChannel];
  Vec all_marks{};
  FSCONV_FOR_EACH_ROW(sums) {
    const Index depth = cover.axes[0].position(d) * cover.axes[0].out_stride;
    const Index height = cover.axes[1].position(h) * cover.axes[1].out_stride;
    Index columns_end[kOutputs];  // from this position on, a patch lacks that output
    for (int i = 0; i < kOutputs; ++i) {
      const Triple& offset = phase_outputs[i];
      const bool has_row = depth + offset[0] < out.size[kDepth] && height + offset[1] < out.size[kHeight];
      columns_end[i] = has_row ? out.size[kWidth] - offset[2] : 0;
    }
    for (Index w = 0; w < sums.size[kWidth]; ++w) {
      const Index column = cover.axes[2].position(w) * cover.axes[2].out_stride;
      const float* const patch = sums.floats() + sums.offset(n, d, h, w);
      float* const first_output = out.floats() + out.offset(n, depth, height, column);
      for (Index c = 0; c < channels; c += kLanes) {
        Vec outputs[kOutputs];
        combine_points<kLevels>(patch + c, point_offsets, outputs);
        Vec marks{};
        FSCONV_UNROLL
        for (int i = 0; i < kOutputs; ++i) {
          if (column >= columns_end[i]) continue;
          const Vec value = outputs[i] + load(bias + c);
          const Vec mark = value * 0.0f;  // NaN unless the value is finite
          marks += mark;
          store(first_output + output_offsets[i] + c, (apply_relu ? relu(value) : value) + mark);
        }
        all_marks += marks;
      }
    }
  }
  return sum_lanes(all_marks) == 0;
}

// Writes a slab's outputs, with their bias, to `out`, which is vector-padded. Those that are not finite
// before ReLU become NaN, and the result says whether there were none.
bool transform_outputs(const WinogradCover& cover, const PointSums& points, const View& sums,
                       const float* bias, bool apply_relu, const View& out) {
  constexpr std::array kByLevels{transform_phase<1>, transform_phase<2>, transform_phase<3>};
  bool is_finite = true;
  for (size_t phase = 0; phase < cover.outputs.size() >> cover.levels; ++phase) {
    is_finite &= kByLevels[cover.levels - 1](cover, phase, points, sums, bias, apply_relu, out);
  }
  return is_finite;
}

FSCONV_TARGET_END
