// A run is a line of neighbouring taps along one axis. The depthwise kernel covers a shape with runs, since
// the taps of a run read nearly the same inputs for a line of neighbouring outputs.
//
//   . . # . .      . . . . .     . . | . .
//   . . # . .      . . . . .     . . | . .
//   # # # # #  =   - - - - -  +  . . . . .      one run along the width, and two along the height
//   . . # . .      . . . . .     . . | . .
//   . . # . .      . . . . .     . . | . .
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "problem.h"

namespace fsconv {

struct Run {
  Triple offset;  // of its first tap; each further tap lies one cell ahead
  Index length;
  Index tap, tap_step;  // its taps are tap, tap + tap_step and so on, in the order of the weight
};

// All runs along one spatial axis.
struct Sweep {
  int axis;
  std::vector<Run> runs;
};

// The two spatial axes that lie across `axis`, the outer one first.
inline std::array<int, 2> axes_across(int axis) { return {axis == 0 ? 1 : 0, axis == 2 ? 1 : 2}; }

// Joins single taps, which are runs of length 1, into the longest runs along an axis.
inline std::vector<Run> join_taps(std::vector<Run> taps, int axis) {
  const std::array<int, 2> across = axes_across(axis);
  auto line_of = [&](const Run& run) { return std::tie(run.offset[across[0]], run.offset[across[1]]); };
  auto comes_before = [&](const Run& a, const Run& b) {
    return line_of(a) != line_of(b) ? line_of(a) < line_of(b) : a.offset[axis] < b.offset[axis];
  };
  if (!std::is_sorted(taps.begin(), taps.end(), comes_before))
    std::sort(taps.begin(), taps.end(), comes_before);

  std::vector<Run> runs;
  for (const Run& next : taps) {
    if (!runs.empty()) {
      Run& last = runs.back();
      const bool is_neighbour =
          line_of(last) == line_of(next) && next.offset[axis] == last.offset[axis] + last.length;
      if (is_neighbour && last.length == 1) last.tap_step = next.tap - last.tap;
      if (is_neighbour && next.tap == last.tap + last.length * last.tap_step) {
        ++last.length;
        continue;
      }
    }
    runs.push_back(next);
  }
  return runs;
}

// The part of a run that holds these of its taps.
inline Run part_of(Run run, int axis, Range taps) {
  run.offset[axis] += taps.begin;
  run.tap += taps.begin * run.tap_step;
  run.length = taps.size();
  return run;
}

// Covers each tap once. Long runs are taken along the width, then the height, then the depth. What is left
// joins the first sweep.
inline std::vector<Sweep> cover_with_runs(std::vector<Run> taps) {
  constexpr Index kMinLongRun = 3;
  constexpr size_t kMinTapsInSweep = 6;  // each sweep reads and writes the outputs once more
  std::vector<Sweep> sweeps;
  for (int axis = 2; axis >= 0 && !taps.empty(); --axis) {
    Sweep sweep{axis, {}};
    std::vector<Run> left;
    for (const Run& run : join_taps(taps, axis)) {
      if (run.length >= kMinLongRun) {
        sweep.runs.push_back(run);
      } else {
        for (Index i = 0; i < run.length; ++i) left.push_back(part_of(run, axis, {i, i + 1}));
      }
    }
    if (taps.size() - left.size() < kMinTapsInSweep) continue;
    sweeps.push_back(std::move(sweep));
    taps = std::move(left);
  }
  if (sweeps.empty()) sweeps.push_back({2, {}});
  for (const Run& run : join_taps(std::move(taps), sweeps[0].axis)) sweeps[0].runs.push_back(run);
  return sweeps;
}

}  // namespace fsconv
