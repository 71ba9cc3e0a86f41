// How the depthwise kernel divides a problem into tasks. The kernel and its cost model both work from this.
#pragma once

#include <algorithm>
#include <vector>

#include "boxes.h"
#include "depthwise_runs.h"
#include "padded_plane.h"
#include "runtime.h"
#include "simd.h"

FSCONV_TARGET_BEGIN

// Each row of a tile takes two registers: its sum, and an input. The weight takes one more.
constexpr int kMaxDepthwiseRows = FSCONV_REGISTERS * 7 / 16;

// Into how many parts the slabs are divided, and the vectors of groups.
struct TaskParts {
  Index splits, vector_ranges;
};

// A task is one split of the slabs, for a range of vectors of groups. The stride is 1, and a group has one
// channel.
struct DepthwiseTasks {
  const View x, weight, out;
  const std::vector<Sweep> sweeps;
  const ReceptiveField field;
  const Index vectors;  // of groups
  const int threads;
  const BoxPartition slabs;

  DepthwiseTasks(const View& x, const View& weight, const View& out, const Geometry& geometry,
                 bool transposed, int available_threads)
      : x(x),
        weight(weight),
        out(out),
        sweeps(cover_with_runs(live_taps(geometry, transposed))),
        field(ends_of_runs(), x, false),
        vectors(ceil_div(groups(), kLanes)),
        threads(threads_for(1.0 * vectors * out.pixels() * (weight.size[kTap] + kLanes), available_threads)),
        slabs(cut_into_slabs()) {}

  DepthwiseTasks(const Convolution& problem, const Geometry& geometry, int available_threads)
      : DepthwiseTasks(problem.x, problem.weight, problem.out, geometry, problem.transposed,
                       available_threads) {}

  // Here `weight` gets the gradient, and `out` is the gradient of the output.
  DepthwiseTasks(const WeightGradient& problem, const Geometry& geometry, int available_threads)
      : DepthwiseTasks(problem.x, problem.weight_out, problem.grad, geometry, false, available_threads) {}

  Index groups() const { return weight.size[kGroup]; }
  Range groups_of(Index vector) const { return {vector * kLanes, std::min(groups(), (vector + 1) * kLanes)}; }
  PaddedPlane plane_of(const Box& slab) const { return {slab, field.inputs_of(slab), field}; }

  // Where the work divides evenly, each thread gets one part. Torch's operators divide the maps that way too,
  // so a thread finds its part in its own cache, which counts where the cores share none.
  TaskParts convolution_parts() const {
    if (slabs.count() % threads == 0) return {threads, 1};
    if (slabs.count() == 1 && vectors % threads == 0) return {1, threads};
    return with_splits(slabs.count());
  }

  // Each split has sums of its own, so there are no more of them than the threads need.
  TaskParts gradient_parts() const {
    return with_splits(std::min(slabs.count(), ceil_div(wanted_tasks(), vectors)));
  }

 private:
  Index wanted_tasks() const { return tasks_for(threads, 4); }
  TaskParts with_splits(Index splits) const {
    return {splits, std::min(vectors, ceil_div(wanted_tasks(), splits))};
  }

  // The taps that are live at some output. Those of a transposed convolution are mirrored.
  std::vector<Run> live_taps(const Geometry& geometry, bool transposed) const {
    const Index count = weight.size[kTap];
    std::vector<Run> taps;
    taps.reserve(count);
    for (Index i = 0; i < count; ++i) {
      const Index tap = transposed ? count - 1 - i : i;  // which keeps sorted taps sorted
      Triple offset = geometry.offsets[tap];
      bool is_live = true;
      for (int axis = 0; axis < 3; ++axis) {
        if (transposed) offset[axis] = -offset[axis];
        is_live &= -out.size[kDepth + axis] < offset[axis] && offset[axis] < x.size[kDepth + axis];
      }
      if (is_live) taps.push_back({offset, 1, tap, 1});
    }
    return taps;
  }

  // These reach as far as the live taps do. The origin stands in where there are none.
  Geometry ends_of_runs() const {
    Geometry ends{{}, {1, 1, 1}};
    for (const Sweep& sweep : sweeps) {
      for (const Run& run : sweep.runs) {
        ends.offsets.push_back(run.offset);
        ends.offsets.push_back(part_of(run, sweep.axis, {run.length - 1, run.length}).offset);
      }
    }
    if (ends.offsets.empty()) ends.offsets.push_back({0, 0, 0});
    return ends;
  }

  // Small images share a slab. A large one is cut along the axes on which the taps reach least far, since
  // neighbouring slabs both stage the inputs between them.
  BoxPartition cut_into_slabs() const {
    constexpr Index kMinSlabPixels = 256, kSharedSlabPixels = 800, kMaxSlabPixels = 4096;
    const Index to_give_enough_tasks = out.pixels() * vectors / tasks_for(threads, 2);
    const Index most_pixels = std::clamp(to_give_enough_tasks, kMinSlabPixels, kMaxSlabPixels);
    const Index images = std::max<Index>(1, std::min(most_pixels, kSharedSlabPixels) / out.area());
    std::array<Index, 4> parts{ceil_div(out.size[kBatch], images), 1, 1, 1};
    Triple size = out.spatial_size();
    // A cut across the rows also shortens each copy and each line of tiles.
    auto cut_cost = [&](int axis) {
      const double overlap = 1 + field.back(axis) + field.ahead(axis) + (axis == 2 ? kMaxDepthwiseRows : 0);
      return overlap / (size[axis] - 1);
    };
    while (product(size) > most_pixels) {
      const int axis = std::min({0, 1, 2}, [&](int a, int b) { return cut_cost(a) < cut_cost(b); });
      const Index whole = out.size[kDepth + axis];
      parts[axis + 1] = ceil_div(whole, size[axis] - 1);
      size[axis] = ceil_div(whole, parts[axis + 1]);
    }
    return {box_of(out), parts};
  }
};

FSCONV_TARGET_END
