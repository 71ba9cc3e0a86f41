"""The three bilinear ops differentiate into one another, which gives derivatives of every order.

`registry.differentiable` describes the methods of the classes here.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor
from torch.autograd import forward_ad

from fsconv import torch_internals
from fsconv.backends.reference import sum_per_channel
from fsconv.ops.arguments import ConvArgs
from fsconv.ops.batching import vmap_conv, vmap_weight_grad
from fsconv.ops.bilinear import CONV, INPUT_GRAD, WEIGHT_GRAD
from fsconv.ops.registry import OpFunction, can_call_kernels, differentiable

Gradients = tuple[Tensor | None, ...]


class Passes(NamedTuple):
    """One way to call each of the three ops."""

    forward: OpFunction
    input_grad: OpFunction
    weight_grad: OpFunction


def _save_operands(ctx: Any, tensors: Sequence[Tensor], output: Any) -> None:
    ctx.save_for_backward(*tensors[:2])
    if torch_internals.TESTED and torch_internals.forward_mode_active():
        ctx.save_for_forward(*tensors[:2])


def _primals(ctx: Any) -> list[Tensor]:
    """Inside a jvp: the saved tensors without the tangent being pushed, but with those of outer jvps."""
    return [forward_ad.unpack_dual(tensor).primal for tensor in ctx.saved_tensors]


def _maps_jvp(ctx: Any, op: OpFunction, dx: Tensor, dw: Tensor, db: Tensor | None) -> Tensor:
    x, weight = _primals(ctx)
    return op(dx, weight, None, ctx.args) + op(x, dw, db, ctx.args)


def _for_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor, Passes]:
    """`x` and `weight` conjugated, and the quickest way to call the ops on them."""
    if x.is_complex():
        x, weight = x.conj(), weight.conj()
    return x, weight, _KERNELS if can_call_kernels(grad, x, weight) else _RECORDED


def conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, args: ConvArgs, needs: Sequence[bool]
) -> Gradients:
    """The gradients of `conv`'s input, weight and bias, as far as `needs` asks for them."""
    needs_x, needs_weight, needs_bias = needs[:3]
    x, weight, passes = _for_backward(grad, x, weight)
    dx = dw = db = None
    if needs_weight:  # first, so that its workspace is gone before dx is allocated
        dw, db = passes.weight_grad(x, grad, args)
    elif needs_bias:
        db = sum_per_channel(grad)
    if needs_x:
        dx = passes.input_grad(grad, weight, None, args.with_output(x.shape[2:], args.channels_last))
    return dx, dw, db if needs_bias else None


class ShapedConv:
    save = staticmethod(_save_operands)
    vmap = staticmethod(vmap_conv)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        return conv_backward(grad, x, weight, ctx.args, ctx.needs_input_grad)

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dw: Tensor, db: Tensor | None) -> Tensor:
        return _maps_jvp(ctx, conv, dx, dw, db)


class ShapedConvInputGrad:
    save = staticmethod(_save_operands)
    vmap = staticmethod(vmap_conv)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        x, weight, passes = _for_backward(grad, *ctx.saved_tensors)
        args = ctx.args.with_output(x.shape[2:], ctx.args.channels_last)
        dx = passes.forward(grad, weight, None, args) if needs_x else None
        dw = passes.weight_grad(grad, x, args)[0] if needs_weight else None
        db = sum_per_channel(grad) if needs_bias else None
        return dx, dw, db

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dw: Tensor, db: Tensor | None) -> Tensor:
        return _maps_jvp(ctx, conv_input_grad, dx, dw, db)


class ShapedConvWeightGrad:
    save = staticmethod(_save_operands)
    vmap = staticmethod(vmap_weight_grad)

    @staticmethod
    def backward(ctx: Any, dw: Tensor, db: Tensor) -> Gradients:
        needs_x, needs_grad = ctx.needs_input_grad[:2]
        x, grad = ctx.saved_tensors
        dx = dgrad = None
        if needs_x:
            dx = conv_input_grad(grad.conj(), dw, None, ctx.args.with_output(x.shape[2:], False))
        if needs_grad:
            dgrad = conv(x.conj(), dw, db, ctx.args.with_output(grad.shape[2:], False))
        return dx, dgrad

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dgrad: Tensor) -> tuple[Tensor, Tensor]:
        x, grad = _primals(ctx)
        dw_from_grad, db = conv_weight_grad(x, dgrad, ctx.args)
        dw_from_x, _ = conv_weight_grad(dx, grad, ctx.args)
        return dw_from_grad + dw_from_x, db


conv = differentiable(CONV, ShapedConv)
conv_input_grad = differentiable(INPUT_GRAD, ShapedConvInputGrad)
conv_weight_grad = differentiable(WEIGHT_GRAD, ShapedConvWeightGrad)

_RECORDED = Passes(conv, conv_input_grad, conv_weight_grad)
_KERNELS = Passes(CONV.kernel, INPUT_GRAD.kernel, WEIGHT_GRAD.kernel)
