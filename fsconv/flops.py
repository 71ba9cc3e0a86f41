"""The ops' formulas for `torch.utils.flop_counter`. Importing this module registers them.

As for torch's convolutions, a multiplication and an addition count as two operations, and the bias and the
pool as none. Only live taps count. Each formula receives the sizes of the op's tensors.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.utils.flop_counter import register_flop_formula

import fsconv.ops  # noqa: F401  (it defines the ops)

Sizes = Sequence[int]


def _one_pass(batch: int, positions: Sizes, weight: Sizes) -> int:
    """Each weight meets each position of the convolution's output once, in any of the three passes."""
    return 2 * batch * math.prod(positions) * math.prod(weight)


@register_flop_formula([torch.ops.fsconv.conv, torch.ops.fsconv.conv_relu_pool])
def _forward(
    x: Sizes,
    weight: Sizes,
    bias: Any,
    offsets: Any,
    stride: Any,
    groups: int,
    size: Sizes,
    *_: Any,
    **__: Any,
) -> int:
    return _one_pass(x[0], size, weight)


@register_flop_formula(torch.ops.fsconv.conv_input_grad)
def _input_grad(grad: Sizes, weight: Sizes, *_: Any, **__: Any) -> int:
    return _one_pass(grad[0], grad[2:], weight)


@register_flop_formula(torch.ops.fsconv.conv_weight_grad)
def _weight_grad(x: Sizes, grad: Sizes, *_: Any, out_shape: Sequence[Sizes]) -> int:
    weight, _bias = out_shape
    return _one_pass(grad[0], grad[2:], weight)


@register_flop_formula(torch.ops.fsconv.conv_relu_pool_backward)
def _fused_backward(
    grad: Sizes, out: Sizes, positions: Sizes, x: Sizes, weight: Sizes, *options: Any, **__: Any
) -> int:
    *_, size, _channels_last, _pool, output_mask = options
    return sum(output_mask) * _one_pass(x[0], size, weight)
