"""How each of torch's ops is computed on rows.

A rule takes a `Call` and the op's arguments, in which a `Node` stands for each tensor that depends on the
input. It returns the node of the call's output, or None for a by-product that no model should use. An op
without a rule is refused. A dimension d of a map is the dimension d + 1 of its rows.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fsconv.ops  # noqa: F401  (it defines the ops)
from fsconv.stepping import convolutions
from fsconv.stepping.call import Call, common_layout, fixed
from fsconv.stepping.graph import Node
from fsconv.stepping.layout import CannotStep

Rule = Callable[..., Node | None]


def rule_for(op: Any) -> Rule:
    """The rule of an overload such as `aten.add.Tensor`."""
    name = op.name().partition(".")[0].removeprefix("aten::")
    if name in _RULES:
        return _RULES[name]
    if torch.Tag.pointwise in op.tags:
        return _elementwise
    raise CannotStep(f"calls {name}, which is no convolution and not known to keep positions apart")


# Element by element


def _elementwise(call: Call, *args: Any, **kwargs: Any) -> Node | None:
    if call.output_index:
        return None
    kwargs.pop("memory_format", None)
    sizes = call.output.shape
    operands = [_with_dims(call, each, len(sizes)) if isinstance(each, Node) else each for each in args]
    layout = common_layout(operands).resized(sizes)
    for index, operand in enumerate(operands):
        if isinstance(operand, Tensor):
            operand_sizes = (1,) * (len(sizes) - operand.ndim) + operand.shape
            varies = any(operand_sizes[dim] > 1 for dim in layout.dims)
            operands[index] = call.constant(operand, layout) if varies else operand.clone()

    slots = [index for index, operand in enumerate(operands) if isinstance(operand, Node)]

    def function(*rows: Tensor) -> Tensor:
        filled = operands.copy()
        for slot, value in zip(slots, rows, strict=True):
            filled[slot] = value
        return call.run(*filled, **kwargs)

    return call.pointwise(function, [operands[slot] for slot in slots], layout)


def _with_dims(call: Call, x: Node, ndim: int) -> Node:
    """`x` with the leading dimensions that broadcasting gives it."""
    added = ndim - len(x.layout.sizes)
    if not added:
        return x
    layout = x.layout.rearranged([None] * added + list(range(ndim - added)), (1,) * added + x.layout.sizes)
    row_size = layout.row_size
    return call.pointwise(lambda rows: rows.reshape(-1, *row_size), [x], layout)


def _same(call: Call, x: Node, **_: Any) -> Node:
    return x


def _batch_norm(call: Call, x: Node, *args: Any) -> Node | None:
    weight, bias, mean, variance, training, _, epsilon = fixed(*args)[:7]
    if training:
        raise CannotStep("normalises over all positions; a batch norm needs model.eval()")
    if call.output_index != 0:
        return None
    x.layout.other_dim(1)
    wide = torch.promote_types(x.dtype, torch.float32)
    scale = (variance.to(wide) + epsilon).rsqrt() * (1 if weight is None else weight)
    per_channel = (-1,) + (1,) * (len(x.layout.sizes) - 2)
    shift = (0 if bias is None else bias) - mean * scale
    function = partial(torch.addcmul, shift.view(per_channel), scale.view(per_channel))
    normalised = call.pointwise(function, [x], x.layout)
    return normalised if wide == x.dtype else call.cast(normalised)


# Along dimensions that hold no positions


def _along(call: Call, x: Any, dim: Any = None, *args: Any, **kwargs: Any) -> Node:
    """An op whose second argument names the dimensions that it works along, and perhaps removes."""
    x, *tensors = call.as_nodes([x, *(each for each in args if isinstance(each, (Node, Tensor)))])
    options = args[len(tensors) :]
    if dim is None or dim == [] or isinstance(dim, bool):
        raise CannotStep("works across positions")
    dims = [x.layout.other_dim(each) for each in ([dim] if isinstance(dim, int) else dim)]
    row_dim = dims[0] + 1 if isinstance(dim, int) else [each + 1 for each in dims]
    origins = list(range(len(x.layout.sizes)))
    if call.output.ndim < len(origins):
        origins = [each for each in origins if each not in dims]
    return call.pointwise(
        lambda rows, *others: call.run(rows, row_dim, *others, *options, **kwargs),
        [x, *tensors],
        x.layout.rearranged(origins, call.output.shape),
    )


def _extreme(call: Call, x: Any, dim: Any = None, *args: Any) -> Node | None:
    """`max` and `min`, whose second argument may also be a tensor."""
    if isinstance(dim, (Node, Tensor)):
        return _elementwise(call, x, dim)
    return _along(call, x, dim, *args)


def _glu(call: Call, x: Node, dim: int = -1) -> Node:
    return _along(call, x, dim)


def _vector_norm(call: Call, x: Node, order: float = 2, dim: Any = None, *args: Any, **kwargs: Any) -> Node:
    def norm(rows: Tensor, *rest: Any) -> Tensor:
        return call.run(rows, order, *rest, **kwargs)

    return _along(call._replace(op=norm), x, dim, *args)


def _index_select(call: Call, x: Any, dim: int, index: Any) -> Node:
    if isinstance(index, Node) or index.ndim != 1 or index.dtype == torch.bool:
        raise CannotStep("indexes with something other than a fixed list of numbers")
    row_index = (slice(None),) * (x.layout.other_dim(dim) + 1) + (index.clone(),)
    return call.pointwise(lambda rows: rows[row_index], [x], x.layout.resized(call.output.shape))


def _index(call: Call, x: Any, indices: Sequence[Any]) -> Node:
    dims = [dim for dim, index in enumerate(indices) if index is not None]
    if len(dims) > 1:
        raise CannotStep("indexes several dimensions at once")
    return _index_select(call, x, dims[0], indices[dims[0]])


def _layer_norm(call: Call, x: Node, sizes: Sequence[int], *args: Any) -> Node | None:
    for dim in range(-len(sizes), 0):
        x.layout.other_dim(dim)
    options = fixed(*args)
    if call.output_index != 0:
        return None
    return call.pointwise(lambda rows: call.run(rows, sizes, *options), [x], x.layout)


def _matrix_product(call: Call, x: Any, weight: Any) -> Node:
    (weight,) = fixed(weight[0] if _is_repeated_matrix(weight) else weight)
    x.layout.other_dim(-1)
    if weight.ndim == 3:
        x.layout.other_dim(0)
    return call.pointwise(lambda rows: rows @ weight, [x], x.layout.resized(call.output.shape))


def _is_repeated_matrix(weight: Any) -> bool:
    return isinstance(weight, Tensor) and weight.ndim == 3 and (len(weight) == 1 or weight.stride(0) == 0)


def _linear(call: Call, bias: Any, x: Any, weight: Any, *, beta: float = 1, alpha: float = 1) -> Node | None:
    (bias,) = fixed(bias)
    product = _matrix_product(call, x, weight)
    return _elementwise(call._replace(op=torch.add), bias * beta, product, alpha=alpha)


def _embedding(call: Call, weight: Any, x: Node, *_: Any) -> Node:
    (weight,) = fixed(weight)
    return call.pointwise(partial(F.embedding, weight=weight), [x], x.layout.resized(call.output.shape))


def one_hot(call: Call, x: Node, num_classes: int = -1) -> Node:
    if num_classes < 0:
        raise CannotStep("calls one_hot without num_classes, which then depends on all positions")
    function = partial(F.one_hot, num_classes=num_classes)
    return call.pointwise(function, [x], x.layout.resized(call.output.shape))


# Rearranging


def _view(call: Call, x: Node, *_: Any) -> Node:
    if call.output.dtype != x.dtype:
        raise CannotStep("reads a tensor's bytes as another dtype")
    return call.reshape(x, call.output.shape)


def _permute(call: Call, x: Node, dims: Sequence[int]) -> Node:
    origins = [dim % len(dims) for dim in dims]
    row_dims = [0, *(dim + 1 for dim in origins)]
    layout = x.layout.rearranged(origins, call.output.shape)
    return call.pointwise(lambda rows: rows.permute(row_dims), [x], layout)


def _transpose(call: Call, x: Node, first: int = 0, second: int = -1) -> Node:
    dims = list(range(call.output.ndim))
    dims[first], dims[second] = dims[second], dims[first]
    return _permute(call, x, dims)


def _expand(call: Call, x: Node, *_: Any, **__: Any) -> Node:
    x = _with_dims(call, x, call.output.ndim)
    layout = x.layout.resized(call.output.shape)
    row_size = layout.row_size
    return call.pointwise(lambda rows: rows.expand(-1, *row_size), [x], layout)


def _repeat(call: Call, x: Node, repeats: Sequence[int]) -> Node:
    x = _with_dims(call, x, len(repeats))
    return call.pointwise(lambda rows: rows.repeat(1, *repeats), [x], x.layout.resized(call.output.shape))


def _copy(call: Call, destination: Any, x: Any, *_: Any) -> Node:
    if not isinstance(x, Node):
        raise CannotStep("overwrites a part of a map")
    return _expand(call, x)


def _slice(call: Call, x: Node, dim: int = 0, start: Any = None, end: Any = None, step: int = 1) -> Node:
    dim %= call.output.ndim
    if call.output.shape == x.layout.sizes:
        return x
    if dim not in x.layout.dims:
        index = (slice(None),) * (dim + 1) + (slice(start, end, step),)
        return call.pointwise(lambda rows: rows[index], [x], x.layout.resized(call.output.shape))
    if step != 1:
        raise CannotStep("skips positions")
    first, _, _ = slice(start, end).indices(x.layout.sizes[dim])
    return call.shift(x, {dim: -first}, call.output.shape)


def _split(call: Call, x: Node, lengths: Any, dim: int = 0) -> Node:
    index = call.output_index or 0
    start = lengths * index if isinstance(lengths, int) else sum(lengths[:index])
    return _slice(call, x, dim, start, start + call.output.shape[dim])


def _unbind(call: Call, x: Node, dim: int = 0) -> Node:
    return _along(Call(torch.select, call.layer, call.output), x, dim, call.output_index)


def _pad(call: Call, x: Node, padding: Sequence[int], fill: float = 0) -> Node:
    last = call.output.ndim - 1
    before = {last - index: amount for index, amount in enumerate(padding[::2])}
    sizes = [call.output.shape[dim] if dim in x.layout.dims else n for dim, n in enumerate(x.layout.sizes)]
    shifted = call.shift(x, before, sizes, fill)
    rest = [0 if last - index // 2 in x.layout.dims else amount for index, amount in enumerate(padding)]
    if not any(rest):
        return shifted
    layout = shifted.layout.resized(call.output.shape)
    return call.pointwise(lambda rows: F.pad(rows, rest, value=fill), [shifted], layout)


def _cat(call: Call, parts: Sequence[Any], dim: int = 0) -> Node | None:
    dim %= call.output.ndim
    parts = [part for part in parts if isinstance(part, Node) or part.numel()]
    if dim in next(part for part in parts if isinstance(part, Node)).layout.dims:
        return _cat_positions(call, parts, dim)
    nodes = call.as_nodes(parts)
    layout = nodes[0].layout.resized(call.output.shape)
    return call.pointwise(lambda *rows: torch.cat(rows, dim + 1), nodes, layout)


def _cat_positions(call: Call, parts: Sequence[Any], dim: int) -> Node | None:
    """Padding by hand: one map between constants."""
    indices = [index for index, part in enumerate(parts) if isinstance(part, Node)]
    if len(indices) > 1:
        raise CannotStep("joins several maps along an axis of positions")
    x = parts[indices[0]]
    if len(parts) == 1:
        return x
    start = sum(part.shape[dim] for part in parts[: indices[0]])
    shifted = call.shift(x, {dim: start}, call.output.shape)
    blank = next(part for part in parts if isinstance(part, Tensor)).new_zeros(x.layout.sizes)
    border = torch.cat([blank if part is x else part for part in parts], dim)
    is_map = border.new_zeros(border.shape[dim], dtype=torch.bool)
    is_map[start : start + x.layout.sizes[dim]] = True
    is_map = is_map.view(-1, *[1] * (call.output.ndim - dim - 1))
    return _elementwise(call._replace(op=torch.where), is_map, shifted, border)


def _stack(call: Call, parts: Sequence[Any], dim: int = 0) -> Node:
    dim %= call.output.ndim
    nodes = call.as_nodes(parts)
    origins = [*range(dim), None, *range(dim, call.output.ndim - 1)]
    layout = nodes[0].layout.rearranged(origins, call.output.shape)
    return call.pointwise(lambda *rows: torch.stack(rows, dim + 1), nodes, layout)


def _each(names: str, rule: Rule) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), rule)


_RULES: dict[str, Rule] = {
    "convolution": convolutions.stock,
    "fsconv::conv": convolutions.shaped,
    "fsconv::conv_relu_pool": convolutions.fused,
    # These are elementwise without having the tag in every release of torch.
    **_each("_to_copy _prelu_kernel celu elu gelu hardshrink hardsigmoid hardswish hardtanh", _elementwise),
    **_each("floor_divide leaky_relu log_sigmoid_forward masked_fill mish rsub silu", _elementwise),
    **_each("softplus softshrink threshold", _elementwise),
    **_each("alias clone detach", _same),
    **_each("native_batch_norm cudnn_batch_norm miopen_batch_norm", _batch_norm),
    **_each("_softmax _log_softmax amax amin argmax argmin cumsum flip logsumexp mean", _along),
    **_each("gather scatter select std sum var", _along),
    **_each("max min", _extreme),
    "glu": _glu,
    "index_select": _index_select,
    "index": _index,
    "linalg_vector_norm": _vector_norm,
    "native_layer_norm": _layer_norm,
    **_each("mm bmm", _matrix_product),
    "addmm": _linear,
    "embedding": _embedding,
    **_each("view _unsafe_view squeeze unsqueeze", _view),
    "permute": _permute,
    **_each("t transpose", _transpose),
    "expand": _expand,
    "repeat": _repeat,
    "copy": _copy,
    "slice": _slice,
    **_each("split split_with_sizes unsafe_split", _split),
    "unbind": _unbind,
    "constant_pad_nd": _pad,
    "cat": _cat,
    "stack": _stack,
}
