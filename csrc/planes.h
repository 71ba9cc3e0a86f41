// Tiles with the lanes of a vector along pixels, and the planes that they read. Part of kernels.cpp.
//
// A box of one channel is copied into a flat plane, with zeros between its rows, so that a tap is one shift
// along it. With a stride, the larger maps get a plane for each phase, and the taps count whole strides.

// A convolution as one of stride 1 between phases.
struct Phases {
  Triple stride;
  Geometry steps;             // each tap's offset from an output to its input, in whole strides
  std::vector<Index> of_tap;  // numbered with the width innermost

  Phases(const Geometry& geometry, bool transposed)
      : stride(geometry.stride), steps{geometry.offsets, {1, 1, 1}} {
    of_tap.reserve(steps.offsets.size());
    for (Triple& offset : steps.offsets) {
      Index phase = 0;
      for (int i = 0; i < 3; ++i) {
        const Index whole = stride[i] == 1 ? offset[i] : floor_div(offset[i], stride[i]);
        phase = phase * stride[i] + offset[i] - whole * stride[i];
        offset[i] = transposed ? -whole : whole;
      }
      of_tap.push_back(phase);
    }
  }

  // The pixels of `maps` that have this phase. The first phase has the most.
  View pixels(View maps, Index phase) const {
    for (int i = 2; i >= 0; phase /= stride[i--]) {
      const int axis = kDepth + i;
      maps = maps.slice(axis, {std::min(phase % stride[i], maps.size[axis]), maps.size[axis]});
      maps.size[axis] = ceil_div(maps.size[axis], stride[i]);
      maps.stride[axis] *= stride[i];
    }
    return maps;
  }
};

// Where a box of outputs, and the inputs that it reads, lie in their planes.
struct Frame {
  Box outputs, inputs;
  Index stride[4];
  Index length = 1;             // from the first output to the last, in whole vectors
  Index before = 0, after = 0;  // how far the taps reach beyond those
  Index first_input = 0;        // seen from the first output

  Frame(const Box& box, const Reach& reach) : outputs(box), inputs(reach(box)) {
    Index step = 1;
    for (int i = 3; i >= 0; --i) {
      const Index back = i ? std::max<Index>(-reach.least[i - 1], 0) : 0;
      const Index ahead = i ? std::max<Index>(reach.most[i - 1], 0) : 0;
      const Index size = box[i].size(), begin = inputs[i].begin - box[i].begin;
      stride[i] = step;
      length += (size - 1) * step, before += back * step, after += ahead * step, first_input += begin * step;
      // One gap pads both the row before it and the row after it.
      step *= std::max({size, begin + inputs[i].size() + back, size + ahead - begin});
    }
    length = round_up(length, kLanes);
  }

  // An odd number of cache lines, so that planes fall into different cache sets.
  static Index pitch_for(Index floats) { return 16 * (ceil_div(floats, 16) | 1); }
  Index input_pitch() const { return pitch_for(before + length + after); }
  Index output_pitch() const { return pitch_for(length); }

  // A plane for each channel of `like`.
  View planes(float* data, Index pitch, const View& like) const {
    const Extents strides{stride[0], like.size[kChannel] * pitch, pitch, stride[1], stride[2], stride[3]};
    return {data, Dtype::f32, like.size, strides};
  }
};

// A term of a sum is an input channel and a tap.
struct Term {
  Index shift, weight;  // its place in a group's planes, and among an output channel's weights
};

// A few output channels of one group.
struct PlaneBlock {
  const float* x;
  const Term* terms;
  Index count;    // of the terms
  Index weights;  // for each output channel
  float* planes;  // of the output, or its gradient
  Index pitch;
};

template <int kVectors, int kPlanes, Lanes>
struct PlaneTile {
  // `pixels` is a whole number of tiles.
  static void run(const PlaneBlock& block, const float* weights, const float* bias, bool rectify,
                  Range pixels) {
    const auto [x, terms, count, each, out, pitch] = block;
    for (Index at = pixels.begin; at < pixels.end; at += kVectors * kLanes)
      for (Index first = 0; first < count || !first; first += kChainSteps) {
        const Index last = std::min(count, first + kChainSteps);
        Vec sums[kPlanes][kVectors] = {};
        for (const Term* term = terms + first; term != terms + last; ++term) {
          multiply_add<kPlanes, kVectors, Lanes::outputs>(sums, Strided{weights + term->weight, each},
                                                          x + at + term->shift);
        }
        FSCONV_UNROLL
        for (int i = 0; i < kPlanes; ++i) {
          FSCONV_UNROLL
          for (int j = 0; j < kVectors; ++j) {
            float* to = out + i * pitch + at + j * kLanes;
            const Vec value = sums[i][j] + (first ? load(to) : splat(bias[i]));
            store(to, rectify && last == count ? relu(value) : value);
          }
        }
      }
  }
};

template <int kTerms, int kPlanes, Lanes>
struct PlaneGradientTile {
  // Adds the dot products of `terms` with the block's planes to `out`, which is laid out as the weights are.
  static void run(const PlaneBlock& block, const Term* terms, Index length, double* out) {
    const Strided grad{block.planes, block.pitch};
    const float* x[kTerms];
    FSCONV_UNROLL
    for (int i = 0; i < kTerms; ++i) x[i] = block.x + terms[i].shift;
    alignas(64) float totals[kTerms][kPlanes][kLanes] = {};
    for (Index first = 0; first < length; first += kChainSteps * kLanes) {
      asm volatile("" : : "r"(totals) : "memory");  // the totals stay in memory, and the sums in registers
      Vec sums[kTerms][kPlanes] = {};
      for (Index at = first; at < std::min(length, first + kChainSteps * kLanes); at += kLanes) {
        // The operand with fewer vectors waits in registers.
        FSCONV_UNROLL
        for (int k = 0; k < kTerms * kPlanes; ++k) {
          const int i = kTerms > kPlanes ? k / kPlanes : k % kTerms;
          const int j = kTerms > kPlanes ? k % kPlanes : k / kTerms;
          sums[i][j] += load(x[i] + at) * load(grad[j] + at);
        }
      }
      FSCONV_UNROLL
      for (int i = 0; i < kTerms; ++i) {
        FSCONV_UNROLL
        for (int j = 0; j < kPlanes; ++j) store(totals[i][j], load(totals[i][j]) + sums[i][j]);
      }
    }
    FSCONV_UNROLL
    for (int i = 0; i < kTerms; ++i) {
      FSCONV_UNROLL
      for (int j = 0; j < kPlanes; ++j)
        out[j * block.weights + terms[i].weight] += sum_lanes(load(totals[i][j]));
    }
  }
};
