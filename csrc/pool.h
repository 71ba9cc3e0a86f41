// Max-pooling of a slab that is still in the cache, and its gradient. Part of kernels.cpp.

// The offset of each cell of a window from its first, in row-major order.
struct WindowCells {
  Index count = 0, offset[256];

  WindowCells(const View& maps, const Triple& pool) {
    for (Index d = 0; d < pool[0]; ++d)
      for (Index h = 0; h < pool[1]; ++h)
        for (Index w = 0; w < pool[2]; ++w) offset[count++] = maps.offset(0, d, h, w);
  }
};

Box before_pooling(Box box, const Triple& pool) {
  for (int i = 0; i < 3; ++i) box[i + 1] = {box[i + 1].begin * pool[i], box[i + 1].end * pool[i]};
  return box;
}

template <class Format>
void round_to(float* values, Index count) {
  for (Index i = 0; i < count; i += 4) {
    Quad& four = *reinterpret_cast<Quad*>(values + i);
    four = Format::widen(Format::narrow(four));
  }
}

// `full` is scratch in vector rows. As in torch the first of equal values wins, and so does the last NaN.
void max_pool(const View& full, const Triple& pool, const View& out, const View& positions,
              Scratch (&scratch)[2]) {
  // Values that round to the same half tie in the unfused layers, so they must tie here.
  const Index count = full.size[kBatch] * full.stride[kBatch];
  if (out.dtype == Dtype::bf16) round_to<BFloat16>(full.floats(), count);
  if (out.dtype == Dtype::f16) round_to<Float16>(full.floats(), count);

  const View maxima = writable(out, scratch[0]), places = writable(positions, scratch[1]);
  const WindowCells cells(full, pool);
  const Index channels = out.size[kChannel];
  FSCONV_FOR_EACH_ROW(out)
    for (Index w = 0; w < out.size[kWidth]; ++w)
      for (Index g = 0; g < out.size[kGroup]; ++g) {
        const float* window =
            full.floats() + full.offset(n, d * pool[0], h * pool[1], w * pool[2]) + g * full.stride[kGroup];
        float* maximum = maxima.floats() + maxima.offset(n, d, h, w) + g * maxima.stride[kGroup];
        float* place = places.floats() + places.offset(n, d, h, w) + g * places.stride[kGroup];
        for (Index c = 0; c < channels; c += kLanes) {
          Vec best = load(window + c), where{}, here{};
          for (Index cell = 1; cell < cells.count; ++cell) {
            const Vec value = load(window + cells.offset[cell] + c);
            const auto wins = (value > best) | (value != value);
            here += 1.0f;
            best = wins ? value : best;
            where = wins ? here : where;
          }
          store(maximum + c, best);
          store(place + c, best <= 0 ? splat(kBlocked) : where);
        }
      }
  flush(out, maxima);
  flush(positions, places);
}

// A box of a pooled gradient, readable in vector rows.
class PooledSlab {
 public:
  void read(const PooledGradient& source, const Box& box) {
    grad_ = readable(crop(source.grad, box), scratch_[0]);
    out_ = source.out ? readable(crop(source.out, box), scratch_[1]) : View{};
    positions_ = source.positions ? readable(crop(source.positions, box), scratch_[2]) : View{};
  }

  struct Pixel {
    const float *grad, *out, *positions;

    // The gradient that ReLU lets through.
    FSCONV_INLINE Vec passed(Index c) const {
      const auto blocked = positions ? load(positions + c) == kBlocked : load(out + c) <= 0;
      return blocked ? Vec{} : load(grad + c);
    }
    FSCONV_INLINE Vec cell(Index c) const { return positions ? load(positions + c) : Vec{}; }
  };

  const View& maps() const { return grad_; }
  FSCONV_INLINE Pixel at(Index n, Index d, Index h, Index w) const {
    return {grad_.floats() + grad_.offset(n, d, h, w), out_ ? out_.floats() + out_.offset(n, d, h, w) : nullptr,
            positions_ ? positions_.floats() + positions_.offset(n, d, h, w) : nullptr};
  }

 private:
  View grad_, out_, positions_;
  Scratch scratch_[3];
};

void unpool(const PooledGradient& source, const View& full, int threads) {
  const Triple& pool = source.pool;
  const Index channels = full.size[kChannel];
  threads = threads_for(full.elements() / 2.0, threads);
  const Slabs slabs(source.grad, (1 << 14) / (round_up(channels, kLanes) * product(pool)));
  std::vector<PooledSlab> pooled(threads);
  std::vector<Scratch> scratch(threads);
  parallel_for(slabs.count(), threads, [&](Index task, int worker) {
    const Box box = slabs[task];
    PooledSlab& slab = pooled[worker];
    slab.read(source, box);

    // The last slab along an axis also takes the cells that no window covers.
    Box cover = before_pooling(box, pool);
    for (int i = 1; i < 4; ++i) {
      if (box[i].end == source.grad.size[kBoxAxes[i]]) cover[i].end = full.size[kBoxAxes[i]];
    }
    const View target = crop(full, cover), to = writable(target, scratch[worker]);
    const Triple covered = {box[1].size() * pool[0], box[2].size() * pool[1], box[3].size() * pool[2]};
    FSCONV_FOR_EACH_ROW(to)
      for (Index w = d < covered[0] && h < covered[1] ? covered[2] : 0; w < to.size[kWidth]; ++w) {
        std::fill_n(to.floats() + to.offset(n, d, h, w), channels, 0.0f);
      }

    const WindowCells cells(to, pool);
    FSCONV_FOR_EACH_ROW(slab.maps())
      for (Index w = 0; w < box[3].size(); ++w) {
        const PooledSlab::Pixel pixel = slab.at(n, d, h, w);
        float* window = to.floats() + to.offset(n, d * pool[0], h * pool[1], w * pool[2]);
        for (Index c = 0; c < channels; c += kLanes) {
          const Vec value = pixel.passed(c), where = pixel.cell(c);
          Vec here{};
          for (Index cell = 0; cell < cells.count; ++cell, here += 1.0f) {
            store(window + cells.offset[cell] + c, where == here ? value : Vec{});
          }
        }
      }
    flush(target, to);
  });
}
