// All three passes for layers with few channels in a group, on the tiles of planes.h. Part of kernels.cpp.
//
// Contiguous maps need no transposing this way, and few channels leave no lane idle. The price is the
// arithmetic on the gaps between rows. Their zeros would turn an infinity into NaN and spread it, so a pass
// that meets one returns false, and leaves the work to the tiles of pixels.

class Thin {
 public:
  // `weight` is (out, in) as this pass sees it.
  Thin(const View& x, const View& weight, const View& out, const Geometry& geometry, bool transposed,
       int threads)
      : x_(x),
        weight_(weight),
        out_(out),
        transposed_(transposed),
        phases_(geometry, transposed),
        grid_(output_phase(0)),
        reach_(phases_.steps, input_phase(0), false),
        terms_(weight.size[kIn] * weight.size[kTap]),
        threads_(threads_for(grid_.elements() * ceil_div(terms_, kLanes) + out.elements() + x.elements(),
                             threads)),
        wanted_(threads_ == 1 ? 1 : 4 * threads_),
        slabs_(grid_, slab_pixels(), groups() % threads_ ? threads_ : 1) {}

  // Whether this way takes fewer vector operations than the tiles of pixels do, by estimate.
  bool pays() const {
    for (int i = 0; i < 3; ++i) {
      const Index reach = std::max(reach_.most[i], -reach_.least[i]);
      if (phases_.stride[i] > kMostStride || reach > 2 * grid_.space()[i] + kLanes) return false;
    }
    const Frame frame(slabs_[slabs_.count() / 2], reach_);
    const Index in = x_.size[kChannel] * input_phases(), out = out_.size[kChannel] * output_phases();
    const double sums = out_.size[kChannel] * terms_ * (out_.size[kChannel] == 1 ? 2.0 : 1.25);
    const double by_planes = sums * frame.length / kLanes + in * frame.input_pitch() +
                             in * moving(input_phase(0), frame.inputs) + out * moving(grid_, frame.outputs);
    const Layout layout(weight_);
    const double by_pixels =
        (inside() * (layout.cost + kVisit * layout.panels() * layout.taps) + kPixel * layout.panels()) /
            groups() +
        kTurn * (planar(x_) * in + planar(out_) * out);
    return by_planes < by_pixels * volume(frame.outputs);
  }

  bool convolve(const View& bias, bool rectify) const {
    const Index outputs = out_.size[kChannel], parts = group_parts();
    Scratch scratch;
    float* const weights = scratch.zeros(groups() * outputs * (terms_ + 1));
    float* const biases = weights + weight_.elements();
    copy(dense(weights, weight_), weight_);
    if (!all_finite(weights, weight_.elements())) return false;
    if (bias) copy(dense(biases, bias), bias);

    std::vector<Worker> workers(threads_);
    parallel_for(slabs_.count() * parts, threads_, [&](Index index, int worker) {
      const Task task =
          stage(index % slabs_.count(), share(groups(), parts, index / slabs_.count()), workers[worker]);
      const Index length = task.frame.length;
      for (Index phase = 0; phase < output_phases(); ++phase) {
        for_each_block(task, phase, [&](const PlaneBlock& block, Index channel, int planes) {
          const auto* kernels = TileTable<PlaneTile, Lanes::pixels>::find(planes);
          const Index rows = rows_for(planes), left = length / kLanes % rows, last = length - left * kLanes;
          kernels[rows - 1](block, weights + channel * terms_, biases + channel, rectify, {0, last});
          if (left)
            kernels[left - 1](block, weights + channel * terms_, biases + channel, rectify, {last, length});
        });
        const View target = part(output_phase(phase), task.groups, task.frame.outputs);
        copy(target, task.frame.planes(task.out, task.frame.output_pitch(), target));
      }
    });
    return true;
  }

  // `weight` gets the gradient, and `out` is the output's. Each task owns its part of one copy of the sums.
  bool weight_gradient(const View& bias_out) const {
    const Index parts = group_parts(), copies = std::min(slabs_.count(), ceil_div(wanted_, parts));
    const Index size = groups() * out_.size[kChannel] * (terms_ + 1);
    std::vector<double> sums(copies * size);
    std::vector<Worker> workers(threads_);
    parallel_for(copies * parts, threads_, [&](Index index, int worker) {
      const Range slabs = share(slabs_.count(), copies, index % copies);
      for (Index slab = slabs.begin; slab < slabs.end; ++slab)
        add_gradient(stage(slab, share(groups(), parts, index / copies), workers[worker]),
                     &sums[index % copies * size]);
    });
    add_copies(sums.data(), size, copies, size);
    std::vector<float> rounded(sums.begin(), sums.begin() + size);
    if (!all_finite(rounded.data(), size)) return false;
    copy(weight_, dense(rounded.data(), weight_));
    copy(bias_out, dense(rounded.data() + weight_.elements(), bias_out));
    return true;
  }

 private:
  static constexpr Index kTaskFloats = 1 << 13, kMostFloats = 1 << 16, kLeastPixels = 512, kMostPixels = 4096;
  static constexpr Index kMostStride = 4;
  // Vector operations, fitted to timings of random layers.
  static constexpr double kTurn = 2, kSingle = 4.5;  // to move a float in a transpose, and by itself
  static constexpr double kRow = 14;                 // to start copying a row
  static constexpr double kPixel = 15, kVisit = 4;   // for a pixel to enter a tile, and to start on a tap

  struct Worker {
    Scratch x, out, terms;
  };

  // One slab of some groups, with its inputs in planes: [phase][group][channel].
  struct Task {
    Frame frame;
    Range groups;
    float *x, *out;
    Term* terms;
  };

  // Floats at `data` with the sizes of `like`, in the order of its axes.
  static View dense(float* data, const View& like) {
    View view{data, Dtype::f32, like.size, {}};
    for (Index axis = kAxes - 1, step = 1; axis >= 0; step *= like.size[axis--]) view.stride[axis] = step;
    return view;
  }

  static bool planar(const View& maps) { return maps.stride[kWidth] == 1; }

  // Vector operations that it takes to move a box of one channel into a plane, or out of it.
  static double moving(const View& maps, const Box& box) {
    if (planar(maps)) return volume(box) * kRow / std::max<Index>(1, box[3].size());
    return volume(box) * (maps.stride[kChannel] == 1 ? kTurn : kSingle);
  }

  // As much of `box` as these groups of `maps` have.
  static View part(const View& maps, Range groups, Box box) {
    for (int i = 1; i < 4; ++i) {
      const Index size = maps.size[kBoxAxes[i]];
      box[i] = {std::min(box[i].begin, size), std::min(box[i].end, size)};
    }
    return crop(maps.slice(kGroup, groups), box);
  }

  Index groups() const { return weight_.size[kGroup]; }
  Index input_phases() const { return transposed_ ? 1 : product(phases_.stride); }
  Index output_phases() const { return transposed_ ? product(phases_.stride) : 1; }
  View input_phase(Index phase) const { return transposed_ ? x_ : phases_.pixels(x_, phase); }
  View output_phase(Index phase) const { return transposed_ ? phases_.pixels(out_, phase) : out_; }
  double planes_in_group() const {
    return 1.0 * x_.elements() / grid_.pixels() / groups() + out_.size[kChannel];
  }

  // About what share of the products lies inside the maps. The tiles of pixels skip the rest.
  double inside() const {
    double sum = 0;
    for (const Triple& offset : phases_.steps.offsets) {
      double share = 1;
      for (int i = 0; i < 3; ++i) share *= std::max(0.0, 1 - 1.0 * std::abs(offset[i]) / grid_.space()[i]);
      sum += share;
    }
    return sum / weight_.size[kTap];
  }

  Index slab_pixels() const {
    const Index shared = grid_.pixels() * groups() / wanted_;
    return std::clamp(std::min<Index>(kMostFloats / planes_in_group(), shared), kLeastPixels, kMostPixels);
  }
  Index group_parts() const {
    return ceil_div(groups(), std::max<Index>(1, kTaskFloats / (planes_in_group() * volume(slabs_[0]))));
  }

  Task stage(Index slab, Range mine, Worker& worker) const {
    const Frame frame(slabs_[slab], reach_);
    const Index pitch = frame.input_pitch(), floats = mine.size() * x_.size[kChannel] * pitch;
    float* const x = worker.x.zeros(input_phases() * floats) + frame.before;
    for (Index phase = 0; phase < input_phases(); ++phase) {
      if (!transposed_ && !std::count(phases_.of_tap.begin(), phases_.of_tap.end(), phase)) continue;
      const View source = part(input_phase(phase), mine, frame.inputs);
      if (source.pixels()) copy(frame.planes(x + phase * floats + frame.first_input, pitch, source), source);
    }
    float* const out = worker.out.get(mine.size() * out_.size[kChannel] * frame.output_pitch());
    return {frame, mine, x, out, worker.terms.get<Term>(terms_)};
  }

  // Calls visit(block, its first channel in the layer, its planes) for one phase of a task's outputs.
  template <class Visit>
  void for_each_block(const Task& task, Index phase, Visit visit) const {
    const Frame& frame = task.frame;
    const Index inputs = x_.size[kChannel], outputs = out_.size[kChannel], taps = weight_.size[kTap];
    PlaneBlock block{task.x, task.terms, 0, terms_, nullptr, frame.output_pitch()};
    for (Index channel = 0; channel < inputs; ++channel)
      for (Index t = 0; t < taps; ++t) {
        if (transposed_ && phases_.of_tap[t] != phase) continue;
        const Index plane = (transposed_ ? 0 : phases_.of_tap[t] * task.groups.size() * inputs) + channel;
        const auto [d, h, w] = phases_.steps.offsets[t];
        task.terms[block.count++] = {
            plane * frame.input_pitch() + d * frame.stride[1] + h * frame.stride[2] + w, channel * taps + t};
      }
    const Index blocks = ceil_div(outputs, kMaxVectors);
    for (Index group = 0; group < task.groups.size(); ++group, block.x += inputs * frame.input_pitch())
      for (Index i = 0; i < blocks; ++i) {
        const Range planes = share(outputs, blocks, i);
        const Index plane = group * outputs + planes.begin;
        block.planes = task.out + plane * block.pitch;
        visit(block, task.groups.begin * outputs + plane, planes.size());
      }
  }

  // `sums` has the weights, and then the bias.
  void add_gradient(const Task& task, double* sums) const {
    const Index length = task.frame.length, pitch = task.frame.output_pitch();
    const View grad = part(out_, task.groups, task.frame.outputs);
    std::fill_n(task.out, task.groups.size() * out_.size[kChannel] * pitch, 0.0f);
    copy(task.frame.planes(task.out, pitch, grad), grad);
    for_each_block(task, 0, [&](const PlaneBlock& block, Index channel, int planes) {
      const auto* kernels = TileTable<PlaneGradientTile, Lanes::pixels>::find(planes);
      const Index tiles = ceil_div(terms_, rows_for(planes));
      for (Index tile = 0; tile < tiles; ++tile) {
        const Range some = share(terms_, tiles, tile);
        kernels[some.size() - 1](block, block.terms + some.begin, length, sums + channel * terms_);
      }
      for (int i = 0; i < planes; ++i) {
        double lanes[kLanes] = {};
        add_rows(block.planes + i * pitch, length / kLanes, kLanes, lanes);
        sums[weight_.elements() + channel + i] += std::accumulate(lanes, lanes + kLanes, 0.0);
      }
    });
  }

  const View x_, weight_, out_;
  const bool transposed_;
  const Phases phases_;
  const View grid_;  // the outputs of one phase
  const Reach reach_;
  const Index terms_;  // of an output channel
  const int threads_;
  const Index wanted_;  // tasks
  const Slabs slabs_;
};
