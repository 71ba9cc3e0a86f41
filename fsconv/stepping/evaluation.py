"""Computes a graph at some positions, from caches of each convolution's input.

A step first goes backwards through the graph, to find the cells at which each map is needed and not cached.
Then it goes forwards and computes those. So nothing is computed before an output needs it, and by then the
input that it reads has been filled in.

Arrays of cells are sorted and free of repeats, unless they list the cells under a convolution's taps.
"""

import numpy as np
import torch
from torch import Tensor

from fsconv.stepping.canvas import Canvas
from fsconv.stepping.graph import Constant, Convolution, Graph, Node, Pointwise, Shift, Window

Cells = np.ndarray


class _Cache:
    """A map's rows at all cells of the canvas. The cells outside the map hold the zeros of the padding."""

    def __init__(self, node: Node, canvas: Canvas, device: torch.device) -> None:
        self.rows = torch.zeros(canvas.size, *node.layout.row_size, dtype=node.dtype, device=device)
        self.is_missing = canvas.numbers(node.layout.grid) >= 0


class Plan:
    """What one step computes."""

    def __init__(self, cells: Cells) -> None:
        self.output_cells = cells
        self.cells: dict[Node, Cells] = {}  # at which each node is computed
        self.source_cells: dict[Node, Cells] = {}  # at which each window reads its source
        self.rows: dict[Node, Tensor] = {}  # the results so far


class Evaluator:
    """A graph with its caches.

    Args:
        graph: What to compute.
        input_rows: The rows of the input, which may change between steps; see `forget`.
    """

    def __init__(self, graph: Graph, input_rows: Tensor) -> None:
        self.graph = graph
        self.canvas = Canvas(graph)
        self._input_rows = input_rows
        self._device = input_rows.device
        self._is_on_cpu = input_rows.is_cpu
        windows = [node for node in graph.nodes if isinstance(node, Window)]
        self._distances: dict[Node, Cells] = {node: self.canvas.distances(node.offsets) for node in windows}
        cached = {node.sources[0] for node in windows if isinstance(node, Convolution)}
        self._caches = {node: _Cache(node, self.canvas, self._device) for node in cached}

    def plan(self, cells: Cells) -> Plan:
        """Finds what the outputs at these cells need. This changes nothing."""
        plan = Plan(cells)
        for node in self.graph.outputs:
            self._request(plan, node, cells)
        for node in reversed(self.graph.nodes):
            needed = plan.cells.get(node)
            if needed is None:
                continue
            if isinstance(node, Window):
                needed = (needed[:, None] + self._distances[node]).ravel()
                if isinstance(node, Shift):
                    needed = needed[self._is_inside(node.sources[0], needed)]
                plan.source_cells[node] = needed
            for source in node.sources:
                self._request(plan, source, needed)
        return plan

    def _request(self, plan: Plan, node: Node, cells: Cells) -> None:
        cache = self._caches.get(node)
        if cache is not None:
            cells = cells[cache.is_missing[cells]]
            if len(cells) > 1:
                cells = np.unique(cells)
        if len(cells):
            earlier = plan.cells.setdefault(node, cells)
            if not _same(earlier, cells):
                plan.cells[node] = np.union1d(earlier, cells)

    def run(self, plan: Plan) -> list[Tensor]:
        """Carries out a plan, and returns the rows of each output."""
        for node in self.graph.nodes:
            cells = plan.cells.get(node)
            if cells is None:
                continue
            plan.rows[node] = rows = self._compute(plan, node, cells)
            cache = self._caches.get(node)
            if cache is not None:
                cache.rows.index_copy_(0, self._index(cells), rows)
                cache.is_missing[cells] = False
        return [self._read(plan, node, plan.output_cells) for node in self.graph.outputs]

    def _compute(self, plan: Plan, node: Node, cells: Cells) -> Tensor:
        if isinstance(node, Pointwise):
            return node.function(*[self._read(plan, source, cells) for source in node.sources])
        if isinstance(node, Convolution):
            return node.function(self._read(plan, node.sources[0], plan.source_cells[node]))
        if isinstance(node, Shift):
            return self._shift(plan, node, cells)
        all_rows = node.rows if isinstance(node, Constant) else self._input_rows
        return all_rows[self._index(self.canvas.numbers(node.layout.grid)[cells])]

    def _shift(self, plan: Plan, node: Shift, cells: Cells) -> Tensor:
        (source,) = node.sources
        source_cells = plan.source_cells[node]
        if len(source_cells) == len(cells):
            return self._read(plan, source, source_cells)
        size = (len(cells), *node.layout.row_size)
        rows = torch.full(size, node.fill, dtype=node.dtype, device=self._device)
        if len(source_cells):
            inside = np.searchsorted(cells, source_cells - self._distances[node])
            rows[self._index(inside)] = self._read(plan, source, source_cells)
        return rows

    def _read(self, plan: Plan, node: Node, cells: Cells) -> Tensor:
        computed = plan.cells.get(node)
        if computed is not None and _same(computed, cells):
            return plan.rows[node]
        if node in self._caches:
            return self._caches[node].rows.index_select(0, self._index(cells))
        return plan.rows[node].index_select(0, self._index(np.searchsorted(plan.cells[node], cells)))

    def dependents(self, changed: Cells) -> dict[Node, np.ndarray]:
        """For each node, the pairs (cell of `changed`, cell of the node that may have been computed from it).

        The result's arrays are (2, pairs).
        """
        size = self.canvas.size
        found: dict[Node, np.ndarray] = {}  # a pair is one number here: changed cell * size + cell
        for node in self.graph.nodes:
            inherited = [found[source] for source in node.sources if source in found]
            if node is self.graph.input:
                inherited = [changed * size + changed]
            if not inherited:
                continue
            pairs = inherited[0] if len(inherited) == 1 else np.unique(np.concatenate(inherited))
            if isinstance(node, Window):
                origins, cells = np.divmod(pairs[:, None], size)
                cells = cells - self._distances[node]
                is_reader = (cells >= 0) & (cells < size) & self._is_inside(node, cells % size)
                pairs = np.unique((origins * size + cells)[is_reader])
            if node in self._caches:
                pairs = pairs[~self._caches[node].is_missing[pairs % size]]
            if len(pairs):
                found[node] = pairs
        kept = [node for node in found if node in self._caches or node in self.graph.outputs]
        return {node: np.stack(np.divmod(found[node], size)) for node in kept}

    def forget(self, dependents: dict[Node, np.ndarray]) -> None:
        """Takes what `dependents` has found out of the caches."""
        for node, (_, cells) in dependents.items():
            if node in self._caches:
                self._caches[node].is_missing[cells] = True

    def _is_inside(self, node: Node, cells: Cells) -> np.ndarray:
        return self.canvas.numbers(node.layout.grid)[cells] >= 0

    def _index(self, numbers: np.ndarray) -> Tensor:
        index = torch.from_numpy(numbers)
        return index if self._is_on_cpu else index.to(self._device)


def _same(first: Cells, second: Cells) -> bool:
    return first is second or first.tobytes() == second.tobytes()  # several times as fast as array_equal
