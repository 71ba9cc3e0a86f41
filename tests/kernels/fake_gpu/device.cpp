// A Hopper block on one CPU thread, with a coroutine for each GPU thread.
//
// Asynchronous work is done at the worst moment that the hardware allows. A copy spoils its target at once,
// and fills it only when no thread can go on. Products and stores read shared memory only when they are
// waited for. So a buffer that is read too early or handed back too early gives a wrong result, and a missing
// arrival is reported as a deadlock. Missing proxy fences, and faults of the assembler, do not show.
#include "device.h"

#include <ucontext.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <utility>
#include <vector>

namespace device {

Index thread, block, grid;

namespace {

constexpr size_t STACK_BYTES = 64 * 1024;
constexpr u32 FLOAT16_TYPE = 6, BFLOAT16_TYPE = 9, TFLOAT32_TYPE = 11;  // of CUtensorMapDataType
using Work = std::vector<std::function<void()>>;

struct Thread {
  ucontext_t context;
  std::unique_ptr<char[]> stack{new char[STACK_BYTES]};
  std::function<bool()> can_run;
  bool finished = false;
  u32 offered = 0;  // to a shuffle or a vote
  Work uncommitted, stores;
  std::deque<Work> committed;
};

struct Meeting {
  u32 arrived = 0, round = 0;
};

struct Barrier {
  long arrivals, missing, bytes;
  u32 phase;
};

struct Block {
  std::vector<Thread> threads;
  std::vector<Meeting> warps;
  Meeting all;
  std::vector<unsigned char> memory;
  std::map<u32, Barrier> barriers;
  Work loads;
  ucontext_t scheduler;
  void (*kernel)(void**);
  void** parameters;
  const char* fault = nullptr;
} * state;

Thread& self() { return state->threads[thread.x]; }

void wait_until(std::function<bool()> condition) {
  if (condition()) return;
  self().can_run = std::move(condition);
  swapcontext(&self().context, &state->scheduler);
}

void run_all(Work& work) {
  for (auto& item : work) item();
  work.clear();
}

void meet(Meeting& meeting, u32 size) {
  const u32 round = meeting.round;
  if (++meeting.arrived == size) meeting = {0, round + 1};
  wait_until([&meeting, round] { return meeting.round != round; });
}

void update(u32 address, long arrivals, long bytes) {
  Barrier& barrier = state->barriers[address];
  barrier.missing -= arrivals;
  barrier.bytes += bytes;
  if (barrier.missing < 0) state->fault = "too many arrivals at a barrier";
  if (barrier.missing == 0 && barrier.bytes == 0) {
    barrier.missing = barrier.arrivals;
    barrier.phase ^= 1;
  }
}

void* swizzled(u32 address, u32 width, u32 bytes) {
  return shared(address ^ (((address >> 7) % (width / 16)) << 4), bytes);
}

u32 item_bytes(const TensorMap& map) {
  return map.data_type == FLOAT16_TYPE || map.data_type == BFLOAT16_TYPE ? 2 : 4;
}

u32 box_bytes(const TensorMap& map) {
  return map.box[0] * map.box[1] * map.box[2] * map.box[3] * item_bytes(map);
}

// Calls visit(cell in shared memory, cell in the tensor or null) over a box.
template <class Visit>
void for_each_cell(u32 address, const TensorMap& map, const int (&corner)[4], Visit visit) {
  if (address % 128) state->fault = "a box is not aligned in shared memory";
  const u32 item = item_bytes(map);
  for (u32 cell = 0; cell < box_bytes(map) / item; cell++) {
    u64 global = map.address;
    bool inside = true;
    u32 rest = cell;
    for (int axis = 0; axis < 4; axis++) {
      const long long coordinate = corner[axis] + (long long)(rest % map.box[axis]);
      rest /= map.box[axis];
      inside = inside && coordinate >= 0 && u64(coordinate) < map.sizes[axis];
      global += coordinate * map.strides[axis];
    }
    visit(swizzled(address + cell * item, map.swizzle_bytes, item), inside ? (void*)global : nullptr);
  }
}

// The 32 bytes' worth of numbers along the summed axis, for one row of A or one column of B.
void read_operand(float* values, u64 descriptor, u32 index, Operand type, bool transposed) {
  const u32 start = (descriptor & 0x3fff) * 16;
  const u32 leading = (descriptor >> 16 & 0x3fff) * 16;
  const u32 pitch = (descriptor >> 32 & 0x3fff) * 16;
  const u32 width = descriptor >> 62 == 1 ? 128 : 64;
  const u32 item = type == Operand::TF32 ? 4 : 2;
  for (u32 k = 0; k < 32 / item; k++) {
    const u32 row = transposed ? k : index;
    const u32 byte = (transposed ? index : k) * item;
    const u32 address = start + row / 8 * pitch + row % 8 * width + byte / width * leading + byte % width;
    u32 bits = 0;
    std::memcpy(&bits, swizzled(address, width, item), item);
    values[k] = from_bits(bits, type);
  }
}

void thread_main() {
  state->kernel(state->parameters);
  if (!self().stores.empty()) state->fault = "a thread ended while its stores still read shared memory";
  self().finished = true;
}

void run_block() {
  for (Thread& each : state->threads) {
    getcontext(&each.context);
    each.context.uc_stack = {each.stack.get(), 0, STACK_BYTES};
    each.context.uc_link = &state->scheduler;
    makecontext(&each.context, thread_main, 0);
  }
  for (size_t left = state->threads.size(); left && !state->fault;) {
    bool progress = false;
    for (thread.x = 0; thread.x < state->threads.size(); thread.x++) {
      if (self().finished || (self().can_run && !self().can_run())) continue;
      swapcontext(&state->scheduler, &self().context);
      left -= self().finished;
      progress = true;
    }
    if (progress) continue;
    if (state->loads.empty()) state->fault = "deadlock";
    run_all(state->loads);
  }
  if (!state->loads.empty() && !state->fault) state->fault = "a block ended with a copy under way";
}

}  // namespace

const char* launch(void (*kernel)(void**), u32 blocks, u32 threads, u32 shared_bytes, void** parameters) {
  grid.x = blocks;
  for (block.x = 0; block.x < blocks; block.x++) {
    Block current;
    current.threads.resize(threads);
    current.warps.resize(threads / 32);
    current.memory.assign(SHARED_BASE + shared_bytes, 0xff);  // NaN in every type
    current.kernel = kernel;
    current.parameters = parameters;
    state = &current;
    run_block();
    if (current.fault) return current.fault;
  }
  return nullptr;
}

void* shared(u32 address, u32 bytes) {
  if (address >= SHARED_BASE && address + bytes <= state->memory.size()) return &state->memory[address];
  state->fault = "an access outside shared memory";
  return state->memory.data();
}

void sync_block() { meet(state->all, state->threads.size()); }

void sync_warp() { meet(state->warps[thread.x / 32], 32); }

u32 exchange(u32 value, u32 source_lane) {
  self().offered = value;
  sync_warp();
  const u32 received = state->threads[thread.x / 32 * 32 + source_lane].offered;
  sync_warp();
  return received;
}

u32 ballot(bool vote) {
  self().offered = vote;
  sync_warp();
  u32 votes = 0;
  for (u32 lane = 0; lane < 32; lane++) votes |= state->threads[thread.x / 32 * 32 + lane].offered << lane;
  sync_warp();
  return votes;
}

void barrier_init(u32 barrier, u32 arrivals) {
  shared(barrier, 8);
  state->barriers[barrier] = {arrivals, arrivals, 0, 0};
}

void barrier_arrive(u32 barrier, u32 expected_bytes) { update(barrier, 1, expected_bytes); }

void barrier_wait(u32 barrier, u32 parity) {
  const Barrier* watched = &state->barriers[barrier];
  wait_until([watched, parity] { return watched->phase != parity; });
}

void tma_load(u32 target, const TensorMap& map, u32 barrier, const int (&corner)[4]) {
  std::memset(shared(target, box_bytes(map)), 0xff, state->fault ? 0 : box_bytes(map));
  state->loads.push_back([=] {
    for_each_cell(target, map, corner, [&](void* cell, const void* source) {
      u32 bits = 0;
      if (source) std::memcpy(&bits, source, item_bytes(map));
      if (map.data_type == TFLOAT32_TYPE) bits = to_bits(std::bit_cast<float>(bits), Operand::TF32);
      std::memcpy(cell, &bits, item_bytes(map));
    });
    update(barrier, 0, -long(box_bytes(map)));
  });
}

void tma_store(u32 source, const TensorMap& map, const int (&corner)[4]) {
  self().stores.push_back([=] {
    for_each_cell(source, map, corner, [&](const void* cell, void* target) {
      if (target) std::memcpy(target, cell, item_bytes(map));
    });
  });
}

void tma_store_wait() { run_all(self().stores); }

void wgmma(float* sums, int count, u64 a, u64 b, Operand type, bool transposed) {
  const u32 warp = thread.x / 32 % 4, lane = thread.x % 32;
  self().uncommitted.push_back([=] {
    float rows[2][16] = {}, column[16] = {};
    for (u32 half = 0; half < 2; half++) {
      read_operand(rows[half], a, 16 * warp + lane / 4 + 8 * half, type, transposed);
    }
    for (int n = 0; n < count / 2; n++) {
      read_operand(column, b, n / 2 * 8 + lane % 4 * 2 + n % 2, type, transposed);
      for (u32 half = 0; half < 2; half++) {
        float product = 0;
        for (int k = 0; k < 16; k++) product += rows[half][k] * column[k];
        sums[n / 2 * 4 + 2 * half + n % 2] += product;
      }
    }
  });
}

void wgmma_commit() { self().committed.push_back(std::exchange(self().uncommitted, {})); }

void wgmma_wait(u32 pending) {
  for (; self().committed.size() > pending; self().committed.pop_front()) run_all(self().committed.front());
  sync_warp();
}

// Rounds to the nearest value, and to an even one in a tie.
u32 to_bits(float value, Operand type) {
  if (std::isnan(value)) return type == Operand::TF32 ? 0x7fffe000 : 0x7fff;
  if (type == Operand::FLOAT16) {
    const u32 sign = std::signbit(value) ? 0x8000 : 0;
    if (std::abs(value) >= 65520) return sign | 0x7c00;
    const int exponent = value == 0 ? -14 : std::max(std::ilogb(value), -14);
    return sign | (((exponent + 14) << 10) + u32(std::nearbyint(std::ldexp(std::abs(value), 10 - exponent))));
  }
  const u32 dropped = type == Operand::TF32 ? 13 : 16;
  const u32 bits = std::bit_cast<u32>(value);
  const u32 rounded = (bits + (1u << (dropped - 1)) - 1 + (bits >> dropped & 1)) >> dropped;
  return type == Operand::TF32 ? rounded << dropped : rounded;
}

float from_bits(u32 bits, Operand type) {
  if (type == Operand::TF32) return std::bit_cast<float>(bits & 0xffffe000);
  if (type == Operand::BFLOAT16) return std::bit_cast<float>(bits << 16);
  const u32 sign = (bits & 0x8000) << 16, magnitude = (bits & 0x7fff) << 13;
  if ((bits & 0x7c00) == 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | magnitude);
  return std::bit_cast<float>(sign | magnitude) * 0x1p112f;  // the difference of the exponents' biases
}

}  // namespace device
