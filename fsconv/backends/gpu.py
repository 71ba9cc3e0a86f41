"""The GPU back end: it plans each pass once for given sizes and strides, and then replays the plan.

`base.Backend` says what each function does. CPU tensors work under TRITON_INTERPRET=1.
"""

import os
import warnings
from collections.abc import Callable
from functools import cache, lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from fsconv.backends.base import KernelChoice, PoolBackward
from fsconv.backends.geometry import Geometry
from fsconv.backends.reference import fill_with_bias
from fsconv.kernels import compiler, interpreter, launcher, passes, tables
from fsconv.kernels.plan import VECTOR_BYTES, Machine, Plan, View
from fsconv.kernels.walk import backward_walk
from fsconv.shape import Ints
from fsconv.torch_internals import current_stream

HOPPER = 90
Planner = Callable[..., None]


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: Geometry) -> None:
    _run(passes.forward, (x, weight, bias, out), geometry)


def input_grad(grad: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: Geometry) -> None:
    phases = prod(geometry.stride)
    if phases > 1 and len(backward_walk(geometry.offsets, geometry.stride).origins) < phases:
        # A very large stride leaves most positions in phases that no tap reaches and no block visits.
        fill_with_bias(out, bias)
    _run(passes.input_grad, (grad, weight, bias, out), geometry)


def weight_grad(x: Tensor, grad: Tensor, weight_out: Tensor, bias_out: Tensor, geometry: Geometry) -> None:
    _run(passes.weight_grad, (x, grad, weight_out, bias_out), geometry)


def forward_pool(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    positions: Tensor,
    geometry: Geometry,
    pool: Ints,
) -> None:
    _run(passes.forward_pool, (x, weight, bias, out, positions), geometry, pool)


def unpool(grad: Tensor, out: Tensor, positions: Tensor, full: Tensor, pool: Ints) -> None:
    _run(passes.unpool, (grad, out, positions, full), pool)


def backward_pool(tensors: PoolBackward, geometry: Geometry, pool: Ints) -> bool:
    return False


def choose(name: str, *arguments: Any) -> KernelChoice:
    return plan_of(name, *arguments).choice


def plan_of(name: str, *arguments: Any) -> Plan:
    """The plan that the function `name` of this module follows for these arguments."""
    tensors = [argument for argument in arguments if argument is None or isinstance(argument, Tensor)]
    return _plan(getattr(passes, name), arguments[len(tensors) :], *_identify(tensors)[:-1])


def describe(device: int) -> str:
    dtypes = [str(dtype).removeprefix("torch.") for dtype in _machine(device).halo_dtypes]
    if dtypes:
        return f"Triton kernels, and CUDA halo kernels for {', '.join(dtypes)}"
    return "Triton kernels"


def try_kernel(device: int) -> None:
    """Compile a small Triton kernel and load it, to find out whether this machine can."""
    plan = Plan(_machine(device), tf32=False, tensor_count=0)
    tables.write_to_memory(plan, [0])
    launcher.LoadedPlan(plan, device)


@cache
def _machine(device: int) -> Machine:
    if device < 0:
        return interpreter.MACHINE
    gpu: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack one of these fields
    capability = 10 * gpu.major + gpu.minor
    halo_dtypes = _halo_dtypes(device) if capability == HOPPER else ()
    return Machine(capability, gpu.multi_processor_count, gpu.shared_memory_per_block_optin, halo_dtypes)


def _halo_dtypes(device: int) -> tuple[torch.dtype, ...]:
    try:
        cubin, _ = compiler.run_nvrtc(b'extern "C" __global__ void probe() {}', "probe", {})
        launcher.load_function(compiler.Binary("probe", cubin, threads=1, shared_bytes=0), device)
    except RuntimeError as error:
        warnings.warn(f"fsconv uses its slower Triton kernels, since NVRTC cannot: {error}", stacklevel=2)
        return ()
    # TF32 takes another matrix instruction, which has not yet been checked on a GPU.
    tf32 = (torch.float32,) if os.environ.get("FSCONV_HALO_TF32") == "1" else ()
    return torch.bfloat16, torch.float16, *tf32


def _allows_tf32(device: int) -> bool:
    """What torch's own convolution would do. The older `allow_tf32` raises once the newer flag is set."""
    return device >= 0 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


def _identify(tensors: Any) -> tuple[int, bool, tuple[Any, ...], list[int]]:
    """All that a plan assumes of its tensors (the device, TF32 and their layouts), and their addresses."""
    layouts: list[Any] = []
    addresses = []
    for tensor in tensors:
        if tensor is None:
            layouts.append(None)
            addresses.append(0)
        else:
            address = tensor.data_ptr()
            layouts.append((tensor.shape, tensor.stride(), tensor.dtype, address % VECTOR_BYTES == 0))
            addresses.append(address)
    device = tensors[0].get_device()
    tf32 = tensors[0].dtype == torch.float32 and _allows_tf32(device)
    return device, tf32, tuple(layouts), addresses


def _plan(
    planner: Planner, settings: tuple[Any, ...], device: int, tf32: bool, layouts: tuple[Any, ...]
) -> Plan:
    plan = Plan(_machine(device), tf32, len(layouts))
    views: list[View | None] = [None] * len(layouts)
    for slot, layout in enumerate(layouts):
        if layout is not None:
            sizes, strides, dtype, aligned = layout
            views[slot] = View(slot, tuple(sizes), strides, dtype, aligned)
    planner(plan, *views, *settings)
    return plan


@lru_cache(maxsize=4096)
def _loaded_plan(
    planner: Planner, settings: tuple[Any, ...], device: int, tf32: bool, layouts: tuple[Any, ...]
) -> launcher.LoadedPlan:
    return launcher.LoadedPlan(_plan(planner, settings, device, tf32, layouts), device)


def _run(planner: Planner, tensors: tuple[Any, ...], *settings: Any) -> None:
    device, tf32, layouts, addresses = _identify(tensors)
    if device < 0:
        interpreter.run_plan(_plan(planner, settings, device, tf32, layouts), tensors)
    else:
        plan = _loaded_plan(planner, settings, device, tf32, layouts)
        plan.run(tensors[0], addresses, current_stream(device))
