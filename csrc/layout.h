// What the lanes of a vector stand for, and how weights and inputs are laid out for it. Part of kernels.cpp.

constexpr int kMaxRows = 8;  // each row of a tile takes an address register
constexpr int kMaxVectors = 4;

constexpr int rows_for(int vectors) { return std::min(kMaxRows, kAccumulators / vectors); }

enum class Lanes {
  outputs,  // one input value times a vector of output channels: the matrix product
  groups,   // depthwise layers and small groups
  inputs,   // few output channels: dot products, summed across the lanes at the end
  pixels,   // see planes.h
  pairs,    // as `outputs`, but each value is two input channels in bfloat16; see pairs.h
};

// Weights are packed into panels of [tap][step][width]. A panel gives `span` outputs, from `depth` steps
// along a pixel's input channels. Panels are indexed by (outer, block): a group and a run of its output
// channels, or with lanes of groups the other way round.
struct Layout {
  Lanes lanes;
  Index taps, outer, inner, blocks;
  int vectors;
  Index width, span, depth, step;
  Index tap_stride, step_stride;  // within a panel
  Pitch x;
  double cost;  // vector operations a pixel, by estimate

  // With `as_stored`, a panel is [step][tap][width]: quicker to pack, and slower to read many times.
  explicit Layout(const View& weight, bool as_stored = false) : taps(weight.size[kTap]) {
    const Index groups = weight.size[kGroup], out = weight.size[kChannel], in = weight.size[kIn];
    // Vector operations per pixel and tap. The last two kinds load a vector for each. Channels that have to
    // be moved one by one, or summed across lanes, add a cost that the taps share.
    const double moved = 2.0 * groups / taps;
    const double by_outputs =
        groups * in * ceil_div(out, kLanes) * (out > kLanes ? 1.0 : 1.2) + (out < 4) * out * moved;
    const double by_groups =
        ceil_div(groups, kLanes) * in * out * 1.5 + ((in > 1) * in + (out > 1) * out) * moved;
    const double by_inputs = groups * out * ceil_div(in, kLanes) * 1.5 + (3 * out + (in < 4) * in) * moved;
    lanes = by_outputs <= std::min(by_groups, by_inputs) ? Lanes::outputs
            : by_groups <= by_inputs                     ? Lanes::groups
                                                         : Lanes::inputs;
    cost = taps * std::min({by_outputs, by_groups, by_inputs});
    outer = lanes == Lanes::groups ? out : groups;
    inner = lanes == Lanes::groups ? groups : out;
    // Tall tiles reuse a weight most, but with few input channels the weight gradient has no rows to fill
    // them.
    const bool tall = lanes == Lanes::outputs && in >= 4;
    vectors = lanes == Lanes::inputs
                  ? 1
                  : std::min<Index>(tall ? kAccumulators / 6 : kMaxVectors, ceil_div(inner, kLanes));
    width = vectors * kLanes;
    span = lanes == Lanes::inputs ? 1 : width;
    blocks = ceil_div(inner, span);
    depth = lanes == Lanes::inputs ? ceil_div(in, kLanes) : in;
    step = lanes == Lanes::outputs ? 1 : lanes == Lanes::inputs ? kLanes : round_up(groups, kLanes);
    as_stored &= lanes != Lanes::inputs;
    tap_stride = as_stored ? width : depth * width;
    step_stride = as_stored ? taps * width : width;
    x = lanes == Lanes::groups ? Pitch{1, step, depth * step} : Pitch{depth * step, 1, groups * depth * step};
  }

  // What the tiles see once `join_pairs` has halved each panel's steps.
  Layout paired() const {
    Layout half = *this;
    half.lanes = Lanes::pairs;
    half.depth /= 2, half.tap_stride /= 2, half.x.group /= 2, half.x.pixel /= 2;
    return half;
  }

  Index panels() const { return outer * blocks; }
  Index panel_size() const { return taps * depth * width; }
  Range outputs(Range some) const { return {some.begin * span, std::min(inner, some.end * span)}; }
  int vectors_in(Index block) const { return ceil_div(outputs({block, block + 1}).size(), kLanes); }
  Index x_offset(Index o, Index block) const { return lanes == Lanes::groups ? block * width : o * x.group; }
  double operations(Index pixels) const {
    return static_cast<double>(pixels) * panels() * panel_size() / kLanes;
  }

  // The part of weights, a bias or output maps that these panels cover, with `outer` as its group axis.
  View part(const View& whole, Range outers, Range some) const {
    const View turned = lanes == Lanes::groups ? whole.swapped(kGroup, kChannel) : whole;
    return turned.slice(kGroup, outers).slice(kChannel, outputs(some));
  }
  View part(const View& whole, Index panel) const {
    const Index o = panel / blocks, block = panel % blocks;
    return part(whole, {o, o + 1}, {block, block + 1});
  }

  // A panel at `data`, with the sizes of its `part` of the weights.
  View packed(float* data, const View& like) const {
    return {data, Dtype::f32, like.size, {0, 0, 1, lanes == Lanes::inputs ? 1 : step_stride, 0, tap_stride}};
  }
};

// Calls work(chunk, x) for boxes that cover `out`, with x laid out as the tiles read it. An input that is not
// is converted a chunk at a time, which then stays in the shared cache; reach(chunk) is the part that it
// reads. With `pairs`, x stays bfloat16, and `pitch` counts two channels as one float.
template <class Reads, class Work>
void for_each_chunk(const View& x, const View& out, Pitch pitch, bool pairs, int threads, Reads reach,
                    Work work) {
  constexpr double kFloatsPerThread = 1 << 19;
  constexpr Index kFloatsPerTask = 1 << 15;
  if (fits(x, pitch)) return work(whole(out), x);

  // Chunks grow until their overlaps no longer matter, as with a tall shape.
  Index target = 1 + kFloatsPerThread * threads / pitch.pixel * out.area() / x.area();
  Index largest, total;
  for (;; target *= 2) {
    const Slabs chunks(out, target);
    largest = total = 0;
    for (Index i = 0; i < chunks.count(); ++i) {
      largest = std::max(largest, volume(reach(chunks[i])));
      total += volume(reach(chunks[i]));
    }
    if (total <= x.pixels() * 5 / 4) break;
  }

  Scratch scratch;
  const bool padded = pitch.pixel * (1 + pairs) != x.size[kGroup] * x.size[kChannel];
  float* data = padded ? scratch.zeros(largest * pitch.pixel) : scratch.get(largest * pitch.pixel);
  const Slabs chunks(out, target);
  for (Index chunk = 0; chunk < chunks.count(); ++chunk) {
    const Box box = reach(chunks[chunk]);
    const View source = crop(x, box);
    View staged = pixel_major(data, source, pitch);
    if (volume(box)) {
      const Slabs slabs(source, std::max<Index>(256, kFloatsPerTask / pitch.pixel), threads);
      View target = staged;
      if (pairs) {
        target = pixel_major(data, source, {2 * pitch.group, 1, 2 * pitch.pixel});
        target.dtype = Dtype::bf16;
      }
      parallel_for(slabs.count(), threads,
                   [&](Index i, int) { copy(crop(target, slabs[i]), crop(source, slabs[i])); });
    }
    // Seen from here, the copy lies where that part of x would.
    staged.data = data - staged.offset(box[0].begin, box[1].begin, box[2].begin, box[3].begin);
    staged.size = x.size;
    work(chunks[chunk], staged);
  }
}

// Kernel<rows, vectors, kKind>::run for every size that fits the registers, by vectors and then rows.
template <template <int, int, Lanes> class Kernel, Lanes kKind>
class TileTable {
  template <int index>
  static constexpr decltype(&Kernel<1, 1, kKind>::run) entry() {
    constexpr int rows = index % kMaxRows + 1, vectors = index / kMaxRows + 1;
    if constexpr (rows <= rows_for(vectors) && (kKind != Lanes::inputs || vectors == 1)) {
      return &Kernel<rows, vectors, kKind>::run;
    } else {
      return nullptr;
    }
  }
  template <size_t... index>
  static constexpr auto build(std::index_sequence<index...>) {
    return std::array{entry<index>()...};
  }

 public:
  // The result is indexed by rows - 1.
  static const auto* find(int vectors) {
    static constexpr auto table = build(std::make_index_sequence<kMaxVectors * kMaxRows>());
    return &table[(vectors - 1) * kMaxRows];
  }
};

// The same for a kind of lanes that is known only at run time.
template <template <int, int, Lanes> class Kernel>
const auto* find_tiles(Lanes lanes, int vectors) {
  return lanes == Lanes::outputs  ? TileTable<Kernel, Lanes::outputs>::find(vectors)
         : lanes == Lanes::groups ? TileTable<Kernel, Lanes::groups>::find(vectors)
                                  : TileTable<Kernel, Lanes::inputs>::find(vectors);
}

// Rows that lie evenly apart.
struct Strided {
  const float* first;
  Index step;
  FSCONV_INLINE const float* operator[](int i) const { return first + i * step; }
};

template <Lanes kKind>
FSCONV_INLINE Vec add_product(Vec sum, const float* a, const float* b) {
  if constexpr (kKind == Lanes::pairs) return add_pairs(sum, a, b);
  return sum + (kKind == Lanes::outputs ? splat(*a) : load(a)) * load(b);
}

// sums[i][j] += (row i of the input) * (vector j at `b`). The operand with fewer vectors waits in registers.
template <int kRows, int kVectors, Lanes kKind, class Row>
FSCONV_INLINE void multiply_add(Vec (&sums)[kRows][kVectors], const Row& row, const float* b) {
  constexpr bool kScalar = kKind == Lanes::outputs || kKind == Lanes::pairs;
  if constexpr (kScalar && kRows > kVectors) {
    FSCONV_UNROLL
    for (int i = 0; i < kRows; ++i) {
      FSCONV_UNROLL
      for (int j = 0; j < kVectors; ++j) sums[i][j] = add_product<kKind>(sums[i][j], row[i], b + j * kLanes);
    }
  } else {
    FSCONV_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      FSCONV_UNROLL
      for (int i = 0; i < kRows; ++i)
        sums[i][j] = add_product<kKind>(sums[i][j], row[i] + (kScalar ? 0 : j * kLanes), b + j * kLanes);
    }
  }
}
