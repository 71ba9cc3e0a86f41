// fsconv._C. It reads tensors through their Python attributes, so it does not link libtorch, and one binary
// serves every torch release. Nothing reaches a kernel before its sizes have been checked here.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <stdexcept>
#include <string>

#include "runtime.h"

namespace py = pybind11;
using namespace fsconv;

namespace {

constexpr Index kMaxElements = Index{1} << 46, kMaxOffset = Index{1} << 56;
constexpr int kMaxThreads = 1024;

void require(bool holds, const char* message) {
  if (!holds) throw std::invalid_argument(message);
}

// What is looked up on every call. It lives as long as the process.
struct Torch {
  py::object module = py::module_::import("torch"), tensor = module.attr("Tensor"),
             get_num_threads = module.attr("get_num_threads");
  py::object dtypes[4] = {module.attr("float32"), module.attr("bfloat16"), module.attr("float16"),
                          module.attr("uint8")};
  // Going through the base class keeps a subclass from answering with numbers of its own.
  py::object base = module.attr("_C").attr("TensorBase"), storage = module.attr("_C").attr("StorageBase");
  py::object size = base.attr("size"), stride = base.attr("stride"), data_ptr = base.attr("data_ptr");
  py::object storage_of = base.attr("untyped_storage"), storage_offset = base.attr("storage_offset");
  py::object nbytes = storage.attr("nbytes");
  py::str dtype{"dtype"}, is_cpu{"is_cpu"};
};
const Torch* torch;
const Kernels* kernels;

// Asked on every call: a forked DataLoader worker has one thread, and would hang on its parent's pool.
int threads() { return std::clamp(torch->get_num_threads().cast<int>(), 1, kMaxThreads); }

// pybind11's own calls and casts cost enough to show in a small call.
py::object ask(py::handle method, py::handle self) {
  PyObject* const answer = PyObject_CallOneArg(method.ptr(), self.ptr());
  if (!answer) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(answer);
}

Index whole(py::handle number) {
  const Index value = PyLong_AsLongLong(number.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

enum class Role { maps, weight, bias };

// An absent view for None or an empty tensor.
View read(py::handle tensor, Role role, Index groups) {
  View view;
  if (tensor.is_none()) return view;
  if (!py::isinstance(tensor, torch->tensor)) throw py::type_error("expected a tensor");
  const py::tuple sizes = ask(torch->size, tensor), strides = ask(torch->stride, tensor);
  const py::object dtype = tensor.attr(torch->dtype);
  const auto* known =
      std::find_if(std::begin(torch->dtypes), std::end(torch->dtypes), [&](auto& d) { return d.is(dtype); });
  if (known == std::end(torch->dtypes))
    throw py::type_error("the CPU kernels take float32, bfloat16 and float16");
  require(tensor.attr(torch->is_cpu).cast<bool>(), "the CPU kernels take tensors on the CPU");
  view.dtype = static_cast<Dtype>(known - torch->dtypes);
  view.size.fill(1);

  const int rank = static_cast<int>(sizes.size());
  if (rank == 1 && whole(sizes[0]) == 0) return {};
  require(role == Role::bias     ? rank == 1
          : role == Role::weight ? rank == 3
                                 : 3 <= rank && rank <= 5,
          "a tensor has the wrong number of axes");
  double elements = 1, reach = 1;
  for (int i = 0; i < rank; ++i) {
    const int axis = role == Role::maps ? (i == 0   ? kBatch
                                           : i == 1 ? kChannel
                                                    : kAxes - rank + i)
                                        : (i == 0   ? kChannel
                                           : i == 1 ? kIn
                                                    : kTap);
    view.size[axis] = whole(PyTuple_GET_ITEM(sizes.ptr(), i));
    view.stride[axis] = whole(PyTuple_GET_ITEM(strides.ptr(), i));
    elements *= view.size[axis];
    reach += (view.size[axis] - 1.0) * view.stride[axis];
  }
  require(0 < elements && elements <= kMaxElements, "a tensor is empty, or has over 2**46 elements");
  require(view.size[kChannel] % groups == 0, "the channels do not divide into the groups");
  view.size[kGroup] = groups;
  view.size[kChannel] /= groups;
  view.stride[kGroup] = view.size[kChannel] * view.stride[kChannel];

  const double bytes = (whole(ask(torch->storage_offset, tensor)) + reach) * size_of(view.dtype);
  view.data = PyLong_AsVoidPtr(ask(torch->data_ptr, tensor).ptr());
  require(view.data && bytes <= whole(ask(torch->nbytes, ask(torch->storage_of, tensor))),
          "a tensor's storage is missing, or too small for its size");
  return view;
}

View output(py::handle tensor, Role role, Index groups) {
  const View view = read(tensor, role, groups);
  Index reach = 1;
  for (int axis = 0; axis < kAxes; ++axis) reach += (view.size[axis] - 1) * view.stride[axis];
  if (view) prefer_huge_pages(view.data, reach * size_of(view.dtype));
  return view;
}

struct Taps : Geometry {
  Index groups;

  Taps(std::vector<Triple> offsets_, Triple stride_, Index groups_)
      : Geometry{std::move(offsets_), stride_}, groups(groups_) {
    require(groups > 0 && !offsets.empty(), "a convolution needs a group and a tap");
    for (int i = 0; i < 3; ++i) {
      require(0 < stride[i] && stride[i] < Index{1} << 31, "a stride must be positive and under 2**31");
      for (const Triple& offset : offsets)
        require(-kMaxOffset < offset[i] && offset[i] < kMaxOffset, "an offset is too large");
    }
  }

  // `in` and `out` are the convolution's own, also when it runs transposed.
  void check(const View& in, const View& weight, const View& out) const {
    require(in && weight && out, "a tensor is missing or empty");
    require(in.size[kBatch] == out.size[kBatch] && weight.size[kTap] == static_cast<Index>(offsets.size()) &&
                weight.size[kIn] == in.size[kChannel] && weight.size[kChannel] == out.size[kChannel],
            "the sizes of the input, the weight and the output do not agree");
    for (int i = 0; i < 3; ++i)
      require(out.space()[i] < kMaxOffset / stride[i], "the stride is too large for this size");
  }
};

void check_bias(const View& bias, const View& maps) {
  require(bias.size[kChannel] == maps.size[kChannel], "the bias has the wrong size");
}

void check_pool(const Triple& pool, const View& out, const View& positions) {
  for (Index p : pool) require(0 < p && p < 256, "a pool has 1 to 255 cells");
  require(product(pool) < 256, "a pool has 1 to 255 cells");
  require(product(pool) == 1 ? !positions : positions.size == out.size,
          "the positions do not fit the output");
}

PooledGradient read_pooled(py::handle grad, py::handle out, py::handle positions, Triple pool) {
  PooledGradient source{read(grad, Role::maps, 1), {}, read(positions, Role::maps, 1), pool};
  require(static_cast<bool>(source.grad), "the gradient is missing or empty");
  check_pool(pool, source.grad, source.positions);
  if (!source.positions) {
    source.out = read(out, Role::maps, 1);
    require(source.grad.size == source.out.size, "the gradient does not fit the output");
  }
  return source;
}

template <class Kernel, class... Arguments>
auto call(Kernel kernel, const Arguments&... arguments) {
  const int count = threads();
  py::gil_scoped_release released;
  return kernel(arguments..., count);
}

Convolution read_convolution(py::handle x, py::handle weight, py::handle bias, py::handle out,
                             const Taps& taps, bool transposed) {
  Convolution problem;
  problem.x = read(x, Role::maps, taps.groups);
  problem.weight = read(weight, Role::weight, taps.groups);
  problem.bias = read(bias, Role::bias, taps.groups);
  problem.out = output(out, Role::maps, taps.groups);
  problem.transposed = transposed;
  transposed ? taps.check(problem.out, problem.weight, problem.x)
             : taps.check(problem.x, problem.weight, problem.out);
  if (problem.bias) check_bias(problem.bias, problem.out);
  return problem;
}

}  // namespace

PYBIND11_MODULE(_C, m) {
  using py::handle;
  torch = new Torch;
  kernels = supported_kernels().front();

  py::class_<Taps>(m, "Taps").def(py::init<std::vector<Triple>, Triple, Index>());

  m.def("convolve", [](handle x, handle weight, handle bias, handle out, const Taps& taps, bool transposed) {
    call(kernels->convolve, read_convolution(x, weight, bias, out, taps, transposed), taps);
  });

  m.def("convolve_pool", [](handle x, handle weight, handle bias, handle out, handle positions,
                            const Taps& taps, Triple pool) {
    Convolution problem = read_convolution(x, weight, bias, out, taps, false);
    problem.relu = true;
    problem.pool = pool;
    problem.positions = output(positions, Role::maps, taps.groups);
    check_pool(pool, problem.out, problem.positions);
    call(kernels->convolve, problem, taps);
  });

  m.def("weight_gradient", [](handle x, handle grad, handle weight_out, handle bias_out, const Taps& taps) {
    const WeightGradient problem{read(x, Role::maps, taps.groups), read(grad, Role::maps, taps.groups),
                                 output(weight_out, Role::weight, taps.groups),
                                 output(bias_out, Role::bias, taps.groups)};
    taps.check(problem.x, problem.weight_out, problem.grad);
    check_bias(problem.bias_out, problem.grad);
    call(kernels->weight_gradient, problem, taps);
  });

  m.def("unpool", [](handle grad, handle out, handle positions, handle full, Triple pool) {
    const PooledGradient source = read_pooled(grad, out, positions, pool);
    const View target = output(full, Role::maps, 1);
    Extents pooled = target.size;
    for (int i = 0; i < 3; ++i) pooled[kDepth + i] /= pool[i];
    require(pooled == source.grad.size, "the pooled gradient does not fit the full one");
    call(kernels->unpool, source, target);
  });

  m.def("sparse_backward", [](handle grad, handle out, handle positions, handle x, handle weight,
                              handle x_out, handle weight_out, handle bias_out, const Taps& taps,
                              Triple pool) {
    if (taps.groups > 1) return false;
    const SparseBackward problem{read_pooled(grad, out, positions, pool), read(x, Role::maps, 1),
                                 read(weight, Role::weight, 1),           output(x_out, Role::maps, 1),
                                 output(weight_out, Role::weight, 1),     output(bias_out, Role::bias, 1)};
    taps.check(problem.x, problem.weight, problem.source.grad);
    require(!problem.x_out || problem.x_out.size == problem.x.size,
            "the input's gradient has the wrong size");
    require(!problem.weight_out || problem.weight_out.size == problem.weight.size,
            "the weight's gradient has the wrong size");
    if (problem.weight_out) check_bias(problem.bias_out, problem.source.grad);
    return call(kernels->sparse_backward, problem, taps);
  });

  m.def("burn", [](Index rounds) { return call(kernels->burn, rounds); });

  m.def("instruction_set", [] { return kernels->name; });

  m.def("instruction_sets", [] {
    std::vector<std::string> names;
    for (const Kernels* build : supported_kernels()) names.push_back(build->name);
    return names;
  });

  m.def("set_instruction_set", [](const std::string& name) {
    const auto builds = supported_kernels();
    const auto found =
        std::find_if(builds.begin(), builds.end(), [&](auto* build) { return name == build->name; });
    require(found != builds.end(), "this CPU or build does not have that instruction set");
    kernels = *found;
  });
}
