// The weight and bias gradients of narrow layers on Hopper.
//
// A block keeps the sums of one cluster of taps, for one row's worth of input channels and BLOCK_N output
// channels, over one split of the tiles. It writes them to the workspace that splitk.py describes.
// A unit is the 64 rows of sums of one wgmma: 64 channels of one tap, or 32 channels of each of two.
//
// From "constants.h", with an entry of the last two for each tap that a block has room for:
//   CORNERS[c]        = the offset of cluster c's box along I, J, K
//   TAP_OFFSETS[c][s] = bytes from that corner to the tap's first row, in rising order
//   TAP_NUMBERS[c][s] = the tap's place in the weight, or -1 for an entry that only repeats the last one
#include "halo.h"

constexpr int THREADS = 128 * WARPGROUPS;
constexpr int BLOCK_M = ROW_BYTES / 2;  // input channels
constexpr int TAPS_PER_UNIT = 64 / BLOCK_M;
constexpr int BLOCKS_M = (INPUTS + BLOCK_M - 1) / BLOCK_M;
constexpr int BLOCKS_N = (OUTPUTS + BLOCK_N - 1) / BLOCK_N;
constexpr int BIAS_ROW = TAP_COUNT * INPUTS;

// The gradient's tile comes in boxes of at most 64 channels.
constexpr int PIXELS = TILE_I * TILE_J * TILE_K;
constexpr int GRAD_WIDTH = BLOCK_N < 64 ? 64 : 128;
constexpr int GRAD_BOXES = BLOCK_N * 2 / GRAD_WIDTH;
constexpr int GRAD_BOX_BYTES = PIXELS * GRAD_WIDTH;
constexpr int STAGE_BYTES = BOX_SLOT_BYTES + GRAD_BOXES * GRAD_BOX_BYTES;

// For the bias gradient, a thread sums one pair of channels over every BIAS_PARTS-th pixel.
constexpr int PAIRS = BLOCK_N / 2;
constexpr int BIAS_PARTS = THREADS / PAIRS;

// A cluster's share of the grid. It sums only the tiles from which one of its taps reaches the input.
struct ClusterWork {
  int first_block;
  int splits;
  int tiles;
  Point start;
  TileGrid grid;
};

struct Work {
  int bias_cluster;  // the one whose tiles cover the whole gradient
  ClusterWork clusters[CLUSTER_COUNT];
};

__device__ inline void add_to_bias(float2& total, u32 grad_tile) {
  const u32 pair_bytes = threadIdx.x % PAIRS * 4;
  const u32 column = grad_tile + pair_bytes / GRAD_WIDTH * GRAD_BOX_BYTES + pair_bytes % GRAD_WIDTH;
#pragma unroll 4
  for (u32 pixel = threadIdx.x / PAIRS; pixel < PIXELS; pixel += BIAS_PARTS) {
    const float2 pair = unpack_pair(load_shared(swizzled<GRAD_WIDTH>(column + pixel * GRAD_WIDTH)));
    total.x += pair.x;
    total.y += pair.y;
  }
  __syncwarp();  // lane 0 hands the buffer back for all
}

// Adds up the threads' parts of the bias gradient in a fixed order, by way of a buffer that is now free.
__device__ inline void store_bias(float2 part, u32 buffer, float* row, int first_output) {
  __syncthreads();
  store_shared(buffer + 8 * threadIdx.x, __float_as_uint(part.x));
  store_shared(buffer + 8 * threadIdx.x + 4, __float_as_uint(part.y));
  __syncthreads();
  if (threadIdx.x >= BLOCK_N || first_output + threadIdx.x >= OUTPUTS) return;
  float total = 0;
  for (int p = 0; p < BIAS_PARTS; p++) {
    total += __uint_as_float(load_shared(buffer + 4 * (p * BLOCK_N + threadIdx.x)));
  }
  row[first_output + threadIdx.x] = total;
}

__device__ inline void store_unit(const float (&sums)[BLOCK_N / 2], const int* tap_numbers, float* rows,
                                  int first_input, int first_output) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int half = 0; half < 2; half++) {
    const int row = threadIdx.x / 32 % 4 * 16 + half * 8 + lane / 4;
    const int tap = tap_numbers[row / BLOCK_M];
    const int input = first_input + row % BLOCK_M;
    if (tap < 0 || input >= INPUTS) continue;
    float* target = rows + (long long)(tap * INPUTS + input) * OUTPUTS;
#pragma unroll
    for (int n = 0; n < BLOCK_N / 8; n++) {
      const int output = first_output + 8 * n + lane % 4 * 2;
      if (OUTPUTS % BLOCK_N == 0 || output < OUTPUTS) {
        *(float2*)(target + output) = make_float2(sums[4 * n + 2 * half], sums[4 * n + 2 * half + 1]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
    halo_weight_grad(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap grad,
                     float* __restrict__ workspace, const __grid_constant__ Work all_work) {
  const u32 stages = shared_base();
  Ring<X_STAGES> reading{stages + X_STAGES * STAGE_BYTES};
  Ring<X_STAGES> filling = reading;
  if (threadIdx.x == 0) reading.init();
  __syncthreads();
  const int warp = __shfl_sync(ALL_LANES, threadIdx.x / 32, 0);
  const int lane = threadIdx.x % 32;

  // This block's job. The splits of a sum take turns along the tiles, so all blocks sweep the batch in step.
  int cluster = 0;
#pragma unroll
  for (int c = 1; c < CLUSTER_COUNT; c++) cluster += int(blockIdx.x) >= all_work.clusters[c].first_block;
  const ClusterWork& work = all_work.clusters[cluster];
  const u32 splits = work.splits;
  const u32 tiles = work.tiles;
  const u32 job = blockIdx.x - work.first_block;
  const u32 split = job / (BLOCKS_M * BLOCKS_N);
  const int first_input = job / BLOCKS_N % BLOCKS_M * BLOCK_M;
  const int first_output = job % BLOCKS_N * BLOCK_N;
  const bool sums_bias = cluster == all_work.bias_cluster && first_input == 0;

  // There is no copying warp: thread 0 starts the next copy between its products.
  u32 next_to_copy = split;
  const auto copy_next_tile = [&] {
    if (threadIdx.x == 0 && next_to_copy < tiles) {
      const Point offset = work.grid.corner(next_to_copy);
      const Point at = {work.start.i + offset.i, work.start.j + offset.j, work.start.k + offset.k};
      const int4 box = CORNERS[cluster];
      const u32 target = stages + filling.stage * STAGE_BYTES;
      filling.begin_filling(BOX_BYTES + GRAD_BOXES * GRAD_BOX_BYTES);
      tma_load(target, x, filling.full(), first_input, at.i + box.x, at.j + box.y, at.k + box.z);
      for (int n = 0; n < GRAD_BOXES; n++) {
        tma_load(target + BOX_SLOT_BYTES + n * GRAD_BOX_BYTES, grad, filling.full(), first_output + 64 * n,
                 at.i, at.j, at.k);
      }
    }
    __syncwarp();
    next_to_copy += splits;
    filling.advance();
  };
  for (int stage = 1; stage < X_STAGES; stage++) copy_next_tile();

  // In a unit of two taps, the descriptor's leading offset leads from the first to the second.
  const int first_entry = warp / 4 * UNITS * TAPS_PER_UNIT;
  u32 unit_bases[UNITS];
#pragma unroll
  for (int unit = 0; unit < UNITS; unit++) {
    const int* offsets = TAP_OFFSETS[cluster] + first_entry + unit * TAPS_PER_UNIT;
    unit_bases[unit] = descriptor_base(offsets[0], offsets[TAPS_PER_UNIT - 1] - offsets[0]);
  }

  float sums[UNITS][BLOCK_N / 2] = {};
  float2 bias = make_float2(0, 0);
  fence_registers(sums);
  u32 in_flight = 0;  // the `empty` barrier of the last tile's buffer
#pragma unroll 1
  for (u32 tile = split; tile < tiles; tile += splits) {
    const u32 buffer = stages + reading.stage * STAGE_BYTES;
    const u32 base = descriptor_base(buffer, 0);
    const u32 grad_base = base + (GRAD_BOX_BYTES >> 4 << 16);
    reading.wait_until_full();
    wgmma_fence();
    // A line is 8 pixels along I, and a wgmma sums over two of them.
#pragma unroll
    for (int line = 0; line < TILE_J * TILE_K; line += 2) {
      const u32 x_offset = (line / TILE_J * BOX_J + line % TILE_J) * LINE_BYTES;
      const u64 b = descriptor(grad_base, BOX_SLOT_BYTES + line * 8 * GRAD_WIDTH, GRAD_WIDTH, 8 * GRAD_WIDTH);
#pragma unroll
      for (int unit = 0; unit < UNITS; unit++) {
        wgmma(sums[unit], descriptor(base + unit_bases[unit], x_offset, ROW_BYTES, LINE_BYTES), b);
      }
      if (line == 2) {  // early, so that the copy has the rest of this tile's products to hide behind
        wgmma_commit();
        wgmma_wait<1>();
        if (lane == 0 && in_flight) barrier_arrive(in_flight);
        in_flight = reading.empty();
        copy_next_tile();
        wgmma_fence();
      }
    }
    wgmma_commit();
    if (sums_bias) add_to_bias(bias, buffer + BOX_SLOT_BYTES);
    reading.advance();
  }
  wgmma_wait<0>();
  fence_registers(sums);

  float* rows = workspace + (long long)split * (BIAS_ROW + 1) * OUTPUTS;
#pragma unroll
  for (int unit = 0; unit < UNITS; unit++) {
    const int* tap_numbers = TAP_NUMBERS[cluster] + first_entry + unit * TAPS_PER_UNIT;
    store_unit(sums[unit], tap_numbers, rows, first_input, first_output);
  }
  if (sums_bias) store_bias(bias, stages, rows + (long long)BIAS_ROW * OUTPUTS, first_output);
}
