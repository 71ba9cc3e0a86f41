// What the bindings hand to the kernels: pointers, sizes and strides, with nothing of torch.
#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace fsconv {

using Index = std::int64_t;
using Triple = std::array<Index, 3>;

enum class Dtype { f32, bf16, f16, u8 };

constexpr Index size_of(Dtype dtype) {
  if (dtype == Dtype::f32) return 4;
  return dtype == Dtype::u8 ? 1 : 2;
}

// Every tensor is seen with six axes:
//   feature maps  (batch, group, channel in the group, depth, height, width)
//   a weight      (1, group, output channel, input channel, 1, tap)
//   a bias        (1, group, channel, 1, 1, 1)
enum Axis { kBatch, kGroup, kChannel, kDepth, kHeight, kWidth, kAxes, kIn = kDepth, kTap = kWidth };
using Extents = std::array<Index, kAxes>;

struct Range {
  Index begin, end;
  Index size() const { return end - begin; }
};

// A strided tensor; strides count elements. An absent one has no data.
struct View {
  void* data = nullptr;
  Dtype dtype = Dtype::f32;
  Extents size{}, stride{};

  explicit operator bool() const { return data != nullptr; }
  float* floats() const { return static_cast<float*>(data); }
  Triple spatial_size() const { return {size[kDepth], size[kHeight], size[kWidth]}; }
  Index area() const { return size[kDepth] * size[kHeight] * size[kWidth]; }  // pixels in one image
  Index pixels() const { return size[kBatch] * area(); }
  Index elements() const { return pixels() * size[kGroup] * size[kChannel]; }

  Index offset(Index n, Index d, Index h, Index w) const {
    return n * stride[kBatch] + d * stride[kDepth] + h * stride[kHeight] + w * stride[kWidth];
  }
  View slice(int axis, Range range) const {
    View part = *this;
    part.data = static_cast<char*>(data) + range.begin * stride[axis] * size_of(dtype);
    part.size[axis] = range.size();
    return part;
  }
  View swapped(int a, int b) const {
    View other = *this;
    std::swap(other.size[a], other.size[b]);
    std::swap(other.stride[a], other.stride[b]);
    return other;
  }
};

class PanelCache;
struct WinogradCover;

// Tap t joins output position p to input position p * stride + offsets[t], where that exists.
struct Geometry {
  std::vector<Triple> offsets;
  Triple stride;
  // What winograd_covers has found, for the convolution and for its transpose.
  mutable std::shared_ptr<const std::vector<WinogradCover>> covers[2] = {};
};

// The offset at which a tap reads its input, with a stride of one.
inline Triple input_offset(const Triple& offset, bool transposed) {
  return transposed ? Triple{-offset[0], -offset[1], -offset[2]} : offset;
}

// The position of a pooling window in which ReLU lets nothing through.
constexpr float kBlocked = 255;

// out = conv(x, weight) + bias, or the transposed convolution, which is the input gradient.
// A fused block goes on to apply ReLU and a max-pool.
struct Convolution {
  View x, weight, bias, out;
  bool transposed = false;
  bool relu = false;
  Triple pool{1, 1, 1};         // the size of the pooling window; `out` has the size after pooling
  View positions;               // gets the cell of each window that holds its maximum
  PanelCache* cache = nullptr;  // only for a weight that never changes

  bool is_pooled() const { return pool != Triple{1, 1, 1}; }

  // The weight with the channels of `out` first, also when transposed.
  View out_by_in() const { return transposed ? weight.swapped(kChannel, kIn) : weight; }
};

struct WeightGradient {
  View x, grad, weight_out, bias_out;
};

// The gradient of a fused block's output, with what its forward pass saved. The group axis has size 1.
struct PooledGradient {
  View grad, out, positions;  // with a pool `out` is absent, and without one `positions` is
  Triple pool;
};

struct SparseBackward {
  PooledGradient source;
  View x, weight;
  View x_out, weight_out, bias_out;  // the gradients to fill; the first, or the other two, may be absent
};

}  // namespace fsconv
