// Transposes of float32 that use whole vectors.
#pragma once

#include <algorithm>
#include <utility>

#include "problem.h"
#include "simd.h"

FSCONV_TARGET_BEGIN

// Lane i of the result is lane Pattern::source(i) of `a` followed by `b`.
template <class Pattern, int... kLane>
FSCONV_INLINE Vec shuffle_lanes(Vec a, Vec b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, IntVec{Pattern::source(kLane)...});
#endif
}

// Within each four lanes: the low or the high halves of two vectors, interleaved kWidth lanes at a time.
template <int kWidth, bool kHigh>
struct Interleave {
  static constexpr int source(int lane) {
    const int vector = lane / kWidth % 2;
    const int in_half = kWidth == 1 ? lane % 4 / 2 : lane % 2;
    return vector * kLanes + lane / 4 * 4 + 2 * kHigh + in_half;
  }
};

// The even or the odd blocks of kWidth lanes, from each of two vectors in turn.
template <int kWidth, bool kOdd>
struct Alternate {
  static constexpr int source(int lane) {
    const int vector = lane / kWidth % 2;
    return vector * kLanes + lane + (kOdd - vector) * kWidth;
  }
};

// Shuffles each pair of rows that lie kDistance apart into its two halves.
template <template <int, bool> class Pattern, int kWidth, int kDistance>
FSCONV_INLINE void shuffle_pairs(Vec (&rows)[kLanes]) {
  if constexpr (kDistance < kLanes) {
    constexpr auto lanes = std::make_integer_sequence<int, kLanes>();
    FSCONV_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if (i & kDistance) continue;
      const Vec a = rows[i], b = rows[i + kDistance];
      rows[i] = shuffle_lanes<Pattern<kWidth, false>>(a, b, lanes);
      rows[i + kDistance] = shuffle_lanes<Pattern<kWidth, true>>(a, b, lanes);
    }
  }
}

// A square of kLanes rows. Its 4 x 4 blocks are transposed first, and then change places.
FSCONV_INLINE void transpose_square(float* to, Index to_stride, const float* from, Index from_stride) {
  Vec rows[kLanes];
  FSCONV_UNROLL
  for (int i = 0; i < kLanes; ++i, from += from_stride) rows[i] = load(from);
  shuffle_pairs<Interleave, 1, 1>(rows);
  shuffle_pairs<Interleave, 2, 2>(rows);
  shuffle_pairs<Alternate, 4, 4>(rows);
  shuffle_pairs<Alternate, 8, 8>(rows);
  constexpr int kOrder[4] = {0, 2, 1, 3};  // in which the two interleavings leave each four rows
  FSCONV_UNROLL
  for (int i = 0; i < kLanes; ++i, to += to_stride) store(to, rows[i / 4 * 4 + kOrder[i % 4]]);
}

FSCONV_TARGET_END
