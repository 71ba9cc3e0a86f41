// Winograd's minimal filtering for any shape: how the taps are covered with blocks that need fewer products.
//
// F(2,r) computes two neighbouring outputs from a run of r taps g with r + 1 multiplications, not 2r. Each
// product belongs to one of four points, and the outputs are y0 = m0 + m1 + m2 and y1 = m1 - m2 + m3:
//
//            m0             m1                             m2                             m3
//   F(2,1)   d0 g0                                                                        d1 g0
//   F(2,2)   (d0 - d1) g0   d1 (g0 + g1)                                                  (d2 - d1) g1
//   F(2,3)   (d0 - d2) g0   (d1 + d2) (g0 + g1 + g2) / 2   (d2 - d1) (g0 - g1 + g2) / 2   (d3 - d1) g2
//
// So y0 never touches the last input d, nor y1 the first: each output reads only its own taps. The only
// division is by two, so small integers stay exact. Larger algorithms, such as F(4,3), have neither property.
//
// These nest, in up to three levels. A level is an axis and a step along it, and doubles the outputs that are
// computed together: the patch. A block is a box of taps, one to three along each level. All blocks have the
// same output transform, so their products add up at each point, and it runs once for the whole shape.
//
// With a stride, the taps of a block belong to one phase (see phases.h). The phases of the input only give
// more blocks. In a transposed convolution, each phase of the output has its own points, and its own part of
// a patch.
#pragma once

#include <algorithm>
#include <array>
#include <vector>

#include "problem.h"
#include "runtime.h"

namespace fsconv {

constexpr int kMaxLevels = 3;
constexpr int kLevelPoints = 4;

// A signed sum of 2**levels pixels: the one at `first`, and then for each level that sum so far plus `sign`
// times the same sum taken `distance` further on.
struct Stencil {
  Triple first{};
  int levels = 0;
  std::array<Triple, kMaxLevels> distance{};
  std::array<float, kMaxLevels> sign{};

  int pixels() const { return 1 << levels; }
  Triple last() const { return offset(pixels() - 1); }
  Triple offset(int pixel) const {
    Triple result = first;
    for (int level = 0; level < levels; ++level) {
      for (int i = 0; i < 3; ++i) result[i] += (pixel >> level & 1) * distance[level][i];
    }
    return result;
  }
};

// How patches lie along one axis. With a step above one, so many of them interleave in each period.
struct PatchAxis {
  Index step = 1, outputs = 1;  // within one phase
  // A position times these is a pixel of the input, and one of the output. At most one of them exceeds one.
  Index in_stride = 1, out_stride = 1;

  Index period() const { return step * outputs; }

  // Where the first output of a patch lies, within its phase.
  Index position(Index patch) const {
    if (step == 1) return patch * outputs;
    const Index periods = floor_div(patch, step);
    return periods * period() + (patch - periods * step);
  }

  // The first patch whose position is this one or a later one.
  Index first_from(Index position) const {
    if (step == 1) return (position + outputs - 1) >> __builtin_ctzll(outputs);  // which is a power of two
    const Index periods = floor_div(position, period());
    return periods * step + std::min(position - periods * period(), step);
  }

  // The same for a pixel of the input, and for one of the output.
  Index first_from_input(Index pixel) const {
    return first_from(in_stride == 1 ? pixel : ceil_div(pixel, in_stride));
  }
  Index first_from_output(Index pixel) const {
    return first_from(out_stride == 1 ? pixel : ceil_div(pixel, out_stride));
  }
};

// One multiplication: a signed sum of inputs times a weighted sum of taps.
struct WinogradTerm {
  struct Share {
    int tap;
    float factor;
  };

  int point;
  Stencil inputs;  // relative to the patch's position
  std::vector<Share> taps;
  // Terms of one family read the same sums of inputs, `shift` patches from where the family's own lie.
  int family;
  Triple shift;
};

struct Point {
  Stencil outputs;  // those of a patch that it adds to, with their signs
  Range terms;      // often empty
};

struct WinogradCover {
  Index id;  // positive, and that of no other cover in this process
  int levels;
  std::array<PatchAxis, 3> axes;
  std::vector<Triple> outputs;      // of a patch, phase by phase; bit i of the index says which along level i
  std::vector<Point> points;        // phase by phase; base-4 digit i of the index is the point of level i
  std::vector<WinogradTerm> terms;  // in the order of their points
  std::vector<Stencil> families;    // each starts within the first period

  // To compare with the number of taps.
  double terms_per_position() const { return static_cast<double>(terms.size()) / (1 << levels); }
};

// The best cover found for each promising patch, the fewest multiplications first. Large strides leave
// none. They are searched for once, and last as long as the geometry.
const std::vector<WinogradCover>& winograd_covers(const Geometry& geometry, bool transposed);

}  // namespace fsconv
