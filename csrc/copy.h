// The one strided copy, which changes the layout and the dtype for every kernel.
#pragma once

#include <algorithm>
#include <cstring>

#include "dtypes.h"
#include "problem.h"
#include "simd.h"
#include "transpose.h"

FSCONV_TARGET_BEGIN

template <int a, int b, int c, int d>
FSCONV_INLINE Float4 shuffle(Float4 x, Float4 y) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, a, b, c, d);
#else
  return __builtin_shuffle(x, y, Int4{a, b, c, d});
#endif
}

struct CopyAxis {
  Index size;
  Index to, from;  // the strides in the target and in the source
};

template <class To, class From>
struct Copier {
  using Out = typename To::Item;
  using In = typename From::Item;
  static constexpr bool kHasVectors = To::kHasVectors && From::kHasVectors;

  static FSCONV_INLINE Float4 read4(const In* from) {
    typename From::Items items;
    std::memcpy(&items, from, sizeof items);
    return From::widen(items);
  }
  static FSCONV_INLINE void write4(Out* to, Float4 values) {
    const typename To::Items items = To::narrow(values);
    std::memcpy(to, &items, sizeof items);
  }

  static FSCONV_INLINE void transpose_4x4(Out* to, Index to_stride, const In* from, Index from_stride) {
    const Float4 row0 = read4(from);
    const Float4 row1 = read4(from + from_stride);
    const Float4 row2 = read4(from + 2 * from_stride);
    const Float4 row3 = read4(from + 3 * from_stride);
    const Float4 low01 = shuffle<0, 4, 1, 5>(row0, row1);
    const Float4 high01 = shuffle<2, 6, 3, 7>(row0, row1);
    const Float4 low23 = shuffle<0, 4, 1, 5>(row2, row3);
    const Float4 high23 = shuffle<2, 6, 3, 7>(row2, row3);
    write4(to, shuffle<0, 1, 4, 5>(low01, low23));
    write4(to + to_stride, shuffle<2, 3, 6, 7>(low01, low23));
    write4(to + 2 * to_stride, shuffle<0, 1, 4, 5>(high01, high23));
    write4(to + 3 * to_stride, shuffle<2, 3, 6, 7>(high01, high23));
  }

  // Of the two tensors, the "far" one is that whose rows lie further apart. `along` runs along its rows, and
  // `across` from one to the next. Far rows often share a cache set, so only 16 are followed at a time, and
  // kLength items (a cache line) are finished in four of them before the next four start. Where a size does
  // not divide, the last block overlaps the one before it.
  template <bool kSourceIsFar, int kLength>
  static void transpose(Out* to, const In* from, const CopyAxis along, const CopyAxis across) {
    constexpr Index kRowsAtOnce = 16, kPrefetchDistance = 64;
    for (Index first = 0; first < across.size; first += kRowsAtOnce) {
      const Index end = std::min(first + kRowsAtOnce, across.size);
      for (Index next_j = 0; next_j < along.size; next_j += kLength) {
        const Index j = std::min(next_j, along.size - kLength);
        for (Index next_i = first; next_i < end; next_i += 4) {
          const Index i = std::min(next_i, across.size - 4);
          Out* out = to + (kSourceIsFar ? i + j * along.to : i * across.to + j);
          const In* in = from + (kSourceIsFar ? i * across.from + j : i + j * along.from);
          FSCONV_UNROLL
          for (int row = 0; row < 4; ++row) {
            if (kSourceIsFar) {
              __builtin_prefetch(in + row * across.from + kPrefetchDistance);
            } else {
              __builtin_prefetch(out + row * across.to + kPrefetchDistance, 1);
            }
          }
          FSCONV_UNROLL
          for (int k = 0; k < kLength; k += 4) {
            if (kSourceIsFar) {
              transpose_4x4(out + k * along.to, along.to, in + k, across.from);
            } else {
              transpose_4x4(out + k, across.to, in + k * along.from, along.from);
            }
          }
        }
      }
    }
  }

  static FSCONV_INLINE void transpose_square(Out* to, Index to_stride, const In* from, Index from_stride) {
    Vec rows[kLanes];
    FSCONV_UNROLL
    for (int i = 0; i < kLanes; ++i, from += from_stride) rows[i] = From::read(from);
    transpose_vectors(rows);
    FSCONV_UNROLL
    for (int i = 0; i < kLanes; ++i, to += to_stride) To::write(to, rows[i]);
  }

  // As `transpose`, in squares of whole vectors.
  template <bool kSourceIsFar>
  static void transpose_squares(Out* to, const In* from, const CopyAxis along, const CopyAxis across) {
    for (Index next_i = 0; next_i < across.size; next_i += kLanes) {
      const Index i = std::min(next_i, across.size - kLanes);
      for (Index next_j = 0; next_j < along.size; next_j += kLanes) {
        const Index j = std::min(next_j, along.size - kLanes);
        if (kSourceIsFar) {
          transpose_square(to + i + j * along.to, along.to, from + i * across.from + j, across.from);
        } else {
          transpose_square(to + i * across.to + j, across.to, from + i + j * along.from, along.from);
        }
      }
    }
  }

  // `inner` has the smallest stride in the target.
  static void copy_2d(Out* to, const In* from, CopyAxis inner, CopyAxis outer) {
    if (inner.to == 1 && inner.from == 1 && inner.size >= 4) {
      // Rows that are contiguous in both tensors.
      for (Index j = 0; j < outer.size; ++j, to += outer.to, from += outer.from) {
        Index i = 0;
        if constexpr (kHasVectors) {
          for (; i + kLanes <= inner.size; i += kLanes) To::write(to + i, From::read(from + i));
        }
        for (; i + 4 <= inner.size; i += 4) write4(to + i, read4(from + i));
        if (i < inner.size) write4(to + inner.size - 4, read4(from + inner.size - 4));
      }
    } else if (inner.to == 1 && outer.from == 1 && inner.size >= 4 && outer.size >= 4) {
      // Each tensor is contiguous along another axis.
      if constexpr (kHasVectors && kLanes > 4) {
        if (inner.size >= kLanes && outer.size >= kLanes) {
          if (inner.from >= outer.to) return transpose_squares<true>(to, from, outer, inner);
          return transpose_squares<false>(to, from, inner, outer);
        }
      }
      if (inner.from >= outer.to) {
        const auto run = outer.size >= 16 ? transpose<true, 16> : transpose<true, 4>;
        run(to, from, outer, inner);
      } else {
        const auto run = inner.size >= 16 ? transpose<false, 16> : transpose<false, 4>;
        run(to, from, inner, outer);
      }
    } else {
      // One item at a time, with the longer loop inside.
      if (inner.size < 8 && outer.size > inner.size) std::swap(inner, outer);
      for (Index j = 0; j < outer.size; ++j, to += outer.to, from += outer.from) {
        for (Index i = 0; i < inner.size; ++i) {
          const typename From::Items items{from[i * inner.from]};
          to[i * inner.to] = To::narrow(From::widen(items))[0];
        }
      }
    }
  }

  // `axes` has at least two entries, the innermost first.
  static void run(void* target, const void* source, const CopyAxis* axes, int count) {
    Out* const to = static_cast<Out*>(target);
    const In* const from = static_cast<const In*>(source);
    if (count == 2) return copy_2d(to, from, axes[0], axes[1]);
    const CopyAxis outer = axes[count - 1];
    for (Index i = 0; i < outer.size; ++i) run(to + i * outer.to, from + i * outer.from, axes, count - 1);
  }
};

// Writes the loops of a copy to `axes`, the innermost first, and returns how many there are: at least two.
FSCONV_INLINE int order_copy_axes(const View& to, const View& from, CopyAxis (&axes)[kAxes]) {
  // Sort the axes by their stride in the target.
  CopyAxis sorted[kAxes];
  int sorted_count = 0;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (to.size[axis] == 1) continue;
    int at = sorted_count++;
    for (; at > 0 && sorted[at - 1].to > to.stride[axis]; --at) sorted[at] = sorted[at - 1];
    sorted[at] = {to.size[axis], to.stride[axis], from.stride[axis]};
  }

  // Merge an axis into the one before it if it continues that one in both tensors.
  int count = 0;
  for (int i = 0; i < sorted_count; ++i) {
    CopyAxis* last = count ? &axes[count - 1] : nullptr;
    if (last && sorted[i].to == last->to * last->size && sorted[i].from == last->from * last->size) {
      last->size *= sorted[i].size;
    } else {
      axes[count++] = sorted[i];
    }
  }
  while (count < 2) axes[count++] = {1, 0, 0};

  // The source's contiguous axis goes second, where copy_2d can transpose it.
  for (int i = 2; i < count; ++i) {
    if (axes[i].from == 1) std::rotate(axes + 1, axes + i, axes + i + 1);
  }
  return count;
}

template <class Other>
void copy_to_or_from_float32(const View& to, const View& from, const CopyAxis* axes, int count) {
  if (to.dtype == Dtype::f32) {
    Copier<Float32, Other>::run(to.data, from.data, axes, count);
  } else {
    Copier<Other, Float32>::run(to.data, from.data, axes, count);
  }
}

// Copies as many items as `to` has. At least one of the views is float32, or both are bfloat16.
void copy(const View& to, const View& from) {
  if (to.elements() == 0) return;
  CopyAxis axes[kAxes];
  const int count = order_copy_axes(to, from, axes);
  if (to.dtype == Dtype::bf16 && from.dtype == Dtype::bf16) {
    return Copier<BFloat16, BFloat16>::run(to.data, from.data, axes, count);
  }
  switch (to.dtype == Dtype::f32 ? from.dtype : to.dtype) {
    case Dtype::f32:
      return copy_to_or_from_float32<Float32>(to, from, axes, count);
    case Dtype::bf16:
      return copy_to_or_from_float32<BFloat16>(to, from, axes, count);
    case Dtype::f16:
      return copy_to_or_from_float32<Float16>(to, from, axes, count);
    case Dtype::u8:
      return copy_to_or_from_float32<UInt8>(to, from, axes, count);
  }
}

FSCONV_TARGET_END
