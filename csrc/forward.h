// The forward pass and the input gradient. Part of kernels.cpp.
//
// A tile holds any few output pixels that have the same live taps, from any rows or images of a slab. So taps
// that fall in the padding are never computed, no padded copy is needed, and the phases of a strided
// transpose are just more such sets.

struct Tile {
  Index in[kMaxRows], out[kMaxRows];  // offsets of each row's pixel
  TapList live;
  int rows;
};

// One panel's share of the reduction, small enough to stay in the cache while tiles pass over it.
struct Piece {
  const float* x;
  const float* weights;  // of tap 0, at the first step
  const Index* shifts;   // per tap, in the input
  const float* bias;     // for the first piece; later ones add to the output
  float* out;
  Range taps;                     // places in a tile's list
  Index length, step;             // along a pixel's channels
  Index tap_stride, step_stride;  // in the weights
  bool relu;
  void (*const* kernels)(const Tile&, const Piece&);  // by rows - 1
};

// Rounding errors grow with the length of a sum, so after this many steps the next tap starts a new one.
constexpr Index kChainSteps = 80;

template <int kRows, int kVectors, Lanes kKind>
struct ForwardTile {
  struct Rows {
    const float* const (&pixel)[kRows];
    Index k;
    FSCONV_INLINE const float* operator[](int i) const { return pixel[i] + k; }
  };

  static void run(const Tile& tile, const Piece& piece) {
    const float* pixel[kRows];
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) {
      pixel[i] = piece.x + tile.in[i];
      __builtin_prefetch(piece.out + tile.out[i], 1);
    }
    Vec sums[kRows][kVectors] = {};
    alignas(64) float totals[kRows][kVectors][kLanes];
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FSCONV_UNROLL
      for (int j = 0; j < kVectors; ++j) store(totals[i][j], Vec{});
    }
    Index pending = 0;
    const Index step = kKind == Lanes::outputs || kKind == Lanes::pairs ? 1 : piece.step;
    const int* const last = tile.live.taps + std::min<Index>(tile.live.count, piece.taps.end);
    for (const int* tap = tile.live.taps + piece.taps.begin; tap < last; ++tap) {
      if (pending >= kChainSteps * step) {
        asm volatile("" : : "r"(totals) : "memory");  // the totals stay in memory, and the sums in registers
        FSCONV_UNROLL
        for (int i = 0; i < kRows; ++i) {
          FSCONV_UNROLL
          for (int j = 0; j < kVectors; ++j)
            store(totals[i][j], load(totals[i][j]) + std::exchange(sums[i][j], Vec{}));
        }
        pending = 0;
      }
      pending += piece.length;
      const float* b = piece.weights + *tap * piece.tap_stride;
      Index k = piece.shifts[*tap];
      const Index end = k + piece.length;
      do {
        multiply_add<kRows, kVectors, kKind>(sums, Rows{pixel, k}, b);
        b += piece.step_stride;
      } while ((k += step) != end);
    }
    const float* const bias = piece.bias;
    const bool rectify = piece.relu;
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) {
      float* out = piece.out + tile.out[i];
      const float* start = bias ? bias : out;
      if constexpr (kKind == Lanes::inputs) {
        const float value = sum_lanes(sums[i][0] + load(totals[i][0])) + *start;
        *out = rectify ? relu(value) : value;
      } else {
        FSCONV_UNROLL
        for (int j = 0; j < kVectors; ++j) {
          const Vec value = sums[i][j] + load(totals[i][j]) + load(start + j * kLanes);
          store(out + j * kLanes, rectify ? relu(value) : value);
        }
      }
    }
  }
};

class Forward {
 public:
  Forward(const Convolution& problem, const Geometry& geometry, int threads)
      : problem_(problem),
        weight_(problem.out_by_in()),
        pairs_(takes_pairs()),
        layout_(weight_,
                !pairs_ && !problem.transposed && problem.out.pixels() * product(problem.pool) <= kFewPixels),
        seen_(pairs_ ? layout_.paired() : layout_),
        threads_(threads_for(layout_.operations(problem.out.pixels() * product(problem.pool) + 8), threads)),
        axes_{axis_taps(geometry, 0), axis_taps(geometry, 1), axis_taps(geometry, 2)},
        reach_(geometry, problem.x, problem.transposed),
        workers_(threads_) {}

  void run() {
    pack();
    order_taps();
    for_each_chunk(
        problem_.x, problem_.out, seen_.x, pairs_, threads_,
        [&](const Box& chunk) { return reach_(before_pooling(chunk, problem_.pool)); },
        [&](const Box& chunk, const View& x) { run(chunk, x); });
  }

 private:
  static constexpr int kRunTiles =
      48;  // tiles that pass over a piece together; their inputs stay in the cache
  static constexpr Index kPieceSteps = 2048, kMostDepth = 256, kL1Floats = 4096;
  static constexpr Index kFewPixels = 1024;  // up to here, packing the weights is much of the work
  static constexpr Index kSlabPixels = 4096, kSlabFloats = 1 << 17, kTaskChannels = 128;

  struct Worker {
    Scratch out, pooling[2], live, pieces;
  };

  // One task: a slab of the output, for some of the panels.
  struct Task {
    View x, out;  // `out` holds just the slab
    Box box;
    Range outers, blocks;
    Tile tiles[kRunTiles];
    int count, run;  // tiles so far, and how many go together
    Piece *pieces, *pieces_end;
  };

  bool takes_pairs() const {
    return problem_.x.dtype == Dtype::bf16 && weight_.dtype == Dtype::bf16 && weight_.size[kIn] % 2 == 0 &&
           has_pairs() && Layout(weight_).lanes == Lanes::outputs;
  }

  static const auto* tiles_for(Lanes lanes, int vectors) {
    if constexpr (kPairsBuilt) {
      if (lanes == Lanes::pairs) return TileTable<ForwardTile, Lanes::pairs>::find(vectors);
    }
    return find_tiles<ForwardTile>(lanes, vectors);
  }

  AxisTaps axis_taps(const Geometry& geometry, int axis) const {
    const Index outputs = problem_.out.space()[axis] * problem_.pool[axis];
    return {geometry, axis, problem_.x.space()[axis], outputs, problem_.transposed};
  }

  // Each panel is followed by its bias.
  float* panel(Index index) const { return panels_ + index * (layout_.panel_size() + layout_.width); }

  void order_taps() {
    auto phase = [&](int t) {
      return Triple{axes_[0].taps[t].phase, axes_[1].taps[t].phase, axes_[2].taps[t].phase};
    };
    by_phase_.resize(layout_.taps);
    std::iota(by_phase_.begin(), by_phase_.end(), 0);
    if (problem_.transposed)
      std::stable_sort(by_phase_.begin(), by_phase_.end(), [&](int a, int b) { return phase(a) < phase(b); });
    for (Index i = 0, first = 0; i < layout_.taps; ++i) {
      if (phase(by_phase_[i]) != phase(by_phase_[first])) first = i;
      most_taps_ = std::max(most_taps_, i - first + 1);
    }
  }

  void pack() {
    const Index size = layout_.panel_size(), count = layout_.panels();
    panels_ = packed_.get(count * (size + layout_.width));
    parallel_for(count, threads_for(count * size / 2.0, threads_), [&](Index index, int) {
      const View weights = layout_.part(weight_, index);
      const Index unused = weights.elements() < size ? 0 : size;
      std::fill(panel(index) + unused, panel(index + 1), 0.0f);
      copy(layout_.packed(panel(index), weights), weights);
      if (pairs_) join_pairs(panel(index), size / layout_.width, layout_.width);
      if (!problem_.bias) return;
      const View bias = layout_.part(problem_.bias, index);
      copy(layout_.packed(panel(index) + size, bias), bias);
    });
  }

  void run(const Box& chunk, const View& x) {
    shifts_.assign(layout_.taps, 0);
    for (Index t = 0; t < layout_.taps; ++t) {
      shifts_[t] = x.offset(0, axes_[0].taps[t].shift, axes_[1].taps[t].shift, axes_[2].taps[t].shift);
    }

    // Large slabs fill whole tiles with their border pixels; they shrink only to give every thread work.
    const Index window = product(problem_.pool), pixels = volume(chunk) * window;
    const Index wanted = threads_ == 1 ? 1 : 8 * threads_;
    Index channels = std::min<Index>(kTaskChannels, layout_.panels() * layout_.span);
    Index slab_pixels = std::min<Index>({kSlabPixels, kSlabFloats / channels, pixels});
    auto tasks = [&] {
      return ceil_div(pixels, slab_pixels) * ceil_div(layout_.panels() * layout_.span, channels);
    };
    while (tasks() < wanted && channels >= 4 * layout_.width) channels /= 2;
    while (tasks() < wanted && slab_pixels >= 192) slab_pixels = ceil_div(slab_pixels, 2);
    while (tasks() < threads_ && channels >= 2 * layout_.span) channels /= 2;

    const Index panels = std::max<Index>(1, channels / layout_.span);
    const Index block_parts = ceil_div(layout_.blocks, panels);
    const Index outer_parts = ceil_div(layout_.outer, std::max<Index>(1, panels / layout_.blocks));
    const Index parts = block_parts * outer_parts;
    const Slabs slabs(chunk, slab_pixels / window, parts % threads_ ? threads_ : 1);
    parallel_for(slabs.count() * parts, threads_, [&](Index index, int worker) {
      Task task;
      task.x = x;
      task.outers = share(layout_.outer, outer_parts, index % parts / block_parts);
      task.blocks = share(layout_.blocks, block_parts, index % block_parts);
      run_slab(task, slabs[index / parts], workers_[worker]);
    });
  }

  void run_slab(Task& task, const Box& box, Worker& worker) const {
    auto part = [&](const View& maps) { return crop(layout_.part(maps, task.outers, task.blocks), box); };
    const View target = part(problem_.out);
    task.box = before_pooling(box, problem_.pool);
    if (problem_.positions) {
      View full = target;
      for (int i = 1; i < 4; ++i) full.size[kBoxAxes[i]] = task.box[i].size();
      const Pitch pitch = vector_rows(full);
      const Index floats = full.pixels() * pitch.pixel;
      task.out =
          pixel_major(layout_.span == 1 ? worker.out.zeros(floats) : worker.out.get(floats), full, pitch);
      tile_slab(task, worker);
      max_pool(task.out, problem_.pool, target, part(problem_.positions), worker.pooling);
    } else {
      const bool scalar = layout_.span == 1 && target.dtype == Dtype::f32;  // such stores suit any layout
      task.out = scalar ? target : writable(target, worker.out);
      tile_slab(task, worker);
      flush(target, task.out);
    }
  }

  // Visits the boxes of pixels that have the same live taps.
  void tile_slab(Task& task, Worker& worker) const {
    // A run spans at most kRunTiles boxes, so their lists can take turns in a ring.
    const Index taps = layout_.taps;
    int* const lists = worker.live.get<int>(2 * taps + (kRunTiles + 1) * most_taps_);
    const TapList all{by_phase_.data(), static_cast<int>(taps)};
    Index turn = 0;
    cut_pieces(task, worker);
    AxisTaps::Stretch at[3];
    for (const auto& depth : axes_[0].stretches) {
      if ((at[0] = axes_[0].clip(depth, task.box[1])).q.size() <= 0) continue;
      const TapList in_plane = axes_[0].narrow(depth, all, lists);
      for (const auto& height : axes_[1].stretches) {
        if ((at[1] = axes_[1].clip(height, task.box[2])).q.size() <= 0) continue;
        const TapList in_row = axes_[1].narrow(height, in_plane, lists + taps);
        for (const auto& width : axes_[2].stretches) {
          if ((at[2] = axes_[2].clip(width, task.box[3])).q.size() <= 0) continue;
          int* const live = lists + 2 * taps + turn++ % (kRunTiles + 1) * most_taps_;
          tile_box(task, at, axes_[2].narrow(width, in_row, live));
        }
      }
    }
    run_tiles(task);
  }

  void tile_box(Task& task, const AxisTaps::Stretch (&at)[3], TapList live) const {
    const int full = rows_for(layout_.vectors);
    Index left = task.box[0].size() * at[0].q.size() * at[1].q.size() * at[2].q.size();
    auto place = [&](int i, Index q) { return q * axes_[i].out_step + at[i].phase - task.box[i + 1].begin; };
    const Index in_step = axes_[2].in_step * task.x.stride[kWidth],
                out_step = axes_[2].out_step * task.out.stride[kWidth];
    Tile* tile = nullptr;
    int row = 0, rows = 0;
    for (Index n = task.box[0].begin; n < task.box[0].end; ++n)
      for (Index d = at[0].q.begin; d < at[0].q.end; ++d)
        for (Index h = at[1].q.begin; h < at[1].q.end; ++h) {
          const Index first = at[2].q.begin;
          Index in = task.x.offset(n, d * axes_[0].in_step, h * axes_[1].in_step, first * axes_[2].in_step);
          Index out = task.out.offset(n - task.box[0].begin, place(0, d), place(1, h), place(2, first));
          for (Index w = at[2].q.size(); w; --w, ++row, in += in_step, out += out_step) {
            if (row == rows) {
              if (task.count == task.run) run_tiles(task);
              // The last tiles share what is left evenly: a short one would wait on the FMA's latency.
              rows = left > 3 * full ? full : ceil_div(left, left > 2 * full ? 3 : left > full ? 2 : 1);
              tile = &task.tiles[task.count++];
              tile->rows = rows;
              tile->live = live;
              left -= rows;
              row = 0;
            }
            tile->in[row] = in;
            tile->out[row] = out;
          }
        }
  }

  static void run_tiles(Task& task) {
    for (const Piece* piece = task.pieces; piece != task.pieces_end; ++piece)
      for (int i = 0; i < task.count; ++i) piece->kernels[task.tiles[i].rows - 1](task.tiles[i], *piece);
    task.count = 0;
  }

  void cut_pieces(Task& task, Worker& worker) const {
    const Layout& layout = seen_;
    const Index depth_parts = ceil_div(layout.depth, kMostDepth);
    const Index tap_parts =
        ceil_div(most_taps_, std::max<Index>(1, kPieceSteps / ceil_div(layout.depth, depth_parts)));
    const Index pieces = depth_parts * tap_parts;
    const Index panels = task.outers.size() * task.blocks.size();
    // Weights that stay in L1 anyway need no long runs, and short ones stream through the pixels.
    task.run = panels * layout.panel_size() <= kL1Floats ? kRunTiles / 4 : kRunTiles;
    task.count = 0;
    task.pieces_end = task.pieces = worker.pieces.get<Piece>(panels * pieces);
    Piece piece;
    piece.shifts = shifts_.data();
    piece.step = layout.step;
    piece.step_stride = layout.step_stride;
    piece.tap_stride = layout.tap_stride;
    for (Index o = task.outers.begin; o < task.outers.end; ++o)
      for (Index index = 0; index < pieces; ++index) {
        const Range steps = share(layout.depth, depth_parts, index / tap_parts);
        piece.taps = share(most_taps_, tap_parts, index % tap_parts);
        piece.length = steps.size() * layout.step;
        piece.relu = problem_.relu && index == pieces - 1;
        for (Index block = task.blocks.begin; block < task.blocks.end; ++block) {
          const float* weights = panel(o * layout.blocks + block);
          piece.x = task.x.floats() + layout.x_offset(o, block) + steps.begin * layout.step;
          piece.weights = weights + steps.begin * layout.step_stride;
          piece.bias = index ? nullptr : weights + layout_.panel_size();
          piece.out = task.out.floats() + (o - task.outers.begin) * task.out.stride[kGroup] +
                      (block - task.blocks.begin) * layout.span * task.out.stride[kChannel];
          piece.kernels = tiles_for(layout.lanes, layout.vectors_in(block));
          *task.pieces_end++ = piece;
        }
      }
  }

  const Convolution& problem_;
  const View weight_;
  const bool pairs_;
  const Layout layout_, seen_;  // as the weights are packed, and as the tiles read them
  const int threads_;
  const AxisTaps axes_[3];
  const Reach reach_;
  std::vector<Worker> workers_;
  std::vector<Index> shifts_;
  std::vector<int> by_phase_;
  Index most_taps_ = 0;  // in one phase
  Scratch packed_;
  float* panels_ = nullptr;
};
