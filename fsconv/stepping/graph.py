"""A model as a graph of maps, each of which can be computed at any of its positions."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fsconv.shape import Ints
from fsconv.stepping.layout import Layout

_serial_numbers = count()


@dataclass(eq=False, kw_only=True)
class Node:
    """A map, and how it follows from its sources."""

    layer: str  # the module that computes it, as messages name it
    layout: Layout
    dtype: torch.dtype
    sources: Sequence["Node"] = ()
    serial_number: int = field(default_factory=_serial_numbers.__next__)  # greater than its sources'


@dataclass(eq=False, kw_only=True)
class Input(Node):
    """The model's input."""


@dataclass(eq=False, kw_only=True)
class Constant(Node):
    """A map that does not depend on the input, such as a positional embedding."""

    rows: Tensor


@dataclass(eq=False, kw_only=True)
class Pointwise(Node):
    """A function of its sources' rows at the same positions."""

    function: Callable[..., Tensor]


@dataclass(eq=False, kw_only=True)
class Window(Node):
    """A map whose value at a position comes from its one source at that position plus each offset."""

    offsets: np.ndarray  # (taps, axes)


@dataclass(eq=False, kw_only=True)
class Shift(Window):
    """Padding and cropping. It has one offset, and is `fill` where that leads outside the source."""

    fill: float = 0


@dataclass(eq=False, kw_only=True)
class Convolution(Window):
    """Its function takes the rows under the taps, (positions * taps, ...), with zeros outside the source."""

    function: Callable[..., Tensor]


class _Chain:
    """Functions that are applied one after another."""

    def __init__(self, first: Callable[..., Tensor], then: Callable[[Tensor], Tensor]) -> None:
        self.first: Callable[..., Tensor] = first.first if isinstance(first, _Chain) else first
        self.rest: list[Callable[[Tensor], Tensor]] = (
            [*first.rest, then] if isinstance(first, _Chain) else [then]
        )

    def __call__(self, *sources: Tensor) -> Tensor:
        rows = self.first(*sources)
        for function in self.rest:
            rows = function(rows)
        return rows


class Graph(NamedTuple):
    input: Input
    outputs: Sequence[Node]
    nodes: Sequence[Node]  # the input first, and then all that the outputs need, each after its sources

    @classmethod
    def between(cls, input: Input, outputs: Sequence[Node]) -> "Graph":
        found: set[Node] = {input}
        waiting = list(outputs)
        while waiting:
            node = waiting.pop()
            if node not in found:
                found.add(node)
                waiting.extend(node.sources)
        return cls(input, outputs, sorted(found, key=lambda node: node.serial_number))

    def merged(self) -> "Graph":
        """The same with fewer nodes, each of which costs a step some time.

        A function of one map joins the node that computes that map, if nothing else reads it.
        """
        readers = Counter([*self.outputs, *(source for node in self.nodes for source in node.sources)])
        new: dict[Node, Node] = {self.input: self.input}
        for node in self.nodes[1:]:
            sources = [new[source] for source in node.sources]
            new[node] = replace(node, sources=sources)
            if isinstance(node, Pointwise) and len(sources) == 1 and readers[node.sources[0]] == 1:
                (first,) = sources
                if isinstance(first, (Pointwise, Convolution)):
                    function = _Chain(first.function, node.function)
                    new[node] = replace(
                        first, layer=node.layer, layout=node.layout, dtype=node.dtype, function=function
                    )
        return Graph.between(self.input, [new[node] for node in self.outputs])

    def receptive_field(self) -> tuple[np.ndarray, np.ndarray]:
        """The least and greatest offset on each axis of a box around a position and all that it reads."""
        origin = np.zeros(len(self.input.layout.grid), dtype=np.int64)
        least = dict.fromkeys(self.nodes, origin)
        greatest = dict.fromkeys(self.nodes, origin)
        for node in self.nodes:
            if node.sources:
                offsets = node.offsets if isinstance(node, Window) else origin[None]
                least[node] = np.min([least[source] for source in node.sources], 0) + offsets.min(0)
                greatest[node] = np.max([greatest[source] for source in node.sources], 0) + offsets.max(0)
        return (
            np.min([origin, *(least[node] for node in self.outputs)], 0),
            np.max([origin, *(greatest[node] for node in self.outputs)], 0),
        )

    def look_ahead(self) -> tuple[Ints, str] | None:
        """An offset after the origin, in row-major order, at which an output reads the input, if any.

        It comes with the layer from which on the model looks ahead. A layer may look ahead if a later one
        shifts its result back, as the vertical stack of a Gated PixelCNN does.
        """
        origin = (0,) * len(self.input.layout.grid)
        latest: dict[Node, tuple[Ints, str]] = {self.input: (origin, self.input.layer)}
        for node in self.nodes:
            known = [latest[source] for source in node.sources if source in latest]
            if not known:
                continue
            offset, layer = max(known)
            if offset <= origin:
                layer = node.layer
            if isinstance(node, Window):
                offset = tuple(np.add(offset, max(node.offsets.tolist())).tolist())
            latest[node] = offset, layer
        offset, layer = max(latest[node] for node in self.outputs)
        return (offset, layer) if offset > origin else None
