"""Rules for `torch.vmap`: the mapped axis joins the batch or, where weights differ along it, the groups."""

from typing import Any

from torch import Tensor


def _fold(tensor: Tensor, mapped: int | None, count: int, axis: int) -> Tensor:
    """`tensor` with the mapped axis merged into the front of `axis`."""
    if mapped is None:
        tensor, mapped = tensor.expand(count, *tensor.shape), 0
    return tensor.movedim(mapped, axis).flatten(axis, axis + 1)


def map_rule(
    op: Any, info: Any, mapped: tuple[Any, ...], x: Tensor, weight: Tensor, bias: Tensor | None, *rest: Any
) -> tuple[Tensor, int]:
    count = info.batch_size
    if mapped[1] is None and mapped[2] is None:
        x = x.movedim(mapped[0], 0)
        return op(x.flatten(0, 1), weight, bias, *rest).unflatten(0, x.shape[:2]), 0
    offsets, stride, groups, *output = rest
    x, weight = _fold(x, mapped[0], count, 1), _fold(weight, mapped[1], count, 0)
    bias = None if bias is None else _fold(bias, mapped[2], count, 0)
    return op(x, weight, bias, offsets, stride, groups * count, *output).unflatten(1, (count, -1)), 1


def weight_rule(
    op: Any,
    info: Any,
    mapped: tuple[Any, ...],
    x: Tensor,
    grad: Tensor,
    offsets: Any,
    stride: Any,
    groups: int,
) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
    count = info.batch_size
    x, grad = _fold(x, mapped[0], count, 1), _fold(grad, mapped[1], count, 1)
    outputs = op(x, grad, offsets, stride, groups * count)
    return tuple(output.unflatten(0, (count, -1)) for output in outputs), (0, 0)
