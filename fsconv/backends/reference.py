"""The plain-torch twin of every kernel: one matrix product per tap, for any device and dtype.

It is the specification of the other back ends. `base.Backend` says what each function does.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from fsconv.backends.base import BLOCKED, KernelChoice, PoolBackward
from fsconv.backends.geometry import Geometry, Ints

Index = tuple[slice, ...]


def forward(x: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: Geometry) -> None:
    x, weight = _split(x, 1, geometry), _split(weight, 0, geometry)
    total = _start(out, bias, geometry)
    for tap, inputs, outputs in _overlaps(geometry, x.shape[3:], out.shape[2:]):
        total[outputs] += _contract("ngi...,goi->ngo...", x[inputs], weight[..., tap])
    out.unflatten(1, total.shape[1:3]).copy_(total)


def input_grad(grad: Tensor, weight: Tensor, bias: Tensor | None, out: Tensor, geometry: Geometry) -> None:
    grad, weight = _split(grad, 1, geometry), _split(weight, 0, geometry)
    total = _start(out, bias, geometry)
    for tap, inputs, outputs in _overlaps(geometry, out.shape[2:], grad.shape[3:]):
        total[inputs] += _contract("ngo...,goi->ngi...", grad[outputs], weight[..., tap])
    out.unflatten(1, total.shape[1:3]).copy_(total)


def weight_grad(x: Tensor, grad: Tensor, weight_out: Tensor, bias_out: Tensor, geometry: Geometry) -> None:
    bias_out.copy_(sum_per_channel(grad))
    x, grad = _split(x, 1, geometry), _split(grad, 1, geometry)
    weight_out.zero_()
    for tap, inputs, outputs in _overlaps(geometry, x.shape[3:], grad.shape[3:]):
        # A sum per sample first keeps the rounding error of long reductions down.
        per_sample = _contract("ngo...,ngi...->ngoi", grad[outputs], x[inputs])
        weight_out[..., tap] = per_sample.sum(0).flatten(0, 1)


def forward_pool(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    out: Tensor,
    positions: Tensor,
    geometry: Geometry,
    pool: Ints,
) -> None:
    full = out.new_empty((*out.shape[:2], *(n * p for n, p in zip(out.shape[2:], pool, strict=True))))
    forward(x, weight, bias, full, geometry)
    full.relu_()
    out.fill_(-1)
    for position, cell in enumerate(_window_cells(out.shape[2:], pool)):
        wins = (full[cell] > out) | full[cell].isnan()
        torch.where(wins, full[cell], out, out=out)
        if positions.numel():
            positions.masked_fill_(wins, position)
    if positions.numel():
        positions.masked_fill_(out <= 0, BLOCKED)


def unpool(grad: Tensor, out: Tensor, positions: Tensor, full: Tensor, pool: Ints) -> None:
    """Autograd can follow these steps, which second derivatives rely on."""
    full.zero_()
    for position, cell in enumerate(_window_cells(grad.shape[2:], pool)):
        blocked = positions != position if max(pool) > 1 else out <= 0
        full[cell] = grad.masked_fill(blocked, 0)


def backward_pool(tensors: PoolBackward, geometry: Geometry, pool: Ints) -> bool:
    return False


def choose(name: str, *arguments: Any) -> KernelChoice:
    return KernelChoice("plain torch")


def fill_with_bias(out: Tensor, bias: Tensor | None) -> None:
    """Set `out` (N, C, *spatial) to the result of a convolution that no tap reaches."""
    if bias is None:
        out.zero_()
    else:
        out.movedim(1, -1).copy_(bias)


def sum_per_channel(maps: Tensor) -> Tensor:
    """(N, C, *spatial) -> (C,): the gradient of a bias."""
    return maps.sum((0, *range(2, maps.ndim)))


def _window_cells(pooled: Ints, pool: Ints) -> Iterator[Index]:
    """For each cell of the window, the index of that cell in all windows."""
    for cell in itertools.product(*map(range, pool)):
        axes = (slice(c, n * p, p) for c, n, p in zip(cell, pooled, pool, strict=True))
        yield (slice(None), slice(None), *axes)


def _overlaps(geometry: Geometry, in_size: Ints, out_size: Ints) -> Iterator[tuple[int, Index, Index]]:
    """Each tap that touches the input, with the inputs and the outputs that it joins."""
    for tap, offsets in enumerate(geometry.offsets):
        inputs, outputs = [slice(None)] * 3, [slice(None)] * 3
        for offset, stride, n_in, n_out in zip(offsets, geometry.stride, in_size, out_size, strict=True):
            first, last = max(0, -(offset // stride)), min(n_out - 1, (n_in - 1 - offset) // stride)
            if first > last:
                break
            inputs.append(slice(first * stride + offset, last * stride + offset + 1, stride))
            outputs.append(slice(first, last + 1))
        else:
            yield tap, tuple(inputs), tuple(outputs)


def _wide(dtype: torch.dtype) -> torch.dtype:
    """The dtype to sum in: never half precision."""
    return torch.promote_types(dtype, torch.float32) if dtype.is_floating_point or dtype.is_complex else dtype


def _split(tensor: Tensor, axis: int, geometry: Geometry) -> Tensor:
    groups = geometry.groups
    return tensor.to(_wide(tensor.dtype)).unflatten(axis, (groups, tensor.shape[axis] // groups))


def _start(out: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """`out` set to the bias, split by group; a copy only where its dtype is too narrow to sum in."""
    fill_with_bias(out, bias)
    return _split(out, 1, geometry)


def _contract(equation: str, a: Tensor, b: Tensor) -> Tensor:
    with torch.autocast(a.device.type, enabled=False):
        return torch.einsum(equation, a, b)
