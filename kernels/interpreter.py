"""Runs plans on CPU tensors in Triton's interpreter (TRITON_INTERPRET=1), which is how they are tested."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from .numerics import INTERPRETED
from .plan import Launch, Machine, Plan, TensorMap, TritonKernel, View

# Hopper's tiles on so few multiprocessors that small tests fill them.
MACHINE = Machine(capability=90, num_sms=2, shared_bytes=232448)


def run_plan(plan: Plan, tensors: Sequence[Tensor | None]) -> None:
    if not INTERPRETED:
        raise RuntimeError("the GPU kernels take CPU tensors only with TRITON_INTERPRET=1 in the environment")
    slots = [*tensors, *map(new_scratch, plan.buffers)]
    for launch in plan.launches:
        run_launch(launch, slots)


def new_scratch(buffer: View) -> Tensor:
    """A buffer in which a read before any write shows."""
    return torch.full(buffer.sizes, torch.nan if buffer.dtype.is_floating_point else 99, dtype=buffer.dtype)


def run_launch(launch: Launch, slots: Sequence[Any]) -> None:
    assert isinstance(launch.kernel, TritonKernel)
    arguments = [_bind(argument, slots) for argument in launch.arguments]
    launch.kernel.function[launch.blocks,](*arguments, launch.kernel.config)


def _bind(argument: Any, slots: Sequence[Any]) -> Any:
    if isinstance(argument, View):
        return slots[argument.slot]
    if isinstance(argument, TensorMap):
        view = argument.view
        outermost_first = [list(values[::-1]) for values in (view.sizes, view.strides, argument.box)]
        return TensorDescriptor(slots[view.slot], *outermost_first)
    return argument
