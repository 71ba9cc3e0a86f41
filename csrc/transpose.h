// The transpose of a square of vectors, in registers.
#pragma once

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

// The 4 x 4 blocks are transposed first, and then change places.
FSCONV_INLINE void transpose_vectors(Vec (&rows)[kLanes]) {
  shuffle_pairs<Interleave, 1, 1>(rows);
  shuffle_pairs<Interleave, 2, 2>(rows);
  FSCONV_UNROLL
  for (int i = 0; i < kLanes; i += 4) {  // the interleavings leave the middle two of four rows swapped
    const Vec second = rows[i + 2];
    rows[i + 2] = rows[i + 1];
    rows[i + 1] = second;
  }
  shuffle_pairs<Alternate, 4, 4>(rows);
  shuffle_pairs<Alternate, 8, 8>(rows);
}

FSCONV_TARGET_END
