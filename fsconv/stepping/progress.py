"""One pass over an input: which positions have been stepped, and what the input held there."""

import numpy as np
import torch
from torch import Tensor

from fsconv.stepping.evaluation import Cells, Evaluator
from fsconv.stepping.graph import Graph, Node

_ROWS_AT_ONCE = 1024  # positions times batch. It bounds the memory of a call with many positions
_CHANGES_AT_ONCE = 64  # each may have a receptive field of dependents
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Progress:
    """Steps a graph, and refuses the calls whose results would not belong to one sample in causal order."""

    def __init__(self, graph: Graph, device: torch.device) -> None:
        layout = graph.input.layout
        self._graph = graph
        self._grid = layout.grid
        self._input = torch.zeros(layout.sizes, dtype=graph.input.dtype, device=device)  # as last seen
        self._evaluator = Evaluator(graph, layout.to_rows(self._input))
        self._canvas = self._evaluator.canvas
        self._cells = self._canvas.cells(layout.grid)
        self._is_stepped = np.zeros(self._canvas.size, dtype=bool)
        self._was_read = np.zeros(self._canvas.size, dtype=bool)
        self._least, self._greatest = (offsets.tolist() for offsets in graph.receptive_field())
        self._positions_at_once = max(1, _ROWS_AT_ONCE // layout.sizes[0])

    def step(self, x: Tensor, numbers: np.ndarray) -> list[Tensor]:
        """The rows of each output at the positions with these row-major numbers, which are sorted."""
        self._take_changes(x, numbers)
        cells = self._cells.ravel()[numbers]
        was_stepped = self._is_stepped[cells]
        self._is_stepped[cells] = True
        try:
            starts = range(0, len(cells), self._positions_at_once)
            parts = [self._compute(cells[start : start + self._positions_at_once]) for start in starts]
        except BaseException:
            self._is_stepped[cells] = was_stepped
            raise
        return parts[0] if len(parts) == 1 else [torch.cat(rows) for rows in zip(*parts, strict=True)]

    def _compute(self, cells: Cells) -> list[Tensor]:
        plan = self._evaluator.plan(cells)
        read = plan.cells.get(self._graph.input, cells[:0])
        skipped = read[~self._is_stepped[read]]
        if len(skipped):
            position = self._canvas.describe(skipped[0])
            raise ValueError(
                f"this step is out of causal order: it depends on position {position}, which has not been "
                "stepped. Positions that are known already can be stepped in one call"
            )
        self._was_read[read] = True
        return self._evaluator.run(plan)

    def _take_changes(self, x: Tensor, numbers: np.ndarray) -> None:
        """Copies `x` as far as these positions can see it. So the cost does not grow with the past."""
        coordinates = [axis.tolist() for axis in np.unravel_index(numbers, self._grid)]
        axes = zip(coordinates, self._least, self._greatest, strict=True)
        box = tuple(slice(max(0, min(at) + least), max(at) + greatest + 1) for at, least, greatest in axes)
        index = (slice(None),) * (x.ndim - len(box)) + box
        new, old = x[index], self._input[index]
        integer = _INTEGERS_BY_SIZE[x.element_size()]  # as bits, a NaN equals itself
        differs = (new.view(integer) != old.view(integer)).flatten(0, -len(box) - 1).any(0)
        changed = self._cells[box][differs.cpu().numpy()]
        outdated = changed[self._was_read[changed]]
        if len(outdated):
            self._forget(outdated)
        if len(changed):
            old.copy_(new)

    def _forget(self, changed: Cells) -> None:
        """A position may change while only its own output has seen it, as it does channel by channel."""
        parts = np.split(changed, range(1, len(changed), _CHANGES_AT_ONCE))  # the first usually shows a fault
        for dependents in [self._allowed_dependents(part) for part in parts]:
            self._evaluator.forget(dependents)
        self._was_read[changed] = False

    def _allowed_dependents(self, changed: Cells) -> dict[Node, np.ndarray]:
        dependents = self._evaluator.dependents(changed)
        for node in dependents.keys() & set(self._graph.outputs):
            origins, cells = dependents[node]
            too_late = np.flatnonzero(self._is_stepped[cells] & (cells != origins))
            if len(too_late):
                origin, cell = (self._canvas.describe(each[too_late[0]]) for each in (origins, cells))
                raise ValueError(
                    f"the steps are out of causal order: x has changed at position {origin} after the step "
                    f"at {cell}, which depends on it. Each sample needs a new Stepper"
                )
        return dependents
