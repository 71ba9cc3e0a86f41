// What the passes of the Winograd kernel share: the grid of patches, and the transform of the input.
// winograd_cover.h defines patches, points, terms and stencils.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "boxes.h"
#include "runtime.h"
#include "simd.h"
#include "staging.h"
#include "winograd_cover.h"
#include "winograd_stencils.h"

FSCONV_TARGET_BEGIN

// Patches lie from the first output on, whatever the slabs are. Those at the far borders may stick out.
class PatchGrid {
 public:
  // `out` has the size after pooling.
  PatchGrid(const WinogradCover& cover, const View& x, const View& out, const Triple& pool = {1, 1, 1})
      : cover_(cover), input_size_(x.spatial_size()), pool_(pool), units_(out) {
    for (int i = 0; i < 3; ++i) {
      output_size_[i] = out.spatial_size()[i] * pool[i];
      unit_[i] = std::lcm(cover.axes[i].period() * cover.axes[i].out_stride, pool[i]);
      units_.size[kDepth + i] = ceil_div(output_size_[i], unit_[i]);
    }
  }

  // Slabs are boxes of units. A unit is the smallest box of whole patches and whole pooling windows.
  const View& units() const { return units_; }
  Index patches_in_unit() const { return product(unit_) / cover_.outputs.size(); }

  Box outputs_of(Box units) const {
    for (int i = 0; i < 3; ++i) {
      units[i + 1] = {units[i + 1].begin * unit_[i], std::min(units[i + 1].end * unit_[i], output_size_[i])};
    }
    return units;
  }

  Box pooled_outputs_of(const Box& units) const {
    Box box = outputs_of(units);
    for (int i = 0; i < 3; ++i) box[i + 1] = {box[i + 1].begin / pool_[i], box[i + 1].end / pool_[i]};
    return box;
  }

  Box patches_of(const Box& units) const {
    Box box = outputs_of(units);
    for (int i = 0; i < 3; ++i) {
      box[i + 1] = {cover_.axes[i].first_from_output(box[i + 1].begin),
                    cover_.axes[i].first_from_output(box[i + 1].end)};
    }
    return box;
  }

  // The patches in which a point adds to an output that exists.
  Box needing(const Point& point) const {
    Box box = box_of(units_);
    for (int i = 0; i < 3; ++i) {
      box[i + 1] = {
          0, std::max<Index>(0, cover_.axes[i].first_from_output(output_size_[i] - point.outputs.first[i]))};
    }
    return box;
  }

  // Those of them in which a term is live: outside this box, it reads only padding.
  Box live(const WinogradTerm& term) const {
    Box box = needing(cover_.points[term.point]);
    const Triple last = term.inputs.last();
    for (int i = 0; i < 3; ++i) {
      const PatchAxis& axis = cover_.axes[i];
      const Range reading{axis.first_from_input(-last[i]),
                          axis.first_from_input(input_size_[i] - term.inputs.first[i])};
      box[i + 1] = overlap(box[i + 1], reading);
    }
    return box;
  }

 private:
  const WinogradCover& cover_;
  Triple input_size_, output_size_, pool_, unit_;
  View units_;
};

// Floats for each patch of a box, one patch after another. The view has no data yet.
View patch_array(const Box& patches, Index patch_stride) {
  View like;
  like.size.fill(1);
  for (int i = 0; i < 4; ++i) like.size[kBoxAxes[i]] = patches[i].size();
  return channels_last(nullptr, like, {0, 1, patch_stride});
}

// The transformed input of one slab, for some terms. Terms of one family share a plane if they lie close
// together. All planes have the same strides, so that a term is one fixed shift, as a tap is in the input.
class InputPlanes {
 public:
  // No slab may be larger than `largest_slab`, a box of patches.
  InputPlanes(const WinogradCover& cover, Range terms, const Box& largest_slab, Index patch_stride)
      : cover_(cover), first_term_(terms.begin) {
    std::vector<Index> plane_of;
    for (Index t = terms.begin; t < terms.end; ++t) plane_of.push_back(place(cover.terms[t], largest_slab));

    Box extent = largest_slab;
    for (const Plane& plane : planes_) {
      const Box box = plane.patches(largest_slab);
      for (int i = 1; i < 4; ++i) extent[i] = {0, std::max(extent[i].size(), box[i].size())};
    }
    layout_ = patch_array(extent, patch_stride);
    plane_stride_ =
        volume(extent) * patch_stride + kLanes;  // the extra vector spreads planes over cache sets

    for (Index t = terms.begin; t < terms.end; ++t) {
      const Index index = plane_of[t - terms.begin];
      const Triple& shift = cover.terms[t].shift;
      const Triple& least = planes_[index].least_shift;
      const Index inside = layout_.offset(0, shift[0] - least[0], shift[1] - least[1], shift[2] - least[2]);
      shifts_.push_back(index * plane_stride_ + inside);
    }

    for (size_t index = 0; index < planes_.size(); ++index) {
      const Plane& plane = planes_[index];
      Stencil stencil = cover.families[plane.family];
      Triple margin;
      for (int i = 0; i < 3; ++i) {
        stencil.first[i] += plane.least_shift[i] * cover.axes[i].outputs * cover.axes[i].in_stride;
        margin[i] = plane.most_shift[i] - plane.least_shift[i];
      }
      stencils_.add(stencil, index * plane_stride_, margin);
    }
  }

  Index floats() const { return planes_.size() * plane_stride_; }
  const View& layout() const { return layout_; }

  // Where each term finds its input for the first patch of the slab.
  const Index* shifts() const { return shifts_.data(); }
  Index shift(Index term) const { return shifts_[term - first_term_]; }

  void fill(float* memory, const PaddedMaps& x, const Box& slab, Scratch& scratch) const {
    View target = layout_;
    target.data = memory;
    stencils_.apply(x, cover_.axes, slab, target, scratch);
  }

 private:
  struct Plane {
    int family;
    Triple least_shift, most_shift;

    Box patches(Box slab) const {
      for (int i = 0; i < 3; ++i)
        slab[i + 1] = {slab[i + 1].begin + least_shift[i], slab[i + 1].end + most_shift[i]};
      return slab;
    }
  };

  // Widens a plane for the term if that adds no more than a new plane would. Returns the plane's index.
  Index place(const WinogradTerm& term, const Box& slab) {
    for (size_t index = 0; index < planes_.size(); ++index) {
      if (planes_[index].family != term.family) continue;
      Plane wider = planes_[index];
      bool is_close = true;
      for (int i = 0; i < 3; ++i) {
        wider.least_shift[i] = std::min(wider.least_shift[i], term.shift[i]);
        wider.most_shift[i] = std::max(wider.most_shift[i], term.shift[i]);
        is_close &= wider.most_shift[i] - wider.least_shift[i] <= slab[i + 1].size();
      }
      if (is_close && volume(wider.patches(slab)) <= volume(planes_[index].patches(slab)) + volume(slab)) {
        planes_[index] = wider;
        return index;
      }
    }
    planes_.push_back({term.family, term.shift, term.shift});
    return planes_.size() - 1;
  }

  const WinogradCover& cover_;
  Index first_term_;
  std::vector<Plane> planes_;
  std::vector<Index> shifts_;
  StencilSet stencils_;
  View layout_;
  Index plane_stride_;
};

// Each level of the transforms magnifies the rounding errors of the sums, which shorter sums make up for.
Index max_sum_length(const WinogradCover& cover) { return cover.levels == kMaxLevels ? 32 : 64; }

// In a weight gradient over fewer pixels than this, a direct sum has hardly more error than its last
// rounding. To stay within twice that, the Winograd kernel takes at most two levels, and its shortest sums.
constexpr Index kFewGradientPixels = 4096, kShortestSumLength = 16;

// A weight's sizes, with the terms of a cover in place of its taps.
View with_terms_as_taps(View weight, const WinogradCover& cover) {
  weight.size[kTap] = cover.terms.size();
  return weight;
}

FSCONV_TARGET_END
