"""Plans: the launches of one pass, worked out once for given sizes and strides and then replayed."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import torch

from .numerics import constant

Ints = tuple[int, ...]

VECTOR_BYTES = 16  # the widest load, and the alignment that Triton specialises pointers on
# Indices are 32-bit while every tensor ends below this; the margin covers the last tile's overhang.
INDEX_LIMIT = 2**31 - 2**20


class Machine(NamedTuple):
    """What tile choice needs to know of a GPU."""

    capability: int  # 90 for sm_90
    processors: int
    shared_bytes: int  # the most that one block may use


class View(NamedTuple):
    """A tensor without its data. `slot` is its place among a plan's arguments and scratch buffers."""

    slot: int
    sizes: Ints
    strides: Ints
    dtype: torch.dtype
    aligned: bool  # whether it starts on a multiple of VECTOR_BYTES

    @property
    def extent(self) -> int:
        """A bound on both its element count and its offsets."""
        last = sum((size - 1) * stride for size, stride in zip(self.sizes, self.strides, strict=True))
        return max(last + 1, prod(self.sizes))

    @property
    def vector(self) -> int:
        """Elements in the widest load."""
        return VECTOR_BYTES // self.dtype.itemsize

    @property
    def planar(self) -> bool:
        """Whether, as (N, C, *spatial), neighbouring pixels lie closer than neighbouring channels."""
        steps = [step for size, step in zip(self.sizes[2:], self.strides[2:], strict=True) if size > 1]
        return self.sizes[1] == 1 or min(steps, default=self.strides[1]) < self.strides[1]


@dataclass
class Launch:
    kernel: Any
    programs: int
    slots: tuple[int | None, ...]  # the kernel's leading arguments; None for a tensor that it goes without
    arguments: tuple[Any, ...]
    config: Any
    options: dict[str, int]
    compiled: Any = None


class Plan:
    """Launches on the current stream, with scratch buffers that live for one call.

    Nothing stays on the device between calls and nothing is copied from the host, so a CUDA graph can
    capture any call, the first included.
    """

    def __init__(self, machine: Machine, tf32: bool, tensors: int) -> None:
        self.machine = machine
        self.tf32 = tf32
        self.tensors = tensors
        self.buffers: list[tuple[int, torch.dtype]] = []
        self.launches: list[Launch] = []

    def scratch(self, sizes: Ints, dtype: torch.dtype) -> View:
        """A new contiguous buffer."""
        self.buffers.append((prod(sizes), dtype))
        strides = tuple(prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
        return View(self.tensors + len(self.buffers) - 1, sizes, strides, dtype, True)

    def add(
        self,
        kernel: Any,
        programs: int,
        views: tuple[View | None, ...],
        numbers: tuple[Any, ...],
        config: Any,
    ) -> None:
        """Launch `kernel(*views, *numbers, config)` with the warps and stages of `config.tile`.

        The grid has one axis, because CUDA's other two end at 65,535.
        """
        slots = tuple(view and view.slot for view in views)
        options = {"num_warps": config.tile.warps, "num_stages": config.tile.stages, "enable_fp_fusion": True}
        if config.tile.stages > 1:
            # Left to itself, ptxas spills to make room for blocks that shared memory would not admit.
            options["maxnreg"] = 255
        self.launches.append(Launch(kernel, programs, slots, (*numbers, constant(config)), config, options))

    def run(self, tensors: tuple[Any, ...]) -> None:
        """Launch on tensors like those planned for; the last one's device must be the current one."""
        tensors += tuple([tensors[-1].new_empty(size, dtype=dtype) for size, dtype in self.buffers])
        for launch in self.launches:
            pointers = [None if slot is None else tensors[slot] for slot in launch.slots]
            if launch.compiled is not None:
                launch.compiled(*pointers, *launch.arguments)
                continue
            grid = (launch.programs, 1, 1)
            binary = launch.kernel[grid](*pointers, *launch.arguments, **launch.options)
            # Later calls skip Triton's search for the binary, which costs more than the launch itself.
            launch.compiled = binary and binary[grid]


def needs_wide(*views: View | None, reach: int = 0) -> bool:
    """Whether a kernel over these tensors, whose coordinates stay below `reach`, needs 64-bit indices."""
    return max(reach, *(view.extent for view in views if view)) >= INDEX_LIMIT
