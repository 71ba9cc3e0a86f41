// Applies stencils, which are signed sums of pixels, at each patch of a slab. That is the Winograd kernel's
// transform of the input, and of the output's gradient.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <vector>

#include "boxes.h"
#include "runtime.h"
#include "simd.h"
#include "winograd_cover.h"

FSCONV_TARGET_BEGIN

// Channels-last maps in whole vectors, which read as zero outside a box.
struct PaddedMaps {
  const float* origin;  // of the coordinates, which may lie outside the memory
  Extents stride;
  Box box;
  Index channels;
  const float* zeros;  // as many as there are channels

  Index offset(const Triple& position) const {
    return position[0] * stride[kDepth] + position[1] * stride[kHeight] + position[2] * stride[kWidth];
  }
};

template <int kLevels>
FSCONV_INLINE Vec stencil_sum(const float* const* pixels, const Vec* signs, Index channel) {
  if constexpr (kLevels == 0) {
    return load(*pixels + channel);
  } else {
    const Vec near = stencil_sum<kLevels - 1>(pixels, signs, channel);
    const Vec far = stencil_sum<kLevels - 1>(pixels + (1 << (kLevels - 1)), signs, channel);
    return near + signs[kLevels - 1] * far;
  }
}

// Stencils that each fill a plane. They run together, a few patches at a time, so that the pixels that they
// have in common are read from L1.
class StencilSet {
 public:
  // The plane starts `plane_offset` floats into the target. It has `margin` more patches than the slab.
  void add(const Stencil& stencil, Index plane_offset, const Triple& margin = {}) {
    Member member{stencil.levels, {}, stencil.sign, plane_offset, margin};
    for (int i = 0; i < stencil.pixels(); ++i) {
      const Triple offset = stencil.offset(i);
      member.pixels[i] = std::find(offsets_.begin(), offsets_.end(), offset) - offsets_.begin();
      if (member.pixels[i] == offsets_.size()) offsets_.push_back(offset);
    }
    for (int i = 0; i < 3; ++i) margin_[i] = std::max(margin_[i], margin[i]);
    members_.push_back(member);
  }

  // `target` gives the strides from patch to patch, and starts at the first patch of the slab.
  void apply(const PaddedMaps& maps, const std::array<PatchAxis, 3>& axes, const Box& slab,
             const View& target, Scratch& scratch) const {
    Addresses* const addresses = scratch.uninitialized<Addresses>(offsets_.size());
    Batch batch{};
    for (Index n = 0; n < slab[0].size(); ++n) {
      for (Index d = 0; d < slab[1].size() + margin_[0]; ++d) {
        for (Index h = 0; h < slab[2].size() + margin_[1]; ++h) {
          const Index depth = axes[0].position(slab[1].begin + d) * axes[0].in_stride;
          const Index height = axes[1].position(slab[2].begin + h) * axes[1].in_stride;
          const Index row = (slab[0].begin + n) * maps.stride[kBatch] + maps.offset({depth, height, 0});
          float* const out = target.floats() + target.offset(n, d, h, 0);
          for (Index w = 0; w < slab[3].size() + margin_[2]; ++w) {
            const Index column = axes[2].position(slab[3].begin + w) * axes[2].in_stride;
            const int i = batch.count++;
            batch.position[0][i] = depth;
            batch.position[1][i] = height;
            batch.position[2][i] = column;
            batch.in[i] = row + column * maps.stride[kWidth];
            batch.out[i] = out + w * target.stride[kWidth];
            batch.beyond_slab[i] = {d - slab[1].size(), h - slab[2].size(), w - slab[3].size()};
            if (batch.count == kBatchPatches) run_batch(batch, maps, addresses);
          }
        }
      }
    }
    if (batch.count > 0) run_batch(batch, maps, addresses);
  }

 private:
  static constexpr int kBatchPatches = 8;
  using Addresses = std::array<std::uintptr_t, kBatchPatches>;  // of one of `offsets_`, at each patch

  struct Member {
    int levels;
    std::array<size_t, 1 << kMaxLevels> pixels;  // in `offsets_`
    std::array<float, kMaxLevels> signs;
    Index plane_offset;
    Triple margin;
  };

  // A few patches that follow one another.
  struct Batch {
    Index position[3][kBatchPatches];
    Index in[kBatchPatches];  // the offset of that position in the maps
    float* out[kBatchPatches];
    Triple beyond_slab[kBatchPatches];  // negative for a patch of the slab itself
    int count;
  };

  void run_batch(Batch& batch, const PaddedMaps& maps, Addresses* addresses) const {
    for (size_t pixel = 0; pixel < offsets_.size(); ++pixel) {
      addresses[pixel] = locate(offsets_[pixel], batch, maps);
    }
    for (const Member& member : members_) {
      if (member.levels == 0) sum_pixels<0>(member, batch, addresses, maps.channels);
      if (member.levels == 1) sum_pixels<1>(member, batch, addresses, maps.channels);
      if (member.levels == 2) sum_pixels<2>(member, batch, addresses, maps.channels);
      if (member.levels == 3) sum_pixels<3>(member, batch, addresses, maps.channels);
    }
    batch.count = 0;
  }

  // It has no branches, so that the compiler can take all patches in one vector.
  static FSCONV_INLINE Addresses locate(const Triple& offset, const Batch& batch, const PaddedMaps& maps) {
    const auto origin = reinterpret_cast<std::uintptr_t>(maps.origin) + maps.offset(offset) * sizeof(float);
    const auto zeros = reinterpret_cast<std::uintptr_t>(maps.zeros);
    Addresses addresses;
    _Pragma("GCC unroll 1") for (int i = 0; i < kBatchPatches; ++i) {
      Index signs = 0;  // negative once the pixel lies outside along some axis
      FSCONV_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        const Index position = batch.position[axis][i] + offset[axis];
        signs |= (position - maps.box[axis + 1].begin) | (maps.box[axis + 1].end - 1 - position);
      }
      const std::uintptr_t inside = origin + batch.in[i] * sizeof(float);
      addresses[i] = signs < 0 ? zeros : inside;
    }
    return addresses;
  }

  template <int kLevels>
  static FSCONV_INLINE void sum_pixels(const Member& member, const Batch& batch, const Addresses* addresses,
                                       Index channels) {
    Vec signs[kMaxLevels] = {};
    FSCONV_UNROLL
    for (int level = 0; level < kLevels; ++level) signs[level] = broadcast(member.signs[level]);
    for (int i = 0; i < batch.count; ++i) {
      const Triple& beyond = batch.beyond_slab[i];
      if (beyond[0] >= member.margin[0] || beyond[1] >= member.margin[1] || beyond[2] >= member.margin[2])
        continue;
      const float* pixels[1 << kLevels];
      FSCONV_UNROLL
      for (int j = 0; j < 1 << kLevels; ++j)
        pixels[j] = reinterpret_cast<const float*>(addresses[member.pixels[j]][i]);
      float* const out = batch.out[i] + member.plane_offset;
      for (Index c = 0; c < channels; c += kLanes) store(out + c, stencil_sum<kLevels>(pixels, signs, c));
    }
  }

  std::vector<Triple> offsets_;  // of all the pixels that are read, from a patch's position
  std::vector<Member> members_;
  Triple margin_{};  // the largest
};

FSCONV_TARGET_END
