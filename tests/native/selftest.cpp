// The kernels against direct sums, with no Python: for sanitizers, emulated CPUs and cross builds.
// Usage: selftest CASES. Tensors are allocated to the byte, so that AddressSanitizer sees any overrun.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
#include <random>

#include "problem.h"

namespace fsconv::wide {
extern const Kernels kernels;
}
using namespace fsconv;

namespace {

std::mt19937 rng;
Index below(Index n) { return rng() % n; }
Index pick(std::initializer_list<Index> values) { return values.begin()[below(values.size())]; }

template <class Visit>
void for_each(const Extents& size, Visit visit) {
  Extents i{};
  for (int axis = 0; axis >= 0;) {
    visit(i);
    for (axis = kAxes - 1; axis >= 0 && ++i[axis] == size[axis]; --axis) i[axis] = 0;
  }
}

// Small integers in contiguous, channels-last or shuffled order.
struct Tensor {
  std::vector<char> bytes;
  View view;

  Tensor(const Extents& size, Dtype dtype) {
    int orders[2][kAxes] = {{5, 4, 3, 2, 1, 0}, {2, 1, 5, 4, 3, 0}}, *order = orders[below(2)];
    if (!below(4)) std::shuffle(order, order + kAxes, rng);
    view = {nullptr, dtype, size, {}};
    Index count = 1;
    for (int i = 0; i < kAxes; count *= size[order[i++]]) view.stride[order[i]] = count;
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

  Case() {
    const Index groups = pick({1, 1, 1, 2, 5, 17, 32}), rank = 1 + below(3), batch = 1 + below(3);
    auto width = [&] { return groups > 2 ? pick({1, 1, 2, 4}) : pick({1, 3, 4, 16, 17, 32, 40, 70}); };
    in = {batch, groups, width(), 1, 1, 1};
    out = {batch, groups, width(), 1, 1, 1};
    geometry = {std::vector<Triple>(1 + below(13)), {1, 1, 1}};
    pool = {1, 1, 1};
    // Thin layers on larger maps are those that thin.h takes.
    const bool thin = groups * in[kChannel] * out[kChannel] <= 16;
    for (Index i = 3 - rank; i < 3; ++i) {
      geometry.stride[i] = pick({1, 1, 1, 2, 3});
      in[kDepth + i] = 1 + below(rank == 1   ? (thin ? 3000 : 90)
                                 : rank == 2 ? (thin ? 60 : 12)
                                 : thin      ? 16
                                             : 5);
      out[kDepth + i] = in[kDepth + i] / geometry.stride[i] + 1;
      pool[i] = 1 + below(std::min<Index>(3, out[kDepth + i]));
      for (Triple& offset : geometry.offsets) offset[i] = below(40) ? below(5) - 2 : below(200) - 100;
    }
    weights = {1, groups, out[kChannel], in[kChannel], 1, static_cast<Index>(geometry.offsets.size())};
    biases = {1, groups, out[kChannel], 1, 1, 1};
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

// Returns how many builds took the sparse path.
int check(const std::vector<const Kernels*>& builds) {
  const Case c;
  const Dtype dtype = below(3) ? Dtype::f32 : Dtype::bf16;
  const int threads = 1 + below(3);
  Extents small = c.out;
  for (int i = 0; i < 3; ++i) small[kDepth + i] /= c.pool[i];
  Tensor x(c.in, dtype), weight(c.weights, dtype), bias(c.biases, dtype), pooled_grad(small, dtype);

  Tensor y = zeros(c.out), pooled = zeros(small), grad = zeros(c.out, dtype);
  Tensor dx = zeros(c.in), dw = zeros(c.weights), db = zeros(c.biases);
  for_each(c.out, [&](const Extents& o) { y.set(o, bias.get(bias_of(o))); });
  c.products(
      [&](const Extents& i, const Extents& w, const Extents& o) { y.add(o, x.get(i) * weight.get(w)); });
  for_each(small, [&](const Extents& p) {
    Extents best{};
    for_each({1, 1, 1, c.pool[0], c.pool[1], c.pool[2]}, [&](const Extents& cell) {
      Extents o = p;
      for (int i = 0; i < 3; ++i) o[kDepth + i] = p[kDepth + i] * c.pool[i] + cell[kDepth + i];
      if (y.get(o) > pooled.get(p)) pooled.set(p, y.get(best = o));
    });
    if (pooled.get(p) > 0) grad.set(best, pooled_grad.get(p)), db.add(bias_of(p), pooled_grad.get(p));
  });
  c.products([&](const Extents& i, const Extents& w, const Extents& o) {
    dx.add(i, grad.get(o) * weight.get(w));
    dw.add(w, grad.get(o) * x.get(i));
  });

  int sparse = 0;
  for (const Kernels* kernels : builds) {
    auto fresh = [](const Extents& size) { return Tensor(size, Dtype::f32); };
    Tensor got_y = fresh(c.out), got_pooled = fresh(small), positions(small, Dtype::u8);
    const View places = c.pool == Triple{1, 1, 1} ? View{} : positions.view;
    kernels->convolve({x.view, weight.view, bias.view, got_y.view, false, false, {1, 1, 1}, {}}, c.geometry,
                      threads);
    kernels->convolve({x.view, weight.view, bias.view, got_pooled.view, false, true, c.pool, places},
                      c.geometry, threads);
    expect("output", got_y, y);
    expect("pooled output", got_pooled, pooled);

    const PooledGradient source{pooled_grad.view, places ? View{} : got_pooled.view, places, c.pool};
    for (const bool dense : {true, false}) {
      Tensor got_dx = fresh(c.in), got_dw = fresh(c.weights), got_db = fresh(c.biases), full = fresh(c.out);
      if (dense) {
        kernels->convolve({grad.view, weight.view, {}, got_dx.view, true, false, {1, 1, 1}, {}}, c.geometry,
                          threads);
        kernels->weight_gradient({x.view, grad.view, got_dw.view, got_db.view}, c.geometry, threads);
      } else {
        if (c.in[kGroup] > 1) break;
        kernels->unpool(source, full.view, threads);
        expect("unpooled gradient", full, grad);
        if (!kernels->sparse_backward({source, x.view, weight.view, got_dx.view, got_dw.view, got_db.view},
                                      c.geometry, threads))
          break;
        ++sparse;
      }
      expect("input gradient", got_dx, dx);
      expect("weight gradient", got_dw, dw);
      expect("bias gradient", got_db, db);
    }
  }
  return sparse;
}

}  // namespace

int main(int, char** argv) {
  std::vector<const Kernels*> builds = supported_kernels();
  builds.push_back(&wide::kernels);
  int sparse = 0;
  for (int seed = 0; seed < std::atoi(argv[1]); ++seed) {
    rng.seed(seed);
    sparse += check(builds);
  }
  std::printf("exact:");
  for (const Kernels* kernels : builds) std::printf(" %s", kernels->name);
  std::printf(has_fast_pairs() ? "\npairs: native" : "\npairs: emulated");
  std::printf("\nsparse runs: %d\n", sparse);
  return sparse ? 0 : 1;
}
