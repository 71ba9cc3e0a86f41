"""Labelled DNA as a data set: its classes, its window and its strands."""

import statistics
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from fsconv.data.dataset import Dataset, Segment
from fsconv.data.errors import InputError
from fsconv.data.labels import same_class
from fsconv.data.progress import listing, say
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.kmers import looks_stranded
from fsconv.fields.dna.labelled import BACKGROUND, read_labelled
from fsconv.fields.dna.pipeline import GeneFit
from fsconv.fields.dna.preset import MAX_SIZE, MIN_SIZE, SITE_SIZE, Gene
from fsconv.fields.dna.record import NEGATIVE, contig_key
from fsconv.fields.interfaces import Reader

STRAND_SAMPLE = 1000  # sequences of each class


class GeneReader(Reader[Gene, GeneFit]):
    def read(self, preset: Gene, paths: Sequence[Path]) -> None:
        genome = None if preset.genome is None else Genome(preset.genome)
        self.variants = read_labelled(paths, self.data, preset, genome, self.earlier)
        if self.earlier and self.earlier.variants and not self.variants:
            raise InputError("the model in --init has learnt from both alleles, so it needs VCF files alone")
        order_classes(self.data, preset.positive)
        self.genome_fingerprint = genome.fingerprint() if genome else None
        median = statistics.median_high(len(segment.data) for segment in self.data.segments)
        self.size = preset.size or (SITE_SIZE if self.variants else min(max(median, MIN_SIZE), MAX_SIZE))

    def fit(self, preset: Gene, segments: Sequence[Segment], rng: np.random.Generator) -> GeneFit:
        stranded = preset.strand == "given"
        if preset.strand == "auto":
            stranded = _stranded(segments, rng)
            say(
                "Stranded data: keeping the given strand."
                if stranded
                else "Unstranded data: using both strands."
            )
        return GeneFit(self.size, not stranded, self.genome_fingerprint, self.variants, plain_alleles=False)

    def is_in_group(self, segment: Segment, name: str) -> bool:
        """A chromosome can be named in any spelling, and whatever the groups are."""
        origin = segment.info
        is_chromosome = bool(origin.chrom) and contig_key(name) in (origin.chrom, contig_key(origin.written))
        return is_chromosome or super().is_in_group(segment, name)


def order_classes(data: Dataset, positive: str | None) -> None:
    """Set the classes and the output: with two, one logit for the positive class, which comes second."""
    classes = sorted({label for segment in data.segments for label in segment.labels})
    if positive is not None and data.output == "multilabel":
        raise InputError("--positive is for two classes that exclude each other, and these regions overlap")
    if positive is not None and (len(classes) > 2 or not any(same_class(x, positive) for x in classes)):
        shown = listing([name[:40] for name in classes], 10)
        raise InputError(f"--positive {positive} must be one of two classes, and the classes are {shown}")
    if len(classes) == 2 and data.output == "softmax":
        if positive:
            classes.sort(key=lambda name: same_class(name, positive))
        else:
            classes.sort(key=lambda name: (name != BACKGROUND, not NEGATIVE.search(name)))
        data.output = "logit"
        data.notes.append(f"The positive class is {classes[1]!r}; --positive changes that.")
    data.classes = classes


def _stranded(segments: Sequence[Segment], rng: np.random.Generator) -> bool:
    """What the files say, if they all can; else whether the words of any class favour one strand."""
    declared = {segment.info.stranded for segment in segments}
    if None not in declared:
        return declared == {True}
    by_class = defaultdict(list)
    for segment in segments:
        by_class[segment.labels].append(segment)
    return any(
        looks_stranded(members[index].data for index in rng.permutation(len(members))[:STRAND_SAMPLE])
        for members in by_class.values()
    )
