// The interface of the kernels: which there are, and the functions that each instruction set provides.
#pragma once

#include <optional>
#include <vector>

#include "problem.h"

namespace fsconv {

// A kernel is one method of computing a pass. They differ in what the lanes of a vector stand for.
enum class Kernel {
  gemm,          // implicit GEMM; lanes are output channels
  gemm_bf16,     // the same, with two bfloat16 input channels in each multiplication
  gemm_grouped,  // implicit GEMM; lanes are groups: for depthwise layers and small groups
  gemm_dot,      // implicit GEMM; lanes are input channels, summed at the end: for few output channels
  planar,        // direct convolution on padded planes; lanes are pixels: for few channels in a group
  depthwise,     // direct convolution along runs of taps; lanes are groups: for large depthwise shapes
  sparse,        // a fused block's backward pass over its non-zeros; lanes are input channels
  winograd,      // minimal filtering, with the tile of `gemm`: for wide layers whose taps form runs or boxes
};
inline constexpr std::array kKernelNames{"gemm",   "gemm_bf16", "gemm_grouped", "gemm_dot",
                                         "planar", "depthwise", "sparse",       "winograd"};

// A kernel and its largest tile. A tile is the array of sums that stays in registers: rows x columns
// vectors. heuristics.h says what the rows and columns of each kernel are.
struct KernelChoice {
  Kernel kernel;
  int rows, columns;
  const WinogradCover* cover = nullptr;  // only for `winograd`; it belongs to the geometry
};

struct Options {
  int threads = 1;
  // A forced kernel is taken whatever it costs. Where it cannot compute a problem, an implicit GEMM does.
  std::optional<Kernel> forced;
};

// One build of kernels.cpp.
struct InstructionSet {
  const char* name;
  int lanes;               // floats in a vector
  bool (*has_bf16_dot)();  // whether it can run gemm_bf16 on this CPU

  // These say what the passes below will run. The first may read the weight, and the last the gradient.
  KernelChoice (*choose_convolution)(const Convolution&, const Geometry&, const Options&);
  KernelChoice (*choose_weight_gradient)(const WeightGradient&, const Geometry&, const Options&);
  std::optional<KernelChoice> (*choose_sparse)(const SparseBackward&, const Geometry&, const Options&);

  // These return what they ran. If sparse_backward returns nothing, the caller has to unpool the gradient
  // and run the two dense passes on it.
  KernelChoice (*convolve)(const Convolution&, const Geometry&, const Options&);
  KernelChoice (*weight_gradient)(const WeightGradient&, const Geometry&, const Options&);
  std::optional<KernelChoice> (*sparse_backward)(const SparseBackward&, const Geometry&, const Options&);

  void (*unpool)(const PooledGradient&, const View& full, const Options&);
  double (*fma_peak)(Index rounds, const Options&);  // runs bare multiply-adds and returns their FLOPs
};

// Those that this CPU can run, the fastest first.
std::vector<const InstructionSet*> supported_instruction_sets();

// Whether this CPU has a bfloat16 dot product that is faster than its multiply-add.
bool cpu_has_fast_bf16_dot();

}  // namespace fsconv
