// Max-pooling of a slab that is still in the cache, and the gradient of ReLU and max-pool together.
#pragma once

#include <algorithm>
#include <vector>

#include "boxes.h"
#include "dtypes.h"
#include "kernels.h"
#include "runtime.h"
#include "simd.h"
#include "staging.h"

FSCONV_TARGET_BEGIN

// The offset of each cell of a pooling window from its first, in row-major order.
struct WindowCells {
  Index count = 0;
  Index offset[256];

  WindowCells(const View& maps, const Triple& pool) {
    for (Index d = 0; d < pool[0]; ++d) {
      for (Index h = 0; h < pool[1]; ++h) {
        for (Index w = 0; w < pool[2]; ++w) offset[count++] = maps.offset(0, d, h, w);
      }
    }
  }
};

template <class Format>
void round_to(float* values, Index count) {
  for (Index i = 0; i < count; i += 4) {
    Float4& four = *reinterpret_cast<Float4*>(values + i);
    four = Format::widen(Format::narrow(four));
  }
}

// `full` is vector-padded scratch memory that has been through ReLU. As in torch, the first of equal values
// wins, and so does the last NaN.
void max_pool(const View& full, const Triple& pool, const View& out, const View& positions,
              Scratch (&scratch)[2]) {
  // Values that round to the same 16 bits tie in the unfused layers, so they must tie here.
  const Index count = full.size[kBatch] * full.stride[kBatch];
  if (out.dtype == Dtype::bf16) round_to<BFloat16>(full.floats(), count);
  if (out.dtype == Dtype::f16) round_to<Float16>(full.floats(), count);

  const View staged_out = stage_output(out, scratch[0]);
  const View staged_positions = stage_output(positions, scratch[1]);
  const WindowCells cells(full, pool);
  const Index channels = out.size[kChannel];
  auto group_at = [](const View& maps, Index group, Index n, Index d, Index h, Index w) {
    return maps.floats() + maps.offset(n, d, h, w) + group * maps.stride[kGroup];
  };
  FSCONV_FOR_EACH_ROW(out) {
    for (Index w = 0; w < out.size[kWidth]; ++w) {
      for (Index group = 0; group < out.size[kGroup]; ++group) {
        const float* window = group_at(full, group, n, d * pool[0], h * pool[1], w * pool[2]);
        float* maximum = group_at(staged_out, group, n, d, h, w);
        float* position = group_at(staged_positions, group, n, d, h, w);
        for (Index c = 0; c < channels; c += kLanes) {
          Vec best = load(window + c);
          Vec best_cell{}, this_cell{};
          for (Index cell = 1; cell < cells.count; ++cell) {
            const Vec value = load(window + cells.offset[cell] + c);
            const auto wins = (value > best) | (value != value);
            this_cell += 1.0f;
            best = wins ? value : best;
            best_cell = wins ? this_cell : best_cell;
          }
          store(maximum + c, best);
          store(position + c, best <= 0 ? broadcast(kBlocked) : best_cell);
        }
      }
    }
  }
  write_back(out, staged_out);
  write_back(positions, staged_positions);
}

// One pixel of a pooled gradient. Either `out` or `positions` is null.
struct PooledPixel {
  const float *grad, *out, *positions;

  // The gradient that ReLU lets through, for a vector of channels from c on.
  FSCONV_INLINE Vec passed_grad(Index c) const {
    const auto blocked = positions ? load(positions + c) == kBlocked : load(out + c) <= 0;
    return blocked ? Vec{} : load(grad + c);
  }
  // The cell of the window that it goes to.
  FSCONV_INLINE Vec cell(Index c) const { return positions ? load(positions + c) : Vec{}; }
};

// A box of a pooled gradient, staged in the vector-padded layout.
class PooledSlab {
 public:
  void stage(const PooledGradient& source, const Box& box) {
    grad_ = stage_input(crop(source.grad, box), scratch_[0]);
    is_pooled_ = static_cast<bool>(source.positions);
    saved_ = stage_input(crop(is_pooled_ ? source.positions : source.out, box), scratch_[1]);
  }

  const View& grad() const { return grad_; }

  FSCONV_INLINE PooledPixel at(Index n, Index d, Index h, Index w) const {
    const float* grad = grad_.floats() + grad_.offset(n, d, h, w);
    const float* saved = saved_.floats() + saved_.offset(n, d, h, w);
    return is_pooled_ ? PooledPixel{grad, nullptr, saved} : PooledPixel{grad, saved, nullptr};
  }

 private:
  View grad_;
  View saved_;  // by the forward pass: the positions, or without a pool the output
  bool is_pooled_;
  Scratch scratch_[2];
};

void unpool_slab(const PooledGradient& source, const Box& box, const View& full, PooledSlab& slab,
                 Scratch& scratch) {
  const Triple& pool = source.pool;
  const Index channels = full.size[kChannel];
  slab.stage(source, box);

  // The last slab along an axis also takes the pixels that no window covers. Their gradient is zero.
  Box full_box = before_pooling(box, pool);
  const Triple covered{full_box[1].size(), full_box[2].size(), full_box[3].size()};
  for (int i = 1; i < 4; ++i) {
    if (box[i].end == source.grad.size[kBoxAxes[i]]) full_box[i].end = full.size[kBoxAxes[i]];
  }
  const View target = crop(full, full_box);
  const View staged = stage_output(target, scratch);
  FSCONV_FOR_EACH_ROW(staged) {
    const bool row_has_windows = d < covered[0] && h < covered[1];
    for (Index w = row_has_windows ? covered[2] : 0; w < staged.size[kWidth]; ++w) {
      std::fill_n(staged.floats() + staged.offset(n, d, h, w), channels, 0.0f);
    }
  }

  const WindowCells cells(staged, pool);
  FSCONV_FOR_EACH_ROW(slab.grad()) {
    for (Index w = 0; w < box[3].size(); ++w) {
      const PooledPixel pixel = slab.at(n, d, h, w);
      float* window = staged.floats() + staged.offset(n, d * pool[0], h * pool[1], w * pool[2]);
      for (Index c = 0; c < channels; c += kLanes) {
        const Vec value = pixel.passed_grad(c);
        const Vec best_cell = pixel.cell(c);
        Vec this_cell{};
        for (Index cell = 0; cell < cells.count; ++cell) {
          store(window + cells.offset[cell] + c, best_cell == this_cell ? value : Vec{});
          this_cell += 1.0f;
        }
      }
    }
  }
  write_back(target, staged);
}

// Writes the gradient of the convolution's output, before ReLU and pooling, to `full`.
void unpool(const PooledGradient& source, const View& full, const Options& options) {
  constexpr Index kSlabFloats = 1 << 14;
  const int threads = threads_for(full.elements() / 2.0, options.threads);
  const Index window_floats = round_up(full.size[kChannel], kLanes) * product(source.pool);
  const BoxPartition slabs(source.grad, kSlabFloats / window_floats);
  std::vector<PooledSlab> pooled(threads);
  std::vector<Scratch> scratch(threads);
  parallel_for(slabs.count(), threads, [&](Index task, int thread) {
    unpool_slab(source, slabs[task], full, pooled[thread], scratch[thread]);
  });
}

FSCONV_TARGET_END
