// The CPU's own bfloat16 dot product, which takes two input channels in each lane. Part of kernels.cpp.
//
// It is written in assembly so that it needs no further copy of the kernels, compiled for that feature.

#if defined(FSCONV_EMULATE_PAIRS)
// Plain arithmetic stands in, so that any machine tests the rest.
#elif defined(__x86_64__) && FSCONV_LANES == 16
#define FSCONV_DOT(sums, a, b) asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#elif defined(__aarch64__) && defined(__linux__)
#define FSCONV_DOT(sums, a, b) \
  asm(".arch_extension bf16\nbfdot %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(a), "w"(b))
#endif

#if defined(FSCONV_DOT)
constexpr bool kPairsBuilt = true;
bool has_pairs() { return has_fast_pairs(); }
#elif defined(FSCONV_EMULATE_PAIRS)
constexpr bool kPairsBuilt = true;
bool has_pairs() { return true; }
#else
constexpr bool kPairsBuilt = false;
bool has_pairs() { return false; }
#endif

typedef std::uint32_t Pair __attribute__((may_alias));
typedef std::uint32_t Pairs __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

// sums + (the pair at `one`) . (each pair at `many`)
FSCONV_INLINE Vec add_pairs(Vec sums, const float* one, const float* many) {
  const Pairs a = *reinterpret_cast<const Pair*>(one) + Pairs{}, b = *reinterpret_cast<const Pairs*>(many);
#ifdef FSCONV_DOT
  FSCONV_DOT(sums, a, b);
#else
  sums += (Vec)(a << 16) * (Vec)(b << 16) + (Vec)(a & 0xffff0000) * (Vec)(b & 0xffff0000);
#endif
  return sums;
}

// Rows 2i and 2i + 1 of floats that were bfloat16 become row i of pairs. Rows are whole vectors wide.
void join_pairs(float* rows, Index count, Index width) {
  for (Index row = 0; row < count; row += 2)
    for (Index i = 0; i < width; i += kLanes) {
      const float* low = rows + row * width + i;
      store(rows + row / 2 * width + i, (Vec)((Pairs)load(low) >> 16 | (Pairs)load(low + width)));
    }
}
