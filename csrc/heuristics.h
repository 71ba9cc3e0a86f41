// Which kernel runs a pass, and with which tile. Three cost models decide:
//
//   1. among the three float32 implicit GEMMs          cheapest_gemm
//   2. between that one and the planar kernel          is_planar_profitable
//   3. between the sparse kernel and the dense passes  is_sparse_profitable
//
// The choose_* functions at the end give the KernelChoice that the kernels then run from. Its tile is:
//
//   kernel            pass                 rows                       columns
//   gemm, gemm_bf16   convolution          pixels                     vectors of output channels
//   gemm              weight gradient      input channels             vectors of output channels
//   gemm_grouped      convolution          pixels                     vectors of groups
//   gemm_grouped      weight gradient      input channels             vectors of groups
//   gemm_dot          convolution          pixels                     one output channel
//   gemm_dot          weight gradient      vectors of input channels  one output channel
//   planar            convolution          vectors of pixels          output channels
//   planar            weight gradient      terms                      output channels
//   sparse            both gradients       taps                       vectors of input channels
#pragma once

#include <algorithm>
#include <cstdlib>
#include <optional>

#include "boxes.h"
#include "dot_bf16.h"
#include "gemm_layout.h"
#include "kernels.h"
#include "planar_tasks.h"
#include "sparse_tasks.h"
#include "staging.h"
#include "tile.h"

FSCONV_TARGET_BEGIN

// The numbers of the cost models, fitted to timings of random layers with AVX2.
namespace cost {

// Models 1 and 2 count in vector multiply-adds of a full GEMM tile.
constexpr double kOneColumnFma = 1.2;        // in a GEMM tile with a single column
constexpr double kLoadingFma = 1.5;          // in gemm_grouped and gemm_dot, which load a vector for each
constexpr double kScatterChannel = 2.0;      // to stage a channel by itself, where no transpose applies
constexpr double kSumLanes = 3;              // to sum the lanes of a vector, in units of kScatterChannel
constexpr double kPixelInTile = 15;          // to put a pixel into a GEMM tile
constexpr double kTapInTile = 4;             // for that pixel to start on a tap
constexpr double kPlanarFma = 1.25;          // in a planar tile
constexpr double kPlanarOneColumnFma = 2.0;  // in one with a single column
constexpr double kTransposeFloat = 2;        // to move a float in a transpose
constexpr double kMoveFloat = 4.5;           // to move a float by itself
constexpr double kStartRow = 14;             // to start copying a contiguous row

// Model 3 counts in multiply-adds of one line of channels, for each output pixel and channel.
constexpr double kSparseFma = 1.2;     // which loads a line
constexpr double kListNonZero = 4.0;   // to list one pooled value
constexpr double kSparseStore = 0.04;  // to add the sums of a tile to memory
constexpr double kDenseFma = 0.85;     // under 1, since the GEMM skips the padding
constexpr double kUnpool = 2.5;        // to write out the whole gradient first

}  // namespace cost

// The largest of the nearly equal parts, of at most `limit`, into which `total` is cut.
int balanced_size(Index total, Index limit) { return ceil_div(total, ceil_div(total, limit)); }

// ---- 1. The implicit GEMM ----

struct GemmEstimate {
  Kernel kernel;
  double cost_per_pixel;
};

// `weight` is (output channels, input channels) as the pass sees it.
GemmEstimate cheapest_gemm(const View& weight) {
  const Index groups = weight.size[kGroup], taps = weight.size[kTap];
  const Index out = weight.size[kChannel], in = weight.size[kIn];

  // Costs for each pixel and tap. Staging happens once for a pixel, so the taps share its cost. It transposes
  // four channels at a time, and so has to move fewer than that one by one.
  const double scatter = cost::kScatterChannel * groups / taps;
  auto if_under_four = [](Index channels) { return channels < 4 ? channels : 0; };
  auto if_several = [](Index channels) { return channels > 1 ? channels : 0; };
  const double gemm_fma = out > kLanes ? 1.0 : cost::kOneColumnFma;
  const double gemm = groups * in * ceil_div(out, kLanes) * gemm_fma + if_under_four(out) * scatter;
  const double grouped =
      ceil_div(groups, kLanes) * in * out * cost::kLoadingFma + (if_several(in) + if_several(out)) * scatter;
  const double dot = groups * out * ceil_div(in, kLanes) * cost::kLoadingFma +
                     (cost::kSumLanes * out + if_under_four(in)) * scatter;

  if (gemm <= std::min(grouped, dot)) return {Kernel::gemm, taps * gemm};
  if (grouped <= dot) return {Kernel::gemm_grouped, taps * grouped};
  return {Kernel::gemm_dot, taps * dot};
}

// The widest tile that is worth having, with as many rows as fit the registers.
KernelChoice with_gemm_tile(Kernel kernel, const View& weight) {
  // A tile of at least six rows reuses each weight most. But with few input channels, the weight gradient has
  // no rows to fill it with.
  const bool is_tall = broadcasts_a(kernel) && weight.size[kIn] >= 4;
  const Index max_columns = is_tall ? kAccumulators / 6 : kMaxColumns;
  const Index needed_columns = kernel == Kernel::gemm_dot ? 1 : ceil_div(gemm_n(kernel, weight), kLanes);
  const int columns = std::min(max_columns, needed_columns);
  return {kernel, max_rows(columns), columns};
}

Kernel choose_float32_gemm(const View& weight, const Options& options) {
  const bool is_forced = options.forced == Kernel::gemm || options.forced == Kernel::gemm_grouped ||
                         options.forced == Kernel::gemm_dot;
  return is_forced ? *options.forced : cheapest_gemm(weight).kernel;
}

bool can_run_bf16(const Convolution& problem) {
  return problem.x.dtype == Dtype::bf16 && problem.weight.dtype == Dtype::bf16 &&
         problem.x.size[kChannel] % 2 == 0 && has_bf16_dot();
}

KernelChoice choose_gemm(const Convolution& problem, const Options& options) {
  const View weight = problem.out_by_in();
  Kernel kernel = choose_float32_gemm(weight, options);
  const bool wants_bf16 =
      options.forced == Kernel::gemm_bf16 || (kernel == Kernel::gemm && options.forced != Kernel::gemm);
  if (wants_bf16 && can_run_bf16(problem)) kernel = Kernel::gemm_bf16;
  return with_gemm_tile(kernel, weight);
}

KernelChoice choose_gemm(const WeightGradient& problem, const Options& options) {
  const View& weight = problem.weight_out;
  KernelChoice choice = with_gemm_tile(choose_float32_gemm(weight, options), weight);
  choice.rows = balanced_size(gemm_k_steps(choice.kernel, weight), choice.rows);
  return choice;
}

// ---- 2. The planar kernel ----

// Beyond these limits, the planes would be too many, or nearly all padding.
bool can_run_planar(const PlanarTasks& tasks) {
  constexpr Index kMaxStride = 4;
  for (int i = 0; i < 3; ++i) {
    const Index reach = std::max(tasks.field.back(i), tasks.field.ahead(i));
    if (tasks.phases.stride[i] > kMaxStride || reach > 2 * tasks.grid.spatial_size()[i] + kLanes)
      return false;
  }
  return true;
}

bool has_contiguous_rows(const View& maps) { return maps.stride[kWidth] == 1; }

// To move a box of one channel into a plane, or out of it.
double plane_copy_cost(const View& maps, const Box& box) {
  if (has_contiguous_rows(maps)) return volume(box) * cost::kStartRow / std::max<Index>(1, box[3].size());
  return volume(box) * (maps.stride[kChannel] == 1 ? cost::kTransposeFloat : cost::kMoveFloat);
}

// About what fraction of the taps is live, on average. The implicit GEMM skips the others.
double live_fraction(const PlanarTasks& tasks) {
  const Triple size = tasks.grid.spatial_size();
  double sum = 0;
  for (const Triple& offset : tasks.phases.unit_stride.offsets) {
    double fraction = 1;
    for (int i = 0; i < 3; ++i) {
      fraction *= std::max(0.0, 1 - static_cast<double>(std::abs(offset[i])) / size[i]);
    }
    sum += fraction;
  }
  return sum / tasks.weight.size[kTap];
}

// Compares the costs of one group, on a slab from the middle of the output.
bool is_planar_profitable(const PlanarTasks& tasks) {
  const ChannelPlanes planes(tasks.slabs.middle(), tasks.field);
  const Index out_channels = tasks.out.size[kChannel];
  const Index in_planes = tasks.x.size[kChannel] * tasks.input_phases();
  const Index out_planes = out_channels * tasks.output_phases();

  const double fma = out_channels == 1 ? cost::kPlanarOneColumnFma : cost::kPlanarFma;
  const double arithmetic = out_channels * tasks.terms * fma * planes.length / kLanes;
  const double zeroing = in_planes * planes.input_stride();
  const double copying_in = in_planes * plane_copy_cost(tasks.input_phase(0), planes.plane.inputs);
  const double copying_out = out_planes * plane_copy_cost(tasks.grid, planes.plane.outputs);
  const double planar = arithmetic + zeroing + copying_in + copying_out;

  const GemmEstimate estimate = cheapest_gemm(tasks.weight);
  const GemmLayout layout(tasks.weight, with_gemm_tile(estimate.kernel, tasks.weight));
  const double all_taps = estimate.cost_per_pixel + cost::kTapInTile * layout.panels() * layout.taps;
  const double tiles =
      (live_fraction(tasks) * all_taps + cost::kPixelInTile * layout.panels()) / tasks.groups();
  const Index transposed_planes =
      (has_contiguous_rows(tasks.x) ? in_planes : 0) + (has_contiguous_rows(tasks.out) ? out_planes : 0);
  const double gemm = (tiles + cost::kTransposeFloat * transposed_planes) * volume(planes.plane.outputs);

  return planar < gemm;
}

std::optional<KernelChoice> choose_planar(const PlanarTasks& tasks, const Options& options) {
  if (!can_run_planar(tasks)) return std::nullopt;
  const bool is_wanted = options.forced ? options.forced == Kernel::planar : is_planar_profitable(tasks);
  if (!is_wanted) return std::nullopt;
  const int columns = balanced_size(tasks.out.size[kChannel], kMaxColumns);
  return KernelChoice{Kernel::planar, max_rows(columns), columns};
}

// ---- 3. The sparse kernel ----

// These limits keep places within 32 bits, and each thread's plane small and not mostly padding.
bool can_run_sparse(const SparseBackward& problem, const Geometry& geometry) {
  constexpr double kMaxPlanePixels = 1 << 22, kMaxPlaneToInput = 4;
  const ReceptiveField field(geometry, problem.x, false);
  double padded_pixels = 1;  // no fewer than the plane has; a double, since it could overflow an Index
  for (int i = 0; i < 3; ++i) {
    const Index end = strided_outputs(problem, geometry, i).end + field.ahead(i);
    padded_pixels *= field.back(i) + std::max(problem.x.spatial_size()[i], end);
  }
  const Index pooled_values = problem.source.grad.area() * problem.source.grad.size[kChannel];
  return padded_pixels <= std::min(kMaxPlaneToInput * problem.x.area(), kMaxPlanePixels) &&
         pooled_values <= kMaxPlanePixels * kLineChannels;
}

// The fraction of the pooled gradient that ReLU lets through, in a sample from the middle of the first image.
double sampled_density(const PooledGradient& source) {
  constexpr Index kSamplePixels = 64;
  const bool is_pooled = static_cast<bool>(source.positions);
  const View& saved = is_pooled ? source.positions : source.out;
  const BoxPartition parts(saved.slice(kBatch, {0, 1}), kSamplePixels);
  Scratch scratch;
  const View sample = stage_input(crop(saved, parts.middle()), scratch);
  Index passed = 0;
  FSCONV_FOR_EACH_ROW(sample) {
    for (Index w = 0; w < sample.size[kWidth]; ++w) {
      const float* pixel = sample.floats() + sample.offset(n, d, h, w);
      for (Index c = 0; c < sample.size[kChannel]; ++c) {
        passed += is_pooled ? pixel[c] != kBlocked : pixel[c] > 0;
      }
    }
  }
  return static_cast<double>(passed) / sample.elements();
}

bool is_sparse_profitable(const SparseBackward& problem, const SparseTasks& tasks) {
  const double lines = tasks.lines * tasks.taps;  // that one non-zero scales
  const double per_window =
      cost::kSparseFma * sampled_density(problem.source) * lines + cost::kListNonZero * tasks.line_parts;
  const double sparse = per_window / product(problem.source.pool) + cost::kSparseStore * lines;
  const double dense =
      cost::kDenseFma * problem.weight.size[kIn] / kLineChannels * tasks.taps + cost::kUnpool;
  // The dense kernels keep every thread busy; this one may have fewer tasks than threads.
  return sparse * tasks.threads / std::min<Index>(tasks.threads, tasks.count()) < dense;
}

// ---- The choice for each pass ----

KernelChoice choose_convolution(const Convolution& problem, const Geometry& geometry,
                                const Options& options) {
  if (!problem.is_pooled()) {  // only the implicit GEMM can pool
    const auto planar = choose_planar(PlanarTasks(problem, geometry, options.threads), options);
    if (planar) return *planar;
  }
  return choose_gemm(problem, options);
}

KernelChoice choose_weight_gradient(const WeightGradient& problem, const Geometry& geometry,
                                    const Options& options) {
  const auto planar = choose_planar(PlanarTasks(problem, geometry, options.threads), options);
  return planar ? *planar : choose_gemm(problem, options);
}

std::optional<KernelChoice> choose_sparse(const SparseBackward& problem, const Geometry& geometry,
                                          const Options& options) {
  if (!can_run_sparse(problem, geometry)) return std::nullopt;
  const SparseTasks tasks(problem, options.threads);
  const bool is_wanted =
      options.forced ? options.forced == Kernel::sparse : is_sparse_profitable(problem, tasks);
  if (!is_wanted) return std::nullopt;
  return KernelChoice{Kernel::sparse, balanced_size(tasks.taps, kMaxSparseRows), kLineVectors};
}

FSCONV_TARGET_END
