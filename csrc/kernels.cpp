// The entry point of each pass: it asks heuristics.h for a kernel, and runs that. This file, with the headers
// that it includes, is compiled once for each instruction set (see target.h).
#include "kernels.h"

#include <optional>
#include <vector>

#include "depthwise.h"
#include "gemm_forward.h"
#include "gemm_weight_grad.h"
#include "heuristics.h"
#include "planar.h"
#include "pool.h"
#include "sparse.h"
#include "target.h"
#include "winograd_forward.h"
#include "winograd_weight_grad.h"

FSCONV_TARGET_BEGIN

KernelChoice convolve(const Convolution& problem, const Geometry& geometry, const Options& options) {
  KernelChoice choice = choose_convolution(problem, geometry, options);
  if (choice.kernel == Kernel::planar) {
    const PlanarTasks tasks(problem, geometry, options.threads);
    if (PlanarConv(tasks, choice).convolve(problem.bias, problem.relu)) return choice;
    choice = choose_gemm(problem, options);  // it met a NaN or an infinity
  }
  if (choice.kernel == Kernel::depthwise) {
    const DepthwiseTasks tasks(problem, geometry, options.threads);
    if (DepthwiseConv(tasks, choice).convolve(problem.bias, problem.relu)) return choice;
    choice = choose_gemm(problem, options);  // it met a NaN or an infinity
  }
  if (choice.kernel == Kernel::winograd) {
    WinogradForward(problem, geometry, choice, options.threads).run();
    return choice;
  }
  GemmForward(problem, geometry, choice, options.threads).run();
  return choice;
}

KernelChoice weight_gradient(const WeightGradient& problem, const Geometry& geometry,
                             const Options& options) {
  KernelChoice choice = choose_weight_gradient(problem, geometry, options);
  if (choice.kernel == Kernel::planar) {
    const PlanarTasks tasks(problem, geometry, options.threads);
    if (PlanarConv(tasks, choice).weight_gradient(problem.bias_out)) return choice;
    choice = choose_gemm(problem, options);  // it met a NaN or an infinity
  }
  if (choice.kernel == Kernel::depthwise) {
    const DepthwiseTasks tasks(problem, geometry, options.threads);
    if (DepthwiseConv(tasks, choice).weight_gradient(problem.bias_out)) return choice;
    choice = choose_gemm(problem, options);  // it met a NaN or an infinity
  }
  if (choice.kernel == Kernel::winograd) {
    if (WinogradWeightGrad(problem, geometry, choice, options.threads).run()) return choice;
    choice = choose_gemm(problem, options);  // likewise
  }
  GemmWeightGrad(problem, geometry, choice, options.threads).run();
  return choice;
}

std::optional<KernelChoice> sparse_backward(const SparseBackward& problem, const Geometry& geometry,
                                            const Options& options) {
  const std::optional<KernelChoice> choice = choose_sparse(problem, geometry, options);
  if (choice && SparseGrad(problem, geometry, *choice, options.threads).run()) return choice;
  return std::nullopt;
}

// The yardstick of the benchmarks: multiply-adds on every thread that touch no memory.
double fma_peak(Index rounds, const Options& options) {
  // The factor is read from here and the result written back, so that the compiler has to keep the loop.
  std::vector<float> values(options.threads, 0.5f);
  parallel_for(options.threads, options.threads, [&](Index task, int) {
    const Vec factor = broadcast(values[task]);
    Vec sums[kAccumulators];
    FSCONV_UNROLL
    for (int i = 0; i < kAccumulators; ++i) sums[i] = broadcast(i);
    for (Index round = 0; round < rounds; ++round) {
      FSCONV_UNROLL
      for (int i = 0; i < kAccumulators; ++i) sums[i] = sums[i] * factor + factor;
    }
    FSCONV_UNROLL
    for (int i = 1; i < kAccumulators; ++i) sums[0] += sums[i];
    values[task] = sum_lanes(sums[0]);
  });
  return 2.0 * kLanes * kAccumulators * rounds * options.threads;
}

FSCONV_TARGET_END

namespace fsconv::FSCONV_ISA {

extern const InstructionSet instruction_set{
    FSCONV_QUOTE(FSCONV_ISA), kLanes,        has_bf16_dot, choose_convolution,
    choose_weight_gradient,   choose_sparse, convolve,     weight_gradient,
    sparse_backward,          unpool,        fma_peak,
};

}  // namespace fsconv::FSCONV_ISA
