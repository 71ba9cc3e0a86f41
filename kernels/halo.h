// What the halo kernels share.
//
// A tile is 8 x TILE_J x TILE_K pixels, along axes I, J and K: images, rows and columns in any order. Its
// input is copied to shared memory once, as a box that includes a halo of neighbours, with one row of
// ROW_BYTES for each pixel. The swizzle of those rows depends on the address alone, so any row may be the
// first of a wgmma operand, and a tap is only another start address. Taps too far apart for one box form
// several clusters.
//
// halo_layout.py chooses all of that, and "constants.h" holds its choice.
#pragma once

#include "constants.h"
#include "hopper.h"

constexpr u32 ALL_LANES = ~0u;
constexpr int TILE_I = 8;
constexpr int BOX_BYTES = BOX_I * BOX_J * BOX_K * ROW_BYTES;
constexpr int BOX_SLOT_BYTES = (BOX_BYTES + 1023) / 1024 * 1024;
constexpr int LINE_BYTES = BOX_I * ROW_BYTES;  // from a pixel of the box to its neighbour along J

struct Point {
  int i, j, k;
};

// The tiles that cover a region, numbered in the tensor's own order so that neighbours share the L2 cache.
struct TileGrid {
  Point counts;
  Point steps;  // of a tile's number

  __device__ Point corner(u32 tile) const {
    return {int(tile / steps.i % counts.i * TILE_I), int(tile / steps.j % counts.j * TILE_J),
            int(tile / steps.k % counts.k * TILE_K)};
  }
};

// Where a byte of a swizzled buffer lies: each run of 16 bytes moves by the low bits of its 128-byte line.
template <int WIDTH>
__device__ inline u32 swizzled(u32 address) {
  return address ^ (((address >> 7) & (WIDTH / 16 - 1)) << 4);
}

// The low word of a wgmma descriptor. `leading` is the distance to the next row's worth of a transposed
// operand's columns. The shuffle shows the compiler that a warp agrees, so this stays in uniform registers.
__device__ inline u32 descriptor_base(u32 address, u32 leading = 16) {
  return __shfl_sync(ALL_LANES, (address >> 4) | (leading >> 4 << 16), 0);
}

// An operand that starts `offset` bytes after `base`. Eight rows of `width` bytes lie together, and the next
// eight `pitch` bytes on.
__device__ inline u64 descriptor(u32 base, u32 offset, u32 width, u32 pitch) {
  const u32 swizzle = width == 128 ? 1 : 2;
  return join_words(base + (offset >> 4), (pitch >> 4) | (swizzle << 30));
}

// A place in a ring of buffers. Each has a barrier that the copy engine completes once it is full, and one
// at which every multiplying warp arrives once it may be filled again.
template <int STAGES>
struct Ring {
  static constexpr int BARRIER_BYTES = 16 * STAGES;
  u32 barriers;
  u32 stage = 0;
  u32 parity = 0;

  __device__ u32 full() const { return barriers + 16 * stage; }
  __device__ u32 empty() const { return barriers + 16 * stage + 8; }

  __device__ void init() const {
    for (int s = 0; s < STAGES; s++) {
      barrier_init(barriers + 16 * s, 1);
      barrier_init(barriers + 16 * s + 8, 4 * WARPGROUPS);
    }
    fence_async_proxy();
  }

  __device__ void begin_filling(u32 bytes) const {
    barrier_wait(empty(), parity ^ 1);  // passes at once in the first round
    barrier_arrive_expecting(full(), bytes);
  }

  __device__ void wait_until_full() const { barrier_wait(full(), parity); }

  __device__ void advance() {
    if (++stage == STAGES) {
      stage = 0;
      parity ^= 1;
    }
  }
};
