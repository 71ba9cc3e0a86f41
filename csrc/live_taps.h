// Which taps are live where. A tap is live at an output if it reads an input there, and not the padding.
#pragma once

#include <algorithm>
#include <utility>
#include <vector>

#include "phases.h"
#include "problem.h"
#include "runtime.h"

namespace fsconv {

// Those of `outputs` at which a tap with this offset is live, along an axis with so many inputs.
inline Range live_outputs(Index offset, Index stride, Index inputs, Range outputs) {
  const Index begin = std::max(outputs.begin, ceil_div(-offset, stride));
  const Index end = std::min(outputs.end, floor_div(inputs - 1 - offset, stride) + 1);
  return {begin, std::max(begin, end)};
}

struct TapList {
  const int* taps;
  int count;
};

// Outputs along one axis that have the same phase and the same live taps.
struct Segment {
  Index phase;
  Range indices;  // within the phase
};

// One spatial axis of a convolution or of its transpose, seen from the output.
//
// An output lies at `index * out_stride + phase`; only a transposed convolution has more than one phase
// here. A tap is live at it if the tap has that phase and its `live` range holds that index, and then it
// reads the input at `index * in_stride + shift`.
struct AxisTaps {
  struct Tap {
    Index phase, shift;
    Range live;
  };

  Index in_stride, out_stride;
  std::vector<Tap> taps;
  std::vector<Segment> segments;  // they cover every output once

  AxisTaps(const Geometry& geometry, int axis, Index inputs, Index outputs, bool transposed)
      : in_stride(transposed ? 1 : geometry.stride[axis]),
        out_stride(transposed ? geometry.stride[axis] : 1) {
    // An edge is a (phase, index) at which the phase, or the live range of a tap, begins or ends.
    std::vector<std::pair<Index, Index>> edges;
    auto add_edges = [&](Index phase, Range range) {
      edges.emplace_back(phase, range.begin);
      edges.emplace_back(phase, range.end);
    };
    taps.reserve(geometry.offsets.size());
    edges.reserve(2 * geometry.offsets.size() + 2);
    for (const Triple& offset : geometry.offsets) {
      const auto [phase, shift] = split_offset(offset[axis], out_stride, transposed);
      const Range live =
          live_outputs(shift, in_stride, inputs, indices_in_phase({0, outputs}, phase, out_stride));
      const bool repeats_last = !taps.empty() && taps.back().phase == phase && taps.back().shift == shift;
      if (live.size() > 0 && !repeats_last) add_edges(phase, live);
      taps.push_back({phase, shift, live});
    }
    for (Index phase = 0; phase < std::min(out_stride, outputs); ++phase) {
      add_edges(phase, indices_in_phase({0, outputs}, phase, out_stride));
    }

    // A segment runs from one edge to the next.
    std::sort(edges.begin(), edges.end());
    for (size_t i = 1; i < edges.size(); ++i) {
      const auto [phase, begin] = edges[i - 1];
      const auto [next_phase, end] = edges[i];
      if (phase == next_phase && begin < end) segments.push_back({phase, {begin, end}});
    }

    // The longest goes first. It streams the input in from memory, and the borders then find it in the cache.
    auto shorter = [](const Segment& a, const Segment& b) { return a.indices.size() < b.indices.size(); };
    std::swap(segments.front(), *std::max_element(segments.begin(), segments.end(), shorter));
  }

  // The part of a segment that lies among `outputs`. Its size is zero or less if there is none.
  Segment clip(const Segment& segment, Range outputs) const {
    const Range allowed = indices_in_phase(outputs, segment.phase, out_stride);
    const Index begin = std::max(allowed.begin, segment.indices.begin);
    const Index end = std::min(allowed.end, segment.indices.end);
    return {segment.phase, {begin, end}};
  }

  // Lists in `storage` those of `candidates` that are live on a segment. They must be sorted by phase.
  TapList select_live(const Segment& segment, TapList candidates, int* storage) const {
    auto has_earlier_phase = [&](int tap) { return taps[tap].phase < segment.phase; };
    const int* const end = candidates.taps + candidates.count;
    const int* tap = std::partition_point(candidates.taps, end, has_earlier_phase);
    int count = 0;
    for (; tap != end && taps[*tap].phase == segment.phase; ++tap) {
      // Every tap is written and only a live one is kept, which needs no branch.
      const int has_begun = taps[*tap].live.begin <= segment.indices.begin;
      const int has_not_ended = segment.indices.begin < taps[*tap].live.end;
      storage[count] = *tap;
      count += has_begun & has_not_ended;
    }
    return {storage, count};
  }
};

}  // namespace fsconv
