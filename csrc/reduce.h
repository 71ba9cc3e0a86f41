// Sums that the weight and bias gradients of all kernels share.
//
// Those gradients sum over every pixel, and threads divide the pixels among them: split-K. Each split has its
// own partial sums, and these are added in a fixed order, so that the result repeats bit for bit.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "copy.h"
#include "simd.h"
#include "staging.h"

FSCONV_TARGET_BEGIN

// Adds `count` rows of floats to one row of doubles. `width` is a whole number of vectors.
void add_rows(const float* rows, Index count, Index width, double* sums) {
  typedef double DoubleVec __attribute__((vector_size(8 * kLanes), aligned(8), may_alias));
  constexpr Index kRowsAtOnce = 32;  // in two halves, each short enough to sum in float32
  for (Index first = 0; first < count; first += kRowsAtOnce) {
    for (Index c = 0; c < width; c += kLanes) {
      const float* row = rows + first * width + c;
      Vec even{}, odd{};
      Index left = std::min(count - first, kRowsAtOnce);
      for (; left > 1; left -= 2, row += 2 * width) {
        even += load(row);
        odd += load(row + width);
      }
      if (left) even += load(row);
      *reinterpret_cast<DoubleVec*>(sums + c) += __builtin_convertvector(even + odd, DoubleVec);
    }
  }
}

// Adds the partial sums of the other splits, which lie `stride` apart, to those of the first.
template <class T>
void reduce_splits(T* first, Index count, Index splits, Index stride) {
  for (Index split = 1; split < splits; ++split) {
    const T* __restrict other = first + split * stride;
    for (Index i = 0; i < count; ++i) first[i] += other[i];
  }
}

bool all_finite(const double* sums, Index count) {
  return std::all_of(sums, sums + count, [](double sum) { return std::isfinite(sum); });
}

// Rounds sums to the dtype of `out`, in whose order they lie, and writes them there.
void store_sums(const View& out, const double* sums) {
  std::vector<float> rounded(sums, sums + out.elements());
  copy(out, contiguous(rounded.data(), out));
}

FSCONV_TARGET_END
