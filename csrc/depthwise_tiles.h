// The micro-kernels of the depthwise kernel. The lanes of a vector are groups, and a tile has one column.
#pragma once

#include <algorithm>
#include <array>
#include <utility>

#include "depthwise_tasks.h"
#include "simd.h"
#include "tile.h"

FSCONV_TARGET_BEGIN

// Vectors that lie evenly apart.
template <class Float>
struct Line {
  Float* first;
  Index step;

  // Returns the first vector's address, and moves on to the next.
  FSCONV_INLINE Float* take() { return std::exchange(first, first + step); }
};
using InputLine = Line<const float>;

// One step of `slide`, at which the window starts at kFirst. Its new input replaces the oldest.
template <int kFirst, int kRows>
FSCONV_INLINE void slide_step(Vec* sums, Vec* window, InputLine& factors, InputLine& inputs) {
  window[(kFirst + kRows - 1) % kRows] = load(inputs.take());
  const Vec factor = load(factors.take());
  FSCONV_UNROLL
  for (int i = 0; i < kRows; ++i) sums[i] += factor * window[(kFirst + i) % kRows];
}

// The steps of one turn are a fold expression, since GCC does not unroll a loop with so many exits.
template <int kRows, int... kFirst>
FSCONV_INLINE void slide_in_turns(Vec* sums, InputLine factors, InputLine inputs, Index length,
                                  std::integer_sequence<int, kFirst...>) {
  Vec window[kRows];
  FSCONV_UNROLL
  for (int i = 0; i < kRows - 1; ++i) window[i] = load(inputs.take());
  while (((slide_step<kFirst, kRows>(sums, window, factors, inputs), --length != 0) && ...)) continue;
}

// sums[i] += factors[k] * inputs[i + k], for each k below `length`, which is positive.
//
// A window of kRows inputs stays in registers, so that each k loads two vectors for its kRows multiply-adds.
// The window is a ring, and the loop is unrolled by one turn of it. The arrays are passed as pointers,
// since GCC 9 fails to bind a reference to an array of one vector.
template <int kRows>
FSCONV_INLINE void slide(Vec* sums, InputLine factors, InputLine inputs, Index length) {
  slide_in_turns<kRows>(sums, factors, inputs, length, std::make_integer_sequence<int, kRows>());
}

// The taps of a run that are live for some output of a tile, if the tile lies on one of `lines`.
struct LiveRun {
  Range lines[2];  // positions along the two axes across the run
  Index shift;     // in the plane, from the tile's first output to the first input
  InputLine weights;
  Index length;  // at most kMaxSumLength
  // Where every output of the tile reads the whole line of inputs, the two operands change places: the window
  // slides over the weights, backwards, and takes one step for each input and none for the padding.
  bool slides_over_weights;
};

// The memory that a tile asks the cache for while it computes: that of its own pixels in some tensor.
struct Prefetch {
  Line<const char> lines;  // one for each of its pixels, or for each of its groups
  Index tile_step;         // in bytes

  template <int kCount, bool kForWriting>
  FSCONV_INLINE void request_and_advance() {
    Line<const char> left = lines;
    FSCONV_UNROLL
    for (int i = 0; i < kCount; ++i) __builtin_prefetch(left.take(), kForWriting, 2);
    lines.first += tile_step;
  }
};

// Tiles that lie side by side along the inner of the two axes across a sweep.
struct TileStrip {
  const LiveRun *runs, *runs_end;
  Index outer, count;
  InputLine x;      // at the first tile's outputs
  Line<float> out;  // of the first tile
  Index x_tile_step, out_tile_step;
  const float* bias;  // or null, to add to `out`
  bool apply_relu;
  Prefetch next_inputs, next_outputs;
};

// The rows are neighbouring outputs along the sweep's axis.
template <int kRows>
struct DepthwiseForwardTile {
  // Lines for the tile's pixels in channels-last maps, and in the largest tile for its groups in contiguous
  // ones.
  static constexpr int kPrefetchLines = kRows + kLanes / 8;

  static void run(TileStrip& strip) {
    for (Index inner = 0; inner < strip.count; ++inner) {
      strip.next_inputs.request_and_advance<kPrefetchLines, false>();
      strip.next_outputs.request_and_advance<kPrefetchLines, true>();
      InputLine start = strip.bias ? InputLine{strip.bias, 0} : InputLine{strip.out.first, strip.out.step};
      const LiveRun* run = strip.runs;
      do {
        Vec sums[kRows] = {};
        for (Index terms = 0; run != strip.runs_end && terms + run->length <= kMaxSumLength; ++run) {
          if (inner < run->lines[1].begin || inner >= run->lines[1].end) continue;
          if (strip.outer < run->lines[0].begin || strip.outer >= run->lines[0].end) continue;
          InputLine factors = run->weights;
          InputLine window{strip.x.first + run->shift, strip.x.step};
          if (run->slides_over_weights) {
            factors = {window.first, -window.step};
            window = {run->weights.first, -run->weights.step};
          }
          slide<kRows>(sums, factors, window, run->length);
          terms += run->length;
        }
        FSCONV_UNROLL
        for (int i = 0; i < kRows; ++i) sums[i] += load(start.take());
        if (strip.apply_relu && run == strip.runs_end) {
          FSCONV_UNROLL
          for (int i = 0; i < kRows; ++i) sums[i] = relu(sums[i]);
        }
        Line<float> out = strip.out;
        start = {out.first, out.step};
        FSCONV_UNROLL
        for (int i = 0; i < kRows; ++i) store(out.take(), sums[i]);
      } while (run != strip.runs_end);
      strip.x.first += strip.x_tile_step;
      strip.out.first += strip.out_tile_step;
    }
  }
};

// Lines of the gradient that lie evenly apart, and the inputs that a run's first tap reads for them.
struct GradientLines {
  InputLine grad, x;        // the first line
  Index grad_step, x_step;  // from one line to the next
  Index count, length;
};

// The rows are the taps of a run. It is the forward tile with the gradient in the place of the weights.
template <int kRows>
struct DepthwiseWeightGradTile {
  // Adds to `totals`, which has a vector for each row.
  static void run(GradientLines lines, float* totals) {
    const Index lines_at_once = std::max<Index>(1, kMaxSumLength / lines.length);
    for (Index left = lines.count; left > 0; left -= lines_at_once) {
      Vec sums[kRows] = {};
      for (Index line = std::min(left, lines_at_once); line > 0; --line) {
        slide<kRows>(sums, lines.grad, lines.x, lines.length);
        lines.grad.first += lines.grad_step;
        lines.x.first += lines.x_step;
      }
      FSCONV_UNROLL
      for (int i = 0; i < kRows; ++i) add_to(totals + i * kLanes, sums[i]);
    }
  }
};

template <template <int> class MicroKernel, size_t... kIndex>
constexpr auto depthwise_micro_kernels(std::index_sequence<kIndex...>) {
  return std::array{&MicroKernel<kIndex + 1>::run...};
}

// MicroKernel<rows>::run.
template <template <int> class MicroKernel>
auto depthwise_micro_kernel(Index rows) {
  static constexpr auto table =
      depthwise_micro_kernels<MicroKernel>(std::make_index_sequence<kMaxDepthwiseRows>());
  return table[rows - 1];
}

FSCONV_TARGET_END
