"""Which windows a training run sees, and in what order."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from fsconv.data.dataset import Segment
from fsconv.fields.interfaces import Pipeline, Window
from fsconv.fields.preset import Recipe
from fsconv.training.splits import numbered


class Windows(Sequence[Window]):
    """The windows of some segments, as two arrays: millions of tuples would outweigh the data."""

    def __init__(self, pipeline: Pipeline, segments: Sequence[Segment]):
        positions = [pipeline.positions(segment) for segment in segments]
        self.pipeline, self.segments = pipeline, segments
        self.owner = np.repeat(np.arange(len(segments)), [len(each) for each in positions])
        self.position = np.fromiter((at for each in positions for at in each), np.int64, len(self.owner))

    def __len__(self) -> int:
        return len(self.owner)

    def __getitem__(self, index: int) -> Window:  # type: ignore[override]
        return self.segments[self.owner[index]], int(self.position[index])

    def pick(self, indices: Iterable[int]) -> list[Window]:
        return [self[index] for index in indices]

    def truth(self, classes: Sequence[str]) -> np.ndarray:
        """Boolean (windows, classes): the classes that each window holds. Or (windows, 1): its value."""
        targets = self.pipeline.targets(self, classes)
        return targets >= 0.5 if self.segments[0].value is None else targets


class Sampler:
    """Each epoch's order of windows: a function of the seed and the epoch alone, so a run can resume."""

    def __init__(self, windows: Windows, recipe: Recipe, seed: int):
        self.windows, self.recipe = windows, recipe
        kept = np.random.default_rng(seed).permutation(len(windows))
        self.kept = np.sort(kept[: math.ceil(recipe.fraction * len(windows))])
        self.steps = math.ceil(len(self.order(np.random.default_rng(seed))) / recipe.batch)

    def order(self, rng: np.random.Generator) -> np.ndarray:
        """Indices into `windows`; as many in every epoch."""
        order = rng.permutation(self.kept)
        if self.recipe.per_segment:
            order = order[_rank_among_equals(self.windows.owner[order]) < self.recipe.per_segment]
        if self.recipe.balance:
            numbers = numbered(segment.labels for segment in self.windows.segments)
            kinds = numbers[self.windows.owner[order]]
            present = np.unique(kinds)
            each = math.ceil(len(order) / len(present))
            order = np.concatenate([np.resize(order[kinds == kind], each) for kind in present])
        return rng.permutation(order)


def _rank_among_equals(values: np.ndarray) -> np.ndarray:
    """[7, 3, 7, 7] -> [0, 0, 1, 2]."""
    order = np.argsort(values, kind="stable")
    rank = np.empty_like(order)
    rank[order] = np.arange(len(values)) - np.searchsorted(values[order], values[order])
    return rank
