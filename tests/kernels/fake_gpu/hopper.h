// Takes the place of kernels/hopper.h, and of CUDA's built-in names, so that g++ can compile the halo
// kernels. It includes no standard header, which keeps a compilation to a fraction of a second.
#pragma once

#define __device__
#define __global__
#define __constant__ const
#define __grid_constant__
#define __launch_bounds__(...)
#define threadIdx device::thread
#define blockIdx device::block
#define gridDim device::grid

#include "device.h"

struct int4 {
  int x, y, z, w;
};
struct uint4 {
  u32 x, y, z, w;
};
struct uint2 {
  u32 x, y;
};
struct float2 {
  float x, y;
};

#include "constants.h"

#if defined(DTYPE_BFLOAT16)
constexpr auto OPERAND = device::Operand::BFLOAT16;
#elif defined(DTYPE_FLOAT16)
constexpr auto OPERAND = device::Operand::FLOAT16;
#else
constexpr auto OPERAND = device::Operand::TF32;
#endif

#ifdef TRANSPOSED_OPERANDS
constexpr bool TRANSPOSED = true;
#else
constexpr bool TRANSPOSED = false;
#endif

inline uint4 make_uint4(u32 x, u32 y, u32 z, u32 w) { return {x, y, z, w}; }
inline uint2 make_uint2(u32 x, u32 y) { return {x, y}; }
inline float2 make_float2(float x, float y) { return {x, y}; }
inline u32 max(u32 a, u32 b) { return a > b ? a : b; }
inline int __ffs(u32 bits) { return __builtin_ffs(bits); }
inline u32 __float_as_uint(float value) { return __builtin_bit_cast(u32, value); }
inline float __uint_as_float(u32 bits) { return __builtin_bit_cast(float, bits); }
inline void __syncthreads() { device::sync_block(); }
inline void __syncwarp() { device::sync_warp(); }
inline u32 __shfl_sync(u32, u32 value, u32 lane) { return device::exchange(value, lane); }
inline u32 __shfl_xor_sync(u32, u32 value, u32 bits) {
  return device::exchange(value, threadIdx.x % 32 ^ bits);
}
inline u32 __ballot_sync(u32, bool vote) { return device::ballot(vote); }

inline u32 shared_base() { return device::SHARED_BASE; }
inline u32 load_shared(u32 address) { return *(u32*)device::shared(address, 4); }
inline void store_shared(u32 address, u32 word) { *(u32*)device::shared(address, 4) = word; }
inline void store_shared(u32 address, uint4 words) { *(uint4*)device::shared(address, 16) = words; }

using device::barrier_init, device::barrier_wait, device::tma_store_wait, device::wgmma_commit;
inline void barrier_arrive(u32 barrier) { device::barrier_arrive(barrier, 0); }
inline void barrier_arrive_expecting(u32 barrier, u32 bytes) { device::barrier_arrive(barrier, bytes); }

inline void fence_async_proxy() {}
inline void tma_load(u32 target, const TensorMap& map, u32 barrier, int c, int i, int j, int k) {
  device::tma_load(target, map, barrier, {c, i, j, k});
}
inline void tma_store(u32 source, const TensorMap& map, int c, int i, int j, int k) {
  device::tma_store(source, map, {c, i, j, k});
}

inline void wgmma_fence() {}
template <int PENDING>
void wgmma_wait() {
  device::wgmma_wait(PENDING);
}
template <class Sums>
void fence_registers(Sums&) {}
inline u64 join_words(u32 low, u32 high) { return u64(high) << 32 | low; }
template <int COUNT>
void wgmma(float (&sums)[COUNT], u64 a, u64 b) {
  device::wgmma(sums, COUNT, a, b, OPERAND, TRANSPOSED);
}

template <bool RELU>
u32 pack_pair(float low, float high) {
  const auto bits = [](float value) { return device::to_bits(RELU && value <= 0 ? 0 : value, OPERAND); };
  return bits(high) << 16 | bits(low);
}
inline float2 unpack_pair(u32 pair) {
  return {device::from_bits(pair & 0xffff, OPERAND), device::from_bits(pair >> 16, OPERAND)};
}

// Calls a kernel with the driver's array of pointers to its parameters. Braces evaluate from left to right.
template <class... Parameters>
struct Call {
  Call(void (*kernel)(Parameters...), const Parameters&... values) { kernel(values...); }
};
template <class... Parameters>
void call_kernel(void (*kernel)(Parameters...), void** parameters) {
  Call<Parameters...>{kernel, *static_cast<Parameters*>(*parameters++)...};
}
