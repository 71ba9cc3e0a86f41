// The depthwise kernel: all three passes of a layer with one channel in a group and a stride of 1.
//
// Such a layer has no channels to reuse an input for, so the implicit GEMM loads a vector for each
// multiply-add. This kernel reuses an input for the taps of a run instead (see depthwise_runs.h). Its lanes
// are groups. A tile at the border also reads the zeros of a plane, which would turn an infinity into NaN. So
// a pass that meets one returns false, and leaves the work to the implicit GEMM.
//
// The loop nest of the forward pass, with what each loop keeps close and where:
//
//   in parallel, for each slab and range of groups                                    for_each_slab
//     for each vector of groups                        L1 or L2: its plane, weights   stage_inputs
//       for each sweep, and each place along its axis  the runs that are live         convolve_sweep
//         for each tile at that place                  registers: the sums            DepthwiseForwardTile
//           for each run, and each of its taps         registers: the inputs          slide
//
// In the weight gradient a tile holds the taps of a run, and slides along the lines of the gradient. The
// slabs are divided among splits (see reduce.h).
#pragma once

#include <algorithm>
#include <atomic>
#include <vector>

#include "boxes.h"
#include "copy.h"
#include "depthwise_tasks.h"
#include "depthwise_tiles.h"
#include "reduce.h"
#include "runtime.h"
#include "staging.h"

FSCONV_TARGET_BEGIN

class DepthwiseConv {
 public:
  DepthwiseConv(const DepthwiseTasks& tasks, const KernelChoice& choice)
      : tasks_(tasks), max_rows_(choice.rows), taps_(tasks.weight.size[kTap]), scratch_(tasks.threads) {}

  // The forward pass, or the input gradient.
  bool convolve(const View& bias, bool apply_relu) {
    std::atomic<bool> is_finite{true};
    for_each_slab(tasks_.convolution_parts(), [&](Index, Slab slab, ThreadScratch& scratch) {
      const float* const weights = pack_weights(slab.groups, bias, scratch.weights);
      if (!all_finite(weights, taps_ * kLanes)) is_finite = false;
      if (!is_finite) return;
      slab.staged_out = stage_output(slab.out, scratch.out);
      for (const Sweep& sweep : tasks_.sweeps) convolve_sweep(slab, sweep, weights, apply_relu, scratch.runs);
      write_back(slab.out, slab.staged_out);
    });
    return is_finite;
  }

  bool weight_gradient(const View& bias_out) {
    const Index size = tasks_.vectors * packed_size();  // of the sums of one split
    const TaskParts parts = tasks_.gradient_parts();
    Scratch memory;
    double* const sums = memory.uninitialized<double>(parts.splits * size);
    for_each_slab(parts, [&](Index split, Slab slab, ThreadScratch& scratch) {
      double* const own_sums = sums + split * size + slab.groups.begin / kLanes * packed_size();
      if (slab.starts_split) std::fill_n(own_sums, packed_size(), 0.0);
      slab.staged_out = stage_packed(slab.out, scratch.out);
      for (const Sweep& sweep : tasks_.sweeps) add_sweep_gradient(slab, sweep, own_sums);
      add_rows(slab.staged_out.floats(), slab.out.pixels(), kLanes, own_sums + taps_ * kLanes);
    });

    std::atomic<bool> is_finite{true};
    parallel_for(tasks_.vectors, tasks_.threads, [&](Index vector, int thread) {
      double* const own_sums = sums + vector * packed_size();
      reduce_splits(own_sums, packed_size(), parts.splits, size);
      float* const rounded = scratch_[thread].weights.uninitialized(packed_size());
      std::copy_n(own_sums, packed_size(), rounded);
      if (!all_finite(rounded, packed_size())) is_finite = false;
      const View weight = in_lanes(tasks_.weight, tasks_.groups_of(vector));
      const View bias = in_lanes(bias_out, tasks_.groups_of(vector));
      copy(weight, packed(rounded, weight));
      copy(bias, packed(rounded + taps_ * kLanes, bias));
    });
    return is_finite;
  }

 private:
  static constexpr Index kPrefetchTiles = 4;  // how far ahead the outputs are prefetched

  struct alignas(kCacheLineBytes) ThreadScratch {
    Scratch weights, x, out;
    std::vector<LiveRun> runs;
  };

  // One vector of groups of a slab.
  struct Slab {
    const PaddedPlane& plane;
    Range groups;
    bool starts_split;
    const float* x;        // a vector for each pixel of the plane, pointing where the first output lies
    View out, staged_out;  // or their gradient
    View next_x;           // the inputs that this thread will probably stage next
  };

  // Stages each vector of groups of each slab, and calls work(split, slab, scratch). The vectors are the
  // inner loop, since they share the gaps of their plane and, in channels-last, their pages.
  template <class Work>
  void for_each_slab(TaskParts parts, Work work) {
    parallel_for(parts.splits * parts.vector_ranges, tasks_.threads, [&](Index task, int thread) {
      ThreadScratch& scratch = scratch_[thread];
      const Index split = task / parts.vector_ranges;
      const Range slabs = even_part(tasks_.slabs.count(), parts.splits, split);
      const Range vectors = even_part(tasks_.vectors, parts.vector_ranges, task % parts.vector_ranges);
      for (Index index = slabs.begin; index < slabs.end; ++index) {
        const PaddedPlane plane = tasks_.plane_of(tasks_.slabs[index]);
        float* const x =
            scratch.x.zeros((plane.before + plane.length + plane.after) * kLanes) + plane.before * kLanes;
        for (Index vector = vectors.begin; vector < vectors.end; ++vector) {
          const Range groups = tasks_.groups_of(vector);
          stage_inputs(plane, groups, x, scratch.out);
          const View out = crop(in_lanes(tasks_.out, groups), plane.outputs);
          work(split, Slab{plane, groups, index == slabs.begin, x, out, {}, inputs_after(index, vector)},
               scratch);
        }
      }
    });
  }

  // The next vector's inputs at the outputs of a slab; after the last vector, those of the next slab.
  View inputs_after(Index slab, Index vector) const {
    const Index next = (slab * tasks_.vectors + vector + 1) % (tasks_.slabs.count() * tasks_.vectors);
    return crop(in_lanes(tasks_.x, tasks_.groups_of(next % tasks_.vectors)),
                tasks_.slabs[next / tasks_.vectors]);
  }

  // Some groups of a tensor, as the channels of one group.
  static View in_lanes(const View& tensor, Range groups) {
    return tensor.slice(kGroup, groups).swapped(kGroup, kChannel);
  }

  // Floats at `data` with the sizes of `like`: one vector for each pixel, or for each tap.
  static View packed(float* data, const View& like) { return channels_last(data, like, vector_padded(like)); }

  // Of a vector of groups: its weights, and then its bias.
  Index packed_size() const { return (taps_ + 1) * kLanes; }

  const float* pack_weights(Range groups, const View& bias, Scratch& scratch) const {
    float* const data =
        groups.size() < kLanes ? scratch.zeros(packed_size()) : scratch.uninitialized(packed_size());
    const View weight = in_lanes(tasks_.weight, groups);
    copy(packed(data, weight), weight);
    pack_bias(data + taps_ * kLanes, kLanes, bias ? in_lanes(bias, groups) : bias);
    return data;
  }

  static View stage_packed(const View& maps, Scratch& scratch) {
    const Index count = maps.pixels() * kLanes;
    const View staged =
        packed(maps.size[kChannel] < kLanes ? scratch.zeros(count) : scratch.uninitialized(count), maps);
    copy(staged, maps);
    return staged;
  }

  // Copies the inputs of a slab into its plane, which has its first output at `x`.
  void stage_inputs(const PaddedPlane& plane, Range groups, float* x, Scratch& scratch) const {
    if (volume(plane.inputs) == 0) return;
    View source = crop(in_lanes(tasks_.x, groups), plane.inputs);
    // Short rows are transposed all together, and only then moved apart.
    const bool has_short_rows = source.stride[kWidth] == 1 && source.size[kWidth] < 2 * kLanes;
    if (has_short_rows && source.size[kWidth] % kLanes != 0) source = stage_packed(source, scratch);
    copy(plane.view(x + plane.first_input * kLanes, source, kLanes, 1), source);
  }

  // The outputs along an axis at which one of `taps` neighbouring taps from `offset` on is live. They are
  // counted from the slab's first output.
  static Range live_outputs(const PaddedPlane& plane, int axis, Index offset, Index taps = 1) {
    const Range inputs = plane.inputs[axis + 1];
    const Range outputs = plane.outputs[axis + 1];
    return {std::max(outputs.begin, inputs.begin - offset - (taps - 1)) - outputs.begin,
            std::min(outputs.end, inputs.end - offset) - outputs.begin};
  }

  // Lists what is live of a sweep's runs, for tiles that hold these outputs along its axis.
  static void list_live_runs(const PaddedPlane& plane, const Sweep& sweep, Range outputs,
                             const float* weights, std::vector<LiveRun>& live_runs) {
    const auto [outer, inner] = axes_across(sweep.axis);
    const Range inputs = plane.inputs[sweep.axis + 1];
    live_runs.clear();
    for (const Run& run : sweep.runs) {
      LiveRun live;
      live.lines[0] = live_outputs(plane, outer, run.offset[outer]);
      live.lines[1] = live_outputs(plane, inner, run.offset[inner]);
      auto add_from = [&](Index tap, Index length) {
        live.shift = (plane.shift(run.offset) + tap * plane.stride[sweep.axis + 1]) * kLanes;
        live.weights = {weights + (run.tap + tap * run.tap_step) * kLanes, run.tap_step * kLanes};
        live.length = length;
        live_runs.push_back(live);
      };

      // The taps that join the tile's last output to the first input, and its first output to the last.
      const Index first_read = plane.outputs[sweep.axis + 1].begin + run.offset[sweep.axis];
      const Index lowest = inputs.begin - first_read - (outputs.end - 1);
      const Index highest = inputs.end - 1 - first_read - outputs.begin;
      const bool reads_whole_line = lowest >= 0 && highest < run.length;
      live.slides_over_weights = reads_whole_line && 0 < inputs.size() && inputs.size() <= kMaxSumLength;
      if (live.slides_over_weights) {
        add_from(highest, inputs.size());
        continue;
      }
      const Index end = std::min(run.length, highest + 1);
      for (Index tap = std::max<Index>(0, lowest); tap < end; tap += kMaxSumLength) {
        add_from(tap, std::min(kMaxSumLength, end - tap));
      }
    }
  }

  // The first sweep starts from the bias, and the others add to the outputs.
  void convolve_sweep(const Slab& slab, const Sweep& sweep, const float* weights, bool apply_relu,
                      std::vector<LiveRun>& live_runs) const {
    const auto [outer, inner] = axes_across(sweep.axis);
    const bool is_first = &sweep == &tasks_.sweeps.front();
    const bool is_last = &sweep == &tasks_.sweeps.back();
    const View& out = slab.staged_out;
    TileStrip strip;
    strip.count = out.size[kDepth + inner];
    strip.x.step = slab.plane.stride[sweep.axis + 1] * kLanes;
    strip.x_tile_step = slab.plane.stride[inner + 1] * kLanes;
    strip.out.step = out.stride[kDepth + sweep.axis];
    strip.out_tile_step = out.stride[kDepth + inner];
    strip.bias = is_first ? weights + taps_ * kLanes : nullptr;
    strip.apply_relu = apply_relu && is_last;

    const Index size = out.size[kDepth + sweep.axis];
    const Index tiles = ceil_div(size, max_rows_);
    for (Index tile = 0; tile < tiles; ++tile) {
      const Range rows = even_part(size, tiles, tile);
      list_live_runs(slab.plane, sweep, rows, weights, live_runs);
      strip.runs = live_runs.data();
      strip.runs_end = live_runs.data() + live_runs.size();
      const auto micro_kernel = depthwise_micro_kernel<DepthwiseForwardTile>(rows.size());
      for (Index n = 0; n < out.size[kBatch]; ++n) {
        for (strip.outer = 0; strip.outer < out.size[kDepth + outer]; ++strip.outer) {
          Triple at{};
          at[sweep.axis] = rows.begin;
          at[outer] = strip.outer;
          strip.x.first = input_at(slab, n, at);
          strip.out.first = out.floats() + out.offset(n, at[0], at[1], at[2]);
          strip.next_inputs = prefetch_at(slab.next_x, n, at, sweep.axis, inner);
          at[inner] += kPrefetchTiles;
          strip.next_outputs = prefetch_at(slab.out, n, at, sweep.axis, inner);
          micro_kernel(strip);
        }
      }
    }
  }

  // For the tiles of a strip, from this pixel of `maps` on. They may reach beyond it, which does no harm.
  static Prefetch prefetch_at(const View& maps, Index n, const Triple& at, int axis, int inner) {
    const Index bytes = size_of(maps.dtype);
    const char* const first =
        static_cast<const char*>(maps.data) + maps.offset(n, at[0], at[1], at[2]) * bytes;
    const Index step = maps.stride[maps.stride[kChannel] == 1 ? kDepth + axis : kChannel];
    return {{first, step * bytes}, maps.stride[kDepth + inner] * bytes};
  }

  static const float* input_at(const Slab& slab, Index n, const Triple& at) {
    return slab.x + (n * slab.plane.stride[0] + slab.plane.shift(at)) * kLanes;
  }

  // `sums` has a vector for each tap.
  void add_sweep_gradient(const Slab& slab, const Sweep& sweep, double* sums) const {
    for (const Run& run : sweep.runs) {
      const Index tiles = ceil_div(run.length, max_rows_);
      for (Index tile = 0; tile < tiles; ++tile) {
        const Run part = part_of(run, sweep.axis, even_part(run.length, tiles, tile));
        add_run_gradient(slab, part, sweep.axis, sums);
      }
    }
  }

  // The run fits one tile.
  static void add_run_gradient(const Slab& slab, const Run& run, int axis, double* sums) {
    const auto [outer, inner] = axes_across(axis);
    Range live[3];
    for (int i = 0; i < 3; ++i) {
      live[i] = live_outputs(slab.plane, i, run.offset[i], i == axis ? run.length : 1);
      if (live[i].size() <= 0) return;
    }
    const auto micro_kernel = depthwise_micro_kernel<DepthwiseWeightGradTile>(run.length);
    const Index shift = slab.plane.shift(run.offset) * kLanes;
    GradientLines lines;
    lines.grad.step = slab.staged_out.stride[kDepth + axis];
    lines.x.step = slab.plane.stride[axis + 1] * kLanes;
    lines.grad_step = slab.staged_out.stride[kDepth + inner];
    lines.x_step = slab.plane.stride[inner + 1] * kLanes;
    lines.count = live[inner].size();

    alignas(kCacheLineBytes) float totals[kMaxDepthwiseRows * kLanes];
    std::fill_n(totals, run.length * kLanes, 0.0f);
    for (Index n = 0; n < slab.staged_out.size[kBatch]; ++n) {
      Triple at;
      at[inner] = live[inner].begin;
      for (at[outer] = live[outer].begin; at[outer] < live[outer].end; ++at[outer]) {
        for (at[axis] = live[axis].begin; at[axis] < live[axis].end; at[axis] += kMaxSumLength) {
          lines.grad.first = slab.staged_out.floats() + slab.staged_out.offset(n, at[0], at[1], at[2]);
          lines.x.first = input_at(slab, n, at) + shift;
          lines.length = std::min(kMaxSumLength, live[axis].end - at[axis]);
          micro_kernel(lines, totals);
        }
      }
    }
    for (Index i = 0; i < run.length; ++i) {
      add_rows(totals + i * kLanes, 1, kLanes, sums + (run.tap + i * run.tap_step) * kLanes);
    }
  }

  const DepthwiseTasks& tasks_;
  const Index max_rows_;
  const Index taps_;
  std::vector<ThreadScratch> scratch_;
};

FSCONV_TARGET_END
