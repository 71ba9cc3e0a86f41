// The one strided copy, which changes layout and dtype for every kernel. Part of kernels.cpp.

typedef float Quad __attribute__((vector_size(16)));
typedef std::uint32_t Bits __attribute__((vector_size(16)));
typedef std::int32_t Whole __attribute__((vector_size(16)));
typedef std::uint16_t Halves __attribute__((vector_size(8)));
typedef std::uint8_t Bytes __attribute__((vector_size(4)));

// Each dtype converts four values at a time to and from float, rounding to nearest even as torch does.
struct Float32 {
  using Item = float;
  using Items = Quad;
  static FSCONV_INLINE Quad widen(Quad items) { return items; }
  static FSCONV_INLINE Quad narrow(Quad values) { return values; }
};

struct BFloat16 {
  using Item = std::uint16_t;
  using Items = Halves;
  static FSCONV_INLINE Quad widen(Halves items) { return (Quad)(__builtin_convertvector(items, Bits) << 16); }
  static FSCONV_INLINE Halves narrow(Quad values) {
    const Bits bits = (Bits)values, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    return __builtin_convertvector(values == values ? rounded : Bits{} + 0x7fc0, Halves);
  }
};

struct Float16 {
  using Item = std::uint16_t;
  using Items = Halves;
  static constexpr std::uint32_t kRebias = (127 - 15) << 23;

  static FSCONV_INLINE Quad widen(Halves items) {
    const Bits bits = __builtin_convertvector(items, Bits), magnitude = bits & 0x7fff;
    const Bits normal = (magnitude << 13) + kRebias;
    const Bits tiny = (Bits)(__builtin_convertvector((Whole)magnitude, Quad) * 0x1p-24f);
    return (Quad)((magnitude < 0x400    ? tiny
                   : magnitude < 0x7c00 ? normal
                                        : normal + kRebias) |
                  bits >> 15 << 31);
  }
  static FSCONV_INLINE Halves narrow(Quad values) {
    const Bits bits = (Bits)values, magnitude = bits & 0x7fffffff;
    const Quad absolute = (Quad)magnitude;
    const Bits normal = (magnitude - kRebias + 0xfff + (magnitude >> 13 & 1)) >> 13;
    const Bits tiny = (Bits)(absolute + 0.5f) & 0x7ff;  // next to 0.5, a float's last bit is worth 2^-24
    const Bits special = values == values ? Bits{} + 0x7c00 : Bits{} + 0x7e00;
    const Bits half = absolute < 0x1p-14f ? tiny : absolute < 0x1p16f ? normal : special;
    return __builtin_convertvector(half | bits >> 31 << 15, Halves);
  }
};

struct UInt8 {
  using Item = std::uint8_t;
  using Items = Bytes;
  static FSCONV_INLINE Quad widen(Bytes items) {
    return __builtin_convertvector(Whole{items[0], items[1], items[2], items[3]}, Quad);
  }
  static FSCONV_INLINE Bytes narrow(Quad values) {
    return __builtin_convertvector(__builtin_convertvector(values, Whole), Bytes);
  }
};

template <int a, int b, int c, int d>
FSCONV_INLINE Quad shuffle(Quad x, Quad y) {
#ifdef __clang__
  return __builtin_shufflevector(x, y, a, b, c, d);
#else
  return __builtin_shuffle(x, y, Whole{a, b, c, d});
#endif
}

struct Walk {
  Index size, to, from;  // an axis and its two strides
};

template <class To, class From>
struct Copier {
  using Out = typename To::Item;
  using In = typename From::Item;

  static FSCONV_INLINE Quad read(const In* from) {
    typename From::Items items;
    std::memcpy(&items, from, sizeof items);
    return From::widen(items);
  }
  static FSCONV_INLINE void write(Out* to, Quad values) {
    const typename To::Items items = To::narrow(values);
    std::memcpy(to, &items, sizeof items);
  }

  // Reads four rows of four, and writes them as columns.
  static FSCONV_INLINE void turn(Out* to, Index to_row, const In* from, Index from_row) {
    const Quad r0 = read(from), r1 = read(from + from_row);
    const Quad r2 = read(from + 2 * from_row), r3 = read(from + 3 * from_row);
    const Quad low01 = shuffle<0, 4, 1, 5>(r0, r1), high01 = shuffle<2, 6, 3, 7>(r0, r1);
    const Quad low23 = shuffle<0, 4, 1, 5>(r2, r3), high23 = shuffle<2, 6, 3, 7>(r2, r3);
    write(to, shuffle<0, 1, 4, 5>(low01, low23));
    write(to + to_row, shuffle<2, 3, 6, 7>(low01, low23));
    write(to + 2 * to_row, shuffle<0, 1, 4, 5>(high01, high23));
    write(to + 3 * to_row, shuffle<2, 3, 6, 7>(high01, high23));
  }

  // `along` is contiguous in the tensor whose rows lie further apart, `across` in the other. It follows 16
  // far rows at a time, and finishes a cache line in four of them before it starts the next four, since far
  // rows often share a cache set. A ragged end overlaps the block before it.
  template <bool kFromRowsFar, int kLength>
  static void transpose(Out* to, const In* from, const Walk along, const Walk across) {
    for (Index band = 0; band < across.size; band += 16) {
      const Index band_end = std::min(band + 16, across.size);
      for (Index j0 = 0; j0 < along.size; j0 += kLength) {
        const Index j = std::min(j0, along.size - kLength);
        for (Index i0 = band; i0 < band_end; i0 += 4) {
          const Index i = std::min(i0, across.size - 4);
          Out* out = to + (kFromRowsFar ? i + j * along.to : i * across.to + j);
          const In* in = from + (kFromRowsFar ? i * across.from + j : i + j * along.from);
          FSCONV_UNROLL
          for (int row = 0; row < 4; ++row) {
            if (kFromRowsFar)
              __builtin_prefetch(in + row * across.from + 64);
            else
              __builtin_prefetch(out + row * across.to + 64, 1);
          }
          FSCONV_UNROLL
          for (int k = 0; k < kLength; k += 4) {
            if (kFromRowsFar)
              turn(out + k * along.to, along.to, in + k, across.from);
            else
              turn(out + k, across.to, in + k * along.from, along.from);
          }
        }
      }
    }
  }

  // `a` has the smallest stride in `to`.
  static void plane(Out* to, const In* from, Walk a, Walk b) {
    if (a.to == 1 && a.from == 1 && a.size >= 4) {
      for (Index j = 0; j < b.size; ++j, to += b.to, from += b.from) {
        Index i = 0;
        if constexpr (std::is_same_v<In, float> && std::is_same_v<Out, float>) {
          for (; i + kLanes <= a.size; i += kLanes) store(to + i, load(from + i));
        }
        for (; i + 4 <= a.size; i += 4) write(to + i, read(from + i));
        if (i < a.size) write(to + a.size - 4, read(from + a.size - 4));
      }
    } else if (a.to == 1 && b.from == 1 && a.size >= 4 && b.size >= 4) {
      if (a.from >= b.to)
        (b.size >= 16 ? transpose<true, 16> : transpose<true, 4>)(to, from, b, a);
      else
        (a.size >= 16 ? transpose<false, 16> : transpose<false, 4>)(to, from, a, b);
    } else {
      if (a.size < 8 && b.size > a.size) std::swap(a, b);
      for (Index j = 0; j < b.size; ++j, to += b.to, from += b.from)
        for (Index i = 0; i < a.size; ++i) {
          to[i * a.to] = To::narrow(From::widen(typename From::Items{from[i * a.from]}))[0];
        }
    }
  }

  static void run(void* to, const void* from, const Walk* walks, int count) {
    if (count == 2) return plane(static_cast<Out*>(to), static_cast<const In*>(from), walks[0], walks[1]);
    const Walk outer = walks[count - 1];
    for (Index i = 0; i < outer.size; ++i) {
      run(static_cast<Out*>(to) + i * outer.to, static_cast<const In*>(from) + i * outer.from, walks,
          count - 1);
    }
  }
};

template <class Other>
void copy_as(const View& to, const View& from, const Walk* walks, int count) {
  if (to.dtype == Dtype::f32)
    Copier<Float32, Other>::run(to.data, from.data, walks, count);
  else
    Copier<Other, Float32>::run(to.data, from.data, walks, count);
}

// The views have the sizes of `to`, and at least one of them is float32, or both are bfloat16.
void copy(const View& to, const View& from) {
  Walk sorted[kAxes], walks[kAxes];
  int axes = 0, count = 0;
  for (int axis = 0; axis < kAxes; ++axis) {
    if (to.size[axis] == 0) return;
    if (to.size[axis] == 1) continue;
    int at = axes++;
    for (; at && sorted[at - 1].to > to.stride[axis]; --at) sorted[at] = sorted[at - 1];
    sorted[at] = {to.size[axis], to.stride[axis], from.stride[axis]};
  }
  for (int i = 0; i < axes; ++i) {
    Walk* last = count ? &walks[count - 1] : nullptr;
    if (last && sorted[i].to == last->to * last->size && sorted[i].from == last->from * last->size) {
      last->size *= sorted[i].size;
    } else {
      walks[count++] = sorted[i];
    }
  }
  while (count < 2) walks[count++] = {1, 0, 0};
  for (int i = 2; i < count; ++i) {
    if (walks[i].from == 1) std::rotate(walks + 1, walks + i, walks + i + 1);
  }
  if (to.dtype == Dtype::bf16 && from.dtype == Dtype::bf16)
    return Copier<BFloat16, BFloat16>::run(to.data, from.data, walks, count);
  switch (to.dtype == Dtype::f32 ? from.dtype : to.dtype) {
    case Dtype::f32:
      return copy_as<Float32>(to, from, walks, count);
    case Dtype::bf16:
      return copy_as<BFloat16>(to, from, walks, count);
    case Dtype::f16:
      return copy_as<Float16>(to, from, walks, count);
    case Dtype::u8:
      return copy_as<UInt8>(to, from, walks, count);
  }
}

// How a pixel's channels lie in memory.
struct Pitch {
  Index group, channel, pixel;
};

// Rows of channels, padded to whole vectors.
Pitch vector_rows(const View& maps) {
  const Index row = round_up(maps.size[kChannel], kLanes);
  return {row, 1, row * maps.size[kGroup]};
}

// Floats at `data`, with the sizes of `like` and one pixel after another.
View pixel_major(float* data, const View& like, Pitch pitch) {
  const Index row = pitch.pixel * like.size[kWidth], plane = row * like.size[kHeight];
  return {data,
          Dtype::f32,
          like.size,
          {plane * like.size[kDepth], pitch.group, pitch.channel, plane, row, pitch.pixel}};
}

// Whether kernels that expect `pitch` can work on `maps` where it lies.
bool fits(const View& maps, Pitch pitch) {
  return maps.dtype == Dtype::f32 && pitch.pixel == maps.size[kGroup] * maps.size[kChannel] &&
         (maps.size[kGroup] == 1 || maps.stride[kGroup] == pitch.group) &&
         (maps.size[kChannel] == 1 || maps.stride[kChannel] == pitch.channel);
}

// `maps` in vector rows: itself if it fits, and otherwise a copy in `scratch`.
View readable(const View& maps, Scratch& scratch) {
  const Pitch pitch = vector_rows(maps);
  if (fits(maps, pitch)) return maps;
  const Index count = maps.pixels() * pitch.pixel;
  const View staged =
      pixel_major(maps.size[kChannel] % kLanes ? scratch.zeros(count) : scratch.get(count), maps, pitch);
  copy(staged, maps);
  return staged;
}

// Where to compute `maps` in vector rows; `flush` then delivers it.
View writable(const View& maps, Scratch& scratch) {
  const Pitch pitch = vector_rows(maps);
  return fits(maps, pitch) ? maps : pixel_major(scratch.get(maps.pixels() * pitch.pixel), maps, pitch);
}

void flush(const View& maps, const View& computed) {
  if (maps.data != computed.data) copy(maps, computed);
}
