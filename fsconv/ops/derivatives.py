"""The three bilinear ops differentiate into one another, which gives derivatives of every order."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fsconv.backends.reference import sum_per_channel
from fsconv.ops.batching import map_rule, weight_rule
from fsconv.ops.bilinear import CONV, INPUT_GRAD, WEIGHT_GRAD
from fsconv.ops.registry import forward_mode_active, kernels_suffice, primal

Gradients = tuple[Tensor | None, ...]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*inputs[:2])
    if forward_mode_active():
        ctx.save_for_forward(*inputs[:2])
    ctx.rest = inputs[-1]


def _map_jvp(ctx: Any, op: Callable[..., Tensor], dx: Tensor, dw: Tensor, db: Tensor | None) -> Tensor:
    x, weight = map(primal, ctx.saved_tensors)
    return op(dx, weight, None, *ctx.rest) + op(x, dw, db, *ctx.rest)


def _for_backward(grad: Tensor, x: Tensor, weight: Tensor) -> tuple[Any, ...]:
    """`x` and `weight` conjugated, and how to call `conv`, `conv_input_grad` and `conv_weight_grad`."""
    if x.is_complex():
        x, weight = x.conj(), weight.conj()
    if kernels_suffice(grad, x, weight):
        return x, weight, CONV.kernel, INPUT_GRAD.kernel, WEIGHT_GRAD.kernel
    return x, weight, conv, conv_input_grad, conv_weight_grad


def conv_backward(
    grad: Tensor, x: Tensor, weight: Tensor, rest: tuple[Any, ...], needs: tuple[bool, ...]
) -> Gradients:
    """The gradients of `conv`'s input, weight and bias, as far as `needs` asks for them."""
    *geometry, _, channels_last = rest
    x, weight, _, input_grad, weight_grad = _for_backward(grad, x, weight)
    dx = dw = db = None
    if needs[1]:  # first, so that its workspace is gone before dx is allocated
        dw, db = weight_grad(x, grad, *geometry)
    elif needs[2]:
        db = sum_per_channel(grad)
    if needs[0]:
        dx = input_grad(grad, weight, None, *geometry, x.shape[2:], channels_last)
    return dx, dw, db if needs[2] else None


class ShapedConv:
    setup_context = staticmethod(_save)
    vmap = staticmethod(map_rule)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight = ctx.saved_tensors
        return *conv_backward(grad, x, weight, ctx.rest, ctx.needs_input_grad), None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dw: Tensor, db: Tensor | None, _: None) -> Tensor:
        return _map_jvp(ctx, conv, dx, dw, db)


class ShapedConvInputGrad:
    setup_context = staticmethod(_save)
    vmap = staticmethod(map_rule)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Gradients:
        x, weight, forward, _, weight_grad = _for_backward(grad, *ctx.saved_tensors)
        *geometry, _, channels_last = ctx.rest
        needs = ctx.needs_input_grad
        dx = forward(grad, weight, None, *geometry, x.shape[2:], channels_last) if needs[0] else None
        dw = weight_grad(grad, x, *geometry)[0] if needs[1] else None
        return dx, dw, sum_per_channel(grad) if needs[2] else None, None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dw: Tensor, db: Tensor | None, _: None) -> Tensor:
        return _map_jvp(ctx, conv_input_grad, dx, dw, db)


class ShapedConvWeightGrad:
    setup_context = staticmethod(_save)
    vmap = staticmethod(weight_rule)

    @staticmethod
    def backward(ctx: Any, dw: Tensor, db: Tensor) -> Gradients:
        x, grad = ctx.saved_tensors
        needs = ctx.needs_input_grad
        dx = conv_input_grad(grad.conj(), dw, None, *ctx.rest, x.shape[2:], False) if needs[0] else None
        dgrad = conv(x.conj(), dw, db, *ctx.rest, grad.shape[2:], False) if needs[1] else None
        return dx, dgrad, None

    @staticmethod
    def jvp(ctx: Any, dx: Tensor, dgrad: Tensor, _: None) -> tuple[Tensor, Tensor]:
        x, grad = map(primal, ctx.saved_tensors)
        dw, db = conv_weight_grad(x, dgrad, *ctx.rest)
        return dw + conv_weight_grad(dx, grad, *ctx.rest)[0], db


conv = CONV.differentiable(ShapedConv)
conv_input_grad = INPUT_GRAD.differentiable(ShapedConvInputGrad)
conv_weight_grad = WEIGHT_GRAD.differentiable(ShapedConvWeightGrad)
