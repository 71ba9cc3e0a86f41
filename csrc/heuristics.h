// Which kernel runs a pass, and with which tile. Four cost models decide:
//
//   1. among the three float32 implicit GEMMs          cheapest_gemm
//   2. among that one and the two direct kernels       choose_direct
//   3. between the sparse kernel and the dense passes  is_sparse_profitable
//   4. between `gemm` and the Winograd kernel         winograd_or, from winograd_cost.h
//
// The choose_* functions at the end give the KernelChoice that the kernels then run from. Its tile is:
//
//   kernel            pass                 rows                       columns
//   gemm, gemm_bf16   convolution          pixels                     vectors of output channels
//   gemm, gemm_bf16   weight gradient      input channels             vectors of output channels
//   gemm_grouped      convolution          pixels                     vectors of groups
//   gemm_grouped      weight gradient      input channels             vectors of groups
//   gemm_dot          convolution          pixels                     one output channel
//   gemm_dot          weight gradient      vectors of input channels  one output channel
//   planar            convolution          vectors of pixels          output channels
//   planar            weight gradient      terms                      output channels
//   depthwise         convolution          pixels                     one vector of groups
//   depthwise         weight gradient      taps                       one vector of groups
//   winograd          convolution          patches                    vectors of output channels
//   winograd          weight gradient      input channels             vectors of output channels
//   sparse            both gradients       taps                       vectors of input channels
#pragma once

#include <algorithm>
#include <cstdlib>
#include <optional>
#include <type_traits>

#include "boxes.h"
#include "depthwise_tasks.h"
#include "dot_bf16.h"
#include "gemm_layout.h"
#include "kernels.h"
#include "planar_tasks.h"
#include "sparse_tasks.h"
#include "staging.h"
#include "tile.h"
#include "winograd_cost.h"

FSCONV_TARGET_BEGIN

// The numbers of the cost models, fitted to timings of random layers with AVX2 and AVX-512 together, and
// in models 1 and 2 also with SSE2.
namespace cost {

// Models 1 and 2 count in vector multiply-adds of a full GEMM tile.
constexpr double kBf16Pairs = 0.5;           // gemm_bf16 does two at once
constexpr double kOneColumnFma = 1.2;        // in a GEMM tile with a single column
constexpr double kLoadingFma = 1.5;          // in gemm_grouped and gemm_dot, which load a vector for each
constexpr double kScatterChannel = 4.8;      // to stage a channel by itself, where no transpose applies
constexpr double kSumLanes = 3;              // to sum the lanes of a vector, in units of kScatterChannel
constexpr double kPixelInTile = 15;          // to put a pixel into a GEMM tile
constexpr double kTapInTile = 7;             // for that pixel to start on a tap
constexpr double kPlanarFma = 1.3;           // in a planar tile
constexpr double kPlanarOneColumnFma = 2.6;  // in one with a single column
constexpr double kTransposeFloat = 1.65;     // to move a float in a transpose
constexpr double kMoveFloat = 1.85;          // to move a float by itself
constexpr double kStartRow = 14;             // to start copying a contiguous row
constexpr double kTransposeLane = 0.45;      // to move a float in the depthwise kernel's transposes
constexpr double kStageFloat = 0.7;          // to stage a float for the implicit GEMM
constexpr double kSumPlanarLanes = 13;       // to sum the lanes of one weight's gradient, once in each slab
constexpr double kStartPlane = 30;           // to start on the plane of one channel

// Factors on the arithmetic of a kernel or a pass, in model 2.
constexpr double kDepthwiseGradient = 1.15;
constexpr double kLargePlanes = 1.3;  // in the planar kernel, where the input planes of a group crowd L2
constexpr double kGroupedGradient = 1.8, kOneChannelGroupedGradient = 1.1;
constexpr double kDotConvolution = 1.4, kDotGradient = 1.9;
constexpr double kPlanarGradient = 1.3;

// The depthwise kernel, in model 2.
constexpr double kFmaLatency = 8;     // a depthwise tile with fewer rows waits for its sums
constexpr double kFillWindow = 0.7;   // to load one input of that tile's window
constexpr double kStartRun = 8;       // for that tile to start on a run
constexpr double kListRun = 46;       // to find what is live of a run
constexpr double kStartStrip = 150;   // to start on a strip of depthwise tiles
constexpr double kStageVector = 3.5;  // to move a vector of groups into a plane, or out of a tile

// Model 3 counts in multiply-adds of one line of channels, for each output pixel and channel.
constexpr double kSparseFma = kLanes == 16 ? 1.4 : 1.2;  // which loads a line
constexpr double kListNonZero = 4.0;                     // to list one pooled value
constexpr double kSparseStore = 0.04;                    // to add the sums of a tile to memory
constexpr double kDenseFma = 0.85;                       // under 1, since the GEMM skips the padding
constexpr double kUnpool = 2.5;                          // to write out the whole gradient first

}  // namespace cost

// The largest of the nearly equal parts, of at most `limit`, into which `total` is cut.
int balanced_size(Index total, Index limit) { return ceil_div(total, ceil_div(total, limit)); }

// ---- 1. The implicit GEMM ----

bool has_contiguous_rows(const View& maps) { return maps.stride[kWidth] == 1; }

// Any of the three passes, as this model sees it.
struct GemmPass {
  View x, weight, out;  // `weight` is (channels of `out`, channels of `x`)
  bool allows_bf16;

  // A convolution multiplies pairs of channels, and a weight gradient pairs of images.
  explicit GemmPass(const Convolution& problem)
      : x(problem.x),
        weight(problem.out_by_in()),
        out(problem.out),
        allows_bf16(are_bf16(x, weight) && x.size[kChannel] % 2 == 0) {}
  explicit GemmPass(const WeightGradient& problem)
      : x(problem.x),
        weight(problem.weight_out),
        out(problem.grad),
        allows_bf16(are_bf16(x, out) && x.size[kBatch] > 1) {}

 private:
  static bool are_bf16(const View& a, const View& b) {
    return a.dtype == Dtype::bf16 && b.dtype == Dtype::bf16 && has_bf16_dot();
  }
};

struct GemmEstimate {
  Kernel kernel;
  double cost_per_pixel;
};

GemmEstimate cheapest_gemm(const GemmPass& pass) {
  const View& weight = pass.weight;
  const Index groups = weight.size[kGroup], taps = weight.size[kTap];
  const Index out = weight.size[kChannel], in = weight.size[kIn];

  // Costs for each pixel and tap. Staging happens once for a pixel, so the taps share its cost. It transposes
  // four channels at a time, and so has to move fewer than that one by one.
  const double scatter = cost::kScatterChannel * groups / taps;
  auto if_under_four = [](Index channels) { return channels < 4 ? channels : 0; };
  // gemm_grouped needs the groups innermost, so it also reorders the channels within a channels-last pixel.
  auto if_reordered = [](const View& maps) {
    return maps.size[kChannel] > 1 && !has_contiguous_rows(maps) ? maps.size[kChannel] : 0;
  };
  const double gemm_fma =
      (out > kLanes ? 1.0 : cost::kOneColumnFma) * (pass.allows_bf16 ? cost::kBf16Pairs : 1);
  const double gemm = groups * in * ceil_div(out, kLanes) * gemm_fma + if_under_four(out) * scatter;
  const double grouped = ceil_div(groups, kLanes) * in * out * cost::kLoadingFma +
                         (if_reordered(pass.x) + if_reordered(pass.out)) * scatter;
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

KernelChoice choose_gemm(const GemmPass& pass, const Options& options) {
  const bool is_forced = options.forced == Kernel::gemm || options.forced == Kernel::gemm_grouped ||
                         options.forced == Kernel::gemm_dot;
  Kernel kernel = is_forced ? *options.forced : cheapest_gemm(pass).kernel;
  const bool wants_bf16 = options.forced == Kernel::gemm_bf16 || (kernel == Kernel::gemm && !is_forced);
  if (wants_bf16 && pass.allows_bf16) kernel = Kernel::gemm_bf16;
  return with_gemm_tile(kernel, pass.weight);
}

KernelChoice choose_gemm(const Convolution& problem, const Options& options) {
  return choose_gemm(GemmPass(problem), options);
}

KernelChoice choose_gemm(const WeightGradient& problem, const Options& options) {
  const View& weight = problem.weight_out;
  KernelChoice choice = choose_gemm(GemmPass(problem), options);
  choice.rows = balanced_size(gemm_k_steps(choice.kernel, weight), choice.rows);
  return choice;
}

// ---- 2. The direct kernels: planar and depthwise ----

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

// To move a box of one channel into a plane, or out of it.
double plane_copy_cost(const View& maps, const Box& box) {
  if (has_contiguous_rows(maps)) return volume(box) * cost::kStartRow / std::max<Index>(1, box[3].size());
  const bool is_transposed = maps.size[kGroup] * maps.size[kChannel] >= 4;  // see Copier::copy_2d
  return volume(box) * (is_transposed ? cost::kTransposeFloat : cost::kMoveFloat);
}

// About at what fraction of the outputs a tap is live.
double live_fraction(const Triple& offset, const View& out) {
  double live = 1;
  for (int i = 0; i < 3; ++i) live *= std::max<Index>(0, out.size[kDepth + i] - std::abs(offset[i]));
  return live / out.area();
}

// The same on average. The implicit GEMM skips the other taps.
double live_fraction(const PlanarTasks& tasks) {
  double sum = 0;
  for (const Triple& offset : tasks.phases.unit_stride.offsets) sum += live_fraction(offset, tasks.grid);
  return sum / tasks.weight.size[kTap];
}

// The next three give the cost of one group for one pixel of `tasks.grid`. This one is that of a slab from
// the middle of the output.
double planar_cost(const PlanarTasks& tasks, bool is_weight_gradient) {
  const ChannelPlanes planes(tasks.slabs.middle(), tasks.field);
  const Index out_channels = tasks.out.size[kChannel];
  const Index in_planes = tasks.x.size[kChannel] * tasks.input_phases();
  const Index out_planes = out_channels * tasks.output_phases();

  const double fma = out_channels == 1 ? cost::kPlanarOneColumnFma : cost::kPlanarFma;
  const bool planes_fit = in_planes * planes.input_stride() <= PlanarTasks::kMaxTaskFloats;
  double per_weight = fma * planes.length / kLanes * (planes_fit ? 1 : cost::kLargePlanes);
  if (is_weight_gradient) per_weight = per_weight * cost::kPlanarGradient + cost::kSumPlanarLanes;
  const double arithmetic = out_channels * tasks.terms * per_weight;
  const double zeroing = in_planes * planes.input_stride();
  const double copying_in = in_planes * plane_copy_cost(tasks.input_phase(0), planes.plane.inputs);
  const double copying_out = out_planes * plane_copy_cost(tasks.grid, planes.plane.outputs);
  const double starts = cost::kStartPlane * (in_planes + out_planes);
  return (arithmetic + zeroing + copying_in + copying_out + starts) / volume(planes.plane.outputs);
}

double gemm_cost(const GemmPass& pass, const PlanarTasks& tasks, bool is_weight_gradient) {
  const GemmEstimate estimate = cheapest_gemm(pass);
  const GemmLayout layout(tasks.weight, with_gemm_tile(estimate.kernel, tasks.weight));
  const double all_taps = estimate.cost_per_pixel + cost::kTapInTile * layout.panels() * layout.taps;
  const double tiles =
      (live_fraction(tasks) * all_taps + cost::kPixelInTile * layout.panels()) / tasks.groups();
  const Index in_planes = tasks.x.size[kChannel] * tasks.input_phases();
  const Index out_planes = tasks.out.size[kChannel] * tasks.output_phases();
  const bool is_grouped = estimate.kernel == Kernel::gemm_grouped;
  double factor = 1;
  if (is_grouped && is_weight_gradient) {
    factor = tasks.weight.size[kIn] == 1 ? cost::kOneChannelGroupedGradient : cost::kGroupedGradient;
  }
  if (estimate.kernel == Kernel::gemm_dot) {
    factor = is_weight_gradient ? cost::kDotGradient : cost::kDotConvolution;
  }
  const bool pads_groups = is_grouped && tasks.groups() % kLanes != 0;
  // gemm_dot does too little with an input to hide even a change of dtype.
  const bool converts_x = estimate.kernel == Kernel::gemm_dot && tasks.x.dtype != Dtype::f32;
  const bool stages_x = pads_groups || converts_x || has_contiguous_rows(tasks.x);
  const bool stages_out = pads_groups || has_contiguous_rows(tasks.out);
  const Index staged_planes = (stages_x ? in_planes : 0) + (stages_out ? out_planes : 0);
  return factor * tiles + cost::kStageFloat * staged_planes;
}

double depthwise_cost(const DepthwiseTasks& tasks, bool is_weight_gradient) {
  const PaddedPlane plane = tasks.plane_of(tasks.slabs.middle());
  const double pixels = volume(plane.outputs);
  double per_vector = cost::kStageVector * volume(plane.inputs) / pixels;
  for (const Sweep& sweep : tasks.sweeps) {
    const Index line = plane.outputs[sweep.axis + 1].size();
    const Index strip = plane.outputs[axes_across(sweep.axis)[1] + 1].size();  // in lines
    per_vector += cost::kStageVector;
    if (!is_weight_gradient)
      per_vector += cost::kStartStrip * ceil_div(line, kMaxDepthwiseRows) / line / strip;
    for (const Run& run : sweep.runs) {
      // A tile holds outputs and slides along the run, or it holds taps and slides along the line.
      const Index held = is_weight_gradient ? run.length : line;
      const bool reads_whole_line = run.length >= 2 * line - 1;
      const Index steps = is_weight_gradient || reads_whole_line ? line : run.length;
      const double tiles = ceil_div(held, kMaxDepthwiseRows);
      const double step = std::max<double>(held, tiles * cost::kFmaLatency);
      const double per_line = steps * step + held * cost::kFillWindow + tiles * cost::kStartRun;
      Triple across = run.offset;
      across[sweep.axis] = 0;
      per_vector += live_fraction(across, tasks.out) * per_line / line + tiles * cost::kListRun / pixels;
    }
  }
  const int transposes = has_contiguous_rows(tasks.x) + has_contiguous_rows(tasks.out);
  const double factor = is_weight_gradient ? cost::kDepthwiseGradient : 1;
  return factor * per_vector * tasks.vectors / tasks.groups() + cost::kTransposeLane * transposes;
}

bool can_run_depthwise(const View& weight, const Geometry& geometry) {
  return weight.size[kChannel] == 1 && weight.size[kIn] == 1 && geometry.stride == Triple{1, 1, 1};
}

// The cheaper of the two direct kernels, if it is also cheaper than the implicit GEMM.
template <class Problem>
std::optional<KernelChoice> choose_direct(const Problem& problem, const Geometry& geometry,
                                          const Options& options) {
  const PlanarTasks tasks(problem, geometry, options.threads);
  std::optional<KernelChoice> best;
  const bool is_weight_gradient = std::is_same_v<Problem, WeightGradient>;
  double least_cost = gemm_cost(GemmPass(problem), tasks, is_weight_gradient);
  auto consider = [&](const KernelChoice& choice, double cost) {
    if (options.forced ? options.forced != choice.kernel : cost >= least_cost) return;
    best = choice;
    least_cost = cost;
  };
  if (can_run_planar(tasks)) {
    const int columns = balanced_size(tasks.out.size[kChannel], kMaxColumns);
    consider({Kernel::planar, max_rows(columns), columns}, planar_cost(tasks, is_weight_gradient));
  }
  if (can_run_depthwise(tasks.weight, geometry)) {
    const DepthwiseTasks depthwise(problem, geometry, options.threads);
    consider({Kernel::depthwise, kMaxDepthwiseRows, 1}, depthwise_cost(depthwise, is_weight_gradient));
  }
  return best;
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

// The share of the implicit GEMM's cost that is left where the Winograd kernel runs the dense passes.
double dense_share(const SparseBackward& problem, const Geometry& geometry) {
  View full_grad = problem.source.grad;  // only its sizes count
  for (int i = 0; i < 3; ++i) full_grad.size[kDepth + i] *= problem.source.pool[i];
  const WeightGradient like_both_passes{problem.x, full_grad, problem.weight, {}};
  return cheapest_cover(DensePass(like_both_passes), geometry).share;
}

bool is_sparse_profitable(const SparseBackward& problem, const Geometry& geometry, const SparseTasks& tasks) {
  const double lines = tasks.lines * tasks.taps;  // that one non-zero scales
  const double per_window =
      cost::kSparseFma * sampled_density(problem.source) * lines + cost::kListNonZero * tasks.line_parts;
  const double sparse = per_window / product(problem.source.pool) + cost::kSparseStore * lines;
  const double dense = cost::kDenseFma * dense_share(problem, geometry) * problem.weight.size[kIn] /
                           kLineChannels * tasks.taps +
                       cost::kUnpool;
  // The dense kernels keep every thread busy; this one may have fewer tasks than threads.
  return sparse * tasks.threads / std::min<Index>(tasks.threads, tasks.count()) < dense;
}

// ---- 4. The Winograd kernel ----

// Takes the place of `gemm`, the implicit GEMM that would run otherwise, where it is cheaper.
KernelChoice winograd_or(const KernelChoice& gemm, const DensePass& pass, const Geometry& geometry,
                         const Options& options) {
  const WinogradCover* cover = nullptr;
  if (options.forced == Kernel::winograd) {
    cover = cover_with_fewest_products(pass, geometry);
  } else if (!options.forced && gemm.kernel == Kernel::gemm) {
    cover = cheapest_cover(pass, geometry).cover;
  }
  if (!cover) return gemm;
  const KernelChoice tile = with_gemm_tile(Kernel::gemm, pass.weight);
  return {Kernel::winograd, tile.rows, tile.columns, cover};
}

// ---- The choice for each pass ----

KernelChoice choose_convolution(const Convolution& problem, const Geometry& geometry,
                                const Options& options) {
  if (!problem.is_pooled()) {  // the direct kernels cannot pool
    const auto direct = choose_direct(problem, geometry, options);
    if (direct) return *direct;
  }
  const KernelChoice gemm = choose_gemm(problem, options);
  const KernelChoice choice = winograd_or(gemm, DensePass(problem), geometry, options);
  const bool must_be_direct = choice.cover && !options.forced && is_masked(problem, options.threads);
  return must_be_direct ? gemm : choice;
}

KernelChoice choose_weight_gradient(const WeightGradient& problem, const Geometry& geometry,
                                    const Options& options) {
  const auto direct = choose_direct(problem, geometry, options);
  return direct ? *direct : winograd_or(choose_gemm(problem, options), DensePass(problem), geometry, options);
}

std::optional<KernelChoice> choose_sparse(const SparseBackward& problem, const Geometry& geometry,
                                          const Options& options) {
  if (!can_run_sparse(problem, geometry)) return std::nullopt;
  const SparseTasks tasks(problem, options.threads);
  const bool is_wanted =
      options.forced ? options.forced == Kernel::sparse : is_sparse_profitable(problem, geometry, tasks);
  if (!is_wanted) return std::nullopt;
  return KernelChoice{Kernel::sparse, balanced_size(tasks.taps, kMaxSparseRows), kLineVectors};
}

FSCONV_TARGET_END
