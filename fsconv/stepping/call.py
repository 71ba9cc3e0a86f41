"""One op of the traced model, and the nodes that can be made for it."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsconv.stepping.graph import Constant, Node, Pointwise, Shift
from fsconv.stepping.layout import CannotStep, Layout


class Call(NamedTuple):
    op: Any
    layer: str
    output: Tensor  # like the op's output, but on the meta device, so that the graph keeps no whole maps
    output_index: int | None = None  # its place, if the op gives several tensors

    @classmethod
    def of(cls, op: Any, layer: str, output: Tensor, output_index: int | None = None) -> "Call":
        return cls(op, layer, torch.empty(output.shape, dtype=output.dtype, device="meta"), output_index)

    def run(self, *args: Any, **kwargs: Any) -> Tensor:
        result = self.op(*args, **kwargs)
        return result if self.output_index is None else result[self.output_index]

    def pointwise(self, function: Callable[..., Tensor], sources: Sequence[Node], layout: Layout) -> Node:
        dtype = self.output.dtype
        return Pointwise(layer=self.layer, layout=layout, dtype=dtype, sources=sources, function=function)

    def cast(self, source: Node) -> Node:
        """`source` with its rows in the output's dtype."""
        dtype = self.output.dtype
        return self.pointwise(lambda rows: rows.to(dtype), [source], source.layout)

    def shift(self, source: Node, before: dict[int, int], sizes: Sequence[int], fill: float = 0) -> Node:
        """`source` with `before[dim]` positions added in front, or cut if negative, and fit to `sizes`."""
        offsets = np.array([[-before.get(dim, 0) for dim in source.layout.dims]])
        layout = source.layout.regridded(sizes)
        if 0 in layout.grid:
            raise CannotStep("leaves no positions")
        if layout == source.layout and not offsets.any():
            return source
        return Shift(
            layer=self.layer, layout=layout, dtype=source.dtype, sources=[source], offsets=offsets, fill=fill
        )

    def reshape(self, source: Node, sizes: Sequence[int]) -> Node:
        if tuple(sizes) == source.layout.sizes:
            return source
        layout = source.layout.reshaped(sizes)
        row_size = layout.row_size
        return Pointwise(
            layer=self.layer,
            layout=layout,
            dtype=source.dtype,
            sources=[source],
            function=lambda rows: rows.reshape(-1, *row_size),
        )

    def as_nodes(self, operands: Sequence[Node | Tensor]) -> list[Node]:
        """Operands with equally many dimensions, as nodes whose positions line up."""
        layout = common_layout(operands)
        return [self.constant(each, layout) if isinstance(each, Tensor) else each for each in operands]

    def constant(self, tensor: Tensor, like: Layout) -> Node:
        """A node for a tensor that has the positions of `like`, or broadcasts to them."""
        sizes = [1] * (len(like.sizes) - tensor.ndim) + list(tensor.shape)
        for dim in like.dims:
            sizes[dim] = like.sizes[dim]
        layout = like.resized(sizes)
        rows = layout.to_rows(tensor.clone().expand(sizes))
        return Constant(layer=self.layer, layout=layout, dtype=tensor.dtype, rows=rows)


def common_layout(operands: Sequence[Any]) -> Layout:
    """The layout of the first node among the operands. The others must have their positions in its place."""
    first, *others = (operand.layout for operand in operands if isinstance(operand, Node))
    if any(other._replace(sizes=first.sizes) != first for other in others):
        raise CannotStep("combines maps whose positions do not line up")
    return first


def fixed(*operands: Any) -> list[Any]:
    """Copies of operands that must not depend on the input, such as weights. The model may write to them."""
    if any(isinstance(operand, Node) for operand in operands):
        raise CannotStep("has weights that depend on the input")
    return [operand.clone() if isinstance(operand, Tensor) else operand for operand in operands]
