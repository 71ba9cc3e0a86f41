// Every kernel, compiled once per instruction set. The build defines:
//   FSCONV_ISA        the namespace and name of this copy
//   FSCONV_LANES      floats in a vector
//   FSCONV_REGISTERS  vector registers
//   FSCONV_FEATURES   the compiler's target features, where they go beyond the baseline
//
// The features are switched on below the shared headers, not by compiler flags. The linker merges equal
// templates across objects, so with flags the baseline could end up calling an AVX-512 std::vector.
#include <cmath>
#include <cstring>
#include <numeric>
#include <type_traits>

#include "problem.h"
#include "runtime.h"
#include "slabs.h"

#define FSCONV_QUOTE_(text) #text
#define FSCONV_QUOTE(text) FSCONV_QUOTE_(text)
#define FSCONV_PRAGMA(text) _Pragma(FSCONV_QUOTE(text))

#if defined(FSCONV_FEATURES) && defined(__clang__)
FSCONV_PRAGMA(clang attribute push(__attribute__((target(FSCONV_FEATURES))), apply_to = function))
#elif defined(FSCONV_FEATURES)
#pragma GCC push_options
FSCONV_PRAGMA(GCC target(FSCONV_FEATURES))
#endif

namespace fsconv::FSCONV_ISA {
namespace {

// In order of dependence.
#include "simd.h"
#include "pairs.h"
#include "copy.h"
#include "layout.h"
#include "pool.h"
#include "forward.h"
#include "weight_grad.h"
#include "planes.h"
#include "thin.h"
#include "sparse.h"

void convolve(const Convolution& problem, const Geometry& geometry, int threads) {
  if (!problem.positions) {  // only the tiles of pixels can pool
    const Thin thin(problem.x, problem.out_by_in(), problem.out, geometry, problem.transposed, threads);
    if (thin.pays() && thin.convolve(problem.bias, problem.relu)) return;
  }
  Forward(problem, geometry, threads).run();
}

void weight_gradient(const WeightGradient& problem, const Geometry& geometry, int threads) {
  const Thin thin(problem.x, problem.weight_out, problem.grad, geometry, false, threads);
  if (thin.pays() && thin.weight_gradient(problem.bias_out)) return;
  WeightGrad(problem, geometry, threads).run();
}

}  // namespace

extern const Kernels kernels{FSCONV_QUOTE(FSCONV_ISA), convolve, weight_gradient, unpool,
                             sparse_backward,          burn};

}  // namespace fsconv::FSCONV_ISA

#if defined(FSCONV_FEATURES) && defined(__clang__)
#pragma clang attribute pop
#elif defined(FSCONV_FEATURES)
#pragma GCC pop_options
#endif
