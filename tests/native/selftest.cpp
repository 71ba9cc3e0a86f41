// The kernels against direct sums, with no Python: for sanitizers, emulated CPUs and cross builds.
// Usage: selftest CASES. Tensors are allocated to the byte, so that AddressSanitizer sees any overrun.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>
#include <set>

#include "kernels.h"
#include "panel_cache.h"

namespace fsconv::wide {
extern const InstructionSet instruction_set;
}
using namespace fsconv;

namespace {

std::mt19937 rng;
Index below(Index n) { return rng() % n; }
Index pick(std::initializer_list<Index> values) { return values.begin()[below(values.size())]; }

template <class Visit>
void for_each(const Extents& size, Visit visit) {
  Extents i{};
  while (true) {
    visit(i);
    int axis = kAxes - 1;
    while (axis >= 0 && ++i[axis] == size[axis]) i[axis--] = 0;
    if (axis < 0) return;
  }
}

// Small integers in contiguous, channels-last or shuffled order.
struct Tensor {
  std::vector<char> bytes;
  View view;

  Tensor(const Extents& size, Dtype dtype) {
    int orders[2][kAxes] = {{5, 4, 3, 2, 1, 0}, {2, 1, 5, 4, 3, 0}};  // the innermost axis first
    int* order = orders[below(2)];
    if (!below(4)) std::shuffle(order, order + kAxes, rng);
    view = {nullptr, dtype, size, {}};
    Index count = 1;
    for (int i = 0; i < kAxes; ++i) {
      view.stride[order[i]] = count;
      count *= size[order[i]];
    }
    bytes.resize(count * size_of(dtype));
    view.data = bytes.data();
    for_each(size, [&](const Extents& i) { set(i, below(5) - 2); });
  }

  // A bfloat16 is the upper half of a float.
  char* at(const Extents& i) {
    return &bytes[std::inner_product(i.begin(), i.end(), view.stride.begin(), Index{0}) *
                  size_of(view.dtype)];
  }
  float get(const Extents& i) {
    if (view.dtype == Dtype::u8) return static_cast<std::uint8_t>(*at(i));
    float value = 0;
    std::memcpy(reinterpret_cast<char*>(&value) + 4 - size_of(view.dtype), at(i), size_of(view.dtype));
    return value;
  }
  void set(const Extents& i, float value) {
    if (view.dtype == Dtype::u8)
      *at(i) = static_cast<int>(value);
    else
      std::memcpy(at(i), reinterpret_cast<char*>(&value) + 4 - size_of(view.dtype), size_of(view.dtype));
  }
  void add(const Extents& i, float value) { set(i, get(i) + value); }
};

Tensor zeros(const Extents& size, Dtype dtype = Dtype::f32) {
  Tensor tensor(size, dtype);
  std::fill(tensor.bytes.begin(), tensor.bytes.end(), 0);
  return tensor;
}

void expect(const char* what, Tensor& got, Tensor& expected) {
  for_each(got.view.size, [&](const Extents& i) {
    if (got.get(i) == expected.get(i)) return;
    std::printf("%s: got %g, expected %g\n", what, got.get(i), expected.get(i));
    std::exit(1);
  });
}

struct Case {
  Geometry geometry;
  Extents in, out, weights, biases;
  Triple pool;

  explicit Case(std::optional<Kernel> forced) {
    const bool is_depthwise = forced == Kernel::depthwise;
    const Index groups = pick({1, 1, 1, 2, 5, 17, 32}), rank = 1 + below(3), batch = 1 + below(3);
    auto width = [&]() -> Index {
      if (is_depthwise) return 1;
      return groups > 2 ? pick({1, 1, 2, 4}) : pick({1, 3, 4, 16, 17, 32, 40, 70});
    };
    in = {batch, groups, width(), 1, 1, 1};
    out = {batch, groups, width(), 1, 1, 1};
    geometry = {std::vector<Triple>(1 + below(13)), {1, 1, 1}};
    pool = {1, 1, 1};
    // A layer with few channels is cheap to check, so its maps can be large enough for several slabs.
    const bool has_few_channels = groups * in[kChannel] * out[kChannel] <= 16;
    const Triple max_size_by_rank = has_few_channels ? Triple{3000, 60, 16} : Triple{90, 12, 5};
    for (Index i = 3 - rank; i < 3; ++i) {
      geometry.stride[i] = is_depthwise ? 1 : pick({1, 1, 1, 2, forced == Kernel::winograd ? 1 : 3});
      in[kDepth + i] = 1 + below(max_size_by_rank[rank - 1]);
      out[kDepth + i] = in[kDepth + i] / geometry.stride[i] + 1;
      pool[i] = 1 + below(std::min<Index>(3, out[kDepth + i]));
      for (Triple& offset : geometry.offsets) offset[i] = below(40) ? below(5) - 2 : below(200) - 100;
    }
    weights = {1, groups, out[kChannel], in[kChannel], 1, static_cast<Index>(geometry.offsets.size())};
    biases = {1, groups, out[kChannel], 1, 1, 1};
  }

  Extents pooled() const {
    Extents size = out;
    for (int i = 0; i < 3; ++i) size[kDepth + i] /= pool[i];
    return size;
  }

  // Calls visit(input, weight, output) with the indices of each product.
  template <class Visit>
  void products(Visit visit) const {
    for_each(out, [&](const Extents& o) {
      for (Index t = 0; t < weights[kTap]; ++t) {
        Extents i = o;
        bool inside = true;
        for (int axis = 0; axis < 3; ++axis) {
          i[kDepth + axis] = o[kDepth + axis] * geometry.stride[axis] + geometry.offsets[t][axis];
          inside &= 0 <= i[kDepth + axis] && i[kDepth + axis] < in[kDepth + axis];
        }
        for (i[kChannel] = 0; inside && i[kChannel] < in[kChannel]; ++i[kChannel]) {
          visit(i, Extents{0, o[kGroup], o[kChannel], i[kChannel], 0, t}, o);
        }
      }
    });
  }
};

Extents bias_of(const Extents& o) { return {0, o[kGroup], o[kChannel], 0, 0, 0}; }

// A fused block and its gradients, by direct sums.
struct Expected {
  Tensor y, pooled, grad, dx, dw, db;  // `grad` is that of y

  Expected(const Case& c, Tensor& x, Tensor& weight, Tensor& bias, Tensor& pooled_grad)
      : y(zeros(c.out)),
        pooled(zeros(c.pooled())),
        grad(zeros(c.out, x.view.dtype)),
        dx(zeros(c.in)),
        dw(zeros(c.weights)),
        db(zeros(c.biases)) {
    for_each(c.out, [&](const Extents& o) { y.set(o, bias.get(bias_of(o))); });
    c.products(
        [&](const Extents& i, const Extents& w, const Extents& o) { y.add(o, x.get(i) * weight.get(w)); });
    for_each(c.pooled(), [&](const Extents& p) {
      Extents best{};
      for_each({1, 1, 1, c.pool[0], c.pool[1], c.pool[2]}, [&](const Extents& cell) {
        Extents o = p;
        for (int i = 0; i < 3; ++i) o[kDepth + i] = p[kDepth + i] * c.pool[i] + cell[kDepth + i];
        if (y.get(o) <= pooled.get(p)) return;
        best = o;
        pooled.set(p, y.get(o));
      });
      if (pooled.get(p) == 0) return;
      grad.set(best, pooled_grad.get(p));
      db.add(bias_of(p), pooled_grad.get(p));
    });
    c.products([&](const Extents& i, const Extents& w, const Extents& o) {
      dx.add(i, grad.get(o) * weight.get(w));
      dw.add(w, grad.get(o) * x.get(i));
    });
  }
};

// A tensor for a kernel to fill. It starts with random values, so that a missed element shows.
Tensor output(const Extents& size) { return Tensor(size, Dtype::f32); }

struct Gradients {
  Tensor dx, dw, db;

  explicit Gradients(const Case& c) : dx(output(c.in)), dw(output(c.weights)), db(output(c.biases)) {}

  void expect_equal(Expected& expected) {
    expect("input gradient", dx, expected.dx);
    expect("weight gradient", dw, expected.dw);
    expect("bias gradient", db, expected.db);
  }
};

// Checks every pass of one random case on each instruction set, and adds the kernels that ran to `ran`.
void check(const std::vector<const InstructionSet*>& instruction_sets, std::optional<Kernel> forced,
           std::set<Kernel>& ran) {
  const Case c(forced);
  const Dtype dtype = forced == Kernel::gemm_bf16 || below(3) == 0 ? Dtype::bf16 : Dtype::f32;
  const Options options{static_cast<int>(1 + below(3)), forced};
  Tensor x(c.in, dtype), weight(c.weights, dtype), bias(c.biases, dtype), pooled_grad(c.pooled(), dtype);
  Expected expected(c, x, weight, bias, pooled_grad);

  PanelCache cache;  // which all passes and instruction sets share, if the weight is frozen
  const bool is_frozen = below(2);

  for (const InstructionSet* isa : instruction_sets) {
    auto convolve = [&](Convolution problem) {
      if (is_frozen) problem.cache = &cache;
      ran.insert(isa->convolve(problem, c.geometry, options).kernel);
    };

    Tensor y = output(c.out);
    convolve({x.view, weight.view, bias.view, y.view, false, false, {1, 1, 1}, {}});
    expect("output", y, expected.y);

    Tensor pooled = output(c.pooled()), position_memory(c.pooled(), Dtype::u8);
    const View positions = c.pool == Triple{1, 1, 1} ? View{} : position_memory.view;
    convolve({x.view, weight.view, bias.view, pooled.view, false, /*relu=*/true, c.pool, positions});
    expect("pooled output", pooled, expected.pooled);

    Gradients dense(c);
    convolve({expected.grad.view, weight.view, {}, dense.dx.view, /*transposed=*/true, false, {1, 1, 1}, {}});
    const WeightGradient weight_problem{x.view, expected.grad.view, dense.dw.view, dense.db.view};
    ran.insert(isa->weight_gradient(weight_problem, c.geometry, options).kernel);
    dense.expect_equal(expected);

    if (c.in[kGroup] > 1) continue;  // a pooled gradient has no group axis
    const PooledGradient source{pooled_grad.view, positions ? View{} : pooled.view, positions, c.pool};
    Tensor full = output(c.out);
    isa->unpool(source, full.view, options);
    expect("unpooled gradient", full, expected.grad);

    Gradients sparse(c);
    const SparseBackward sparse_problem{source,         x.view,         weight.view,
                                        sparse.dx.view, sparse.dw.view, sparse.db.view};
    if (isa->sparse_backward(sparse_problem, c.geometry, options)) {
      ran.insert(Kernel::sparse);
      sparse.expect_equal(expected);
    }
  }
}

}  // namespace

int main(int, char** argv) {
  std::vector<const InstructionSet*> instruction_sets = supported_instruction_sets();
  instruction_sets.push_back(&wide::instruction_set);
  std::set<Kernel> ran;
  for (int seed = 0; seed < std::atoi(argv[1]); ++seed) {
    rng.seed(seed);
    // The cases force each kernel in turn, and then leave the choice to the cost models.
    const size_t turn = seed % (kKernelNames.size() + 1);
    std::optional<Kernel> forced;
    if (turn < kKernelNames.size()) forced = static_cast<Kernel>(turn);
    check(instruction_sets, forced, ran);
  }
  std::printf("exact:");
  for (const InstructionSet* isa : instruction_sets) std::printf(" %s", isa->name);
  std::printf("\nkernels:");
  for (Kernel kernel : ran) std::printf(" %s", kKernelNames[static_cast<int>(kernel)]);
  std::printf("\nbf16 dot product: %s\n", cpu_has_fast_bf16_dot() ? "native" : "emulated");
}
