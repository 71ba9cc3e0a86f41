// The emulated GPU, as driver.cpp and the emulated kernels both see it. device.cpp implements it.
#pragma once

using u32 = unsigned;
using u64 = unsigned long long;

// The driver's opaque 128 bytes.
struct TensorMap {
  u64 address;
  u64 flags;
  u64 sizes[4];
  u64 strides[4];  // in bytes
  u32 box[4];
  u32 data_type;
  u32 swizzle_bytes;
  u64 unused[3];
};
static_assert(sizeof(TensorMap) == 128);

namespace device {

enum class Operand { BFLOAT16, FLOAT16, TF32 };
struct Index {
  u32 x;
};
extern Index thread, block, grid;

// Runs the blocks one after another. Returns null, or what went wrong.
const char* launch(void (*kernel)(void**), u32 blocks, u32 threads, u32 shared_bytes, void** parameters);

constexpr u32 SHARED_BASE = 1024;
void* shared(u32 address, u32 bytes);

void sync_block();
void sync_warp();
u32 exchange(u32 value, u32 source_lane);
u32 ballot(bool vote);

void barrier_init(u32 barrier, u32 arrivals);
void barrier_arrive(u32 barrier, u32 expected_bytes);
void barrier_wait(u32 barrier, u32 parity);

void tma_load(u32 target, const TensorMap& map, u32 barrier, const int (&corner)[4]);
void tma_store(u32 source, const TensorMap& map, const int (&corner)[4]);
void tma_store_wait();

void wgmma(float* sums, int count, u64 a, u64 b, Operand type, bool transposed);
void wgmma_commit();
void wgmma_wait(u32 pending);

u32 to_bits(float value, Operand type);
float from_bits(u32 bits, Operand type);

}  // namespace device
