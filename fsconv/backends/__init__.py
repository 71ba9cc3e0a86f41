"""Which kernels serve a tensor. `reference` documents the functions that every back end has."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

import torch

_MODULES = {"reference": "reference", "cpu": "cpu", "triton": "gpu"}
_KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_forced: str | None = None


def select(tensor: torch.Tensor) -> ModuleType:
    """The back end for this tensor's device and dtype."""
    return _select(tensor.device, tensor.dtype, _forced)


@contextmanager
def use(name: str) -> Iterator[None]:
    """Forces "reference", "cpu" or "triton" on the whole process, for tests and comparisons."""
    global _forced
    if name not in _MODULES:
        raise ValueError(f"unknown back end {name!r}; choose from {', '.join(_MODULES)}")
    before, _forced = _forced, name
    try:
        yield
    finally:
        _forced = before


def describe() -> list[tuple[str, str]]:
    """(tensors, what serves them) for this machine."""
    from fsconv.backends import cpu

    dtypes = "float32, bfloat16, float16"
    rows = [(f"cpu: {dtypes}", f"C++ kernels, {cpu.instruction_set()}, {torch.get_num_threads()} threads")]
    for index in range(torch.cuda.device_count()):
        served = "Triton kernels" if _has_triton(torch.device("cuda", index)) else "reference (plain torch)"
        rows.append((f"cuda:{index} ({torch.cuda.get_device_name(index)}): {dtypes}", served))
    if not torch.cuda.is_available():
        rows.append(("cuda", "no GPU found"))
    return [*rows, ("other dtypes and devices", "reference (plain torch)")]


def _has_triton(device: torch.device) -> bool:
    """The Triton kernels are written for NVIDIA's Ampere and later."""
    if device.type != "cuda" or torch.version.cuda is None:
        return False
    return torch.cuda.get_device_capability(device) >= (8, 0) and find_spec("triton") is not None


@cache
def _select(device: torch.device, dtype: torch.dtype, forced: str | None) -> ModuleType:
    native = "cpu" if device.type == "cpu" else "triton" if _has_triton(device) else "reference"
    name = (forced or native) if dtype in _KERNEL_DTYPES else "reference"
    return import_module(f"fsconv.backends.{_MODULES[name]}")
