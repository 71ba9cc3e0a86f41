// The phases of a stride.
//
// Along an axis with stride s, position p of the larger maps is `index * s + phase`, with 0 <= phase < s. A
// tap only ever touches one phase of them, so a strided convolution is a sum of convolutions of stride 1 from
// the phases of its input, and its transpose is one convolution of stride 1 to each phase of its output.
#pragma once

#include <algorithm>
#include <vector>

#include "problem.h"
#include "runtime.h"

namespace fsconv {

// One tap along one axis. It joins output index i to input index i + shift.
struct PhasedOffset {
  Index phase, shift;
};

inline PhasedOffset split_offset(Index offset, Index stride, bool transposed) {
  const Index whole_strides = stride == 1 ? offset : floor_div(offset, stride);
  return {offset - whole_strides * stride, transposed ? -whole_strides : whole_strides};
}

// The indices, within one phase, of those of `positions` that have it.
inline Range indices_in_phase(Range positions, Index phase, Index stride) {
  if (stride == 1) return positions;
  return {ceil_div(positions.begin - phase, stride), ceil_div(positions.end - phase, stride)};
}

// The same for all three axes at once, whose phases are numbered with the width innermost.
struct Phases {
  Triple stride;
  Geometry unit_stride;       // its offsets are the shifts of the taps
  std::vector<Index> of_tap;  // the phase that each tap touches

  Phases(const Geometry& geometry, bool transposed)
      : stride(geometry.stride), unit_stride{geometry.offsets, {1, 1, 1}} {
    of_tap.reserve(geometry.offsets.size());
    for (Triple& offset : unit_stride.offsets) {
      Index phase = 0;
      for (int i = 0; i < 3; ++i) {
        const PhasedOffset split = split_offset(offset[i], stride[i], transposed);
        phase = phase * stride[i] + split.phase;
        offset[i] = split.shift;
      }
      of_tap.push_back(phase);
    }
  }

  Index count() const { return product(stride); }
  bool has_tap(Index phase) const { return std::find(of_tap.begin(), of_tap.end(), phase) != of_tap.end(); }

  // The pixels of `maps` that have this phase. Phase 0 has the most.
  View pixels(View maps, Index phase) const {
    for (int i = 2; i >= 0; --i) {
      const int axis = kDepth + i;
      const Index size = maps.size[axis];
      const Index axis_phase = phase % stride[i];
      maps = maps.slice(axis, {std::min(axis_phase, size), size});
      maps.size[axis] = indices_in_phase({0, size}, axis_phase, stride[i]).size();
      maps.stride[axis] *= stride[i];
      phase /= stride[i];
    }
    return maps;
  }
};

}  // namespace fsconv
