"""One numbering of the positions of all maps in a graph."""

import numpy as np

from fsconv.shape import Ints
from fsconv.stepping.graph import Graph, Window


class Canvas:
    """A grid that holds the largest map, with a margin on each side as wide as any tap reaches.

    A *cell* is a flat index into it. So moving by an offset adds the same number to any cell, and never wraps
    around into another row.
    """

    def __init__(self, graph: Graph) -> None:
        largest = np.max([node.layout.grid for node in graph.nodes], axis=0)
        windows = [node for node in graph.nodes if isinstance(node, Window)]
        offsets = np.concatenate([np.zeros_like(largest)[None], *(node.offsets for node in windows)])
        self._margin = -offsets.min(0)
        self._sides = tuple((self._margin + largest + offsets.max(0)).tolist())
        self.size = int(np.prod(self._sides))
        self._strides = self.size // np.cumprod(self._sides)
        self._numbers: dict[Ints, np.ndarray] = {}

    def distances(self, offsets: np.ndarray) -> np.ndarray:
        """What each of the offsets, (taps, axes), adds to a cell."""
        return offsets @ self._strides

    def cells(self, grid: Ints) -> np.ndarray:
        """The cell of each position of a grid, as an array of the grid's size."""
        return self.distances(np.moveaxis(np.indices(grid), 0, -1) + self._margin)

    def numbers(self, grid: Ints) -> np.ndarray:
        """For each cell its row-major number in a grid, or -1 outside that."""
        if grid not in self._numbers:
            cells = self.cells(grid).ravel()
            self._numbers[grid] = np.full(self.size, -1)
            self._numbers[grid][cells] = np.arange(len(cells))
        return self._numbers[grid]

    def describe(self, cell: int) -> str:
        """A cell's position, as a user writes it."""
        position = (np.unravel_index(cell, self._sides) - self._margin).tolist()
        return str(position[0] if len(position) == 1 else tuple(position))
