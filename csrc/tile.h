// What the micro-kernels share. A micro-kernel is the innermost function of a kernel: it computes one tile,
// an array of rows x columns vectors of sums that stays in registers. Each size of tile has its own.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "dot_bf16.h"
#include "kernels.h"
#include "runtime.h"
#include "simd.h"

FSCONV_TARGET_BEGIN

constexpr int kMaxRows = 8;  // each row takes an address register
constexpr int kMaxColumns = 4;

constexpr int max_rows(int columns) { return std::min(kMaxRows, kAccumulators / columns); }

// Rounding errors grow with the length of a sum. So after about this many additions the sums in registers
// are added to totals in memory, and start again from zero.
constexpr Index kMaxSumLength = 80;

template <int kRows, int kColumns>
FSCONV_INLINE void clear(float (&totals)[kRows][kColumns][kLanes]) {
  FSCONV_UNROLL
  for (int i = 0; i < kRows; ++i) {
    FSCONV_UNROLL
    for (int j = 0; j < kColumns; ++j) store(totals[i][j], Vec{});
  }
}

// Sums is Vec[kRows][kColumns]. Written so, GCC 9 fails to bind the smallest tile to it.
template <class Sums, int kRows, int kColumns>
FSCONV_INLINE void move_to_totals(Sums& sums, float (&totals)[kRows][kColumns][kLanes]) {
  keep_in_memory(totals);
  FSCONV_UNROLL
  for (int i = 0; i < kRows; ++i) {
    FSCONV_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      add_to(totals[i][j], sums[i][j]);
      sums[i][j] = Vec{};
    }
  }
}

// Asks for the cache lines of one row of a tile.
template <int kColumns>
FSCONV_INLINE void prefetch_for_writing(const float* row) {
  FSCONV_UNROLL
  for (int i = 0; i < kColumns * kLanes; i += kCacheLineBytes / sizeof(float)) __builtin_prefetch(row + i, 1);
}

// MicroKernel<rows, columns, kKernel>::run for every size of tile that fits the registers.
template <template <int, int, Kernel> class MicroKernel, Kernel kKernel>
class MicroKernelTable {
  template <int kIndex>
  static constexpr decltype(&MicroKernel<1, 1, kKernel>::run) entry() {
    constexpr int kRows = kIndex % kMaxRows + 1;
    constexpr int kColumns = kIndex / kMaxRows + 1;
    if constexpr (kRows <= max_rows(kColumns) && (kKernel != Kernel::gemm_dot || kColumns == 1)) {
      return &MicroKernel<kRows, kColumns, kKernel>::run;
    } else {
      return nullptr;
    }
  }
  template <size_t... kIndex>
  static constexpr auto build(std::index_sequence<kIndex...>) {
    return std::array{entry<kIndex>()...};
  }

 public:
  // The result is an array, indexed by rows - 1.
  static const auto* with_columns(int columns) {
    static constexpr auto table = build(std::make_index_sequence<kMaxColumns * kMaxRows>());
    return &table[(columns - 1) * kMaxRows];
  }
};

// The same for one of the four implicit GEMMs, chosen at run time.
template <template <int, int, Kernel> class MicroKernel>
const auto* gemm_micro_kernels(Kernel kernel, int columns) {
  if constexpr (kBf16DotBuilt) {
    if (kernel == Kernel::gemm_bf16)
      return MicroKernelTable<MicroKernel, Kernel::gemm_bf16>::with_columns(columns);
  }
  switch (kernel) {
    case Kernel::gemm_grouped:
      return MicroKernelTable<MicroKernel, Kernel::gemm_grouped>::with_columns(columns);
    case Kernel::gemm_dot:
      return MicroKernelTable<MicroKernel, Kernel::gemm_dot>::with_columns(columns);
    default:
      return MicroKernelTable<MicroKernel, Kernel::gemm>::with_columns(columns);
  }
}

// Rows that lie evenly apart.
struct StridedRows {
  const float* first;
  Index stride;
  FSCONV_INLINE const float* operator[](int i) const { return first + i * stride; }
};

// Rows that lie anywhere, all moved by one offset.
template <int kRows>
struct ShiftedRows {
  const float* const (&rows)[kRows];
  Index offset;
  FSCONV_INLINE const float* operator[](int i) const { return rows[i] + offset; }
};

// Whether a kernel broadcasts one value of its operand A to all lanes. The others load a vector of A.
constexpr bool broadcasts_a(Kernel kernel) {
  return kernel == Kernel::gemm || kernel == Kernel::gemm_bf16 || kernel == Kernel::winograd;
}

template <Kernel kKernel>
FSCONV_INLINE Vec add_product(Vec sum, const float* a, const float* b) {
  if constexpr (kKernel == Kernel::gemm_bf16) {
    return add_pair_products(sum, a, b);
  } else if constexpr (broadcasts_a(kKernel)) {
    return sum + broadcast(*a) * load(b);
  } else {
    return sum + load(a) * load(b);
  }
}

// One step of a matrix product: sums[i][j] += (row i of A) * (vector j at `b`).
// The loops are ordered so that the operand with fewer vectors waits in registers.
template <int kRows, int kColumns, Kernel kKernel, class Rows>
FSCONV_INLINE void multiply_add(Vec (&sums)[kRows][kColumns], const Rows& a, const float* b) {
  if constexpr (broadcasts_a(kKernel) && kRows > kColumns) {
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FSCONV_UNROLL
      for (int j = 0; j < kColumns; ++j) sums[i][j] = add_product<kKernel>(sums[i][j], a[i], b + j * kLanes);
    }
  } else {
    FSCONV_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      const Index a_column = broadcasts_a(kKernel) ? 0 : j * kLanes;
      FSCONV_UNROLL
      for (int i = 0; i < kRows; ++i) {
        sums[i][j] = add_product<kKernel>(sums[i][j], a[i] + a_column, b + j * kLanes);
      }
    }
  }
}

FSCONV_TARGET_END
