// The forward pass on Hopper, with its bias, ReLU and pool. With negated taps it is the input gradient too.
//
// Blocks are persistent: each takes every gridDim.x-th tile of pixels x BLOCK_N output channels. One warp
// copies boxes of the input, one copies weights, and WARPGROUPS warpgroups multiply and store.
//
// From "constants.h":
//   TAPS[t]     = {offset along I, J, K; bytes from the corner of its cluster's box to its first row}
//   CLUSTERS[c] = {offset of the box's corner along I, J, K; a bit for each of its taps}
#include "halo.h"

constexpr int WEIGHT_SLOT_BYTES = BLOCK_N * ROW_BYTES;
constexpr int BLOCKS_N = (OUTPUTS + BLOCK_N - 1) / BLOCK_N;
constexpr int BLOCK_K = ROW_BYTES / ITEM_BYTES;  // input channels in one step
constexpr int POOL_CELLS = POOL_I * POOL_J * POOL_K;

// A slice is the 8 x 8 x 1 pixels of one wgmma. A thread holds two of them, which are neighbours along J.
constexpr int SLICES_J = TILE_J / 8;
constexpr int SLICES = SLICES_J * TILE_K / WARPGROUPS;  // of one warpgroup
using Sums = float[SLICES][BLOCK_N / 2];

// A warp stores 8 x 2 pixels at a time, through a buffer of its own.
constexpr int STORE_WIDTH = BLOCK_N * ITEM_BYTES < 128 ? 64 : 128;
constexpr int STAGING_BYTES = 16 * STORE_WIDTH;

struct PooledLayout {
  long long stride_i, stride_j, stride_k;  // of the values and of the positions alike
  Point size;
  int unused;
};

__device__ constexpr int slice_offset(int slice) {
  return (slice / SLICES_J * BOX_J + slice % SLICES_J * 8) * LINE_BYTES;
}

// The first of the two pixels that this thread holds of a slice.
__device__ inline Point pixel_in_slice(Point corner, int slice) {
  const int warp = threadIdx.x / 32 % 4;
  const int lane = threadIdx.x % 32;
  return {corner.i + lane / 4, corner.j + slice % SLICES_J * 8 + warp * 2, corner.k + slice / SLICES_J};
}

// The weights are packed in such an order that of every 32 channels, a thread holds eight adjacent ones.
// This is the sum for channel `e` of those in run `run`, at the thread's pixel 0 or 1.
__device__ constexpr int sum_index(int run, int pixel, int e) {
  return 16 * run + e / 2 * 4 + 2 * pixel + e % 2;
}

__device__ inline int first_channel(int run) { return 32 * run + threadIdx.x % 4 * 8; }

__device__ inline void start_from_bias(Sums& sums, const float* bias) {
#pragma unroll
  for (int run = 0; run < BLOCK_N / 32; run++) {
#pragma unroll
    for (int e = 0; e < 8; e += 2) {
      const float2 pair = *(const float2*)(bias + first_channel(run) + e);
#pragma unroll
      for (auto& slice : sums) {
        slice[sum_index(run, 0, e)] = slice[sum_index(run, 1, e)] = pair.x;
        slice[sum_index(run, 0, e + 1)] = slice[sum_index(run, 1, e + 1)] = pair.y;
      }
    }
  }
  fence_registers(sums);
}

// The word of output that starts at the thread's channel `e`.
__device__ inline u32 output_word(const float* slice, int run, int pixel, int e) {
  const float sum = slice[sum_index(run, pixel, e)];
#ifdef DTYPE_FLOAT32
  return __float_as_uint(RELU && sum <= 0 ? 0.0f : sum);  // unlike a maximum, this keeps NaN
#else
  return pack_pair<RELU>(sum, slice[sum_index(run, pixel, e + 1)]);
#endif
}

// Going through shared memory and the copy engine is up to 27% faster than storing from registers.
__device__ inline void store_tile(const Sums& sums, const TensorMap& out, u32 staging, Point corner,
                                  int channel, int first_slice) {
  constexpr int PER_WORD = 4 / ITEM_BYTES;
  constexpr int CHANNELS = STORE_WIDTH / ITEM_BYTES;  // of one store
  const int lane = threadIdx.x % 32;
  staging += threadIdx.x / 32 * STAGING_BYTES;
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++) {
    const Point at = pixel_in_slice(corner, first_slice + slice);
#pragma unroll
    for (int start = 0; start < BLOCK_N; start += CHANNELS) {
      tma_store_wait();
      __syncwarp();
#pragma unroll
      for (int n = 0; n < STORE_WIDTH / 32; n++) {
        const int pixel = n % 2;
        const int run = n / 2 * 4 * PER_WORD / 8;  // within this store
        const int e = n / 2 * 4 * PER_WORD % 8;
        const auto word = [&](int w) {
          return output_word(sums[slice], start / 32 + run, pixel, e + w * PER_WORD);
        };
        const u32 row = staging + (8 * pixel + lane / 4) * STORE_WIDTH;
        const u32 address = swizzled<STORE_WIDTH>(row + (first_channel(run) + e) * ITEM_BYTES);
        store_shared(address, make_uint4(word(0), word(1), word(2), word(3)));
      }
      fence_async_proxy();
      __syncwarp();
      if (lane == 0) tma_store(staging, out, channel + start, corner.i, at.j, at.k);
    }
  }
}

#ifndef DTYPE_FLOAT32

// Numbers without a sign sort as their bits do. So with a 16-bit value in the top half of a key and its
// cell's rank in the low byte, one integer maximum finds both. As in torch, the first maximum wins, or the
// last NaN.
#ifdef DTYPE_BFLOAT16
constexpr u32 LEAST_NAN_KEY = 0x7f810000;
#else
constexpr u32 LEAST_NAN_KEY = 0x7c010000;
#endif

__device__ inline u32 pool_key(u32 value_on_top, u32 cell) {
  const u32 value = value_on_top & 0x7fff0000;
  return value | (value >= LEAST_NAN_KEY ? cell : 255 - cell);
}

__device__ inline u32 position_of(u32 key) {
  const u32 rank = key & 255;
  if (key >> 16 == 0) return BLOCKED;
  return key >= LEAST_NAN_KEY ? rank : 255 - rank;
}

// The keys of eight channels of the pool window that starts at this thread's `pixel` of `slice`. Along J and
// K the window lies in the thread's own sums, and along I in the lanes 4, 8 and 16 apart.
__device__ inline void pool_window(u32 (&keys)[8], const Sums& sums, int slice, int run, int pixel) {
  const u32 lane_cell = threadIdx.x % 32 / 4 % POOL_I * CELL_STEP_I;
#pragma unroll
  for (int e = 0; e < 8; e += 2) {
    keys[e] = keys[e + 1] = 0;
#pragma unroll
    for (int n = 0; n < POOL_J * POOL_K; n++) {
      const int j = n % POOL_J;
      const int k = n / POOL_J;
      const u32 cell = lane_cell + j * CELL_STEP_J + k * CELL_STEP_K;
      const u32 pair = output_word(sums[slice + k * SLICES_J], run, pixel + j, e);
      keys[e] = max(keys[e], pool_key(pair << 16, cell));
      keys[e + 1] = max(keys[e + 1], pool_key(pair, cell));
    }
  }
#pragma unroll
  for (int distance = 4; distance < 4 * POOL_I; distance *= 2) {
#pragma unroll
    for (u32& key : keys) key = max(key, __shfl_xor_sync(ALL_LANES, key, distance));
  }
}

// A pooled tile is small, so it is stored straight from registers.
__device__ inline void store_pooled(const Sums& sums, unsigned short* values, unsigned char* positions,
                                    const PooledLayout& layout, Point corner, int channel, int first_slice) {
#pragma unroll
  for (int slice = 0; slice < SLICES; slice++) {
    if (slice / SLICES_J % POOL_K != 0) continue;
    const Point at = pixel_in_slice(corner, first_slice + slice);
#pragma unroll
    for (int pixel = 0; pixel < 2; pixel += POOL_J) {
      const int i = u32(at.i) / POOL_I;
      const int j = u32(at.j + pixel) / POOL_J;
      const int k = u32(at.k) / POOL_K;
      const bool stores =
          u32(at.i) % POOL_I == 0 && i < layout.size.i && j < layout.size.j && k < layout.size.k;
      const long long row = i * layout.stride_i + j * layout.stride_j + k * layout.stride_k;
#pragma unroll
      for (int run = 0; run < BLOCK_N / 32; run++) {
        u32 keys[8];
        pool_window(keys, sums, slice, run, pixel);
        const auto two_values = [&](int e) { return (keys[e] >> 16) | (keys[e + 1] & 0xffff0000); };
        const auto four_positions = [&](int e) {
          return position_of(keys[e]) | position_of(keys[e + 1]) << 8 | position_of(keys[e + 2]) << 16 |
                 position_of(keys[e + 3]) << 24;
        };
        const int column = channel + first_channel(run);
        if (stores && column < OUTPUTS) {
          *(uint4*)(values + row + column) =
              make_uint4(two_values(0), two_values(2), two_values(4), two_values(6));
          *(uint2*)(positions + row + column) = make_uint2(four_positions(0), four_positions(4));
        }
      }
    }
  }
}

#endif

// A bit for each tap that reaches the input from some pixel of the tile. Each lane looks at one.
__device__ inline u32 live_taps(Point corner, Point size) {
  const int4 tap = TAPS[threadIdx.x % 32];
  const Point first = {corner.i + tap.x, corner.j + tap.y, corner.k + tap.z};
  return __ballot_sync(ALL_LANES, first.i > -TILE_I && first.i < size.i && first.j > -TILE_J &&
                                      first.j < size.j && first.k > -TILE_K && first.k < size.k);
}

extern "C" __global__ void __launch_bounds__(128 * WARPGROUPS + 64, BLOCKS_PER_SM)
    halo_conv(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weight,
              const __grid_constant__ TensorMap out, const float* __restrict__ bias,
              unsigned short* __restrict__ pooled, unsigned char* __restrict__ positions,
              const PooledLayout pooled_layout, const Point x_size, const TileGrid grid, const int tiles) {
  const u32 boxes = shared_base();
  const u32 weights = boxes + X_STAGES * BOX_SLOT_BYTES;
  const u32 staging = weights + WEIGHT_STAGES * WEIGHT_SLOT_BYTES;
  Ring<X_STAGES> x_ring{staging + 4 * WARPGROUPS * STAGING_BYTES};
  Ring<WEIGHT_STAGES> weight_ring{x_ring.barriers + x_ring.BARRIER_BYTES};
  if (threadIdx.x == 0) {
    x_ring.init();
    weight_ring.init();
  }
  __syncthreads();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32;

  for (u32 tile = blockIdx.x; tile < u32(tiles); tile += gridDim.x) {
    const Point corner = grid.corner(tile / BLOCKS_N);
    const u32 channel = tile % BLOCKS_N * BLOCK_N;
    const u32 live = live_taps(corner, x_size);

    // The two copying warps. They meet the clusters and taps in the same order as the multiplying ones.
    if (warp >= 4 * WARPGROUPS) {
      if (lane == 0) {
        for (int c = 0; c < INPUTS; c += BLOCK_K) {
          for (const int4& cluster : CLUSTERS) {
            u32 taps = live & cluster.w;
            if (warp == 4 * WARPGROUPS) {
              if (!taps) continue;
              x_ring.begin_filling(BOX_BYTES);
              tma_load(boxes + x_ring.stage * BOX_SLOT_BYTES, x, x_ring.full(), c, corner.i + cluster.x,
                       corner.j + cluster.y, corner.k + cluster.z);
              x_ring.advance();
            } else {
              for (; taps; taps &= taps - 1) {
                weight_ring.begin_filling(WEIGHT_SLOT_BYTES);
                tma_load(weights + weight_ring.stage * WEIGHT_SLOT_BYTES, weight, weight_ring.full(), c,
                         channel, __ffs(taps) - 1, 0);
                weight_ring.advance();
              }
            }
          }
        }
      }
      __syncwarp();
      continue;
    }

    // The multiplying warps. One tap's products stay in flight while the next tap's are issued, so a buffer
    // is handed back one tap late.
    Sums sums;
    start_from_bias(sums, bias + channel);
    u32 x_in_flight = 0;  // the `empty` barrier of a buffer that is yet to be handed back, or 0
    u32 weight_in_flight = 0;
    const auto hand_back = [&] {
      if (lane == 0 && weight_in_flight) barrier_arrive(weight_in_flight);
      if (lane == 0 && x_in_flight) barrier_arrive(x_in_flight);
      x_in_flight = 0;
    };
    const int first_slice = warp / 4 * SLICES;
#pragma unroll 1
    for (int c = 0; c < INPUTS; c += BLOCK_K) {
#pragma unroll 1
      for (const int4& cluster : CLUSTERS) {
        u32 taps = live & cluster.w;
        if (!taps) continue;
        x_ring.wait_until_full();
#pragma unroll 1
        for (; taps; taps &= taps - 1) {
          const u32 box = boxes + x_ring.stage * BOX_SLOT_BYTES;
          const u32 a = descriptor_base(box + slice_offset(first_slice) + TAPS[__ffs(taps) - 1].w);
          const u32 b = descriptor_base(weights + weight_ring.stage * WEIGHT_SLOT_BYTES);
          weight_ring.wait_until_full();
          wgmma_fence();
#pragma unroll
          for (int byte = 0; byte < ROW_BYTES; byte += 32) {
#pragma unroll
            for (int slice = 0; slice < SLICES; slice++) {
              wgmma(sums[slice], descriptor(a, slice_offset(slice) + byte, ROW_BYTES, LINE_BYTES),
                    descriptor(b, byte, ROW_BYTES, 8 * ROW_BYTES));
            }
          }
          wgmma_commit();
          wgmma_wait<1>();
          hand_back();
          weight_in_flight = weight_ring.empty();
          weight_ring.advance();
        }
        x_in_flight = x_ring.empty();
        x_ring.advance();
        if (X_STAGES == 1) {  // the next box cannot come until this one is handed back
          wgmma_wait<0>();
          hand_back();
          weight_in_flight = 0;
        }
      }
    }
    wgmma_wait<0>();
    fence_registers(sums);
    hand_back();

#ifndef DTYPE_FLOAT32
    if constexpr (POOL_CELLS > 1) {
      store_pooled(sums, pooled, positions, pooled_layout, corner, channel, first_slice);
      continue;
    }
#endif
    store_tile(sums, out, staging, corner, channel, first_slice);
  }
  tma_store_wait();
}
