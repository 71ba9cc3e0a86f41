"""The Triton back end: it plans each pass once for given sizes and strides, and then replays the plan.

Tensors are (N, C, *spatial) with any strides. CPU tensors work under TRITON_INTERPRET=1.
"""

from collections.abc import Callable
from functools import cache, lru_cache
from math import prod
from typing import Any

import torch
from torch import Tensor

from ..kernels.forward import Output, backward_walk, by_groups, forward_walk, plan_conv
from ..kernels.launch import VECTOR_BYTES, Machine, Plan, View
from ..kernels.pool import plan_unpool
from ..kernels.weight_grad import plan_weight_grad
from .geometry import Geometry, Ints

# Hopper's tiles on so few processors that small tests fill them.
INTERPRETER = Machine(capability=90, processors=2, shared_bytes=232448)


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: Geometry) -> None:
    """Fill `out` (N, C_out, *output size) with the convolution of `x` plus the bias."""
    _run(_plan_forward, (x, weight, bias, None, out), geometry, None)


def forward_pool(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    positions: Tensor,
    geometry: Geometry,
    pool: Ints,
) -> None:
    """Fill `out` with max_pool(relu(convolution)), and `positions` with each window's chosen cell."""
    _run(_plan_forward, (x, weight, bias, positions if prod(pool) > 1 else None, out), geometry, tuple(pool))


def input_grad(grad: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: Geometry) -> None:
    """Fill `out` (N, C_in, *input size) with the transposed convolution of `grad` plus the bias."""
    if len(backward_walk(geometry.offsets, geometry.stride).origins) < prod(geometry.stride):
        # A very large stride leaves most positions in phases that no tap reaches and no program visits.
        if bias is None:
            out.zero_()
        else:
            out.movedim(1, -1).copy_(bias)
    _run(_plan_input_grad, (grad, weight, bias, out), geometry)


def weight_grad(x: Tensor, grad: Tensor, weight_out: Tensor, bias_out: Tensor, geometry: Geometry) -> None:
    """Fill `weight_out` (C_out, C_in / groups, taps) and `bias_out` (C_out,) with their gradients."""
    _run(plan_weight_grad, (x, grad, weight_out, bias_out), geometry.offsets, geometry.stride)


def unpool(grad: Tensor, out: Tensor, positions: Tensor, full: Tensor, pool: Ints) -> None:
    """Fill `full` with the gradient before ReLU and the pool, from what `forward_pool` gave."""
    _run(plan_unpool, (grad, positions if prod(pool) > 1 else out, full), tuple(pool))


def backward_pool(tensors: Any, geometry: Geometry, pool: Ints) -> bool:
    return False


def _plan_forward(
    plan: Plan,
    x: View,
    weight: View,
    bias: View | None,
    positions: View | None,
    out: View,
    geometry: Geometry,
    pool: Ints | None,
) -> None:
    walk = forward_walk(geometry.offsets, geometry.stride)
    plan_conv(plan, x, by_groups(weight, geometry.groups), walk, Output(out, bias, pool, positions))


def _plan_input_grad(
    plan: Plan, grad: View, weight: View, bias: View | None, out: View, geometry: Geometry
) -> None:
    walk = backward_walk(geometry.offsets, geometry.stride)
    plan_conv(plan, grad, by_groups(weight, geometry.groups, transposed=True), walk, Output(out, bias))


@cache
def _machine(device: int) -> Machine:
    if device < 0:
        return INTERPRETER
    gpu: Any = torch.cuda.get_device_properties(device)  # torch's stubs lack one of these fields
    return Machine(10 * gpu.major + gpu.minor, gpu.multi_processor_count, gpu.shared_memory_per_block_optin)


def _allows_tf32(device: int) -> bool:
    """What torch's own convolution would do. The older `allow_tf32` raises once the newer flag is set."""
    return device >= 0 and torch.backends.cudnn.conv.fp32_precision == "tf32"  # type: ignore[attr-defined]


@lru_cache(maxsize=4096)
def _plan(
    planner: Callable[..., None], device: int, tf32: bool, layouts: tuple[Any, ...], settings: tuple[Any, ...]
) -> Plan:
    plan = Plan(_machine(device), tf32, len(layouts))
    views = [layout and View(slot, tuple(layout[0]), *layout[1:]) for slot, layout in enumerate(layouts)]
    planner(plan, *views, *settings)
    return plan


def _run(planner: Callable[..., None], tensors: tuple[Any, ...], *settings: Any) -> None:
    """Run the plan for these tensors. Its key holds all that its compiled kernels assume about them."""
    device = tensors[0].get_device()
    tf32 = tensors[0].dtype == torch.float32 and _allows_tf32(device)
    layouts = [
        None if t is None else (t.shape, t.stride(), t.dtype, t.data_ptr() % VECTOR_BYTES == 0)
        for t in tensors
    ]
    plan = _plan(planner, device, tf32, tuple(layouts), settings)
    if device < 0 or device == torch.cuda.current_device():
        plan.run(tensors)
    else:  # Triton launches on the current device, whatever the tensors say
        with torch.cuda.device(device):
            plan.run(tensors)
