// Boxes of pixels: the slabs that tasks work on, and the stretches of an axis over which the same taps are
// live.
#pragma once

#include "runtime.h"

namespace fsconv {

// Ranges of (batch, depth, height, width).
using Box = std::array<Range, 4>;
constexpr int kBoxAxes[4] = {kBatch, kDepth, kHeight, kWidth};

inline Index volume(const Box& box) { return box[0].size() * box[1].size() * box[2].size() * box[3].size(); }

inline Box whole(const View& maps) {
  return {{{0, maps.size[kBatch]}, {0, maps.size[kDepth]}, {0, maps.size[kHeight]}, {0, maps.size[kWidth]}}};
}

inline View crop(View view, const Box& box) {
  for (int i = 0; i < 4; ++i) view = view.slice(kBoxAxes[i], box[i]);
  return view;
}

// Cuts a box into nearly equal ones of about `target` pixels or fewer, cutting the outer axes first.
class Slabs {
 public:
  // Where the rest allows, the count is a multiple of `multiple`.
  Slabs(const Box& box, Index target, Index multiple = 1) : box_(box) {
    Index room = std::max<Index>(target, 1);
    bool cut = false;
    for (int i = 3; i >= 0; --i) {
      parts_[i] = ceil_div(box[i].size(), room);
      if (!cut && parts_[i] > 1) {
        cut = true;
        Index outer = 1;
        for (int j = 0; j < i; ++j) outer *= box[j].size();
        if (outer % multiple) parts_[i] = std::min(box[i].size(), round_up(parts_[i], multiple));
      }
      room = std::max<Index>(room / box[i].size(), 1);
    }
  }
  Slabs(const View& maps, Index target, Index multiple = 1) : Slabs(whole(maps), target, multiple) {}

  Index count() const { return parts_[0] * parts_[1] * parts_[2] * parts_[3]; }

  Box operator[](Index index) const {
    Box slab;
    for (int i = 3; i >= 0; index /= parts_[i--]) {
      const Range part = share(box_[i].size(), parts_[i], index % parts_[i]);
      slab[i] = {box_[i].begin + part.begin, box_[i].begin + part.end};
    }
    return slab;
  }

 private:
  Box box_;
  Index parts_[4];
};

// The inputs that a box of outputs reads, as a box.
class Reach {
 public:
  Triple least, most;  // of the offsets

  Reach(const Geometry& geometry, const View& x, bool transposed)
      : least(geometry.offsets[0]),
        most(least),
        stride_(geometry.stride),
        size_(x.space()),
        transposed_(transposed) {
    for (const Triple& offset : geometry.offsets)
      for (int i = 0; i < 3; ++i)
        least[i] = std::min(least[i], offset[i]), most[i] = std::max(most[i], offset[i]);
  }

  Box operator()(Box box) const {
    for (int i = 0; i < 3; ++i) {
      const Index begin = box[i + 1].begin, last = box[i + 1].end - 1;
      const Range read = transposed_ ? Range{ceil_div(begin - most[i], stride_[i]),
                                             floor_div(last - least[i], stride_[i]) + 1}
                                     : Range{begin * stride_[i] + least[i], last * stride_[i] + most[i] + 1};
      box[i + 1] = {std::clamp<Index>(read.begin, 0, size_[i]), std::clamp<Index>(read.end, 0, size_[i])};
    }
    return box;
  }

 private:
  Triple stride_, size_;
  bool transposed_;
};

// The outputs, out of `outputs`, at which a tap with this offset lands inside the `inputs`.
inline Range live_outputs(Index offset, Index stride, Index inputs, Range outputs) {
  const Index begin = std::max(outputs.begin, ceil_div(-offset, stride));
  return {begin, std::max(begin, std::min(outputs.end, floor_div(inputs - 1 - offset, stride) + 1))};
}

struct TapList {
  const int* taps;
  int count;
};

// One spatial axis of a convolution or of its transpose, seen from the output. Output o is
// q * out_step + phase. Tap t is live there if the phase is its own and q lies in its range, and then it
// reads input q * in_step + shift.
struct AxisTaps {
  struct Tap {
    Index phase, shift;
    Range live;
  };
  // Outputs with the same live taps.
  struct Stretch {
    Index phase;
    Range q;
  };

  Index in_step, out_step;
  std::vector<Tap> taps;
  std::vector<Stretch> stretches;

  AxisTaps(const Geometry& geometry, int axis, Index inputs, Index outputs, bool transposed) {
    const Index stride = geometry.stride[axis];
    in_step = transposed ? 1 : stride;
    out_step = transposed ? stride : 1;
    std::vector<std::pair<Index, Index>> edges;
    taps.reserve(geometry.offsets.size());
    edges.reserve(2 * geometry.offsets.size() + 2);
    for (const Triple& offset : geometry.offsets) {
      const Index shift = transposed ? -floor_div(offset[axis], stride) : offset[axis];
      const Index phase = transposed ? offset[axis] + shift * stride : 0;
      const Range live = live_outputs(shift, in_step, inputs, within(phase, {0, outputs}));
      const bool repeat = !taps.empty() && taps.back().phase == phase && taps.back().shift == shift;
      if (live.size() && !repeat) edges.insert(edges.end(), {{phase, live.begin}, {phase, live.end}});
      taps.push_back({phase, shift, live});
    }
    for (Index phase = 0; phase < std::min(out_step, outputs); ++phase) {
      edges.insert(edges.end(), {{phase, 0}, {phase, within(phase, {0, outputs}).end}});
    }
    std::sort(edges.begin(), edges.end());
    for (size_t i = 1; i < edges.size(); ++i) {
      const auto [phase, begin] = edges[i - 1];
      if (phase == edges[i].first && begin < edges[i].second)
        stretches.push_back({phase, {begin, edges[i].second}});
    }
    // The longest streams the input in from memory; the borders then find it in the cache.
    auto shorter = [](const Stretch& a, const Stretch& b) { return a.q.size() < b.q.size(); };
    std::swap(stretches.front(), *std::max_element(stretches.begin(), stretches.end(), shorter));
  }

  // The q of the outputs in `range` that have this phase.
  Range within(Index phase, Range range) const {
    if (out_step == 1) return range;
    return {ceil_div(range.begin - phase, out_step), ceil_div(range.end - phase, out_step)};
  }

  Stretch clip(const Stretch& stretch, Range range) const {
    const Range q = within(stretch.phase, range);
    return {stretch.phase, {std::max(q.begin, stretch.q.begin), std::min(q.end, stretch.q.end)}};
  }

  // Writes to `live` those of `so_far`, which is in order of phase, that are live on this stretch.
  TapList narrow(const Stretch& stretch, TapList so_far, int* live) const {
    const int* const end = so_far.taps + so_far.count;
    const int* t =
        std::partition_point(so_far.taps, end, [&](int i) { return taps[i].phase < stretch.phase; });
    int count = 0;
    for (; t != end && taps[*t].phase == stretch.phase; ++t) {
      live[count] = *t;
      count += (taps[*t].live.begin <= stretch.q.begin) & (stretch.q.begin < taps[*t].live.end);
    }
    return {live, count};
  }
};

}  // namespace fsconv
