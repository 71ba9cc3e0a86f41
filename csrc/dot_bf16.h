// The CPU's own bfloat16 dot product. Each lane multiplies a pair of bfloat16 values, which takes the room
// of one float, by another pair, and adds both products to its float32 sum.
//
// It is written in assembly so that it needs no further build of the kernels with that feature switched on.
#pragma once

#include <cstdint>

#include "kernels.h"
#include "simd.h"

#if defined(FSCONV_EMULATE_BF16_DOT)
// Plain arithmetic stands in, so that any machine tests the rest of the kernel.
#elif defined(__x86_64__) && FSCONV_LANES == 16
#define FSCONV_BF16_DOT(sums, a, b) asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#elif defined(__aarch64__) && defined(__linux__)
#define FSCONV_BF16_DOT(sums, a, b) \
  asm(".arch_extension bf16\nbfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b))
#endif

FSCONV_TARGET_BEGIN

#if defined(FSCONV_BF16_DOT)
constexpr bool kBf16DotBuilt = true;
bool has_bf16_dot() { return cpu_has_fast_bf16_dot(); }
#elif defined(FSCONV_EMULATE_BF16_DOT)
constexpr bool kBf16DotBuilt = true;
bool has_bf16_dot() { return true; }
#else
constexpr bool kBf16DotBuilt = false;
bool has_bf16_dot() { return false; }
#endif

typedef std::uint32_t Pair __attribute__((may_alias));
typedef std::uint32_t PairVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// Adds to each lane of `sums` the dot product of the pair at `one` with that lane's pair at `many`.
FSCONV_INLINE Vec add_pair_products(Vec sums, const float* one, const float* many) {
  const PairVec a = *reinterpret_cast<const Pair*>(one) + PairVec{};
  const PairVec b = *reinterpret_cast<const PairVec*>(many);
#ifdef FSCONV_BF16_DOT
  FSCONV_BF16_DOT(sums, a, b);
#else
  sums += (Vec)(a << 16) * (Vec)(b << 16) + (Vec)(a & 0xffff0000) * (Vec)(b & 0xffff0000);
#endif
  return sums;
}

// Makes each float of `pairs` a pair, with the float at the same place in `partners`. All must have come from
// bfloat16, so that their lower halves are zero. A float that gets no partner is thus paired with zero.
void add_partners(float* __restrict pairs, const float* __restrict partners, Index count) {
  for (Index i = 0; i < count; ++i) {
    reinterpret_cast<Pair*>(pairs)[i] |= reinterpret_cast<const Pair*>(partners)[i] >> 16;
  }
}

// Turns rows 2i and 2i + 1 into row i of pairs, in place. The floats must have come from bfloat16, so that
// their lower halves are zero, and `width` must be a whole number of vectors.
void interleave_rows_as_pairs(float* rows, Index count, Index width) {
  for (Index row = 0; row < count; row += 2) {
    for (Index i = 0; i < width; i += kLanes) {
      const PairVec low = (PairVec)load(rows + row * width + i) >> 16;
      const PairVec high = (PairVec)load(rows + (row + 1) * width + i);
      store(rows + row / 2 * width + i, (Vec)(low | high));
    }
  }
}

FSCONV_TARGET_END
