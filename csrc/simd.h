// Vectors, through the vector extensions of GCC and Clang.
#pragma once

#include <cstdint>
#include <cstring>

#include "problem.h"
#include "target.h"

FSCONV_TARGET_BEGIN

constexpr Index kLanes = FSCONV_LANES;
// Registers that hold sums. The other quarter holds operands.
constexpr int kAccumulators = FSCONV_REGISTERS * 3 / 4;

// The full width of this instruction set.
typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef float UnalignedVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));
typedef std::int32_t IntVec __attribute__((vector_size(4 * kLanes), may_alias));
typedef std::uint32_t UintVec __attribute__((vector_size(4 * kLanes)));

// Four lanes, which every instruction set has.
typedef float Float4 __attribute__((vector_size(16)));
typedef std::int32_t Int4 __attribute__((vector_size(16)));
typedef std::uint32_t Uint4 __attribute__((vector_size(16)));

FSCONV_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
FSCONV_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }
FSCONV_INLINE void add_to(float* to, Vec value) { store(to, load(to) + value); }
FSCONV_INLINE Vec broadcast(float value) { return value - Vec{}; }

// Keeps the compiler from moving an array into registers, which it would take from the sums.
FSCONV_INLINE void keep_in_memory(const void* array) { asm volatile("" : : "r"(array) : "memory"); }

// Like torch's, it keeps NaN.
template <class T>
FSCONV_INLINE T relu(T value) {
  return T{} > value ? T{} : value;
}

FSCONV_INLINE float sum_lanes(Vec value) {
  Float4 parts[kLanes / 4];
  std::memcpy(parts, &value, sizeof value);
  FSCONV_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

FSCONV_INLINE std::uint32_t or_lanes(IntVec value) {
  Uint4 parts[kLanes / 4];
  std::memcpy(parts, &value, sizeof value);
  FSCONV_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) parts[0] |= parts[i];
  return parts[0][0] | parts[0][1] | parts[0][2] | parts[0][3];
}

// Zero times a finite number is zero, and zero times an infinity or a NaN is NaN.
bool all_finite(const float* values, Index count) {
  Vec even{}, odd{};
  Index i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes) {
    even += load(values + i) * 0.0f;
    odd += load(values + i + kLanes) * 0.0f;
  }
  float rest = 0;
  for (; i < count; ++i) rest += values[i] * 0.0f;
  return sum_lanes(even + odd) + rest == 0;
}

FSCONV_TARGET_END
