"""The gene network and its windows."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor, nn

from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.fields.dna.alleles import on_other_strand, split_variant
from fsconv.fields.dna.bases import cut, one_hot, reverse_complement, window_starts
from fsconv.fields.dna.preset import POOL, Gene
from fsconv.fields.dna.variant_net import ChangeAlone, PlaceAndChange, WithFurtherTerms
from fsconv.fields.interfaces import Pipeline
from fsconv.models import gene_net
from fsconv.shape import Shape
from fsconv.shaping.correlations import Correlation, categorical_correlation
from fsconv.shaping.design import Design
from fsconv.shaping.layers import design_shapes

RADIUS = 208  # leaves the last layer 13 lags each way
MOTIF_RADIUS = 3  # of the one shape, if only the change is convolved; wider ones generalise worse
MAX_CLASSES_WITHOUT_PLACE = 32  # each has a weight for every word
UNCHANGED = 0.1  # share of the training variants that are shown without their change, to learn `ref_score`


@dataclass(frozen=True)
class GeneFit:
    """What the training data has settled about the windows, and the genome that it came from."""

    size: int  # bases in a window
    both_strands: bool
    genome_fingerprint: str | None = None
    variants: bool = False  # whether the network takes both alleles
    # As in the first model files for variants: alleles are not trimmed, and the network has no further terms.
    plain_alleles: bool = True


class GenePipeline(Pipeline[Gene, GeneFit]):
    """For sequences and regions."""

    def correlation(self, segments: Sequence[Segment]) -> Correlation:
        return self._correlation(segment.data for segment in segments)

    def _correlation(self, sequences: Iterable[np.ndarray]) -> Correlation:
        # Lags near the sequences' length rest on few pairs, whose noise would draw taps to the window's edge.
        radius = min(RADIUS, self.fit.size // 4)
        return categorical_correlation(sequences, radius)

    def design(self, correlation: Correlation, dfmax: tuple[int, ...]) -> Design:
        return design_shapes(correlation, (1,) * self.preset.layers, POOL, dfmax, self.fit.size)

    def baseline(
        self, name: str, train: Sequence[Segment], test: Sequence[Segment], classes: Sequence[str]
    ) -> np.ndarray:
        from fsconv.fields.dna.kmer_regression import kmer_regression  # scikit-learn is slow to import

        return kmer_regression(train, test, classes, self.fit.both_strands, self.fit.variants)

    def build(self, shapes: Sequence[Shape], outputs: int) -> nn.Module:
        preset, bins = self.preset, self.preset.bins or None
        return gene_net(
            shapes, outputs, self.fit.size, preset.width, preset.dropout, bins=bins, norm=preset.norm
        )

    def logits(self, net: nn.Module, inputs: Tensor) -> Tensor:
        if not self.fit.both_strands:
            return net(inputs)
        return (net(inputs).float() + net(self._on_other_strand(inputs)).float()) / 2

    def _on_other_strand(self, inputs: Tensor) -> Tensor:
        return inputs.flip(1, 2)  # the channels ACGT, reversed, are their complements

    def positions(self, segment: Segment) -> Sequence[int]:
        return window_starts(len(segment.data), self.fit.size)

    def example(self, segment: Segment, position: int, rng: np.random.Generator | None) -> np.ndarray:
        if rng is None:
            return cut(segment.data, position, self.fit.size)
        window = self._jittered(segment.data, position, rng)
        return reverse_complement(window) if self.fit.both_strands and rng.random() < 0.5 else window

    def _jittered(self, codes: np.ndarray, position: int, rng: np.random.Generator) -> np.ndarray:
        reach = round(self.preset.jitter * self.fit.size)
        return cut(codes, position + int(rng.integers(-reach, reach + 1)), self.fit.size)

    def collate(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        return one_hot(np.stack(examples))


class VariantPipeline(GenePipeline):
    """For variants, whose segments and examples are laid out as in `alleles`."""

    @property
    def learns_place(self) -> bool:
        """A number is mostly the effect of the change, and a network would memorise its few places."""
        return not self.preset.target if self.preset.place is None else self.preset.place

    def correlation(self, segments: Sequence[Segment]) -> Correlation:
        if self.learns_place:
            return self._correlation(split_variant(segment.data)[0] for segment in segments)
        return categorical_correlation((split_variant(segment.data)[1] for segment in segments), MOTIF_RADIUS)

    def design(self, correlation: Correlation, dfmax: tuple[int, ...]) -> Design:
        if self.learns_place:
            return super().design(correlation, dfmax)
        return design_shapes(correlation, (1,), dfmax=dfmax)

    def build(self, shapes: Sequence[Shape], outputs: int) -> nn.Module:
        net: nn.Module
        if self.learns_place:
            net = PlaceAndChange(super().build(shapes, outputs), shapes[0], outputs, self.preset.width)
        elif outputs > MAX_CLASSES_WITHOUT_PLACE:
            raise InputError(f"--no-place is for at most {MAX_CLASSES_WITHOUT_PLACE} classes; leave it out")
        else:
            net = ChangeAlone(shapes[0], outputs, self.preset.width)
        if self.fit.plain_alleles:
            return net
        return WithFurtherTerms(net, outputs, known_motifs=not self.learns_place)

    def _on_other_strand(self, inputs: Tensor) -> Tensor:
        return torch.cat([part.flip(1, 2) for part in split_variant(inputs)], 2)

    def positions(self, segment: Segment) -> Sequence[int]:
        return (0,)

    def example(self, segment: Segment, position: int, rng: np.random.Generator | None) -> np.ndarray:
        if rng is None:
            return segment.data
        window, ref, alt = split_variant(segment.data)
        if segment.value is None and rng.random() < UNCHANGED:
            alt = ref
        variant = np.concatenate([self._jittered(window, 0, rng), ref, alt])
        return on_other_strand(variant) if self.fit.both_strands and rng.random() < 0.5 else variant


def make_pipeline(preset: Gene, fit: GeneFit) -> GenePipeline:
    return (VariantPipeline if fit.variants else GenePipeline)(preset, fit)
