// Reads a torch tensor into a View. That goes through the tensor's public Python methods, so the module does
// not link libtorch, and one binary serves every torch release.
#pragma once

#include <pybind11/pybind11.h>

#include <algorithm>
#include <array>
#include <stdexcept>
#include <string_view>

#include "panel_cache.h"
#include "problem.h"

namespace fsconv {

namespace py = pybind11;

// pybind11 turns the exception into a ValueError.
inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// A weight that never changes has a PanelCache under this name.
constexpr const char* kCacheAttribute = "_fsconv_panels";

enum class Role { maps, weight, bias };

// Holds what would otherwise be looked up in torch on every call.
class TensorReader {
 public:
  int threads() const { return get_num_threads_().cast<int>(); }

  // The channel axis is split into `groups`. None, and a tensor of size (0,), give an absent view.
  View read(py::handle tensor, Role role, Index groups) const {
    if (tensor.is_none()) return {};
    if (!py::isinstance(tensor, tensor_class_)) throw py::type_error("expected a tensor");
    const py::tuple sizes = call_method(size_, tensor);
    const py::tuple strides = call_method(stride_, tensor);
    View view;
    view.dtype = dtype_of(tensor);
    require(tensor.attr(is_cpu_name_).cast<bool>(), "the CPU kernels take tensors on the CPU");

    const int rank = static_cast<int>(sizes.size());
    if (rank == 1 && to_index(sizes[0]) == 0) return {};
    require(is_valid_rank(role, rank), "a tensor has the wrong number of axes");
    view.size.fill(1);
    double elements = 1, span = 1;  // as doubles, since they could overflow an Index
    for (int i = 0; i < rank; ++i) {
      const int axis = view_axis(role, rank, i);
      view.size[axis] = to_index(PyTuple_GET_ITEM(sizes.ptr(), i));
      view.stride[axis] = to_index(PyTuple_GET_ITEM(strides.ptr(), i));
      elements *= view.size[axis];
      span += (view.size[axis] - 1.0) * view.stride[axis];
    }
    require(0 < elements && elements <= kMaxElements, "a tensor is empty, or has over 2**46 elements");

    require(view.size[kChannel] % groups == 0, "the channels do not divide into the groups");
    view.size[kGroup] = groups;
    view.size[kChannel] /= groups;
    view.stride[kGroup] = view.size[kChannel] * view.stride[kChannel];

    const double needed_bytes = (to_index(call_method(storage_offset_, tensor)) + span) * size_of(view.dtype);
    view.data = PyLong_AsVoidPtr(call_method(data_ptr_, tensor).ptr());
    require(view.data && needed_bytes <= to_index(call_method(nbytes_, call_method(storage_, tensor))),
            "a tensor's storage is missing, or too small for its size");
    return view;
  }

  // Null for an ordinary weight. The cache lasts as long as the tensor.
  PanelCache* cache_of(py::handle weight) const {
    const py::object attributes = weight.attr(dict_name_);  // a missing attribute would cost an exception
    PyObject* const cache = PyDict_GetItem(attributes.ptr(), cache_name_.ptr());
    return cache ? py::handle(cache).cast<PanelCache*>() : nullptr;
  }

  // The memory of a contiguous tensor.
  std::string_view bytes(py::handle tensor) const {
    const View view = read(tensor.attr("view")(-1), Role::bias, 1);
    require(view.elements() <= 1 || view.stride[kChannel] == 1, "the tensor is not contiguous");
    return {static_cast<const char*>(view.data), static_cast<size_t>(view.elements() * size_of(view.dtype))};
  }

 private:
  static constexpr Index kMaxElements = Index{1} << 46;

  // These two use Python's C API, since pybind11's calls and casts cost enough to show in a small layer.
  static py::object call_method(py::handle method, py::handle self) {
    PyObject* const result = PyObject_CallOneArg(method.ptr(), self.ptr());
    if (!result) throw py::error_already_set();
    return py::reinterpret_steal<py::object>(result);
  }
  static Index to_index(py::handle number) {
    const Index value = PyLong_AsLongLong(number.ptr());
    if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
    return value;
  }

  static bool is_valid_rank(Role role, int rank) {
    if (role == Role::maps) return 3 <= rank && rank <= 5;
    return rank == (role == Role::weight ? 3 : 1);
  }

  // Which of a View's axes a tensor's axis i becomes.
  static int view_axis(Role role, int rank, int i) {
    constexpr int kWeightAxes[] = {kChannel, kIn, kTap};
    if (role != Role::maps) return kWeightAxes[i];
    if (i == 0) return kBatch;
    if (i == 1) return kChannel;
    return kAxes - rank + i;  // the spatial axes end with the width
  }

  Dtype dtype_of(py::handle tensor) const {
    const py::object dtype = tensor.attr(dtype_name_);
    for (size_t i = 0; i < dtypes_.size(); ++i) {
      if (dtypes_[i].is(dtype)) return static_cast<Dtype>(i);
    }
    throw py::type_error("the CPU kernels take float32, bfloat16 and float16");
  }

  py::object torch_ = py::module_::import("torch");
  py::object get_num_threads_ = torch_.attr("get_num_threads");
  std::array<py::object, 4> dtypes_{torch_.attr("float32"), torch_.attr("bfloat16"), torch_.attr("float16"),
                                    torch_.attr("uint8")};  // in the order of Dtype
  // The methods are those of the class itself, so that a subclass's own cannot answer with other numbers.
  py::object tensor_class_ = torch_.attr("Tensor");
  py::object size_ = tensor_class_.attr("size");
  py::object stride_ = tensor_class_.attr("stride");
  py::object data_ptr_ = tensor_class_.attr("data_ptr");
  py::object storage_ = tensor_class_.attr("untyped_storage");
  py::object storage_offset_ = tensor_class_.attr("storage_offset");
  py::object nbytes_ = torch_.attr("UntypedStorage").attr("nbytes");
  py::str dict_name_{"__dict__"};
  py::str cache_name_{kCacheAttribute};
  py::str dtype_name_{"dtype"};
  py::str is_cpu_name_{"is_cpu"};
};

}  // namespace fsconv
