"""Convolution, bias, ReLU and max-pool as one op, which never holds the maps at their full size.

For the backward pass it keeps one byte for each pooled value: where in its window that value lay, or that
ReLU blocked it. So the output is free to change in place, as a max-pool's is. Without a pool it keeps the
output itself, as ReLU does.
"""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from fsconv import backends, torch_internals
from fsconv.backends import reference
from fsconv.backends.base import BLOCKED, PoolBackward
from fsconv.backends.geometry import Ints
from fsconv.ops.arguments import (
    CONV_SCHEMA,
    GEOMETRY_SCHEMA,
    OUTPUT_SCHEMA,
    ConvArgs,
    Prepared,
    TensorMeta,
    conv_output_sizes,
    dense_strides,
    empty_maps,
    geometry_of,
    meta,
)
from fsconv.ops.derivatives import Gradients, conv_backward
from fsconv.ops.registry import Op, can_call_kernels, differentiable

MAX_POOL_CELLS = BLOCKED  # every position must be a smaller byte than that


def _pooled_sizes(x: TensorMeta, weight: TensorMeta, bias: TensorMeta | None, args: ConvArgs) -> Ints:
    """Check the block's arguments, and return its output's (N, C, *pooled size)."""
    batch, channels, *_ = conv_output_sizes(x, weight, bias, args)
    size, pool, dtype = args.size, args.pool, x[1]
    if not dtype.is_floating_point:
        raise TypeError(f"ReLU and max-pool need a real floating-point dtype; got {dtype}")
    if len(pool) != len(size) or min(pool) < 1 or math.prod(pool) > MAX_POOL_CELLS:
        raise ValueError(f"a pool has {len(size)} axes and 1 to {MAX_POOL_CELLS} cells; got {pool}")
    if any(length < cells for length, cells in zip(size, pool, strict=True)):
        raise ValueError(f"the convolution's output, {size}, is smaller than the pool, {pool}")
    return (batch, channels, *(length // cells for length, cells in zip(size, pool, strict=True)))


@lru_cache(maxsize=1024)
def _check(x: TensorMeta, weight: TensorMeta, bias: TensorMeta | None, args: ConvArgs) -> Prepared:
    sizes = _pooled_sizes(x, weight, bias, args)
    return Prepared(sizes, dense_strides(sizes, args.channels_last), geometry_of(args))


def _prepare(x: Tensor, weight: Tensor, bias: Tensor | None, args: ConvArgs) -> Prepared:
    return _check(meta(x), meta(weight), None if bias is None else meta(bias), args)


def _empty_positions(out: Tensor, pool: Ints) -> Tensor:
    if max(pool) == 1:
        return out.new_empty(0, dtype=torch.uint8)
    return torch.empty_like(out, dtype=torch.uint8)


def _allocate_forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, args: ConvArgs
) -> tuple[Tensor, Tensor]:
    sizes = _pooled_sizes(meta(x), meta(weight), None if bias is None else meta(bias), args)
    out = empty_maps(x, sizes, args.channels_last)
    return out, _empty_positions(out, args.pool)


def _forward(x: Tensor, weight: Tensor, bias: Tensor | None, args: ConvArgs) -> tuple[Tensor, Tensor]:
    sizes, strides, geometry = args.prepared or _prepare(x, weight, bias, args)
    out = x.new_empty_strided(sizes, strides)
    positions = _empty_positions(out, args.pool)
    backend = backends.select(x) if x.numel() and out.numel() else reference
    backend.forward_pool(x, weight, bias, out, positions, geometry, args.pool)
    return out, positions


def _empty_gradients(
    pooled_sizes: Ints,
    grad: Tensor,
    out: Tensor,
    positions: Tensor,
    x: Tensor,
    weight: Tensor,
    args: ConvArgs,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of the input, the weight and the bias; those that are not needed are empty."""
    kept, kept_dtype = (out, x.dtype) if max(args.pool) == 1 else (positions, torch.uint8)
    for tensor, dtype in (grad, x.dtype), (kept, kept_dtype):
        if tensor.shape != pooled_sizes or tensor.dtype != dtype or tensor.device != x.device:
            raise ValueError(f"the gradient and positions do not belong to an output of size {pooled_sizes}")
    needs_x, needs_weight = args.output_mask
    dx = empty_maps(x, x.shape, args.channels_last) if needs_x else x.new_empty(0)
    dw = x.new_empty(weight.shape if needs_weight else 0)
    db = x.new_empty(weight.shape[0] if needs_weight else 0)
    return dx, dw, db


def _allocate_backward(
    grad: Tensor, out: Tensor, positions: Tensor, x: Tensor, weight: Tensor, args: ConvArgs
) -> tuple[Tensor, Tensor, Tensor]:
    pooled_sizes = _pooled_sizes(meta(x), meta(weight), None, args)
    return _empty_gradients(pooled_sizes, grad, out, positions, x, weight, args)


def _backward(
    grad: Tensor, out: Tensor, positions: Tensor, x: Tensor, weight: Tensor, args: ConvArgs
) -> tuple[Tensor, Tensor, Tensor]:
    pooled_sizes, _, geometry = _prepare(x, weight, None, args)
    dx, dw, db = _empty_gradients(pooled_sizes, grad, out, positions, x, weight, args)
    backend = backends.select(x) if x.numel() and grad.numel() else reference
    if backend.backward_pool(PoolBackward(grad, out, positions, x, weight, dx, dw, db), geometry, args.pool):
        return dx, dw, db
    needs_x, needs_weight = args.output_mask
    full = empty_maps(grad, (*pooled_sizes[:2], *args.size), args.channels_last)
    backend.unpool(grad, out, positions, full, args.pool)
    if needs_x:
        backend.input_grad(full, weight, None, dx, geometry)
    if needs_weight:
        backend.weight_grad(x, full, dw, db, geometry)
    return dx, dw, db


FORWARD = Op(
    f"conv_relu_pool({CONV_SCHEMA}, int[] pool) -> (Tensor, Tensor)", _allocate_forward, _forward, _prepare
)
BACKWARD = Op(
    "conv_relu_pool_backward(Tensor grad, Tensor out, Tensor positions, Tensor input, Tensor weight, "
    f"{GEOMETRY_SCHEMA}, {OUTPUT_SCHEMA}, int[] pool, bool[2] output_mask) -> (Tensor, Tensor, Tensor)",
    _allocate_backward,
    _backward,
)


class ShapedConvReluPool:
    @staticmethod
    def save(ctx: Any, tensors: Sequence[Tensor], output: tuple[Tensor, Tensor]) -> None:
        x, weight, _ = tensors
        out, positions = output
        if max(ctx.args.pool) > 1:
            out = out.new_empty(0)
        elif torch_internals.saved_tensor_hooks_possible():
            out = out.detach().clone()  # a later change in place would go unnoticed
        ctx.save_for_backward(out, positions, x, weight)
        ctx.mark_non_differentiable(positions)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None, _: None) -> Gradients:
        if grad is None:
            return None, None, None
        out, positions, x, weight = ctx.saved_tensors
        needs_x, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        args: ConvArgs = ctx.args
        if torch.is_grad_enabled():  # for a second derivative, take the steps that autograd can follow
            full = grad.new_empty((*grad.shape[:2], *args.size))
            reference.unpool(grad, out, positions, full, args.pool)
            return conv_backward(full, x, weight, args, ctx.needs_input_grad)
        run = BACKWARD.kernel if can_call_kernels(grad, out, positions, x, weight) else BACKWARD.dispatch
        args = args._replace(output_mask=(needs_x, needs_weight or needs_bias))
        dx, dw, db = run(grad, out, positions, x, weight, args)
        return dx if needs_x else None, dw if needs_weight else None, db if needs_bias else None


conv_relu_pool = differentiable(FORWARD, ShapedConvReluPool)
