// Each dtype converts four values at a time to and from float32, rounding to nearest even as torch does.
// Those with kHasVectors also read and write whole vectors.
#pragma once

#include <cstdint>
#include <cstring>

#include "simd.h"

FSCONV_TARGET_BEGIN

typedef std::uint16_t Half4 __attribute__((vector_size(8)));
typedef std::uint16_t HalfVec __attribute__((vector_size(2 * kLanes)));
typedef std::uint8_t Byte4 __attribute__((vector_size(4)));
typedef std::uint8_t ByteVec __attribute__((vector_size(kLanes)));

struct Float32 {
  using Item = float;
  using Items = Float4;
  static constexpr bool kHasVectors = true;

  static FSCONV_INLINE Float4 widen(Float4 items) { return items; }
  static FSCONV_INLINE Float4 narrow(Float4 values) { return values; }
  static FSCONV_INLINE Vec read(const Item* from) { return load(from); }
  static FSCONV_INLINE void write(Item* to, Vec values) { store(to, values); }
};

// A bfloat16 is the upper half of a float32.
struct BFloat16 {
  using Item = std::uint16_t;
  using Items = Half4;
  static constexpr bool kHasVectors = true;
  static constexpr std::uint32_t kNan = 0x7fc0;

  static FSCONV_INLINE Float4 widen(Half4 items) {
    return (Float4)(__builtin_convertvector(items, Uint4) << 16);
  }
  static FSCONV_INLINE Half4 narrow(Float4 values) { return round<Uint4, Half4>(values); }
  static FSCONV_INLINE Vec read(const Item* from) {
    HalfVec items;
    std::memcpy(&items, from, sizeof items);
    return (Vec)(__builtin_convertvector(items, UintVec) << 16);
  }
  static FSCONV_INLINE void write(Item* to, Vec values) {
    const HalfVec items = round<UintVec, HalfVec>(values);
    std::memcpy(to, &items, sizeof items);
  }

 private:
  template <class Uints, class Halves, class Floats>
  static FSCONV_INLINE Halves round(Floats values) {
    const Uints bits = (Uints)values;
    const Uints is_odd = (bits >> 16) & 1;
    const Uints rounded = (bits + 0x7fff + is_odd) >> 16;
    return __builtin_convertvector(values == values ? rounded : Uints{} + kNan, Halves);
  }
};

// A float16 has a sign, 5 bits of exponent with a bias of 15, and 10 bits of mantissa: 13 fewer than float32.
struct Float16 {
  using Item = std::uint16_t;
  using Items = Half4;
  static constexpr bool kHasVectors = false;
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;
  static constexpr std::uint32_t kSmallestNormal = 0x400, kInfinity = 0x7c00, kNan = 0x7e00;

  static FSCONV_INLINE Float4 widen(Half4 items) {
    const Uint4 bits = __builtin_convertvector(items, Uint4);
    const Uint4 sign = (bits >> 15) << 31;
    const Uint4 magnitude = bits & 0x7fff;
    const Uint4 subnormal = (Uint4)(__builtin_convertvector((Int4)magnitude, Float4) * 0x1p-24f);
    const Uint4 normal = (magnitude << 13) + kRebias;
    const Uint4 not_finite = normal + kRebias;  // which sets every bit of the exponent
    const Uint4 large = magnitude < kInfinity ? normal : not_finite;
    return (Float4)((magnitude < kSmallestNormal ? subnormal : large) | sign);
  }
  static FSCONV_INLINE Half4 narrow(Float4 values) {
    const Uint4 bits = (Uint4)values;
    const Uint4 sign = (bits >> 31) << 15;
    const Uint4 magnitude = bits & 0x7fffffff;
    const Float4 absolute = (Float4)magnitude;
    const Uint4 is_odd = (magnitude >> 13) & 1;
    const Uint4 normal = (magnitude - kRebias + 0xfff + is_odd) >> 13;
    // Next to 0.5, the last bit of a float32 is worth 2^-24, as is that of a subnormal float16.
    const Uint4 subnormal = (Uint4)(absolute + 0.5f) & 0x7ff;
    const Uint4 not_finite = values == values ? Uint4{} + kInfinity : Uint4{} + kNan;
    const Uint4 large = absolute < 0x1p16f ? normal : not_finite;
    return __builtin_convertvector((absolute < 0x1p-14f ? subnormal : large) | sign, Half4);
  }
};

// For the positions of a max-pool.
struct UInt8 {
  using Item = std::uint8_t;
  using Items = Byte4;
  static constexpr bool kHasVectors = true;

  static FSCONV_INLINE Float4 widen(Byte4 items) {
    return __builtin_convertvector(Int4{items[0], items[1], items[2], items[3]}, Float4);
  }
  static FSCONV_INLINE Byte4 narrow(Float4 values) {
    return __builtin_convertvector(__builtin_convertvector(values, Int4), Byte4);
  }
  // These go through 16 bits, since GCC would convert each lane by itself otherwise.
  static FSCONV_INLINE Vec read(const Item* from) {
    ByteVec items;
    std::memcpy(&items, from, sizeof items);
    const HalfVec halves = __builtin_convertvector(items, HalfVec);
    return __builtin_convertvector(__builtin_convertvector(halves, IntVec), Vec);
  }
  static FSCONV_INLINE void write(Item* to, Vec values) {
    const HalfVec halves = __builtin_convertvector(__builtin_convertvector(values, IntVec), HalfVec);
    const ByteVec items = __builtin_convertvector(halves, ByteVec);
    std::memcpy(to, &items, sizeof items);
  }
};

FSCONV_TARGET_END
