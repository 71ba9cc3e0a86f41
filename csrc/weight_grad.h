// The weight and bias gradients. Part of kernels.cpp.
//
// The sums have the layout of packed weights. Each task owns its part of one copy of them, and the copies are
// added in a fixed order, so that the result repeats bit for bit.

// The pixels of a slab at which one tap is live, as up to four nested loops, the innermost first.
struct TapPixels {
  Index x, grad;  // offsets of the first
  struct Loop {
    Index count, x, grad;
  } loops[4];
};

template <int kRows, int kVectors, Lanes kKind>
struct GradientTile {
  // Adds to `out`, which is [rows][width].
  static void run(const TapPixels& pixels, const float* x, Index step, const float* grad, float* out,
                  Index width) {
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) __builtin_prefetch(out + i * width, 1);
    Vec sums[kRows][kVectors] = {};
    const auto [along, rows, planes, images] = pixels.loops;
    for (Index n = 0; n < images.count; ++n)
      for (Index d = 0; d < planes.count; ++d) {
        const float* x_row = x + pixels.x + n * images.x + d * planes.x;
        const float* grad_row = grad + pixels.grad + n * images.grad + d * planes.grad;
        for (Index h = rows.count; h; --h, x_row += rows.x, grad_row += rows.grad) {
          const float *a = x_row, *b = grad_row, *const end = b + along.count * along.grad;
          do {
            multiply_add<kRows, kVectors, kKind>(sums, Strided{a, kKind == Lanes::outputs ? 1 : step}, b);
            a += along.x;
          } while ((b += along.grad) != end);
        }
      }
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FSCONV_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        float* to = out + i * width + j * kLanes;
        store(to, load(to) + sums[i][j]);
      }
    }
  }
};

// Adds up `count` rows of floats, a whole number of vectors wide.
void add_rows(const float* rows, Index count, Index width, double* sums) {
  typedef double Doubles __attribute__((vector_size(8 * kLanes), aligned(8), may_alias));
  constexpr Index kRun = 32;  // in two halves, each short enough to sum as floats
  for (Index first = 0; first < count; first += kRun)
    for (Index c = 0; c < width; c += kLanes) {
      const float* row = rows + first * width + c;
      Vec even{}, odd{};
      Index left = std::min(count - first, kRun);
      for (; left > 1; left -= 2, row += 2 * width) even += load(row), odd += load(row + width);
      if (left) even += load(row);
      *reinterpret_cast<Doubles*>(sums + c) += __builtin_convertvector(even + odd, Doubles);
    }
}

// Adds the other copies, `stride` apart, to the first.
template <class T>
void add_copies(T* first, Index count, Index copies, Index stride) {
  for (Index copy = 1; copy < copies; ++copy) {
    const T* __restrict other = first + copy * stride;
    for (Index i = 0; i < count; ++i) first[i] += other[i];
  }
}

// Asks for the cache lines of some feature maps a few at a time, so that they arrive during other work.
class Prefetcher {
 public:
  Prefetcher(const View& maps, Index turns) : row_(static_cast<const char*>(maps.data)) {
    const Index item = size_of(maps.dtype), channels = maps.size[kGroup] * maps.size[kChannel];
    const bool planar = maps.stride[kWidth] == 1;
    const Index pixels = planar ? maps.area() : maps.pixels();
    rows_ = planar ? channels : pixels;
    bytes_ = (planar ? pixels : channels) * item;
    pitch_ = maps.stride[planar ? kChannel : kWidth] * item;
    per_turn_ = std::min<Index>(64, ceil_div(rows_ * ceil_div(bytes_, 64), turns));
  }

  FSCONV_INLINE void turn() {
    for (Index i = per_turn_; i && rows_; --i) {
      __builtin_prefetch(row_ + at_, 0, 2);
      if ((at_ += 64) >= bytes_) at_ = 0, row_ += pitch_, --rows_;
    }
  }

 private:
  const char* row_;
  Index rows_, bytes_, pitch_, per_turn_, at_ = 0;
};

class WeightGrad {
 public:
  WeightGrad(const WeightGradient& problem, const Geometry& geometry, int threads)
      : problem_(problem),
        geometry_(geometry),
        layout_(problem.weight_out),
        threads_(threads_for(layout_.operations(problem.grad.pixels() + 8), threads)),
        slab_pixels_(layout_.x.pixel >= 256 ? 256 : 512),
        workers_(threads_) {
    // Tasks that split the channels each read the whole input; tasks that split the pixels each need a copy
    // of the sums.
    const Index wanted = threads_ == 1 ? 1 : 4 * threads_, panels = layout_.panels();
    const Index natural = ceil_div(panels * layout_.width, kPartChannels);
    copies_ = std::clamp<Index>(problem.grad.pixels() / slab_pixels_, 1, ceil_div(wanted, natural));
    if (copies_ > threads_) copies_ -= copies_ % threads_;
    parts_ = std::min(panels, std::max(natural, ceil_div(wanted, copies_)));
    sums_ = scratch_.get(copies_ * panels * layout_.panel_size());
    bias_sums_.resize(copies_ * panels * layout_.width);
  }

  void run() {
    // Pixels a multiple of 2 kB apart fall into too few cache sets; for a wide layer a padded copy is
    // cheaper.
    Pitch pitch = layout_.x;
    if (pitch.pixel % 512 == 0 && layout_.lanes == Lanes::outputs && layout_.inner >= 128) pitch.pixel += 16;
    bool first = true;
    for_each_chunk(problem_.x, problem_.grad, pitch, false, threads_, Reach(geometry_, problem_.x, false),
                   [&](const Box& chunk, const View& x) {
                     const Slabs slabs(chunk, slab_pixels_, copies_);
                     parallel_for(copies_ * parts_, threads_, [&](Index task, int worker) {
                       const Index copy = task / parts_;
                       const Range panels = share(layout_.panels(), parts_, task % parts_),
                                   mine = share(slabs.count(), copies_, copy);
                       if (first) std::fill(sums(copy, panels.begin), sums(copy, panels.end), 0.0f);
                       for (Index i = mine.begin; i < mine.end; ++i)
                         add_slab(x, slabs[i], slabs[std::min(i + 1, slabs.count() - 1)], copy, panels,
                                  workers_[worker]);
                     });
                     first = false;
                   });
    const Index panels = layout_.panels();
    parallel_for(panels, threads_for(copies_ * panels * layout_.panel_size() / 4.0, threads_),
                 [&](Index panel, int) { deliver(panel); });
  }

 private:
  static constexpr Index kPartChannels = 64;  // of the gradient, in one task
  static constexpr Index kBandTiles = 8;      // whose input channels stay in L2 while the task's panels pass

  struct Worker {
    Scratch grad, taps;
  };

  float* sums(Index copy, Index panel) const {
    return sums_ + (copy * layout_.panels() + panel) * layout_.panel_size();
  }
  double* bias_sums(Index copy, Index panel) {
    return &bias_sums_[(copy * layout_.panels() + panel) * layout_.width];
  }

  TapPixels tap_pixels(const Triple& offset, const View& x, const View& packed, const Box& box) const {
    TapPixels pixels{box[0].begin * x.stride[kBatch], 0, {}};
    int loops = 0;
    for (int i = 3; i >= 0; --i) {
      const int axis = kBoxAxes[i];
      TapPixels::Loop loop{box[i].size(), x.stride[axis], packed.stride[axis]};
      if (i) {
        const Index stride = geometry_.stride[i - 1];
        const Range live = live_outputs(offset[i - 1], stride, x.size[axis], box[i]);
        if (!live.size()) return {};
        pixels.x += (live.begin * stride + offset[i - 1]) * loop.x;
        pixels.grad += (live.begin - box[i].begin) * loop.grad;
        loop = {live.size(), loop.x * stride, loop.grad};
      }
      TapPixels::Loop* last = loops ? &pixels.loops[loops - 1] : nullptr;
      if (last && loop.x == last->count * last->x && loop.grad == last->count * last->grad)
        last->count *= loop.count;
      else if (loop.count > 1)
        pixels.loops[loops++] = loop;
    }
    while (loops < 4) pixels.loops[loops++] = {1, 0, 1};
    // Short rows would spend their time leaving the inner loop.
    if (pixels.loops[0].count < 8 && pixels.loops[1].count > pixels.loops[0].count)
      std::swap(pixels.loops[0], pixels.loops[1]);
    return pixels;
  }

  // The part of `maps` that a run of panels covers, or more.
  View part(const View& maps, Range panels) const {
    const Index blocks = layout_.blocks, first = panels.begin / blocks, last = (panels.end - 1) / blocks;
    const Range some =
        first == last ? Range{panels.begin % blocks, (panels.end - 1) % blocks + 1} : Range{0, blocks};
    return layout_.part(maps, {first, last + 1}, some);
  }

  // Copies one panel's channels of a slab of the gradient to [pixel][width].
  void pack(const View& slab, Index panel, float* packed) const {
    View source = layout_.part(slab, panel);
    const Index width = layout_.width;
    if (layout_.lanes == Lanes::inputs) {  // every lane gets the one channel
      source.size[kChannel] = width;
      source.stride[kChannel] = 0;
    }
    if (source.size[kChannel] < width) std::fill_n(packed, slab.pixels() * width, 0.0f);
    copy(pixel_major(packed, source, {0, 1, width}), source);
  }

  // The inputs that are new to a slab are those that its furthest tap reads.
  Box new_inputs(Box box) const {
    const Triple& furthest = *std::max_element(geometry_.offsets.begin(), geometry_.offsets.end());
    for (int i = 0; i < 3; ++i) {
      const Index size = problem_.x.space()[i], stride = geometry_.stride[i],
                  length = std::min(size, box[i + 1].size() * stride);
      const Index begin = std::clamp<Index>(box[i + 1].begin * stride + furthest[i], 0, size - length);
      box[i + 1] = {begin, begin + length};
    }
    return box;
  }

  void add_slab(const View& x, const Box& box, const Box& next, Index copy, Range panels, Worker& worker) {
    const Layout& layout = layout_;
    const Index width = layout.width, panel_floats = volume(box) * width;
    const View slab = crop(problem_.grad, box);
    const View packed = pixel_major(worker.grad.get(panels.size() * panel_floats), slab, {0, 1, width});
    auto panel_grad = [&](Index panel) { return packed.floats() + (panel - panels.begin) * panel_floats; };
    for (Index panel = panels.begin; panel < panels.end; ++panel) {
      pack(slab, panel, panel_grad(panel));
      add_rows(panel_grad(panel), volume(box), width, bias_sums(copy, panel));
    }
    TapPixels* const taps = worker.taps.get<TapPixels>(layout.taps);
    for (Index t = 0; t < layout.taps; ++t) taps[t] = tap_pixels(geometry_.offsets[t], x, packed, box);

    const Index tiles = ceil_div(layout.depth, rows_for(layout.vectors)),
                turns = tiles * panels.size() * layout.taps;
    Prefetcher grad_ahead(part(crop(problem_.grad, next), panels), turns),
        x_ahead(crop(x, new_inputs(next)), turns);
    for (Index first = 0; first < tiles; first += kBandTiles)
      for (Index panel = panels.begin; panel < panels.end; ++panel) {
        const Index block = panel % layout.blocks;
        const auto* kernels = find_tiles<GradientTile>(layout.lanes, layout.vectors_in(block));
        const float* channels = x.floats() + layout.x_offset(panel / layout.blocks, block);
        for (Index tile = first; tile < std::min(tiles, first + kBandTiles); ++tile) {
          const Range rows = share(layout.depth, tiles, tile);
          float* out = sums(copy, panel) + rows.begin * width;
          for (Index t = 0; t < layout.taps; ++t, out += layout.depth * width) {
            grad_ahead.turn();
            x_ahead.turn();
            if (!taps[t].loops[0].count) continue;
            kernels[rows.size() - 1](taps[t], channels + rows.begin * layout.step, layout.step,
                                     panel_grad(panel), out, width);
          }
        }
      }
  }

  void deliver(Index panel) {
    add_copies(sums(0, panel), layout_.panel_size(), copies_, layout_.panels() * layout_.panel_size());
    const View weights = layout_.part(problem_.weight_out, panel);
    copy(weights, layout_.packed(sums(0, panel), weights));

    add_copies(bias_sums(0, panel), layout_.width, copies_, layout_.panels() * layout_.width);
    float rounded[kMaxVectors * kLanes];
    std::copy_n(bias_sums(0, panel), layout_.width, rounded);
    const View bias = layout_.part(problem_.bias_out, panel);
    copy(bias, layout_.packed(rounded, bias));
  }

  const WeightGradient& problem_;
  const Geometry& geometry_;
  const Layout layout_;
  const int threads_;
  const Index slab_pixels_;  // bounds the length of a float sum, and the input that must stay in L2
  std::vector<Worker> workers_;
  Index copies_, parts_;
  Scratch scratch_;
  float* sums_;
  std::vector<double> bias_sums_;
};
