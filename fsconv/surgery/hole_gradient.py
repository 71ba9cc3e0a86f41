"""The gradient of the whole dense weight, for layers whose holes can still learn.

After `self.weight.data *= self.mask` a stock layer still has gradients in its holes. The next call wipes the
update, but clipping by norm and rules for regrowing taps read those gradients. By linearity,

    conv(x, w) = conv(x, w.detach()) + conv(x, w - w.detach())

The first term, and with it the input's gradient, runs on the live taps. The second is zero, so it is never
computed or added. Only its gradient is, in one pass over all taps.
"""

from functools import lru_cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fsconv import ops
from fsconv.backends.reference import sum_per_channel
from fsconv.conv_params import conv_params
from fsconv.functional import is_channels_last
from fsconv.shape import Shape
from fsconv.surgery.calls import CallOptions
from fsconv.torch_internals import is_transformed

_box = lru_cache(maxsize=256)(Shape.box)


def can_add_dense_weight_gradient(input: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    """False under `torch.func`, and for complex numbers, which torch's weight gradient does not take."""
    if weight.is_complex():
        return False
    return torch.compiler.is_compiling() or not is_transformed(input, weight, bias)


def add_dense_weight_gradient(
    output: Tensor,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    shape: Shape,
    options: CallOptions,
    on_our_kernels: bool,
) -> Tensor:
    """Returns `output`, from now on differentiable by the dense `weight` and by `bias`.

    Args:
        output: The convolution of `input` with the detached live taps and the detached bias.
        on_our_kernels: Computes the weight's gradient with fsconv's kernels where they can, not with torch's.
    """
    if isinstance(options.padding, str):
        sides = shape.same_padding(options.dilation) if options.padding == "same" else ((0, 0),) * shape.ndim
        if any(before != after for before, after in sides):
            input = F.pad(input, [side for pair in sides[::-1] for side in pair])
            sides = ((0, 0),) * shape.ndim
        options = options._replace(padding=tuple(before for before, _ in sides))
    # Under autocast the output has a lower precision than the operands.
    input = input.to(output.dtype)
    weight = weight.to(output.dtype)
    bias = None if bias is None else bias.to(output.dtype)
    on_our_kernels = on_our_kernels and not (options.transposed or torch.compiler.is_compiling())
    return _DenseWeightGradient.apply(output, input, weight, bias, options, on_our_kernels)


class _DenseWeightGradient(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        output: Tensor,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        options: CallOptions,
        on_our_kernels: bool,
    ) -> Tensor:
        ctx.save_for_backward(input, weight)
        ctx.options = options
        ctx.on_our_kernels = on_our_kernels
        if torch.compiler.is_compiling():
            return output.clone()
        ctx.mark_dirty(output)  # hands the tensor on without a copy, and later code may still write to it
        return output

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        input, weight = ctx.saved_tensors
        is_batched = input.ndim == weight.ndim
        grad = grad_output
        if not is_batched:
            input, grad = input.unsqueeze(0), grad.unsqueeze(0)

        grad_input: Tensor | None = None
        grad_bias: Tensor | None
        if ctx.on_our_kernels and not torch.is_grad_enabled():
            grad_weight, grad_bias = _our_gradients(grad, input, weight, ctx.options)
        else:
            grad_input, grad_weight = _stock_gradients(grad, input, weight, ctx.options)
            grad_bias = sum_per_channel(grad) if ctx.needs_input_grad[3] else None

        if grad_input is not None and not is_batched:
            grad_input = grad_input.squeeze(0)
        return (
            grad_output,
            grad_input,
            grad_weight,
            grad_bias if ctx.needs_input_grad[3] else None,
            None,
            None,
        )


def _our_gradients(
    grad: Tensor, input: Tensor, weight: Tensor, options: CallOptions
) -> tuple[Tensor, Tensor]:
    """The gradients of the weight and the bias."""
    box = _box(tuple(weight.shape[2:]))
    params = conv_params(box.ndim, box, options.stride, options.padding, options.dilation)
    size = tuple(grad.shape[2:])
    args = ops.ConvArgs(params.offsets, params.stride, options.groups, size, is_channels_last(input))
    grad_weight, grad_bias = ops.conv_weight_grad(input, grad, args)
    return grad_weight.reshape(weight.shape), grad_bias


def _stock_gradients(
    grad: Tensor, input: Tensor, weight: Tensor, options: CallOptions
) -> tuple[Tensor | None, Tensor]:
    """The gradients of the input and the weight."""
    # The input's gradient is zero, but its own derivative by the weight is not.
    needs_input_grad = torch.is_grad_enabled() and input.requires_grad
    grad_input, grad_weight, _ = torch.ops.aten.convolution_backward(
        grad,
        input,
        weight - weight.detach() if needs_input_grad else weight,
        None,
        options.stride,
        options.padding,
        options.dilation,
        options.transposed,
        options.output_padding,
        options.groups,
        [needs_input_grad, True, False],
    )
    return grad_input if needs_input_grad else None, grad_weight
