// Whether the Winograd kernel should run a pass, and with which cover: model 4 of heuristics.h.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "boxes.h"
#include "copy.h"
#include "panel_cache.h"
#include "runtime.h"
#include "simd.h"
#include "staging.h"
#include "winograd_cover.h"
#include "winograd_planes.h"

FSCONV_TARGET_BEGIN

// What each step costs, in vector multiply-adds of a full tile. A vector is one of channels.
struct StepCosts {
  // The implicit GEMM:
  double output;      // to finish a vector of the output, or to pack one of its gradient
  double tap_weight;  // to pack a vector of weights, or to unpack one of their gradient
  // The Winograd kernel:
  double product;        // one multiply-add
  double stencil_pixel;  // to read a vector of one pixel of a stencil
  double plane;          // to write a vector of a plane
  double point;          // to take a vector at one point through its transform
  double point_patch;    // to keep track of one patch at one point
  double term_weight;    // to transform and pack a vector of weights, or the reverse for their gradient
  double term, start;    // to set up one term, and everything else
};

// Fitted to timings of random layers on two cores, with AVX-512 and AVX2 together.
constexpr StepCosts kConvolutionCosts{11, 70, 1.07, 1.7, 2.8, 15, 29, 62, 9000, 50000};
constexpr StepCosts kFrozenCosts{10, 25, 1.06, 1.5, 3.8, 14, 32, 15, 4600, 30000};
constexpr StepCosts kWeightGradientCosts{25, 38, 1.16, 0.3, 5.4, 14, 28, 45, 250, 40000};

// Any of the three passes, as the model sees it.
struct DensePass {
  View x, weight, out;  // `weight` is (output channels, input channels), and `out` has been pooled
  Triple pool{1, 1, 1};
  bool transposed = false, is_weight_gradient = false;
  const StepCosts& costs;

  explicit DensePass(const Convolution& problem)
      : x(problem.x),
        weight(problem.out_by_in()),
        out(problem.out),
        pool(problem.pool),
        transposed(problem.transposed),
        costs(problem.cache ? kFrozenCosts : kConvolutionCosts) {}
  explicit DensePass(const WeightGradient& problem)
      : x(problem.x),
        weight(problem.weight_out),
        out(problem.grad),
        is_weight_gradient(true),
        costs(kWeightGradientCosts) {}

  Index in_vectors() const { return ceil_div(weight.size[kIn], kLanes); }
  Index out_vectors() const { return ceil_div(weight.size[kChannel], kLanes); }
  double weight_vectors() const {
    return static_cast<double>(weight.size[kIn]) * out_vectors();
  }  // of one tap
};

// The cost of one group. The implicit GEMM computes the products of the live taps alone.
double direct_cost(const DensePass& pass, const Geometry& geometry) {
  double products = 0;
  for (const Triple& tap : geometry.offsets) {
    const Triple offset = input_offset(tap, pass.transposed);
    double pixels = pass.out.size[kBatch];
    for (int i = 0; i < 3; ++i) {
      const Range outputs{0, pass.out.spatial_size()[i] * pass.pool[i]};
      pixels *= overlap(outputs, {-offset[i], pass.x.spatial_size()[i] - offset[i]}).size();
    }
    products += pixels;
  }
  const double packing = pass.costs.tap_weight * geometry.offsets.size();
  const double outputs = static_cast<double>(pass.out.pixels()) * product(pass.pool) * pass.out_vectors();
  return (products + packing) * pass.weight_vectors() + pass.costs.output * outputs;
}

// The cost of one group. The count stops once it has reached `limit`.
double winograd_cost(const DensePass& pass, const WinogradCover& cover, double limit) {
  // A slab holds at least one unit, and its planes are several times as large as its inputs.
  constexpr Index kMaxUnitPatches = 512;
  const PatchGrid grid(cover, pass.x, pass.out, pass.pool);
  if (grid.patches_in_unit() > kMaxUnitPatches) return limit;

  const StepCosts& costs = pass.costs;
  double stencil_pixels = 0, points = 0;
  for (const Stencil& family : cover.families) stencil_pixels += family.pixels();
  for (const Point& point : cover.points) points += point.terms.size() > 0;
  const double planes = costs.stencil_pixel * stencil_pixels + costs.plane * cover.families.size();
  const double per_patch =
      planes * pass.in_vectors() + points * (costs.point * pass.out_vectors() + costs.point_patch);
  const double per_term = costs.term_weight * pass.weight_vectors() + costs.term;
  const double patches = volume(grid.patches_of(box_of(grid.units())));
  double cost = costs.start + patches * per_patch + cover.terms.size() * per_term;
  for (const WinogradTerm& term : cover.terms) {
    if (cost >= limit) break;
    cost += costs.product * pass.weight_vectors() * volume(grid.live(term));
  }
  return cost;
}

// Whether a cover keeps the rounding error within twice that of a direct sum.
bool is_accurate(const DensePass& pass, const WinogradCover& cover) {
  return cover.levels < kMaxLevels || !pass.is_weight_gradient || pass.out.pixels() >= kFewGradientPixels;
}

// For a forced kernel. It is null if the shape has no cover.
const WinogradCover* cover_with_fewest_products(const DensePass& pass, const Geometry& geometry) {
  for (const WinogradCover& cover : winograd_covers(geometry, pass.transposed)) {
    if (is_accurate(pass, cover)) return &cover;
  }
  return nullptr;
}

// The cheapest cover, or null if none is clearly cheaper than the implicit GEMM.
const WinogradCover* profitable_cover(const DensePass& pass, const Geometry& geometry) {
  constexpr Index kMinChannels = 16;
  constexpr double kMargin = 0.92;  // for the model's own error
  if (std::min(pass.weight.size[kIn], pass.weight.size[kChannel]) < kMinChannels) return nullptr;
  double least_cost = kMargin * direct_cost(pass, geometry);
  if (least_cost < 8 * pass.costs.start) return nullptr;  // not worth the search
  const WinogradCover* best = nullptr;
  for (const WinogradCover& cover : winograd_covers(geometry, pass.transposed)) {
    if (!is_accurate(pass, cover)) continue;
    const double cost = winograd_cost(pass, cover, least_cost);
    if (cost >= least_cost) continue;
    least_cost = cost;
    best = &cover;
  }
  return best;
}

// ---- Masked weights ----

Index count_zeros(const float* values, Index count) {
  IntVec in_lanes{};
  Index i = 0;
  for (; i + kLanes <= count; i += kLanes) in_lanes -= load(values + i) == 0;  // true is -1
  Index zeros = std::count(values + i, values + count, 0.0f);
  for (int lane = 0; lane < kLanes; ++lane) zeros += in_lanes[lane];
  return zeros;
}

// Whether a weight has more zeros than chance would give it.
bool has_many_zeros(const View& weight, int threads) {
  constexpr Index kManyZeros = 8, kTaskFloats = 1 << 14;
  const Index channels = weight.size[kChannel];
  const Index parts = std::min(channels, ceil_div(weight.elements() / weight.size[kGroup], kTaskFloats));
  threads = threads_for(static_cast<double>(weight.elements()) / 4, threads);
  std::vector<Scratch> scratch(threads);
  std::atomic<Index> zeros{0};
  parallel_for(weight.size[kGroup] * parts, threads, [&](Index task, int thread) {
    if (zeros >= kManyZeros) return;
    const Index group = task / parts;
    const View part =
        weight.slice(kGroup, {group, group + 1}).slice(kChannel, even_part(channels, parts, task % parts));
    View floats = contiguous(part.floats(), part);
    auto lies_alike = [&](int axis) { return part.stride[axis] == floats.stride[axis]; };
    if (!(part.dtype == Dtype::f32 && lies_alike(kChannel) && lies_alike(kIn) && lies_alike(kTap))) {
      floats.data = scratch[thread].uninitialized(part.elements());
      copy(floats, part);
    }
    if (const Index found = count_zeros(floats.floats(), part.elements())) zeros += found;
  });
  return zeros >= kManyZeros;
}

// A zero weight keeps its input out of a direct sum exactly, and masks rely on that: PixelCNN's between the
// colours of one pixel, for example. In a block of taps the input would cancel only to within rounding.
bool is_masked(const Convolution& problem, int threads) {
  using Zeros = PanelCache::Zeros;
  Zeros zeros = problem.cache ? problem.cache->zeros.load() : Zeros::unknown;
  if (zeros == Zeros::unknown) zeros = has_many_zeros(problem.weight, threads) ? Zeros::many : Zeros::few;
  if (problem.cache) problem.cache->zeros = zeros;
  return zeros == Zeros::many;
}

FSCONV_TARGET_END
