// Vectors, through the GCC and Clang vector extensions. Part of kernels.cpp.

#define FSCONV_INLINE __attribute__((always_inline)) inline
// Loops over registers must unroll, or their arrays go to memory.
#define FSCONV_UNROLL _Pragma("GCC unroll 32")

#define FSCONV_FOR_EACH_ROW(view)                   \
  for (Index n = 0; n < (view).size[kBatch]; ++n)   \
    for (Index d = 0; d < (view).size[kDepth]; ++d) \
      for (Index h = 0; h < (view).size[kHeight]; ++h)

constexpr Index kLanes = FSCONV_LANES;
// The other quarter of the registers holds operands.
constexpr int kAccumulators = FSCONV_REGISTERS * 3 / 4;

typedef float Vec __attribute__((vector_size(4 * kLanes)));
typedef float LooseVec __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

FSCONV_INLINE Vec load(const float* from) { return *reinterpret_cast<const LooseVec*>(from); }
FSCONV_INLINE void store(float* to, Vec value) { *reinterpret_cast<LooseVec*>(to) = value; }
FSCONV_INLINE Vec splat(float value) { return value - Vec{}; }

// Like torch's, it keeps NaN.
template <class T>
FSCONV_INLINE T relu(T value) {
  return T{} > value ? T{} : value;
}

FSCONV_INLINE float sum_lanes(Vec value) {
  typedef float Four __attribute__((vector_size(16)));
  Four parts[kLanes / 4];
  std::memcpy(parts, &value, sizeof value);
  FSCONV_UNROLL
  for (int i = 1; i < kLanes / 4; ++i) parts[0] += parts[i];
  return (parts[0][0] + parts[0][2]) + (parts[0][1] + parts[0][3]);
}

// Zero times an infinity or a NaN is NaN.
bool all_finite(const float* values, Index count) {
  Vec even{}, odd{};
  float rest = 0;
  Index i = 0;
  for (; i + 2 * kLanes <= count; i += 2 * kLanes)
    even += load(values + i) * 0.0f, odd += load(values + i + kLanes) * 0.0f;
  for (; i < count; ++i) rest += values[i] * 0.0f;
  return sum_lanes(even + odd) + rest == 0;
}

// The yardstick of the benchmarks: multiply-adds that touch no memory.
double burn(Index rounds, int threads) {
  std::vector<float> sinks(threads, 0.5f);
  parallel_for(threads, threads, [&](Index task, int) {
    const Vec factor = splat(sinks[task]);
    Vec sums[kAccumulators];
    FSCONV_UNROLL
    for (int i = 0; i < kAccumulators; ++i) sums[i] = splat(i);
    for (Index round = 0; round < rounds; ++round) {
      FSCONV_UNROLL
      for (int i = 0; i < kAccumulators; ++i) sums[i] = sums[i] * factor + factor;
    }
    FSCONV_UNROLL
    for (int i = 1; i < kAccumulators; ++i) sums[0] += sums[i];
    sinks[task] = sum_lanes(sums[0]);
  });
  return 2.0 * kLanes * kAccumulators * rounds * threads;
}
