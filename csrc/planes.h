// All three passes for thin layers of stride 1, with the lanes of a vector along pixels. Part of kernels.cpp.
//
// A box of one channel is copied into a flat plane, with zeros between its rows, so that a tap is one shift
// along it. Contiguous maps then need no transposing, and few channels leave no lane idle. The price is the
// arithmetic on the gaps. Their zeros would turn an infinity into NaN and spread it, so a pass that meets one
// returns false, and leaves the work to the tiles of pixels.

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

// The terms of one group's sums: each is an input channel and a tap, so a place in the planes at `x`.
struct Terms {
  const float* x;
  const Index* shifts;
  Index count;
};

struct PlaneRun {
  Terms terms;
  const float *weights, *bias;  // [plane][term] and [plane]
  float* out;
  Index pitch;
  bool relu;
};

template <int kVectors, int kPlanes, Lanes>
struct PlaneTile {
  // `pixels` is a whole number of tiles.
  static void run(const PlaneRun& job, Range pixels) {
    const auto [terms, weights, bias, out, pitch, rectify] = job;
    for (Index at = pixels.begin; at < pixels.end; at += kVectors * kLanes)
      for (Index first = 0; first < terms.count; first += kChainSteps) {
        const Index last = std::min(terms.count, first + kChainSteps);
        Vec sums[kPlanes][kVectors] = {};
        for (Index k = first; k < last; ++k) {
          multiply_add<kPlanes, kVectors, Lanes::outputs>(sums, Strided{weights + k, terms.count},
                                                          terms.x + at + terms.shifts[k]);
        }
        FSCONV_UNROLL
        for (int i = 0; i < kPlanes; ++i) {
          FSCONV_UNROLL
          for (int j = 0; j < kVectors; ++j) {
            float* to = out + i * pitch + at + j * kLanes;
            const Vec value = sums[i][j] + (first ? load(to) : splat(bias[i]));
            store(to, rectify && last == terms.count ? relu(value) : value);
          }
        }
      }
  }
};

template <int kTerms, int kPlanes, Lanes>
struct PlaneGradientTile {
  // Adds the dot products of the terms from `first` on with the planes of `grad` to `out`, [plane][term].
  static void run(const Terms& terms, Index first, Strided grad, Index length, double* out) {
    const float* x[kTerms];
    FSCONV_UNROLL
    for (int i = 0; i < kTerms; ++i) x[i] = terms.x + terms.shifts[first + i];
    Vec sums[kTerms][kPlanes] = {};
    for (Index at = 0; at < length; at += kLanes) {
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
      for (int j = 0; j < kPlanes; ++j) out[j * terms.count + first + i] += sum_lanes(sums[i][j]);
    }
  }
};

class Planes {
 public:
  // `weight` is (out, in) as this pass sees it.
  Planes(const View& x, const View& weight, const View& out, Geometry geometry, bool transposed, int threads)
      : x_(x),
        weight_(weight),
        out_(out),
        geometry_(transposed ? mirrored(std::move(geometry)) : std::move(geometry)),
        reach_(geometry_, x, false),
        terms_(weight.size[kIn] * weight.size[kTap]),
        threads_(threads_for(out.elements() * (terms_ + 8.0) / kLanes + x.elements(), threads)),
        wanted_(threads_ == 1 ? 1 : 4 * threads_),
        slabs_(out, slab_pixels(), groups() % threads_ ? threads_ : 1) {}

  // Whether this way takes fewer vector operations than the tiles of pixels do, by estimate.
  bool pays() const {
    for (int i = 0; i < 3; ++i) {
      const Index reach = std::max(reach_.most[i], -reach_.least[i]);
      if (geometry_.stride[i] > 1 || reach > 2 * out_.space()[i]) return false;
    }
    const Frame frame(slabs_[slabs_.count() / 2], reach_);
    const Index outputs = out_.size[kChannel];
    const double by_planes = frame.length * outputs * terms_ * (outputs == 1 ? 2.0 : 1.25) / kLanes +
                             x_.size[kChannel] * frame.input_pitch() + moving(x_, frame.inputs) +
                             moving(out_, frame.outputs);
    const Layout layout(weight_);
    const double by_pixels = (layout.cost + kVisit * layout.panels() * layout.taps) / groups() +
                             kTurn * (planar(x_) * x_.size[kChannel] + planar(out_) * outputs);
    return by_planes < by_pixels * volume(frame.outputs);
  }

  bool convolve(const View& bias, bool rectify) const {
    const Index outputs = out_.size[kChannel], parts = group_parts();
    Scratch scratch;
    float* const weights = scratch.zeros(groups() * outputs * (terms_ + 1));
    float* const biases = weights + weight_.elements();
    copy(dense(weights, weight_), weight_);
    if (!finite(weights, biases)) return false;
    if (bias) copy(dense(biases, bias), bias);

    std::vector<Worker> workers(threads_);
    parallel_for(slabs_.count() * parts, threads_, [&](Index task, int index) {
      Worker& worker = workers[index];
      const Range mine = share(groups(), parts, task / slabs_.count());
      const Frame frame(slabs_[task % slabs_.count()], reach_);
      const Index pitch = frame.output_pitch();
      const Terms terms = stage_inputs(frame, mine, worker);
      float* const out = worker.out.get(mine.size() * outputs * pitch);
      for_each_block(frame, mine, terms, [&](const Terms& own, Index channel, Index plane, int planes) {
        const auto* kernels = TileTable<PlaneTile, Lanes::pixels>::find(planes);
        const PlaneRun run{own,    weights + channel * terms_, biases + channel, out + plane * pitch, pitch,
                           rectify};
        const Index rows = rows_for(planes), left = frame.length / kLanes % rows;
        kernels[rows - 1](run, {0, frame.length - left * kLanes});
        if (left) kernels[left - 1](run, {frame.length - left * kLanes, frame.length});
      });
      const View target = crop(out_.slice(kGroup, mine), frame.outputs);
      copy(target, frame.planes(out, pitch, target));
    });
    return true;
  }

  // `weight` gets the gradient, and `out` is the output's. Each task owns its part of one copy of the sums.
  bool weight_gradient(const View& bias_out) const {
    const Index outputs = out_.size[kChannel], parts = group_parts();
    const Index copies = std::min(slabs_.count(), ceil_div(wanted_, parts));
    const Index size = groups() * outputs * (terms_ + 1);
    std::vector<double> sums(copies * size);
    std::vector<Worker> workers(threads_);
    parallel_for(copies * parts, threads_, [&](Index task, int index) {
      Worker& worker = workers[index];
      const Range mine = share(groups(), parts, task / copies),
                  slabs = share(slabs_.count(), copies, task % copies);
      double *const weights = &sums[task % copies * size], *const biases = weights + weight_.elements();
      for (Index slab = slabs.begin; slab < slabs.end; ++slab) {
        const Frame frame(slabs_[slab], reach_);
        const Index pitch = frame.output_pitch();
        const Terms terms = stage_inputs(frame, mine, worker);
        const View source = crop(out_.slice(kGroup, mine), frame.outputs);
        float* const grad = worker.out.zeros(mine.size() * outputs * pitch);
        copy(frame.planes(grad, pitch, source), source);
        for_each_block(frame, mine, terms, [&](const Terms& own, Index channel, Index plane, int planes) {
          const auto* kernels = TileTable<PlaneGradientTile, Lanes::pixels>::find(planes);
          const Strided block{grad + plane * pitch, pitch};
          const Index tiles = ceil_div(terms_, rows_for(planes));
          for (Index tile = 0; tile < tiles; ++tile) {
            const Range some = share(terms_, tiles, tile);
            kernels[some.size() - 1](own, some.begin, block, frame.length, weights + channel * terms_);
          }
          for (int i = 0; i < planes; ++i) {
            double lanes[kLanes] = {};
            add_rows(block[i], frame.length / kLanes, kLanes, lanes);
            biases[channel + i] += std::accumulate(lanes, lanes + kLanes, 0.0);
          }
        });
      }
    });
    add_copies(sums.data(), size, copies, size);
    std::vector<float> rounded(sums.begin(), sums.begin() + size);
    if (!finite(rounded.data(), rounded.data() + size)) return false;
    copy(weight_, dense(rounded.data(), weight_));
    copy(bias_out, dense(rounded.data() + weight_.elements(), bias_out));
    return true;
  }

 private:
  static constexpr Index kTaskFloats = 1 << 13, kMostFloats = 1 << 16, kLeastPixels = 512, kMostPixels = 4096;
  // Vector operations, fitted to timings of random layers: to transpose a float, to start copying a row, and
  // for a pixel's tile to start on a tap.
  static constexpr double kTurn = 2, kRow = 14, kVisit = 4;

  struct Worker {
    Scratch x, out, shifts;
  };

  // At stride 1, a transpose is the convolution with the opposite offsets.
  static Geometry mirrored(Geometry geometry) {
    for (Triple& offset : geometry.offsets) offset = {-offset[0], -offset[1], -offset[2]};
    return geometry;
  }

  // Floats at `data` with the sizes of `like`, in the order of its axes.
  static View dense(float* data, const View& like) {
    View view{data, Dtype::f32, like.size, {}};
    for (Index axis = kAxes - 1, step = 1; axis >= 0; step *= like.size[axis--]) view.stride[axis] = step;
    return view;
  }

  static bool finite(const float* begin, const float* end) {
    return std::all_of(begin, end, [](float value) { return std::isfinite(value); });
  }

  static bool planar(const View& maps) { return maps.stride[kWidth] == 1; }

  // Vector operations that it takes to move a box of one group into planes, or out of them.
  static double moving(const View& maps, const Box& box) {
    return maps.size[kChannel] * volume(box) *
           (planar(maps) ? kRow / std::max<Index>(1, box[3].size()) : kTurn);
  }

  Index groups() const { return weight_.size[kGroup]; }
  Index channels() const { return x_.size[kChannel] + out_.size[kChannel]; }  // of one group

  Index slab_pixels() const {
    const Index shared = out_.pixels() * groups() / wanted_;
    return std::clamp(std::min(kMostFloats / channels(), shared), kLeastPixels, kMostPixels);
  }
  Index group_parts() const {
    return ceil_div(groups(), std::max<Index>(1, kTaskFloats / (channels() * volume(slabs_[0]))));
  }

  // The terms of the first of these groups.
  Terms stage_inputs(const Frame& frame, Range mine, Worker& worker) const {
    const Index pitch = frame.input_pitch();
    const View source = crop(x_.slice(kGroup, mine), frame.inputs);
    float* const x = worker.x.zeros(mine.size() * x_.size[kChannel] * pitch) + frame.before;
    if (volume(frame.inputs)) copy(frame.planes(x + frame.first_input, pitch, source), source);
    Index *const shifts = worker.shifts.get<Index>(terms_), *shift = shifts;
    for (Index channel = 0; channel < x_.size[kChannel]; ++channel)
      for (const auto& [d, h, w] : geometry_.offsets)
        *shift++ = channel * pitch + d * frame.stride[1] + h * frame.stride[2] + w;
    return {x, shifts, terms_};
  }

  // Calls visit(terms, channel, plane, count) for each few output channels of these groups. The first of them
  // is `channel` of the layer's, and `plane` of these groups'.
  template <class Visit>
  void for_each_block(const Frame& frame, Range mine, Terms terms, Visit visit) const {
    const Index outputs = out_.size[kChannel], blocks = ceil_div(outputs, kMaxVectors);
    for (Index group = 0; group < mine.size(); ++group, terms.x += x_.size[kChannel] * frame.input_pitch())
      for (Index block = 0; block < blocks; ++block) {
        const Range planes = share(outputs, blocks, block);
        const Index plane = group * outputs + planes.begin;
        visit(terms, mine.begin * outputs + plane, plane, planes.size());
      }
  }

  const View x_, weight_, out_;
  const Geometry geometry_;
  const Reach reach_;
  const Index terms_;
  const int threads_;
  const Index wanted_;  // tasks
  const Slabs slabs_;
};
