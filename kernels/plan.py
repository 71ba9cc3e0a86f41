"""Plans: the launches of one pass, worked out once for given sizes and strides. A plan holds no data."""

from math import prod
from typing import Any, NamedTuple

import torch

from fsconv.backends.base import KernelChoice
from fsconv.shape import Ints

VECTOR_BYTES = 16  # the widest load, and the alignment that a kernel may be compiled for
# Indices are 32-bit while every tensor ends below this; the margin covers the last tile's overhang.
INDEX_LIMIT = 2**31 - 2**20


class Machine(NamedTuple):
    """What the choice of kernels and tiles needs to know of a GPU."""

    capability: int  # 90 for sm_90
    num_sms: int
    shared_bytes: int  # the most that one block may use
    halo_dtypes: tuple[torch.dtype, ...] = ()  # those that the halo kernels may serve; float32 means TF32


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

    def permute(self, *axes: int) -> "View":
        sizes = tuple(self.sizes[axis] for axis in axes)
        return self._replace(sizes=sizes, strides=tuple(self.strides[axis] for axis in axes))


class TensorMap(NamedTuple):
    """A kernel argument: how the copy engine (TMA) moves boxes of a tensor to or from shared memory.

    The axes go from the innermost, whose stride is 1, outwards. Cells outside the tensor load as zeros, and
    are not stored. A row of the box has 64 or 128 bytes, and is swizzled over that width.
    """

    view: View
    box: Ints
    round_to_tf32: bool = False


class TritonKernel(NamedTuple):
    """A Triton function, and its last argument: constants, whose `tile` has the warps and stages."""

    function: Any
    config: Any


class CudaKernel(NamedTuple):
    """The function `name` of the file `name`.cu, compiled with `constants` as its "constants.h"."""

    name: str
    constants: str
    threads: int
    shared_bytes: int


class Launch(NamedTuple):
    """A kernel on a grid of one axis, because CUDA's other two end at 65,535.

    An argument is a `View` or a `TensorMap`. A Triton kernel also takes None for a tensor that it goes
    without, integers, and tuples of those. A CUDA kernel takes any other argument as its bytes.
    """

    kernel: TritonKernel | CudaKernel
    blocks: int
    arguments: tuple[Any, ...]


class Plan:
    """Launches for the current stream, with scratch buffers that live for one call.

    Nothing stays on the device between calls and nothing is copied from the host, so a CUDA graph can
    capture any call, the first included.
    """

    def __init__(self, machine: Machine, tf32: bool, tensor_count: int) -> None:
        self.machine = machine
        self.tf32 = tf32
        self.tensor_count = tensor_count
        self.buffers: list[View] = []
        self.launches: list[Launch] = []
        self.choice = KernelChoice("")  # the launch that does the pass's main work

    def is_strict(self, dtype: torch.dtype) -> bool:
        """Whether products of this dtype must keep all of float32's bits."""
        return dtype == torch.float32 and not self.tf32

    def scratch(self, sizes: Ints, dtype: torch.dtype) -> View:
        """A new contiguous buffer."""
        strides = tuple(prod(sizes[axis + 1 :]) for axis in range(len(sizes)))
        self.buffers.append(View(self.tensor_count + len(self.buffers), sizes, strides, dtype, True))
        return self.buffers[-1]

    def add(self, function: Any, blocks: int, arguments: tuple[Any, ...], config: Any) -> None:
        """Launch the Triton kernel `function(*arguments, config)`."""
        self.launches.append(Launch(TritonKernel(function, config), blocks, arguments))


def needs_int64_index(*views: View | None, reach: int = 0) -> bool:
    """Whether a kernel over these tensors, whose coordinates stay below `reach`, needs 64-bit indices."""
    return max(reach, *(view.extent for view in views if view)) >= INDEX_LIMIT


def round_up(size: int, unit: int) -> int:
    return size + -size % unit
