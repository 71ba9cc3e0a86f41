"""The back end that calls the C++ kernels in csrc/. They take any strides, and sum in float32.

`base.Backend` documents the passes, and docs/cpu.md the kernels.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from typing import Any

from torch import Tensor

from fsconv.backends.base import KernelChoice, PoolBackward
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
has_bf16_dot = _C.has_bf16_dot  # whether this instruction set can run "gemm_bf16" on this CPU
fma_peak = _C.fma_peak  # runs so many rounds of bare multiply-adds on all threads, and returns their FLOPs
same_bytes = _C.same_bytes  # whether two contiguous tensors hold the same bytes

KERNELS: tuple[str, ...] = _C.KERNELS

# A choice as the C++ gives it: the kernel's index in KERNELS, and the rows and columns of its tile.
# For "winograd" the outputs of a patch follow, and then the multiplications that they take.
_NativeChoice = list[int]

# For each kernel: what the rows of its tile are, what its columns are, and which of them come in vectors.
_CONVOLUTION_TILES = {
    "gemm": ("pixel", "channel", "columns"),
    "gemm_bf16": ("pixel", "channel", "columns"),
    "gemm_grouped": ("pixel", "group", "columns"),
    "gemm_dot": ("pixel", "channel", "neither"),
    "planar": ("pixel", "channel", "rows"),
    "depthwise": ("pixel", "group", "columns"),
    "winograd": ("patch", "channel", "columns"),
}
_GRADIENT_TILES = {
    "gemm": ("input channel", "output channel", "columns"),
    "gemm_bf16": ("input channel", "output channel", "columns"),
    "gemm_grouped": ("input channel", "group", "columns"),
    "gemm_dot": ("input channel", "output channel", "rows"),
    "planar": ("weight", "output channel", "neither"),
    "depthwise": ("tap", "group", "columns"),
    "winograd": ("input channel", "output channel", "columns"),
    "sparse": ("tap", "input channel", "columns"),
}

_log: list[tuple[str, KernelChoice]] | None = None  # set by `record_kernels`


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: Geometry) -> None:
    _record("forward", _C.forward(x, weight, bias, out, _native(geometry), False))


def input_grad(grad: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: Geometry) -> None:
    _record("input_grad", _C.input_grad(grad, weight, bias, out, _native(geometry), False))


def weight_grad(x: Tensor, grad: Tensor, weight_out: Tensor, bias_out: Tensor, geometry: Geometry) -> None:
    _record("weight_grad", _C.weight_grad(x, grad, weight_out, bias_out, _native(geometry), False))


def forward_pool(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    positions: Tensor,
    geometry: Geometry,
    pool: Ints,
) -> None:
    choice = _C.forward_pool(x, weight, bias, out, positions, _native(geometry), _in_3d(pool), False)
    _record("forward_pool", choice)


def unpool(grad: Tensor, out: Tensor, positions: Tensor, full: Tensor, pool: Ints) -> None:
    _C.unpool(grad, out, positions, full, _in_3d(pool))


def backward_pool(tensors: PoolBackward, geometry: Geometry, pool: Ints) -> bool:
    choice = _C.backward_pool(*tensors, _native(geometry), _in_3d(pool), False)
    if choice is None:
        return False
    _record("backward_pool", choice)
    return True


def keep_packed(weight: Tensor) -> Tensor:
    """Lets the kernels keep this weight's packed forms for as long as it lives. It must never change."""
    setattr(weight, _C.CACHE_ATTRIBUTE, _C.PanelCache())
    return weight


def share_packed(weight: Tensor, alias: Tensor) -> Tensor:
    """Returns `alias`, which has the values of a weight from `keep_packed`, and now its packed forms too."""
    setattr(alias, _C.CACHE_ATTRIBUTE, getattr(weight, _C.CACHE_ATTRIBUTE))
    return alias


def choose(name: str, *arguments: Any) -> KernelChoice:
    """The kernel that the pass `name` runs on these arguments, if all their values are finite."""
    if name == "unpool":
        return KernelChoice("unpool")
    dry_run = True  # the last argument of each pass of `_C`
    if name == "backward_pool":
        tensors, geometry, pool = arguments
        choice = _C.backward_pool(*tensors, _native(geometry), _in_3d(pool), dry_run)
    elif name == "forward_pool":
        *tensors, geometry, pool = arguments
        choice = _C.forward_pool(*tensors, _native(geometry), _in_3d(pool), dry_run)
    else:
        *tensors, geometry = arguments
        choice = getattr(_C, name)(*tensors, _native(geometry), dry_run)
    return KernelChoice("none") if choice is None else _describe(name, choice)


@contextmanager
def force_kernel(kernel: str) -> Iterator[None]:
    """Makes the whole process run one of `KERNELS` whatever it costs, for tests and comparisons.

    A pass that this kernel cannot compute runs an implicit GEMM. `record_kernels` shows which did.
    """
    if kernel not in KERNELS:
        raise ValueError(f"unknown CPU kernel {kernel!r}; choose from {', '.join(KERNELS)}")
    before = _C.force_kernel(KERNELS.index(kernel))
    try:
        yield
    finally:
        _C.force_kernel(before)


@contextmanager
def record_kernels() -> Iterator[list[tuple[str, KernelChoice]]]:
    """Gives a list to which each pass but `unpool`, in any thread, adds its name and the kernel that ran."""
    global _log
    before = _log
    _log = []
    try:
        yield _log
    finally:
        _log = before


def _record(name: str, choice: _NativeChoice) -> None:
    if _log is not None:
        _log.append((name, _describe(name, choice)))


def _describe(name: str, choice: _NativeChoice) -> KernelChoice:
    index, rows, columns, *patch = choice
    kernel = KERNELS[index]
    tiles = _GRADIENT_TILES if name in ("weight_grad", "backward_pool") else _CONVOLUTION_TILES
    row_unit, column_unit, in_vectors = tiles[kernel]
    if in_vectors == "rows":
        rows *= _C.lanes()
    elif in_vectors == "columns":
        columns *= _C.lanes()
    tile = f"{_counted(rows, row_unit)} x {_counted(columns, column_unit)}"
    if patch:
        outputs, products = patch
        tile += f", {products} products for {outputs} pixels"
    return KernelChoice(kernel, tile)


def _counted(count: int, unit: str) -> str:
    plural = "patches" if unit == "patch" else f"{unit}s"
    return f"1 {unit}" if count == 1 else f"{count} {plural}"


@lru_cache(maxsize=1024)
def _native(geometry: Geometry) -> object:
    full = geometry.in_3d()
    return _C.Geometry(full.offsets, full.stride, full.groups)


def _in_3d(pool: Ints) -> Ints:
    return (1, 1, *pool)[-3:]
