// Hopper's instructions, as the halo kernels use them. The tests' emulator has a file of this name for a CPU.
// Addresses in shared memory are 32-bit numbers.
#pragma once

#include "constants.h"

using u32 = unsigned;
using u64 = unsigned long long;

struct alignas(64) TensorMap {
  u64 opaque[16];
};

__device__ inline u32 shared_base() {
  extern __shared__ __align__(1024) char shared_memory[];
  return u32(__cvta_generic_to_shared(shared_memory));
}

__device__ inline u32 load_shared(u32 address) {
  u32 word;
  asm volatile("ld.shared.b32 %0, [%1];" : "=r"(word) : "r"(address) : "memory");
  return word;
}

__device__ inline void store_shared(u32 address, u32 word) {
  asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(word) : "memory");
}

__device__ inline void store_shared(u32 address, uint4 words) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(words.x), "r"(words.y),
               "r"(words.z), "r"(words.w)
               : "memory");
}

// Barriers in shared memory. A phase ends when all arrivals and all expected bytes have come.

__device__ inline void barrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals));
}

__device__ inline void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

__device__ inline void barrier_arrive_expecting(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}

// Waits for the end of the phase of this parity. A wait that can never end traps, and does not hang the card.
__device__ inline void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{\n"
      "  .reg .pred p;\n"
      "  .reg .u32 tries;\n"
      "  mov.u32 tries, 0;\n"
      "retry:\n"
      "  mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1;\n"
      "  @p bra passed;\n"
      "  add.u32 tries, tries, 1;\n"
      "  setp.lt.u32 p, tries, 1000000;\n"
      "  @p bra retry;\n"
      "  trap;\n"
      "passed:\n"
      "}" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// The copy engine (TMA).

// Lets the copy engine see what this thread has written to shared memory.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Cells outside the tensor arrive as zeros, which is the convolution's padding.
__device__ inline void tma_load(u32 target, const TensorMap& map, u32 barrier, int c, int i, int j, int k) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2];" ::"r"(target),
      "l"(&map), "r"(barrier), "r"(c), "r"(i), "r"(j), "r"(k)
      : "memory");
}

// Cells outside the tensor are dropped.
__device__ inline void tma_store(u32 source, const TensorMap& map, int c, int i, int j, int k) {
  asm volatile(
      "cp.async.bulk.tensor.4d.global.shared::cta.bulk_group [%1, {%2, %3, %4, %5}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(source),
      "l"(&map), "r"(c), "r"(i), "r"(j), "r"(k)
      : "memory");
}

// Waits until this thread's stores have read their shared memory.
__device__ inline void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); }

// The tensor cores. A warpgroup of 128 threads adds a product of 64 x 32 bytes by 32 bytes x N to its sums.

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int PENDING>
__device__ inline void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Keeps the compiler from moving a use of these sums past this point, into the time when wgmma owns them.
template <int TILES, int COUNT>
__device__ inline void fence_registers(float (&sums)[TILES][COUNT]) {
#pragma unroll
  for (int n = 0; n < TILES * COUNT; n++) asm volatile("" : "+f"(sums[n / COUNT][n % COUNT])::"memory");
}

__device__ inline u64 join_words(u32 low, u32 high) {
  u64 both;
  asm("mov.b64 %0, {%1, %2};" : "=l"(both) : "r"(low), "r"(high));
  return both;
}

#if defined(DTYPE_BFLOAT16)
#define WGMMA_TYPES "k16.f32.bf16.bf16"
#define PAIR_TYPE "bf16x2"
#elif defined(DTYPE_FLOAT16)
#define WGMMA_TYPES "k16.f32.f16.f16"
#define PAIR_TYPE "f16x2"
#else
#define WGMMA_TYPES "k8.f32.tf32.tf32"
#endif

// Keep the old sums, negate neither operand, and for 16-bit types say whether the operands are transposed.
#if defined(DTYPE_FLOAT32)
#define WGMMA_FLAGS "1, 1, 1"
#elif defined(TRANSPOSED_OPERANDS)
#define WGMMA_FLAGS "1, 1, 1, 1, 1"
#else
#define WGMMA_FLAGS "1, 1, 1, 0, 0"
#endif

#define SUMS_4(n) "+f"(sums[n]), "+f"(sums[n + 1]), "+f"(sums[n + 2]), "+f"(sums[n + 3])
#define SUMS_16(n) SUMS_4(n), SUMS_4(n + 4), SUMS_4(n + 8), SUMS_4(n + 12)
#define NAMES_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define NAMES_32 NAMES_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define NAMES_48 NAMES_32 ", %32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47"
#define NAMES_64 NAMES_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"

// Sum s of a thread is in row 16 * warp + lane / 4 + 8 * (s / 2 % 2),
// and in column 8 * (s / 4) + 2 * (lane % 4) + s % 2.
__device__ inline void wgmma(float (&sums)[16], u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n32" WGMMA_TYPES " {" NAMES_16 "}, %16, %17, " WGMMA_FLAGS ";"
               : SUMS_16(0)
               : "l"(a), "l"(b));
}

__device__ inline void wgmma(float (&sums)[32], u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64" WGMMA_TYPES " {" NAMES_32 "}, %32, %33, " WGMMA_FLAGS ";"
               : SUMS_16(0), SUMS_16(16)
               : "l"(a), "l"(b));
}

__device__ inline void wgmma(float (&sums)[64], u64 a, u64 b) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n128" WGMMA_TYPES " {" NAMES_64 "}, %64, %65, " WGMMA_FLAGS
               ";"
               : SUMS_16(0), SUMS_16(16), SUMS_16(32), SUMS_16(48)
               : "l"(a), "l"(b));
}

// Pairs of 16-bit numbers in one word.
#ifndef DTYPE_FLOAT32

// Rounds to nearest. RELU turns negative numbers into zero and keeps NaN.
template <bool RELU>
__device__ inline u32 pack_pair(float low, float high) {
  u32 pair;
  if constexpr (RELU) {
    asm("cvt.rn.relu." PAIR_TYPE ".f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn." PAIR_TYPE ".f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

__device__ inline float2 unpack_pair(u32 pair) {
#ifdef DTYPE_BFLOAT16
  return make_float2(__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000));
#else
  float low, high;
  asm("{ .reg .b16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(low), "=f"(high)
      : "r"(pair));
  return make_float2(low, high);
#endif
}

#endif
