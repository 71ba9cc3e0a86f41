// How the planar kernel divides a problem into tasks. The kernel and its cost model both work from this.
#pragma once

#include <algorithm>

#include "boxes.h"
#include "padded_plane.h"
#include "phases.h"
#include "runtime.h"
#include "simd.h"

FSCONV_TARGET_BEGIN

// The planes of one slab. Each channel of each phase has its own.
struct ChannelPlanes {
  PaddedPlane plane;
  Index length;  // of the outputs, in whole vectors

  ChannelPlanes(const Box& slab, const ReceptiveField& field)
      : plane(slab, field.inputs_of(slab), field), length(round_up(plane.length, kLanes)) {}

  // From the plane of one channel to that of the next.
  Index input_stride() const { return odd_cache_lines(plane.before + length + plane.after); }
  Index output_stride() const { return odd_cache_lines(length); }

 private:
  // An odd number of cache lines makes the planes fall into different cache sets.
  static Index odd_cache_lines(Index floats) {
    constexpr Index kLineFloats = kCacheLineBytes / sizeof(float);
    return kLineFloats * (ceil_div(floats, kLineFloats) | 1);
  }
};

// A task is a slab of the outputs of one phase, for a range of groups.
struct PlanarTasks {
  static constexpr Index kMinTaskFloats = 1 << 13, kMaxTaskFloats = 1 << 16;
  static constexpr Index kMinSlabPixels = 512, kMaxSlabPixels = 4096;

  const View x, weight, out;  // `weight` is (channels of `out`, channels of `x`)
  const bool transposed;
  const Phases phases;
  const View grid;  // the outputs of the first phase, which has the most
  const ReceptiveField field;
  const Index terms;  // in the sum of one output: a term is an input channel and a tap
  const int threads;
  const Index wanted_tasks;
  const BoxPartition slabs;

  PlanarTasks(const View& x, const View& weight, const View& out, const Geometry& geometry, bool transposed,
              int available_threads)
      : x(x),
        weight(weight),
        out(out),
        transposed(transposed),
        phases(geometry, transposed),
        grid(output_phase(0)),
        field(phases.unit_stride, input_phase(0), false),
        terms(weight.size[kIn] * weight.size[kTap]),
        threads(threads_for(grid.elements() * ceil_div(terms, kLanes) + out.elements() + x.elements(),
                            available_threads)),
        wanted_tasks(tasks_for(threads, 4)),
        slabs(grid, slab_pixels(), group_ranges() % threads == 0 ? 1 : threads) {}

  PlanarTasks(const Convolution& problem, const Geometry& geometry, int available_threads)
      : PlanarTasks(problem.x, problem.out_by_in(), problem.out, geometry, problem.transposed,
                    available_threads) {}

  // Here `weight` gets the gradient, and `out` is the gradient of the output.
  PlanarTasks(const WeightGradient& problem, const Geometry& geometry, int available_threads)
      : PlanarTasks(problem.x, problem.weight_out, problem.grad, geometry, false, available_threads) {}

  Index groups() const { return weight.size[kGroup]; }

  // It is the larger maps that have phases: the input, or the output of a transposed convolution.
  Index input_phases() const { return transposed ? 1 : phases.count(); }
  Index output_phases() const { return transposed ? phases.count() : 1; }
  View input_phase(Index phase) const { return transposed ? x : phases.pixels(x, phase); }
  View output_phase(Index phase) const { return transposed ? phases.pixels(out, phase) : out; }

  // Into how many ranges the groups are divided.
  Index group_parts() const {
    const double group_floats = planes_per_group() * volume(slabs[0]);
    return ceil_div(groups(), std::max<Index>(min_task_groups(), kMinTaskFloats / group_floats));
  }

 private:
  // Where channels lie side by side, a task takes enough of them to use whole cache lines.
  Index min_task_groups() const {
    constexpr Index kLineFloats = kCacheLineBytes / sizeof(float);
    Index least = 1;
    for (const View* maps : {&x, &out}) {
      if (maps->stride[kWidth] != 1) least = std::max(least, ceil_div(kLineFloats, maps->size[kChannel]));
    }
    return std::min(least, groups());
  }

  Index group_ranges() const { return ceil_div(groups(), min_task_groups()); }  // at the most

  double planes_per_group() const {
    return static_cast<double>(x.elements()) / grid.pixels() / groups() + out.size[kChannel];
  }

  Index slab_pixels() const {
    const Index to_fit_the_cache = kMaxTaskFloats / planes_per_group() / min_task_groups();
    const Index to_give_enough_tasks = grid.pixels() * group_ranges() / wanted_tasks;
    return std::clamp(std::min(to_fit_the_cache, to_give_enough_tasks), kMinSlabPixels, kMaxSlabPixels);
  }
};

FSCONV_TARGET_END
