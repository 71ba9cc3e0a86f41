// The planar kernel: all three passes as a direct convolution on padded planes, with lanes along the pixels.
//
// Contiguous maps need no transposing this way, and a layer with few channels leaves no lane idle. The price
// is the arithmetic on the gaps between rows. Their zeros would also turn an infinity into NaN and spread it,
// so a pass that meets one returns false, and leaves the work to the implicit GEMM.
//
// The loop nest of the forward pass, with what each loop keeps close and where:
//
//   in parallel, for each slab and range of groups   L1 or L2: its planes              stage
//     for each phase of the output
//       for each block of a group's output channels                                    for_each_block
//         for each tile along the planes             registers: rows x columns sums    PlanarForwardTile
//           for each term                            one multiply-add for each sum
//       copy the output planes to the output
//
// The weight gradient swaps the two innermost loops, and divides the slabs among splits (see reduce.h).
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "boxes.h"
#include "copy.h"
#include "planar_tasks.h"
#include "planar_tiles.h"
#include "reduce.h"
#include "runtime.h"
#include "staging.h"

FSCONV_TARGET_BEGIN

class PlanarConv {
 public:
  PlanarConv(const PlanarTasks& tasks, const KernelChoice& choice)
      : tasks_(tasks),
        choice_(choice),
        in_channels_(tasks.x.size[kChannel]),
        out_channels_(tasks.out.size[kChannel]),
        weight_count_(tasks.weight.elements()),
        bias_count_(tasks.groups() * out_channels_),
        scratch_(tasks.threads) {}

  // The forward pass, or the input gradient.
  bool convolve(const View& bias, bool apply_relu) {
    Scratch memory;
    float* const weights = memory.uninitialized(weight_count_ + bias_count_);
    float* const biases = weights + weight_count_;
    copy(contiguous(weights, tasks_.weight), tasks_.weight);
    if (!all_finite(weights, weight_count_)) return false;
    pack_bias(biases, bias_count_, bias);

    const Index slabs = tasks_.slabs.count();
    const Index group_parts = tasks_.group_parts();
    parallel_for(slabs * group_parts, tasks_.threads, [&](Index index, int thread) {
      const Range groups = even_part(tasks_.groups(), group_parts, index / slabs);
      const Task task = stage(index % slabs, groups, scratch_[thread]);
      for (Index phase = 0; phase < tasks_.output_phases(); ++phase) {
        for_each_block(task, phase, [&](const ChannelBlock& block, Index channel, int columns) {
          convolve_block(block, columns, task.planes.length, weights + channel * tasks_.terms,
                         biases + channel, apply_relu);
        });
        const View target = clipped(tasks_.output_phase(phase), task.groups, task.planes.plane.outputs);
        copy(target, output_planes(task, target));
      }
    });
    return true;
  }

  bool weight_gradient(const View& bias_out) {
    const Index slabs = tasks_.slabs.count();
    const Index group_parts = tasks_.group_parts();
    const Index splits = std::min(slabs, ceil_div(tasks_.wanted_tasks, group_parts));
    const Index size = weight_count_ + bias_count_;
    std::vector<double> sums(splits * size);
    parallel_for(splits * group_parts, tasks_.threads, [&](Index index, int thread) {
      const Index split = index % splits;
      const Range groups = even_part(tasks_.groups(), group_parts, index / splits);
      const Range own_slabs = even_part(slabs, splits, split);
      for (Index slab = own_slabs.begin; slab < own_slabs.end; ++slab) {
        add_gradient(stage(slab, groups, scratch_[thread]), &sums[split * size]);
      }
    });
    reduce_splits(sums.data(), size, splits, size);
    if (!all_finite(sums.data(), size)) return false;
    store_sums(tasks_.weight, sums.data());
    store_sums(bias_out, sums.data() + weight_count_);
    return true;
  }

 private:
  struct ThreadScratch {
    Scratch x, out, terms;
  };

  struct Task {
    ChannelPlanes planes;
    Range groups;
    float* x;    // [phase][group][channel][pixel], pointing where the first output lies
    float* out;  // [group][channel][pixel]
    Term* terms;
  };

  // As much of `box` as these groups of `maps` have. A later phase may have fewer pixels than the first.
  static View clipped(const View& maps, Range groups, Box box) {
    for (int i = 1; i < 4; ++i) {
      const Index size = maps.size[kBoxAxes[i]];
      box[i] = {std::min(box[i].begin, size), std::min(box[i].end, size)};
    }
    return crop(maps.slice(kGroup, groups), box);
  }

  static View output_planes(const Task& task, const View& like) {
    return task.planes.plane.view(task.out, like, 1, task.planes.output_stride());
  }

  // A block with fewer columns than the chosen tile has registers left for more rows.
  int rows_with(int columns) const { return columns == choice_.columns ? choice_.rows : max_rows(columns); }

  // Copies the inputs of a slab into planes.
  Task stage(Index slab, Range groups, ThreadScratch& scratch) const {
    const ChannelPlanes planes(tasks_.slabs[slab], tasks_.field);
    const PaddedPlane& plane = planes.plane;
    const Index phase_floats = groups.size() * in_channels_ * planes.input_stride();
    float* const x = scratch.x.zeros(tasks_.input_phases() * phase_floats) + plane.before;
    for (Index phase = 0; phase < tasks_.input_phases(); ++phase) {
      if (!tasks_.transposed && !tasks_.phases.has_tap(phase)) continue;
      const View source = clipped(tasks_.input_phase(phase), groups, plane.inputs);
      if (source.pixels() == 0) continue;
      float* const first_input = x + phase * phase_floats + plane.first_input;
      copy(plane.view(first_input, source, 1, planes.input_stride()), source);
    }
    float* const out = scratch.out.uninitialized(groups.size() * out_channels_ * planes.output_stride());
    return {planes, groups, x, out, scratch.terms.uninitialized<Term>(tasks_.terms)};
  }

  // Writes the terms of one phase of the output to task.terms, and returns how many there are.
  Index list_terms(const Task& task, Index output_phase) const {
    const Index taps = tasks_.weight.size[kTap];
    const Index input_stride = task.planes.input_stride();
    const Index planes_per_phase = task.groups.size() * in_channels_;
    Index count = 0;
    for (Index channel = 0; channel < in_channels_; ++channel) {
      for (Index t = 0; t < taps; ++t) {
        const Index tap_phase = tasks_.phases.of_tap[t];
        if (tasks_.transposed && tap_phase != output_phase) continue;
        const Index input_phase = tasks_.transposed ? 0 : tap_phase;
        const Index plane = input_phase * planes_per_phase + channel;
        const Index shift = task.planes.plane.shift(tasks_.phases.unit_stride.offsets[t]);
        task.terms[count++] = {plane * input_stride + shift, channel * taps + t};
      }
    }
    return count;
  }

  // Calls visit(block, its first channel in the layer, its columns) for one phase of a task's outputs.
  template <class Visit>
  void for_each_block(const Task& task, Index output_phase, Visit visit) const {
    ChannelBlock block;
    block.terms = task.terms;
    block.term_count = list_terms(task, output_phase);
    block.weight_stride = tasks_.terms;
    block.plane_stride = task.planes.output_stride();
    const Index group_floats = in_channels_ * task.planes.input_stride();
    const Index blocks = ceil_div(out_channels_, choice_.columns);
    for (Index group = 0; group < task.groups.size(); ++group) {
      block.x = task.x + group * group_floats;
      for (Index i = 0; i < blocks; ++i) {
        const Range channels = even_part(out_channels_, blocks, i);
        const Index plane = group * out_channels_ + channels.begin;
        block.planes = task.out + plane * block.plane_stride;
        visit(block, task.groups.begin * out_channels_ + plane, channels.size());
      }
    }
  }

  // Runs full tiles along the planes, and then one with the vectors that are left.
  void convolve_block(const ChannelBlock& block, int columns, Index length, const float* weights,
                      const float* bias, bool apply_relu) const {
    const auto* micro_kernels = MicroKernelTable<PlanarForwardTile, Kernel::planar>::with_columns(columns);
    const Index rows = rows_with(columns);
    const Index rows_left = length / kLanes % rows;
    const Index full_end = length - rows_left * kLanes;
    micro_kernels[rows - 1](block, weights, bias, apply_relu, {0, full_end});
    if (rows_left != 0) micro_kernels[rows_left - 1](block, weights, bias, apply_relu, {full_end, length});
  }

  // `sums` holds the weight's gradient, and then that of the bias.
  void add_gradient(const Task& task, double* sums) const {
    const Index length = task.planes.length;
    const Index terms = tasks_.terms;
    const View grad = clipped(tasks_.out, task.groups, task.planes.plane.outputs);
    std::fill_n(task.out, task.groups.size() * out_channels_ * task.planes.output_stride(), 0.0f);
    copy(output_planes(task, grad), grad);
    for_each_block(task, 0, [&](const ChannelBlock& block, Index channel, int columns) {
      const auto* micro_kernels =
          MicroKernelTable<PlanarWeightGradTile, Kernel::planar>::with_columns(columns);
      const Index tiles = ceil_div(terms, rows_with(columns));
      for (Index tile = 0; tile < tiles; ++tile) {
        const Range rows = even_part(terms, tiles, tile);
        micro_kernels[rows.size() - 1](block, block.terms + rows.begin, length, sums + channel * terms);
      }
      for (int j = 0; j < columns; ++j) {
        double lanes[kLanes] = {};
        add_rows(block.planes + j * block.plane_stride, length / kLanes, kLanes, lanes);
        sums[weight_count_ + channel + j] += std::accumulate(lanes, lanes + kLanes, 0.0);
      }
    });
  }

  const PlanarTasks& tasks_;
  const KernelChoice choice_;
  const Index in_channels_, out_channels_;  // of one group
  const Index weight_count_, bias_count_;   // of the whole layer
  std::vector<ThreadScratch> scratch_;
};

FSCONV_TARGET_END
