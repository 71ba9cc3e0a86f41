"""Which back end serves a tensor."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from typing import Any

import torch

from fsconv.backends.base import Backend

_MODULES = {
    "reference": "fsconv.backends.reference",
    "cpu": "fsconv.backends.cpu",
    "triton": "fsconv.backends.gpu",
}
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_OLDEST_GPU = (8, 0)  # Ampere
_forced: str | None = None
_wrap: Callable[[Backend], Any] | None = None


def select(tensor: torch.Tensor) -> Backend:
    """The back end for this tensor's device and dtype."""
    backend = _select(tensor.device, tensor.dtype, _forced)
    return backend if _wrap is None else _wrap(backend)


def name_of(backend: Any) -> str:
    """The name by which `use` knows a back end."""
    return next(name for name, module in _MODULES.items() if module == backend.__name__)


@contextmanager
def use(name: str) -> Iterator[None]:
    """Force the back end "reference", "cpu" or "triton" on the whole process, for tests and comparisons."""
    global _forced
    if name not in _MODULES:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(_MODULES)}")
    before, _forced = _forced, name
    try:
        yield
    finally:
        _forced = before


@contextmanager
def wrapped(wrap: Callable[[Backend], Any]) -> Iterator[None]:
    """Have `select` return `wrap(backend)`, in all threads, since a GPU's backward pass has its own."""
    global _wrap
    before, _wrap = _wrap, wrap
    try:
        yield
    finally:
        _wrap = before


def describe() -> list[tuple[str, str]]:
    """(tensors, what serves them) for this machine."""
    from fsconv.backends import cpu

    dtypes = "float32, bfloat16, float16"
    rows = [(f"cpu: {dtypes}", f"C++ kernels, {cpu.instruction_set()}, {torch.get_num_threads()} threads")]
    for index in range(torch.cuda.device_count()):
        rows.append((f"cuda:{index} ({torch.cuda.get_device_name(index)}): {dtypes}", _describe_gpu(index)))
    if not torch.cuda.is_available():
        rows.append(("cuda", "no GPU found"))
    return [*rows, ("other dtypes and devices", "reference (plain torch)")]


def _describe_gpu(index: int) -> str:
    if obstacle := _gpu_obstacle(index):
        return f"reference (plain torch), because {obstacle}"
    return import_module(_MODULES["triton"]).describe(index)


@cache
def _gpu_obstacle(index: int) -> str | None:
    """Why the GPU kernels cannot run on this device, or None. It finds out by compiling and loading one."""
    if torch.version.cuda is None or torch.cuda.get_device_capability(index) < _OLDEST_GPU:
        return "the GPU kernels need NVIDIA's Ampere or later"
    try:
        import_module(_MODULES["triton"]).try_kernel(index)
    except ImportError as error:
        return f"the GPU kernels lack a package ({error}): pip install triton cuda-bindings"
    except Exception as error:  # Triton's compiler, its assembler and the driver each have their own kinds
        return f"the GPU kernels cannot start: {error!r}"
    return None


@cache
def _gpu_backend(index: int) -> str:
    if obstacle := _gpu_obstacle(index):
        warnings.warn(f"fsconv runs plain torch on cuda:{index}, which is slower: {obstacle}", stacklevel=2)
        return "reference"
    return "triton"


@cache
def _select(device: torch.device, dtype: torch.dtype, forced: str | None) -> Any:
    if dtype not in _KERNEL_DTYPES:
        name = "reference"
    elif forced:
        name = forced
    elif device.type == "cuda":
        name = _gpu_backend(device.index)
    else:
        name = "cpu" if device.type == "cpu" else "reference"
    return import_module(_MODULES[name])
