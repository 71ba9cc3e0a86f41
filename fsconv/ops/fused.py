"""Convolution, bias, ReLU and max-pool as one op, which keeps only the pooled output and its positions.

The arguments are those of `conv`, whose `size` is that before pooling, and then the window.
"""

import math
from typing import Any

import torch
from torch import Tensor

from fsconv import backends
from fsconv.backends import reference
from fsconv.ops.bilinear import GEOMETRY, MAP_ARGUMENTS, Ints, empty_maps, geometry, kind, map_sizes
from fsconv.ops.derivatives import Gradients, conv_backward
from fsconv.ops.registry import Op, kernels_suffice

MAX_WINDOW = 255  # a position is one byte


def _pooled_sizes(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> tuple[int, ...]:
    offsets, stride, groups, size, _, pool = args
    batch, channels, *_ = map_sizes(False, kind(x), kind(weight), kind(bias), offsets, stride, groups, size)
    if not x.is_floating_point():
        raise TypeError(f"ReLU and max-pool need a real floating-point dtype; got {x.dtype}")
    if len(pool) != len(size) or min(pool) < 1 or math.prod(pool) > MAX_WINDOW:
        raise ValueError(f"a pool has {len(size)} axes and 1 to {MAX_WINDOW} cells; got {tuple(pool)}")
    if any(n < p for n, p in zip(size, pool, strict=True)):
        raise ValueError(f"the convolution's output, {tuple(size)}, is smaller than the pool, {tuple(pool)}")
    return (batch, channels, *(n // p for n, p in zip(size, pool, strict=True)))


def _allocate(x: Tensor, *args: Any) -> tuple[Tensor, Tensor]:
    *_, channels_last, pool = args
    out = empty_maps(x, _pooled_sizes(x, *args), channels_last)
    if max(pool) == 1:
        return out, x.new_empty(0, dtype=torch.uint8)
    return out, torch.empty_like(out, dtype=torch.uint8)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, *args: Any) -> tuple[Tensor, Tensor]:
    out, positions = _allocate(x, weight, bias, *args)
    backend = backends.select(x) if x.numel() and out.numel() else reference
    backend.forward_pool(x, weight, bias, out, positions, geometry(*args[:3]), tuple(args[-1]))
    return out, positions


def _allocate_backward(
    grad: Tensor, out: Tensor, positions: Tensor, x: Tensor, weight: Tensor, *args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias; those that are not needed are empty."""
    *rest, channels_last, pool, needs = args
    sizes = _pooled_sizes(x, weight, None, *rest, channels_last, pool)
    expected = (
        (grad, sizes, x.dtype),
        (out, sizes, x.dtype),
        (positions, (0,) if max(pool) == 1 else sizes, torch.uint8),
    )
    if any((t.shape, t.dtype, t.device) != (size, dtype, x.device) for t, size, dtype in expected):
        raise ValueError(f"the gradient, output and positions do not belong to an output of size {sizes}")
    return (
        empty_maps(x, x.shape, channels_last) if needs[0] else x.new_empty(0),
        x.new_empty(weight.shape if needs[1] else 0),
        x.new_empty(weight.shape[0] if needs[1] else 0),
    )


def _backward(
    grad: Tensor, out: Tensor, positions: Tensor, x: Tensor, weight: Tensor, *args: Any
) -> tuple[Tensor, Tensor, Tensor]:
    dx, dw, db = _allocate_backward(grad, out, positions, x, weight, *args)
    offsets, stride, groups, size, channels_last, pool, needs = args
    backend = backends.select(x) if x.numel() and out.numel() else reference
    taps, pool = geometry(offsets, stride, groups), tuple(pool)
    sparse = getattr(backend, "backward_pool", None)
    if sparse is None or not sparse((grad, out, positions, x, weight, dx, dw, db), taps, pool):
        full = empty_maps(out, (*out.shape[:2], *size), channels_last)
        backend.unpool(grad, out, positions, full, pool)
        if needs[0]:
            backend.input_grad(full, weight, None, dx, taps)
        if needs[1]:
            backend.weight_grad(x, full, dw, db, taps)
    return dx, dw, db


FORWARD = Op(f"conv_relu_pool({MAP_ARGUMENTS}, int[] pool) -> (Tensor, Tensor)", _allocate, _forward)
BACKWARD = Op(
    "conv_relu_pool_backward(Tensor grad, Tensor out, Tensor positions, Tensor input, Tensor weight, "
    f"{GEOMETRY}, SymInt[] size, bool channels_last, int[] pool, bool[2] needs) -> (Tensor, Tensor, Tensor)",
    _allocate_backward,
    _backward,
)


class ShapedConvReluPool:
    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
        ctx.save_for_backward(*output, *inputs[:2])
        ctx.mark_non_differentiable(output[1])
        ctx.set_materialize_grads(False)
        ctx.rest = inputs[-1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Gradients:
        out, positions, x, weight = ctx.saved_tensors
        needs = ctx.needs_input_grad
        gradients: Gradients
        if grad is None:
            gradients = (None, None, None)
        elif torch.is_grad_enabled():  # for a second derivative, take the steps that autograd can follow
            size: Ints = ctx.rest[3]
            full = grad.new_empty((*out.shape[:2], *size))
            reference.unpool(grad, out, positions, full, ctx.rest[-1])
            gradients = conv_backward(full, x, weight, ctx.rest[:-1], needs)
        else:
            run = BACKWARD.kernel if kernels_suffice(grad, out, positions, x, weight) else BACKWARD.overload
            found = run(grad, out, positions, x, weight, *ctx.rest, [needs[0], needs[1] or needs[2]])
            gradients = tuple(g if needed else None for g, needed in zip(found, needs, strict=False))
        return *gradients, None


conv_relu_pool = FORWARD.differentiable(ShapedConvReluPool)
