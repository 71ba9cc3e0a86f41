"""Rules for `torch.vmap`: the mapped axis joins the batch or, where weights differ along it, the groups.

`mapped` has, for each tensor, the axis that is mapped over or None. A rule returns its outputs, and theirs.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from fsconv.ops.arguments import ConvArgs
from fsconv.ops.registry import OpFunction


def _merge_into(tensor: Tensor, mapped: int | None, count: int, axis: int) -> Tensor:
    """`tensor` with the mapped axis, of length `count`, merged into the front of `axis`."""
    if mapped is None:
        tensor, mapped = tensor.expand(count, *tensor.shape), 0
    return tensor.movedim(mapped, axis).flatten(axis, axis + 1)


def vmap_conv(
    op: OpFunction,
    count: int,
    mapped: Sequence[Any],
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    args: ConvArgs,
) -> tuple[Tensor, int]:
    x_axis, weight_axis, bias_axis = mapped[:3]
    if weight_axis is None and bias_axis is None:
        x = x.movedim(x_axis, 0)
        out = op(x.flatten(0, 1), weight, bias, args)
        return out.unflatten(0, x.shape[:2]), 0
    x = _merge_into(x, x_axis, count, 1)
    weight = _merge_into(weight, weight_axis, count, 0)
    if bias is not None:
        bias = _merge_into(bias, bias_axis, count, 0)
    out = op(x, weight, bias, args._replace(groups=args.groups * count))
    return out.unflatten(1, (count, -1)), 1


def vmap_weight_grad(
    op: OpFunction, count: int, mapped: Sequence[Any], x: Tensor, grad: Tensor, args: ConvArgs
) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
    x_axis, grad_axis = mapped[:2]
    x = _merge_into(x, x_axis, count, 1)
    grad = _merge_into(grad, grad_axis, count, 1)
    outputs = op(x, grad, args._replace(groups=args.groups * count))
    return tuple(output.unflatten(0, (count, -1)) for output in outputs), (0, 0)
