// A fused block's backward pass over the non-zeros of its gradient alone. Part of kernels.cpp.
//
// A non-zero at (pixel, output channel) scales one cache line of input channels for each tap. For the weight
// gradient those lines come from the input, and for the input gradient from the weights. Either way the sums
// of several taps stay in registers while the non-zeros stream by. An image's input channels are taken a line
// at a time, as a padded plane, so that no tap needs a bounds check.

constexpr Index kLine = 16;
constexpr int kLineVectors = kLine / kLanes;
constexpr int kMaxGroupTaps = std::min(9, (FSCONV_REGISTERS - 2) / kLineVectors);

typedef std::int32_t IntVec __attribute__((vector_size(4 * kLanes), may_alias));

// A non-zero of one output channel.
struct Entry {
  std::int32_t at;  // in the plane
  float value;
};

// The non-zeros of one pixel, among up to 64 output channels.
struct PixelEntries {
  std::uint64_t channels;
  std::int32_t at, values;
};

template <int kTaps>
struct SparseTile {
  template <class Lines>
  static FSCONV_INLINE void add_scaled(Vec (&sums)[kTaps][kLineVectors], float value, const Lines& lines) {
    FSCONV_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      FSCONV_UNROLL
      for (int j = 0; j < kLineVectors; ++j) sums[t][j] += splat(value) * load(lines[t] + j * kLanes);
    }
  }
  template <class Lines>
  static FSCONV_INLINE void add_to(const Lines& lines, const Vec (&sums)[kTaps][kLineVectors]) {
    FSCONV_UNROLL
    for (int t = 0; t < kTaps; ++t) {
      FSCONV_UNROLL
      for (int j = 0; j < kLineVectors; ++j)
        store(lines[t] + j * kLanes, load(lines[t] + j * kLanes) + sums[t][j]);
    }
  }
  struct InPlane {
    float* const (&taps)[kTaps];
    Index at;
    FSCONV_INLINE float* operator[](int t) const { return taps[t] + at; }
  };
  struct InOrder {
    float* first;
    FSCONV_INLINE float* operator[](int t) const { return first + t * kLine; }
  };

  // Channel c has the entries from starts[c] to starts[c + 1], and its sums at out + c * pitch.
  static void weights(const Entry* entries, const Index* starts, Index channels, float* plane,
                      const Index* shifts, float* out, Index pitch) {
    float* taps[kTaps];
    FSCONV_UNROLL
    for (int t = 0; t < kTaps; ++t) taps[t] = plane + shifts[t];
    for (Index c = 0; c < channels; ++c, out += pitch) {
      if (starts[c] == starts[c + 1]) continue;
      Vec sums[kTaps][kLineVectors] = {};
      for (const Entry *entry = entries + starts[c], *end = entries + starts[c + 1]; entry != end; ++entry) {
        add_scaled(sums, entry->value, InPlane{taps, entry->at});
      }
      add_to(InOrder{out}, sums);
    }
  }

  static void inputs(const std::vector<PixelEntries>& pixels, const float* values, float* weights,
                     Index pitch, float* plane, const Index* shifts) {
    float* taps[kTaps];
    FSCONV_UNROLL
    for (int t = 0; t < kTaps; ++t) taps[t] = plane + shifts[t];
    for (const PixelEntries pixel : pixels) {
      Vec sums[kTaps][kLineVectors] = {};
      const float* own = values + pixel.values;
      std::uint64_t left = pixel.channels;
      do {
        const Index c = __builtin_ctzll(left);
        add_scaled(sums, own[c], InOrder{weights + c * pitch});
      } while (left &= left - 1);
      add_to(InPlane{taps, pixel.at}, sums);
    }
  }
};

struct SparseKernels {
  decltype(&SparseTile<1>::weights) weights;
  decltype(&SparseTile<1>::inputs) inputs;
};

template <int kTaps = kMaxGroupTaps>
SparseKernels sparse_kernels(Index taps) {
  if constexpr (kTaps > 1) {
    if (taps < kTaps) return sparse_kernels<kTaps - 1>(taps);
  }
  return {SparseTile<kTaps>::weights, SparseTile<kTaps>::inputs};
}

// An image's input, or its gradient, for one line of channels, with room for every tap of every output.
struct Plane {
  Triple before{}, size, stride;
  std::vector<Index> shifts;  // from an output pixel's place to each tap's

  Plane(const SparseBackward& problem, const Geometry& geometry)
      : size(problem.x.space()), stride(geometry.stride) {
    for (int i = 0; i < 3; ++i) {
      const Index last = (problem.source.grad.space()[i] * problem.source.pool[i] - 1) * stride[i];
      for (const Triple& offset : geometry.offsets) {
        before[i] = std::max(before[i], -offset[i]);
        size[i] = std::max(size[i], last + offset[i] + 1);
      }
      size[i] += before[i];
    }
    for (const Triple& offset : geometry.offsets) shifts.push_back(place(before) + place(offset));
  }

  double pixels() const { return static_cast<double>(size[0]) * size[1] * size[2]; }
  Index floats() const { return product(size) * kLine; }
  Index place(const Triple& pixel) const {
    return ((pixel[0] * size[1] + pixel[1]) * size[2] + pixel[2]) * kLine;
  }
  Index of_output(Index d, Index h, Index w) const {
    return place({d * stride[0], h * stride[1], w * stride[2]});
  }

  View interior(float* data, const View& like) const {
    return {
        data + place(before), Dtype::f32, like.size, {0, 0, 1, place({1, 0, 0}), place({0, 1, 0}), kLine}};
  }
};

// The non-zeros of one image's gradient, listed in the two orders that the kernels want.
class NonZeros {
 public:
  static constexpr Index kChunk = 64;  // output channels whose weights stay in L1 together

  std::vector<Index> starts;                        // of each band's channels in `entries`
  std::vector<std::vector<PixelEntries>> by_pixel;  // for each chunk
  Entry* entries;
  float* values;  // [pooled pixel][channel]

  // Also adds the image's bias gradient to `bias_sums`.
  void read(const SparseBackward& problem, const Plane& plane, Index image, double* bias_sums) {
    const PooledGradient& source = problem.source;
    const Triple& pool = source.pool;
    channels_ = source.grad.size[kChannel];
    pitch_ = round_up(channels_, kLanes);
    cells_.clear();
    for (Index d = 0; d < pool[0]; ++d)
      for (Index h = 0; h < pool[1]; ++h)
        for (Index w = 0; w < pool[2]; ++w) cells_.push_back(plane.of_output(d, h, w));

    values = scratch_[0].get(source.grad.area() * pitch_);
    entries = scratch_[1].get<Entry>(problem.weight_out ? source.grad.area() * channels_ + 1 : 0);
    starts.assign(1, 0);
    by_pixel.resize(ceil_div(channels_, kChunk));
    for (auto& chunk : by_pixel) chunk.clear();

    const Slabs bands(source.grad.slice(kBatch, {0, 1}), kBandPixels / product(pool));
    for (Index band = 0, first = 0; band < bands.count(); ++band) {
      Box box = bands[band];
      box[0] = {image, image + 1};
      locate(source, plane, box, values + first * pitch_);
      add_rows(values + first * pitch_, volume(box), pitch_, bias_sums);
      if (problem.weight_out) list_by_channel(first);
      if (problem.x_out) list_by_pixel(first);
      first += volume(box);
    }
  }

 private:
  static constexpr Index kBandPixels = 320;  // whose lines stay in L1 while every channel visits them

  // Writes the band's values, and in `at_` their places in the plane, or -1 for a zero.
  void locate(const PooledGradient& source, const Plane& plane, const Box& box, float* value) {
    slab_.read(source, box);
    windows_.clear();
    std::int32_t* at = at_ = scratch_[2].get<std::int32_t>(volume(box) * pitch_);
    FSCONV_FOR_EACH_ROW(slab_.maps())
      for (Index w = 0; w < box[3].size(); ++w, value += pitch_, at += pitch_) {
        const PooledSlab::Pixel pixel = slab_.at(n, d, h, w);
        const std::int32_t window =
            plane.of_output((box[1].begin + d) * source.pool[0], (box[2].begin + h) * source.pool[1],
                            (box[3].begin + w) * source.pool[2]);
        windows_.push_back(window);
        for (Index c = 0; c < pitch_; c += kLanes) {
          const Vec passed = pixel.passed(c), cell = pixel.cell(c);
          IntVec place = IntVec{} - 1;
          Vec here{};
          for (const std::int32_t offset : cells_) {
            place = cell == here ? IntVec{} + (window + offset) : place;
            here += 1.0f;
          }
          store(value + c, passed);
          *reinterpret_cast<IntVec*>(at + c) = place | (passed == 0);
        }
      }
  }

  void list_by_channel(Index first) {
    const Index pitch = pitch_, length = windows_.size() * pitch;
    Entry* next = entries + starts.back();
    for (Index c = 0; c < channels_; ++c) {
      const std::int32_t* at = at_ + c;
      const float* value = values + first * pitch + c;
      for (Index i = 0; i < length; i += pitch) {  // with no branch, which would fail half the time
        const std::int32_t place = at[i];
        *next = {place, value[i]};
        next += place >= 0;
      }
      starts.push_back(next - entries);
    }
  }

  static FSCONV_INLINE std::uint32_t matches(const std::int32_t* at, Index count, std::int32_t place) {
    IntVec bit, found{};
    FSCONV_UNROLL
    for (int lane = 0; lane < kLanes; ++lane) bit[lane] = 1 << lane;
    for (Index c = 0; c < count; c += kLanes, bit <<= kLanes)
      found |= (*reinterpret_cast<const IntVec*>(at + c) == place) & bit;
    Bits parts[kLanes / 4];
    std::memcpy(parts, &found, sizeof found);
    FSCONV_UNROLL
    for (int i = 1; i < kLanes / 4; ++i) parts[0] |= parts[i];
    return parts[0][0] | parts[0][1] | parts[0][2] | parts[0][3];
  }

  // Pixels with as many non-zeros come together, so that the end of the loop over them is predicted.
  void list_by_pixel(Index first) {
    for (size_t chunk = 0; chunk < by_pixel.size(); ++chunk) {
      const Index channel = chunk * kChunk, count = std::min(kChunk, pitch_ - channel);
      PixelEntries *const found = scratch_[3].get<PixelEntries>(windows_.size() * cells_.size()),
                          *next = found;
      Index ends[kChunk + 2] = {};
      for (size_t i = 0; i < windows_.size(); ++i)
        for (const std::int32_t offset : cells_) {
          const std::int32_t place = windows_[i] + offset, *at = at_ + i * pitch_ + channel;
          std::uint64_t mask = matches(at, std::min<Index>(count, 32), place);
          if (count > 32) mask |= std::uint64_t{matches(at + 32, count - 32, place)} << 32;
          *next = {mask, place, static_cast<std::int32_t>((first + i) * pitch_ + channel)};
          ends[__builtin_popcountll(mask) + 1] += mask != 0;
          next += mask != 0;
        }
      ends[0] = by_pixel[chunk].size();
      for (Index i = 1; i <= kChunk; ++i) ends[i] += ends[i - 1];
      by_pixel[chunk].resize(ends[0] + (next - found));
      for (const PixelEntries* pixel = found; pixel != next; ++pixel) {
        by_pixel[chunk][ends[__builtin_popcountll(pixel->channels)]++] = *pixel;
      }
    }
  }

  Index channels_, pitch_;
  std::vector<std::int32_t> cells_,
      windows_;  // places in the plane: within a window, and of the band's windows
  std::int32_t* at_;
  PooledSlab slab_;
  Scratch scratch_[4];
};

class Sparse {
 public:
  Sparse(const SparseBackward& problem, const Geometry& geometry, int threads)
      : problem_(problem),
        plane_(problem, geometry),
        taps_(problem.weight.size[kTap]),
        channels_(problem.weight.size[kChannel]),
        lines_(ceil_div(problem.weight.size[kIn], kLine)),
        line_size_(channels_ * taps_ * kLine),
        threads_(threads_for(static_cast<double>(problem.source.grad.pixels()) * lines_ * line_size_ / kLanes,
                             threads)),
        // Tasks that split the images each need a copy of the sums; those that split the lines each list the
        // non-zeros.
        copies_(std::clamp<Index>(kMostSums / (lines_ * line_size_), 1,
                                  std::min<Index>(problem.x.size[kBatch], threads_))),
        parts_(std::min(lines_, ceil_div(threads_, copies_))) {}

  // Whether this beats the dense kernels, judging by the first image.
  bool pays() const {
    const PooledGradient& source = problem_.source;
    if (plane_.pixels() > std::min(4.0 * problem_.x.area(), kMostPixels) ||
        source.grad.area() * channels_ > kMostPixels * kLine)
      return false;
    // Per output pixel and channel, in the time of a multiply-add over one line. The constants are fitted to
    // timings: the sparse kernels load a line for each, and list the non-zeros; the dense ones skip the
    // padding, and first write out the whole gradient.
    const double lines = lines_ * taps_;
    const double sparse = (1.2 * density() * lines + 4.0 * parts_) / product(source.pool) + 0.04 * lines;
    const double dense = 0.85 * problem_.weight.size[kIn] / kLine * taps_ + 2.5;
    return sparse * threads_ / std::min<Index>(threads_, copies_ * parts_) < dense;
  }

  // False on NaN or infinity, which the dense kernels spread through the gradient's zeros as well.
  bool run() {
    Scratch packed, sums;
    weights_ = packed.get(problem_.x_out ? lines_ * line_size_ : 0);
    sums_ = sums.get(problem_.weight_out ? copies_ * lines_ * line_size_ : 0);
    const Index pitch = round_up(channels_, kLanes);
    std::vector<double> bias_sums(copies_ * parts_ * pitch);
    if (problem_.x_out) parallel_for(lines_, threads_, [&](Index line, int) { pack(line); });
    parallel_for(copies_ * parts_, threads_, [&](Index task, int) {
      add_images(task / parts_, share(lines_, parts_, task % parts_), &bias_sums[task * pitch]);
    });
    add_copies(bias_sums.data(), channels_, copies_, parts_ * pitch);
    for (Index c = 0; c < channels_; ++c) finite_ = finite_ && std::isfinite(bias_sums[c]);
    if (!finite_ || !problem_.weight_out) return finite_;

    parallel_for(lines_, threads_, [&](Index line, int) {
      add_copies(sums_ + line * line_size_, line_size_, copies_, lines_ * line_size_);
      const View weights = problem_.weight_out.slice(kIn, channels_of(line));
      copy(weights, lined(sums_ + line * line_size_, weights));
    });
    std::vector<float> rounded(bias_sums.begin(), bias_sums.begin() + channels_);
    copy(problem_.bias_out, pixel_major(rounded.data(), problem_.bias_out, {0, 1, 0}));
    return true;
  }

 private:
  static constexpr Index kMostSums = 1 << 25;
  static constexpr double kMostPixels = 1
                                        << 22;  // keeps places within 32 bits, and each thread's plane small

  double density() const {
    Scratch scratch;
    const bool pooled = static_cast<bool>(problem_.source.positions);
    const View& out = pooled ? problem_.source.positions : problem_.source.out;
    const Slabs slabs(out.slice(kBatch, {0, 1}), 64);
    const View sample = readable(crop(out, slabs[slabs.count() / 2]), scratch);
    Index passing = 0;
    FSCONV_FOR_EACH_ROW(sample)
      for (Index w = 0; w < sample.size[kWidth]; ++w) {
        const float* pixel = sample.floats() + sample.offset(n, d, h, w);
        for (Index c = 0; c < channels_; ++c) passing += pooled ? pixel[c] != kBlocked : pixel[c] > 0;
      }
    return static_cast<double>(passing) / sample.elements();
  }

  Range channels_of(Index line) const {
    return {line * kLine, std::min(problem_.weight.size[kIn], (line + 1) * kLine)};
  }

  // [output channel][tap][line]
  View lined(float* data, const View& like) const {
    return {data, Dtype::f32, like.size, {0, 0, taps_ * kLine, 1, 0, kLine}};
  }

  void pack(Index line) {
    float* data = weights_ + line * line_size_;
    const View weights = problem_.weight.slice(kIn, channels_of(line));
    if (weights.size[kIn] < kLine) std::fill_n(data, line_size_, 0.0f);
    copy(lined(data, weights), weights);
    if (!all_finite(data, line_size_)) finite_ = false;
  }

  void add_images(Index copy_index, Range lines, double* bias_sums) {
    const Range images = share(problem_.x.size[kBatch], copies_, copy_index);
    const Index groups = ceil_div(taps_, kMaxGroupTaps), pitch = taps_ * kLine;
    NonZeros found;
    Scratch scratch[2];
    float* const input = scratch[0].zeros(problem_.weight_out ? plane_.floats() : 0);
    for (Index image = images.begin; image < images.end && finite_; ++image) {
      found.read(problem_, plane_, image, bias_sums);
      for (Index line = lines.begin; line < lines.end; ++line) {
        auto part = [&](const View& maps) {
          return maps.slice(kBatch, {image, image + 1}).slice(kChannel, channels_of(line));
        };
        if (problem_.weight_out) {
          float* sums = sums_ + (copy_index * lines_ + line) * line_size_;
          if (image == images.begin) std::fill_n(sums, line_size_, 0.0f);
          copy(plane_.interior(input, part(problem_.x)), part(problem_.x));
          if (!all_finite(input, plane_.floats())) finite_ = false;
          for (size_t band = 0; band + 1 < found.starts.size(); band += channels_)
            for (Index group = 0; group < groups; ++group) {
              const Range taps = share(taps_, groups, group);
              sparse_kernels(taps.size())
                  .weights(found.entries, &found.starts[band], channels_, input, &plane_.shifts[taps.begin],
                           sums + taps.begin * kLine, pitch);
            }
        }
        if (problem_.x_out) {
          float* const gradient = scratch[1].zeros(plane_.floats());
          for (size_t chunk = 0; chunk < found.by_pixel.size(); ++chunk)
            for (Index group = 0; group < groups; ++group) {
              const Range taps = share(taps_, groups, group);
              float* weights =
                  weights_ + line * line_size_ + chunk * NonZeros::kChunk * pitch + taps.begin * kLine;
              sparse_kernels(taps.size())
                  .inputs(found.by_pixel[chunk], found.values, weights, pitch, gradient,
                          &plane_.shifts[taps.begin]);
            }
          copy(part(problem_.x_out), plane_.interior(gradient, part(problem_.x_out)));
        }
      }
    }
  }

  const SparseBackward& problem_;
  const Plane plane_;
  const Index taps_, channels_, lines_, line_size_;
  const int threads_;
  const Index copies_, parts_;
  float *weights_, *sums_;
  std::atomic<bool> finite_{true};
};

bool sparse_backward(const SparseBackward& problem, const Geometry& geometry, int threads) {
  Sparse sparse(problem, geometry, threads);
  return sparse.pays() && sparse.run();
}
