// The micro-kernels of the sparse kernel. The rows of a tile are taps, and its columns one line of channels.
#pragma once

#include <cstdint>
#include <vector>

#include "simd.h"
#include "sparse_lists.h"
#include "sparse_tasks.h"

FSCONV_TARGET_BEGIN

template <int kRows>
struct SparseTile {
  using Sums = Vec[kRows][kLineVectors];

  // The line of each tap, around one place of a plane.
  struct PlaneLines {
    float* const (&taps)[kRows];
    Index place;
    FSCONV_INLINE float* operator[](int t) const { return taps[t] + place; }
  };
  // The line of each tap, among the weights of one output channel.
  struct WeightLines {
    float* first;
    FSCONV_INLINE float* operator[](int t) const { return first + t * kLineChannels; }
  };

  template <class Lines>
  static FSCONV_INLINE void add_scaled(Sums& sums, float value, const Lines& lines) {
    FSCONV_UNROLL
    for (int t = 0; t < kRows; ++t) {
      FSCONV_UNROLL
      for (int j = 0; j < kLineVectors; ++j) sums[t][j] += broadcast(value) * load(lines[t] + j * kLanes);
    }
  }

  template <class Lines>
  static FSCONV_INLINE void add_sums_to(const Lines& lines, const Sums& sums) {
    FSCONV_UNROLL
    for (int t = 0; t < kRows; ++t) {
      FSCONV_UNROLL
      for (int j = 0; j < kLineVectors; ++j) add_to(lines[t] + j * kLanes, sums[t][j]);
    }
  }

  // Output channel c has the non-zeros from starts[c] to starts[c + 1], and its sums at out + c * stride.
  static void weight_grad(const NonZero* list, const Index* starts, Index channels, float* plane,
                          const Index* tap_shifts, float* out, Index stride) {
    float* taps[kRows];
    FSCONV_UNROLL
    for (int t = 0; t < kRows; ++t) taps[t] = plane + tap_shifts[t];
    for (Index c = 0; c < channels; ++c, out += stride) {
      if (starts[c] == starts[c + 1]) continue;
      Sums sums = {};
      const NonZero* const end = list + starts[c + 1];
      for (const NonZero* entry = list + starts[c]; entry != end; ++entry) {
        add_scaled(sums, entry->value, PlaneLines{taps, entry->place});
      }
      add_sums_to(WeightLines{out}, sums);
    }
  }

  // Channel c of a mask has its weights at weights + c * stride.
  static void input_grad(const std::vector<PixelNonZeros>& list, const float* values, float* weights,
                         Index stride, float* plane, const Index* tap_shifts) {
    float* taps[kRows];
    FSCONV_UNROLL
    for (int t = 0; t < kRows; ++t) taps[t] = plane + tap_shifts[t];
    for (const PixelNonZeros pixel : list) {
      Sums sums = {};
      const float* pixel_values = values + pixel.values;
      std::uint64_t mask = pixel.mask;
      do {
        const Index c = __builtin_ctzll(mask);
        add_scaled(sums, pixel_values[c], WeightLines{weights + c * stride});
        mask &= mask - 1;  // clears the lowest bit
      } while (mask != 0);
      add_sums_to(PlaneLines{taps, pixel.place}, sums);
    }
  }
};

struct SparseMicroKernels {
  decltype(&SparseTile<1>::weight_grad) weight_grad;
  decltype(&SparseTile<1>::input_grad) input_grad;
};

template <int kRows = kMaxSparseRows>
SparseMicroKernels sparse_micro_kernels(Index rows) {
  if constexpr (kRows > 1) {
    if (rows < kRows) return sparse_micro_kernels<kRows - 1>(rows);
  }
  return {SparseTile<kRows>::weight_grad, SparseTile<kRows>::input_grad};
}

FSCONV_TARGET_END
