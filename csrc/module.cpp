// fsconv._C, which fsconv/backends/cpu.py calls. Nothing reaches a kernel before its sizes are checked here.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <optional>
#include <string>
#include <tuple>
#include <vector>

#include "kernels.h"
#include "panel_cache.h"
#include "runtime.h"
#include "tensors.h"
#include "winograd_cover.h"

using namespace fsconv;
using py::handle;

namespace {

constexpr Index kMaxStride = Index{1} << 31, kMaxOffset = Index{1} << 56;
constexpr int kMaxThreads = 1024;

// The state of the process. It is only touched while the GIL is held.
const TensorReader* reader;
const InstructionSet* instruction_set;
std::optional<Kernel> forced_kernel;

// ---- Arguments ----

// A Geometry with its groups, checked once and then kept by Python.
struct GroupedGeometry : Geometry {
  Index groups;

  GroupedGeometry(std::vector<Triple> tap_offsets, Triple axis_strides, Index group_count)
      : Geometry{std::move(tap_offsets), axis_strides}, groups(group_count) {
    require(groups > 0 && !offsets.empty(), "a convolution needs a group and a tap");
    for (int i = 0; i < 3; ++i) {
      require(0 < stride[i] && stride[i] < kMaxStride, "a stride must be positive and under 2**31");
      for (const Triple& offset : offsets) {
        require(-kMaxOffset < offset[i] && offset[i] < kMaxOffset, "an offset is too large");
      }
    }
  }

  // `in` and `out` are those of the convolution itself, also when it runs transposed.
  void check(const View& in, const View& weight, const View& out) const {
    require(in && weight && out, "a tensor is missing or empty");
    require(in.size[kBatch] == out.size[kBatch] && weight.size[kTap] == static_cast<Index>(offsets.size()) &&
                weight.size[kIn] == in.size[kChannel] && weight.size[kChannel] == out.size[kChannel],
            "the sizes of the input, the weight and the output do not agree");
    for (int i = 0; i < 3; ++i) {
      require(out.spatial_size()[i] < kMaxOffset / stride[i], "the stride is too large for this size");
    }
  }
};

View read_output(handle tensor, Role role, Index groups) {
  const View view = reader->read(tensor, role, groups);
  Index span = 1;
  for (int axis = 0; axis < kAxes; ++axis) span += (view.size[axis] - 1) * view.stride[axis];
  if (view) prefer_huge_pages(view.data, span * size_of(view.dtype));
  return view;
}

void check_bias(const View& bias, const View& maps) {
  require(bias.size[kChannel] == maps.size[kChannel], "the bias has the wrong size");
}

void check_pool(const Triple& pool, const View& out, const View& positions) {
  for (Index size : pool) require(0 < size && size <= kBlocked, "a pool has 1 to 255 cells");
  require(product(pool) <= kBlocked, "a pool has 1 to 255 cells");
  require(product(pool) == 1 ? !positions : positions.size == out.size,
          "the positions do not fit the output");
}

Convolution read_convolution(handle x, handle weight, handle bias, handle out,
                             const GroupedGeometry& geometry, bool transposed) {
  Convolution problem;
  problem.x = reader->read(x, Role::maps, geometry.groups);
  problem.weight = reader->read(weight, Role::weight, geometry.groups);
  problem.bias = reader->read(bias, Role::bias, geometry.groups);
  problem.out = read_output(out, Role::maps, geometry.groups);
  problem.transposed = transposed;
  problem.cache = reader->cache_of(weight);
  if (transposed) {
    geometry.check(problem.out, problem.weight, problem.x);
  } else {
    geometry.check(problem.x, problem.weight, problem.out);
  }
  if (problem.bias) check_bias(problem.bias, problem.out);
  return problem;
}

PooledGradient read_pooled_gradient(handle grad, handle out, handle positions, Triple pool) {
  PooledGradient source{reader->read(grad, Role::maps, 1), {}, reader->read(positions, Role::maps, 1), pool};
  require(static_cast<bool>(source.grad), "the gradient is missing or empty");
  check_pool(pool, source.grad, source.positions);
  if (!source.positions) {
    source.out = reader->read(out, Role::maps, 1);
    require(source.grad.size == source.out.size, "the gradient does not fit the output");
  }
  return source;
}

// ---- Passes ----
//
// They are named and documented in fsconv/backends/base.py. Each returns the choice that it ran, or with
// `dry_run` the choice that it would run.

// Calls a function of the instruction set, without the GIL.
template <class Function, class... Arguments>
auto run(Function function, const Arguments&... arguments) {
  // torch is asked on every call: a forked DataLoader worker has one thread, and would hang on its parent's.
  const Options options{std::clamp(reader->threads(), 1, kMaxThreads), forced_kernel};
  py::gil_scoped_release released;
  return function(arguments..., options);
}

// A KernelChoice as Python gets it: (index in KERNELS, rows, columns). A Winograd kernel's goes on with
// the outputs of a patch, and the multiplications that they take.
using ChoiceTuple = std::vector<Index>;

ChoiceTuple as_tuple(const KernelChoice& choice) {
  ChoiceTuple numbers{static_cast<int>(choice.kernel), choice.rows, choice.columns};
  if (choice.cover) {
    numbers.push_back(choice.cover->outputs.size());
    numbers.push_back(choice.cover->terms.size());
  }
  return numbers;
}

ChoiceTuple run_convolution(const Convolution& problem, const Geometry& geometry, bool dry_run) {
  const auto function = dry_run ? instruction_set->choose_convolution : instruction_set->convolve;
  return as_tuple(run(function, problem, geometry));
}

ChoiceTuple forward(handle x, handle weight, handle bias, handle out, const GroupedGeometry& geometry,
                    bool dry_run) {
  return run_convolution(read_convolution(x, weight, bias, out, geometry, /*transposed=*/false), geometry,
                         dry_run);
}

ChoiceTuple input_grad(handle grad, handle weight, handle bias, handle out, const GroupedGeometry& geometry,
                       bool dry_run) {
  return run_convolution(read_convolution(grad, weight, bias, out, geometry, /*transposed=*/true), geometry,
                         dry_run);
}

ChoiceTuple forward_pool(handle x, handle weight, handle bias, handle out, handle positions,
                         const GroupedGeometry& geometry, Triple pool, bool dry_run) {
  Convolution problem = read_convolution(x, weight, bias, out, geometry, /*transposed=*/false);
  problem.relu = true;
  problem.pool = pool;
  problem.positions = read_output(positions, Role::maps, geometry.groups);
  check_pool(pool, problem.out, problem.positions);
  return run_convolution(problem, geometry, dry_run);
}

ChoiceTuple weight_grad(handle x, handle grad, handle weight_out, handle bias_out,
                        const GroupedGeometry& geometry, bool dry_run) {
  WeightGradient problem;
  problem.x = reader->read(x, Role::maps, geometry.groups);
  problem.grad = reader->read(grad, Role::maps, geometry.groups);
  problem.weight_out = read_output(weight_out, Role::weight, geometry.groups);
  problem.bias_out = read_output(bias_out, Role::bias, geometry.groups);
  geometry.check(problem.x, problem.weight_out, problem.grad);
  check_bias(problem.bias_out, problem.grad);
  const auto function = dry_run ? instruction_set->choose_weight_gradient : instruction_set->weight_gradient;
  return as_tuple(run(function, problem, geometry));
}

// Returns None where the dense kernels have to do the work.
std::optional<ChoiceTuple> backward_pool(handle grad, handle out, handle positions, handle x, handle weight,
                                         handle x_out, handle weight_out, handle bias_out,
                                         const GroupedGeometry& geometry, Triple pool, bool dry_run) {
  if (geometry.groups > 1) return std::nullopt;
  SparseBackward problem;
  problem.source = read_pooled_gradient(grad, out, positions, pool);
  problem.x = reader->read(x, Role::maps, 1);
  problem.weight = reader->read(weight, Role::weight, 1);
  problem.x_out = read_output(x_out, Role::maps, 1);
  problem.weight_out = read_output(weight_out, Role::weight, 1);
  problem.bias_out = read_output(bias_out, Role::bias, 1);
  geometry.check(problem.x, problem.weight, problem.source.grad);
  if (problem.x_out) require(problem.x_out.size == problem.x.size, "the input's gradient has the wrong size");
  if (problem.weight_out) {
    require(problem.weight_out.size == problem.weight.size, "the weight's gradient has the wrong size");
    check_bias(problem.bias_out, problem.source.grad);
  }
  const auto function = dry_run ? instruction_set->choose_sparse : instruction_set->sparse_backward;
  const std::optional<KernelChoice> choice = run(function, problem, geometry);
  if (!choice) return std::nullopt;
  return as_tuple(*choice);
}

void unpool(handle grad, handle out, handle positions, handle full, Triple pool) {
  const PooledGradient source = read_pooled_gradient(grad, out, positions, pool);
  const View target = read_output(full, Role::maps, 1);
  Extents pooled_size = target.size;
  for (int i = 0; i < 3; ++i) pooled_size[kDepth + i] /= pool[i];
  require(pooled_size == source.grad.size, "the pooled gradient does not fit the full one");
  run(instruction_set->unpool, source, target);
}

// Whether two tensors hold the same bytes. Both must be contiguous.
bool same_bytes(handle first, handle second) { return reader->bytes(first) == reader->bytes(second); }

// ---- Settings ----

std::vector<std::string> instruction_set_names() {
  std::vector<std::string> names;
  for (const InstructionSet* supported : supported_instruction_sets()) names.push_back(supported->name);
  return names;
}

void set_instruction_set(const std::string& name) {
  for (const InstructionSet* supported : supported_instruction_sets()) {
    if (name != supported->name) continue;
    instruction_set = supported;
    return;
  }
  throw std::invalid_argument("this CPU or build does not have that instruction set");
}

// Takes an index in KERNELS, or None to let the cost models choose. Returns what was forced before.
std::optional<size_t> force_kernel(std::optional<size_t> index) {
  require(!index || *index < kKernelNames.size(), "there is no such kernel");
  std::optional<size_t> before;
  if (forced_kernel) before = static_cast<size_t>(*forced_kernel);
  forced_kernel.reset();
  if (index) forced_kernel = static_cast<Kernel>(*index);
  return before;
}

}  // namespace

PYBIND11_MODULE(_C, module) {
  reader = new TensorReader;  // never freed: Python may be gone by the time that static objects are
  instruction_set = supported_instruction_sets().front();

  py::class_<GroupedGeometry>(module, "Geometry").def(py::init<std::vector<Triple>, Triple, Index>());
  py::class_<PanelCache>(module, "PanelCache").def(py::init<>()).def("__len__", &PanelCache::size);
  module.attr("CACHE_ATTRIBUTE") = kCacheAttribute;
  module.def("same_bytes", same_bytes);
  module.def("forward", forward);
  module.def("input_grad", input_grad);
  module.def("forward_pool", forward_pool);
  module.def("weight_grad", weight_grad);
  module.def("backward_pool", backward_pool);
  module.def("unpool", unpool);
  module.def("fma_peak", [](Index rounds) { return run(instruction_set->fma_peak, rounds); });

  module.def("instruction_set", [] { return instruction_set->name; });
  module.def("instruction_sets", instruction_set_names);
  module.def("set_instruction_set", set_instruction_set);
  module.def("lanes", [] { return instruction_set->lanes; });
  module.def("has_bf16_dot", [] { return instruction_set->has_bf16_dot(); });
  module.attr("KERNELS") = py::tuple(py::cast(kKernelNames));
  module.def("force_kernel", force_kernel);
}
