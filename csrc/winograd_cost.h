// Whether the Winograd kernel should run a pass, and with which cover: model 4 of heuristics.h.
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "boxes.h"
#include "copy.h"
#include "panel_cache.h"
#include "phases.h"
#include "runtime.h"
#include "simd.h"
#include "staging.h"
#include "winograd_cover.h"
#include "winograd_planes.h"

FSCONV_TARGET_BEGIN

// What each step costs, in vector multiply-adds of a full tile. A vector is one of channels.
struct StepCosts {
  double tap_start;  // for a tile to start on a tap or a term, for each of its sums
  // The implicit GEMM:
  double output;      // to finish a vector of the output, or to pack one of its gradient
  double tap_weight;  // to pack a vector of weights, or to unpack one of their gradient
  // The Winograd kernel:
  double product;        // one multiply-add of a live term
  double dead_product;   // one of a term that reads only padding, which a tile cannot always skip
  double stencil_pixel;  // to read a vector of one pixel of a stencil
  double plane;          // to write a vector of a plane
  double point;          // to take a vector at one point through its transform
  double point_patch;    // to keep track of one patch at one point
  double term_weight;    // to transform and pack a vector of weights, or the reverse for their gradient
  double term, start;    // to set up one term, and everything else
};

// Fitted to timings of random layers on two cores, with AVX-512 and AVX2 together.
constexpr StepCosts kConvolutionCosts{3, 14, 76, 1.05, 0.1, 3.4, 1.2, 19, 27, 54, 6000, 110000};
constexpr StepCosts kFrozenCosts{4, 6, 28, 1.02, 0.05, 2.4, 4.1, 18, 27, 10, 6000, 30000};
constexpr StepCosts kWeightGradientCosts{4, 10, 28, 1.08, 0.15, 1.9, 2.6, 12, 30, 43, 550, 70000};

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

// The products that the implicit GEMM computes for one pair of channels: those of the live taps.
double live_products(const DensePass& pass, const Geometry& geometry) {
  double products = 0;
  for (const Triple& tap : geometry.offsets) {
    double pixels = pass.out.size[kBatch];
    for (int i = 0; i < 3; ++i) {
      Index coarse = pass.out.spatial_size()[i] * pass.pool[i], fine = pass.x.spatial_size()[i];
      if (pass.transposed) std::swap(coarse, fine);
      pixels *=
          overlap({0, coarse}, indices_in_phase({-tap[i], fine - tap[i]}, 0, geometry.stride[i])).size();
    }
    products += pixels;
  }
  return products;
}

// The cost of one group.
double direct_cost(const DensePass& pass, const Geometry& geometry, double products) {
  const double packing = pass.costs.tap_weight * geometry.offsets.size();
  const double outputs = static_cast<double>(pass.out.pixels()) * product(pass.pool) * pass.out_vectors();
  const double starts = pass.costs.tap_start * products * pass.out_vectors();
  return (products + packing) * pass.weight_vectors() + starts + pass.costs.output * outputs;
}

// The work of the input's transform, for each patch and vector.
struct PlaneWork {
  double planes = 0, stencil_pixels = 0;
};

// A plane reaches beyond its slab as far as the terms of its family lie apart.
PlaneWork plane_work(const WinogradCover& cover, const PatchGrid& grid) {
  constexpr Index kTypicalSlabPatches = 128;
  struct Spread {
    Triple least, most;
    int terms = 0;
  };
  std::vector<Spread> spreads(cover.families.size());
  for (const WinogradTerm& term : cover.terms) {
    Spread& spread = spreads[term.family];
    if (spread.terms++ == 0) spread.least = spread.most = term.shift;
    for (int i = 0; i < 3; ++i) {
      spread.least[i] = std::min(spread.least[i], term.shift[i]);
      spread.most[i] = std::max(spread.most[i], term.shift[i]);
    }
  }

  const Box slab =
      grid.patches_of(BoxPartition(grid.units(), kTypicalSlabPatches / grid.patches_in_unit())[0]);
  PlaneWork work;
  for (size_t family = 0; family < spreads.size(); ++family) {
    const Spread& spread = spreads[family];
    double slabs = 1;
    for (int i = 0; i < 3; ++i)
      slabs *= 1 + static_cast<double>(spread.most[i] - spread.least[i]) / slab[i + 1].size();
    slabs = std::min<double>(slabs, spread.terms);  // terms that lie far apart each get a plane
    work.planes += slabs;
    work.stencil_pixels += slabs * cover.families[family].pixels();
  }
  return work;
}

// The part of the cost that does not grow with the maps.
double setup_cost(const DensePass& pass, const WinogradCover& cover) {
  const double per_term = pass.costs.term_weight * pass.weight_vectors() + pass.costs.term;
  return pass.costs.start + cover.terms.size() * per_term;
}

// The cost of one group. The count stops once it has reached `limit`.
double winograd_cost(const DensePass& pass, const WinogradCover& cover, double limit) {
  // A slab holds at least one unit, and its planes are several times as large as its inputs.
  constexpr Index kMaxUnitPatches = 512;
  const PatchGrid grid(cover, pass.x, pass.out, pass.pool);
  if (grid.patches_in_unit() > kMaxUnitPatches) return limit;

  const StepCosts& costs = pass.costs;
  const double patches = volume(grid.patches_of(box_of(grid.units())));
  const PlaneWork work = plane_work(cover, grid);
  double points = 0;
  for (const Point& point : cover.points) points += point.terms.size() > 0;
  const double inputs =
      (costs.stencil_pixel * work.stencil_pixels + costs.plane * work.planes) * pass.in_vectors();
  const double outputs = points * (costs.point * pass.out_vectors() + costs.point_patch);
  const double if_all_dead = costs.dead_product * pass.weight_vectors() * cover.terms.size();
  double cost = setup_cost(pass, cover) + patches * (inputs + outputs + if_all_dead);

  const double extra_if_live =
      (costs.product - costs.dead_product) * pass.weight_vectors() + costs.tap_start * pass.out_vectors();
  for (const WinogradTerm& term : cover.terms) {
    if (cost >= limit) break;
    cost += extra_if_live * volume(grid.live(term));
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

struct CoverEstimate {
  const WinogradCover* cover = nullptr;  // null if none is clearly cheaper than the implicit GEMM
  double share = 1;                      // of that one's cost
};

CoverEstimate cheapest_cover(const DensePass& pass, const Geometry& geometry) {
  constexpr Index kMinChannels = 16;
  constexpr double kMargin = 0.9;  // for the model's own error
  if (std::min(pass.weight.size[kIn], pass.weight.size[kChannel]) < kMinChannels) return {};
  const double products = live_products(pass, geometry);
  const double direct = direct_cost(pass, geometry, products);
  if (direct < 8 * pass.costs.start) return {};  // not worth the search
  double least_cost = kMargin * direct;
  CoverEstimate best;
  for (const WinogradCover& cover : winograd_covers(geometry, pass.transposed)) {
    // A quick lower bound spares most covers the full count, which would show in a small layer.
    const double least_products = products * cover.terms_per_position() / geometry.offsets.size();
    const double lower_bound = setup_cost(pass, cover) + least_products * pass.weight_vectors();
    if (lower_bound >= least_cost || !is_accurate(pass, cover)) continue;
    const double cost = winograd_cost(pass, cover, least_cost);
    if (cost >= least_cost) continue;
    least_cost = cost;
    best = {&cover, cost / direct};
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
