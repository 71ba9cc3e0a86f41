"""The gene network and its windows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor, nn

from fsconv.data.dataset import Segment
from fsconv.fields.dna.bases import cut, one_hot, reverse_complement, window_starts
from fsconv.fields.dna.preset import POOL, Gene
from fsconv.fields.interfaces import Pipeline
from fsconv.models import gene_net
from fsconv.shape import Shape
from fsconv.shaping.correlations import Correlation, categorical_correlation
from fsconv.shaping.design import Design
from fsconv.shaping.layers import design_shapes

RADIUS = 208  # leaves the last layer 13 lags each way


@dataclass(frozen=True)
class GeneFit:
    """What the training data has settled about the windows, and the genome that it came from."""

    size: int  # bases in a window
    both_strands: bool
    genome_fingerprint: str | None = None


class GenePipeline(Pipeline[Gene, GeneFit]):
    def correlation(self, segments: Sequence[Segment]) -> Correlation:
        # Lags near the sequences' length rest on few pairs, whose noise would draw taps to the window's edge.
        radius = min(RADIUS, self.fit.size // 4)
        return categorical_correlation((segment.data for segment in segments), radius)

    def design(self, correlation: Correlation, dfmax: tuple[int, ...]) -> Design:
        return design_shapes(correlation, (1,) * self.preset.layers, POOL, dfmax, self.fit.size)

    def baseline(
        self, name: str, train: Sequence[Segment], test: Sequence[Segment], classes: Sequence[str]
    ) -> np.ndarray:
        from fsconv.fields.dna.kmer_regression import kmer_regression  # scikit-learn is slow to import

        return kmer_regression(train, test, classes, self.fit.both_strands)

    def build(self, shapes: Sequence[Shape], outputs: int) -> nn.Module:
        preset, bins = self.preset, self.preset.bins or None
        return gene_net(
            shapes, outputs, self.fit.size, preset.width, preset.dropout, bins=bins, norm=preset.norm
        )

    def logits(self, net: nn.Module, inputs: Tensor) -> Tensor:
        if not self.fit.both_strands:
            return net(inputs)
        mirrored = inputs.flip(1, 2)  # the channels ACGT, reversed, are their complements
        return (net(inputs).float() + net(mirrored).float()) / 2

    def positions(self, segment: Segment) -> Sequence[int]:
        return window_starts(len(segment.data), self.fit.size)

    def example(self, segment: Segment, position: int, rng: np.random.Generator | None) -> np.ndarray:
        size = self.fit.size
        if rng is None:
            return cut(segment.data, position, size)
        reach = round(self.preset.jitter * size)
        window = cut(segment.data, position + int(rng.integers(-reach, reach + 1)), size)
        return reverse_complement(window) if self.fit.both_strands and rng.random() < 0.5 else window

    def collate(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        return one_hot(np.stack(examples))
