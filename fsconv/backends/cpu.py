"""The C++ kernels in csrc/. They take any strides, and sum in float32."""

from functools import lru_cache
from importlib import import_module

from torch import Tensor

from fsconv.backends.geometry import Geometry, Ints

try:
    _C = import_module("fsconv._C")  # after torch, so that it shares torch's OpenMP threads
except ModuleNotFoundError:
    raise ImportError(
        "fsconv was imported from a clone in which its C++ kernels are not built: "
        "run `pip install -e .` there, or start Python in another folder"
    ) from None

instruction_set = _C.instruction_set
instruction_sets = _C.instruction_sets
set_instruction_set = _C.set_instruction_set
burn = _C.burn  # runs so many rounds of bare multiply-adds on all threads, and returns their FLOPs


@lru_cache(maxsize=1024)
def _taps(geometry: Geometry) -> object:
    return _C.Taps(*geometry.in_3d())


def _window(pool: Ints) -> Ints:
    return (1, 1, *pool)[-3:]


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: Geometry) -> None:
    _C.convolve(x, weight, bias, out, _taps(geometry), False)


def input_grad(grad: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: Geometry) -> None:
    _C.convolve(grad, weight, bias, out, _taps(geometry), True)


def weight_grad(x: Tensor, grad: Tensor, weight_out: Tensor, bias_out: Tensor, geometry: Geometry) -> None:
    _C.weight_gradient(x, grad, weight_out, bias_out, _taps(geometry))


def forward_pool(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    positions: Tensor,
    geometry: Geometry,
    pool: Ints,
) -> None:
    _C.convolve_pool(x, weight, bias, out, positions, _taps(geometry), _window(pool))


def unpool(grad: Tensor, out: Tensor, positions: Tensor, full: Tensor, pool: Ints) -> None:
    _C.unpool(grad, out, positions, full, _window(pool))


def backward_pool(tensors: tuple[Tensor, ...], geometry: Geometry, pool: Ints) -> bool:
    """A fused block's gradients from the non-zeros alone; False where the dense kernels must do it.

    `tensors` are the gradient, output, positions, input and weight, and then the input, weight and bias
    gradients to fill, each empty if it is not needed.
    """
    return _C.sparse_backward(*tensors, _taps(geometry), _window(pool))
