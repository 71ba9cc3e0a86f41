"""What the ops ask of a back end. A back end is a module with the functions of `Backend`.

Feature maps are (N, C, *spatial) with any strides, and weights are (C_out, C_in / groups, taps). The ops
check the arguments, allocate the outputs and deal with empty tensors. A back end fills its outputs whole.
"""

from typing import Any, NamedTuple, Protocol

from torch import Tensor

from fsconv.backends.geometry import Geometry, Ints

# The position that a fused block records for a pool window in which ReLU let nothing through.
BLOCKED = 255


class KernelChoice(NamedTuple):
    """The kernel that serves one pass, and the sizes of its tile, in words for people."""

    kernel: str
    tile: str = ""


class PoolBackward(NamedTuple):
    """The tensors of a fused block's backward pass. A gradient that is not needed is empty."""

    grad: Tensor
    out: Tensor  # empty with a pool, since the positions then say where ReLU blocked
    positions: Tensor  # empty without a pool
    x: Tensor
    weight: Tensor
    x_grad: Tensor
    weight_grad: Tensor
    bias_grad: Tensor


class Backend(Protocol):
    def forward(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: Geometry
    ) -> None:
        """Fill `out` (N, C_out, *output size) with the convolution of `x`, plus the bias."""

    def input_grad(
        self, grad: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: Geometry
    ) -> None:
        """Fill `out` (N, C_in, *input size) with the transposed convolution of `grad`, plus the bias."""

    def weight_grad(
        self, x: Tensor, grad: Tensor, weight_out: Tensor, bias_out: Tensor, geometry: Geometry
    ) -> None:
        """Fill `weight_out` and `bias_out` (C_out,) with the gradients of the weight and the bias."""

    def forward_pool(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        out: Tensor,
        positions: Tensor,
        geometry: Geometry,
        pool: Ints,
    ) -> None:
        """Fill `out` with max_pool(relu(convolution)), and `positions` with where each maximum lies.

        A position is a row-major index into the pool window, or `BLOCKED` where the output is zero. As in
        torch, the first of equal values wins, and so does the last NaN. Without a pool, `positions` is empty.
        """

    def unpool(self, grad: Tensor, out: Tensor, positions: Tensor, full: Tensor, pool: Ints) -> None:
        """Fill `full` with the gradient of the convolution's output, from that of `forward_pool`'s.

        With a pool it reads `positions`, and without one `out`. The other may be empty.
        """

    def backward_pool(self, tensors: PoolBackward, geometry: Geometry, pool: Ints) -> bool:
        """Fill a fused block's gradients in one go, or return False.

        After False, the caller runs `unpool`, `input_grad` and `weight_grad` in turn.
        """

    def choose(self, name: str, *arguments: Any) -> KernelChoice:
        """The kernel that the function `name` of this back end runs when it is given `arguments`."""
