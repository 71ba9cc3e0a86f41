"""The gradient at the holes, for layers that zero their holes outside autograd.

After `self.weight.data *= self.mask` a stock layer still has gradients in its holes. The next call wipes the
update, but clipping by norm and rules for regrowing taps read those gradients. By linearity,

    conv(x, w) = conv(x, w.detach()) + conv(x, w - w.detach())

The first term runs on the live taps. The second is zero, so only its gradient is computed, densely.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsconv.shape import Shape
from fsconv.surgery.calls import CallOptions


def add_dense_weight_gradient(
    output: Tensor, input: Tensor, zero_weight: Tensor, shape: Shape, options: CallOptions
) -> Tensor:
    """Returns `output + conv(input, zero_weight)`, where `zero_weight` is `w - w.detach()`."""
    if isinstance(options.padding, str):
        if options.padding == "same":
            sides = shape.same_padding(options.dilation)
            input = F.pad(input, [side for pair in sides[::-1] for side in pair])
        options = options._replace(padding=(0,) * shape.ndim)
    # Under autocast the output has a lower precision than the operands.
    input = input.to(output.dtype)
    zero_weight = zero_weight.to(output.dtype)
    if input.ndim == shape.ndim + 2:
        return output.add_(_ConvWithZeroWeight.apply(input, zero_weight, output.shape, options))
    zeros = _ConvWithZeroWeight.apply(input.unsqueeze(0), zero_weight, (1, *output.shape), options)
    return output.add_(zeros.squeeze(0))


class _ConvWithZeroWeight(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, output_size: Any, options: CallOptions) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.options = options
        return input.new_zeros(()).expand(output_size)

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        options = ctx.options
        # The input's gradient is zero too, but its own derivative by the weight is not.
        needs_input_grad = torch.is_grad_enabled() and input.requires_grad
        grad_input, grad_weight, _ = torch.ops.aten.convolution_backward(
            grad_output,
            input,
            weight,
            None,
            options.stride,
            options.padding,
            options.dilation,
            options.transposed,
            options.output_padding,
            options.groups,
            [needs_input_grad, True, False],
        )
        return grad_input if needs_input_grad else None, grad_weight, None, None
