"""The bird networks' first dense layer, whose weight is far larger than a batch."""

from typing import Any

import torch
from torch import Tensor, nn

from fsconv.functional import conv1d, conv_transpose1d
from fsconv.shape import Shape
from fsconv.torch_internals import is_transformed

_POINT = Shape([0])
_LEAST_WEIGHTS, _MOST_ROWS = 2**22, 64


class LargeLinear(nn.Linear):
    """`nn.Linear`, which on the CPU streams a large weight through the convolution kernels.

    The weight plays the image and the batch plays the filters, so the weight is read where it lies, and its
    gradient gets huge pages. BLAS would repack it on every call.
    """

    def forward(self, input: Tensor) -> Tensor:
        if not _suits(input, self.weight):
            return super().forward(input)
        out = _Product.apply(input, self.weight)
        return out if self.bias is None else out + self.bias


class _Product(torch.autograd.Function):
    """x (N, in) @ weight (out, in).T"""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return conv1d(
            weight.T, x.unsqueeze(2), _POINT
        ).clone()  # autograd forbids in-place ops on a view made here

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        dx = grad @ weight if ctx.needs_input_grad[0] else None
        if not ctx.needs_input_grad[1]:
            return dx, None
        return dx, conv_transpose1d(grad, x.unsqueeze(2), _POINT, channels_last=True).T


def _suits(x: Tensor, weight: Tensor) -> bool:
    traced = torch.compiler.is_compiling() or torch.jit.is_tracing() or not isinstance(x, Tensor)
    if traced or is_transformed(x):
        return False
    plain = weight.is_cpu and weight.dtype == torch.float32 and not torch.is_autocast_enabled("cpu")
    return plain and x.ndim == 2 and len(x) <= _MOST_ROWS and weight.numel() >= _LEAST_WEIGHTS
