"""The gene network: classes of DNA sequences, regions or variants."""

from __future__ import annotations

import re
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import numpy as np

import fsconv
from fsconv.data.dataset import Dataset, Segment
from fsconv.data.dna.bases import cut, one_hot, reverse_complement, window_starts
from fsconv.data.dna.genome import Genome
from fsconv.data.dna.kmers import looks_stranded
from fsconv.data.dna.labelled import read_labelled
from fsconv.data.dna.record import OK, describe
from fsconv.data.dna.source import FASTA, SITES, SUFFIXES, UNREAD, check_sites, estimate_windows, read_records
from fsconv.data.errors import InputError
from fsconv.data.files import suffix
from fsconv.data.labels import same_class
from fsconv.data.omissions import Omission
from fsconv.data.progress import say
from fsconv.training.options import Recipe, option
from fsconv.training.preset import Preset, Tally

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fsconv.shape import Shape
    from fsconv.training.model import Model

POOL = 4
MIN_SIZE, MAX_SIZE = POOL**3, 100_000
SITE_SIZE = 2001
RADIUS = 208  # leaves the last layer 13 lags each way
STRAND_SAMPLE = 1000  # sequences of each class
_NEGATIVE = re.compile(
    r"(^|[\W_])(0|-1|false|no|not|non\w*|neg|negs|negatives?|random|background|bg|controls?|shuffled|decoys?"
    r"|inactive|benign|neutral|other)($|[\W_\d])",
    re.IGNORECASE,
)


@dataclass
class Gene(Preset):
    """DNA from a FASTA file per class, a table of sequences, or a BED or VCF file with a genome."""

    name = "gene"
    recipe = Recipe(epochs=10, lr=3e-3, l2=0.3)
    layers = 3
    ndim = 1
    axes = ("bases",)
    filters = ("shaped", "9")
    rivals = ("kmer",)
    suffixes: ClassVar[tuple[str, ...]] = SUFFIXES + UNREAD
    unit = "sequence"
    skips_bad_files = False

    genome: str | None = option(None, "the reference FASTA, for BED and VCF files", "predict")
    label: str | None = option(None, "the INFO key or column that holds the classes")
    positive: str | None = option(None, "which of two classes the score is for")
    size: int | None = option(
        None,
        "bases a window; by default 2001 around sites, else the median length",
        "read",
        MIN_SIZE,
        MAX_SIZE,
    )
    strand: Literal["auto", "both", "given"] = option(
        "auto", "train on both strands and average them, or keep the given one", "fit"
    )
    bins: int = option(3, "stretches of the window that the output layer tells apart; 0 for all", "net", 0)
    jitter: float = option(0.02, "largest shift of a training window, as a share of its size", "net", 0, 0.5)
    norm: bool = option(True, "batch normalisation after each pool", "net")
    width: float = option(1.0, "scales the number of channels", "net", 0.01, 16)
    dropout: float = option(0.0, "dropout before the output layer", "net", 0, 0.95)

    @property
    def bases(self) -> int:
        return self.size or SITE_SIZE

    def read(self, paths: Sequence[Path], data: Dataset) -> None:
        genome = None if self.genome is None else Genome(self.genome)
        read_labelled(paths, data, genome, self.bases, self.label)
        if genome is not None:
            self.state["genome_fingerprint"] = genome.fingerprint()
        order_classes(data, self.positive)
        if self.size is None:
            median = statistics.median_high(len(segment.data) for segment in data.segments)
            self.size = min(max(median, MIN_SIZE), MAX_SIZE)

    def fit(self, segments: Sequence[Segment], rng: np.random.Generator) -> None:
        stranded = _stranded(segments, rng) if self.strand == "auto" else self.strand == "given"
        self.state["both_strands"] = not stranded
        if self.strand == "auto":
            say(
                "Stranded data: keeping the given strand."
                if stranded
                else "Unstranded data: using both strands."
            )

    def correlation(self, segments: Sequence[Segment]) -> Any:
        # Lags near the sequences' length rest on few pairs, whose noise would draw taps to the window's edge.
        return fsconv.categorical_correlation((s.data for s in segments), min(RADIUS, self.bases // 4))

    def design(self, correlation: Any, dfmax: tuple[int, ...]) -> Any:
        return fsconv.design_shapes(correlation, (1,) * self.layers, POOL, dfmax, self.bases)

    def build(self, shapes: Sequence[Shape], outputs: int, member: int) -> nn.Module:
        from fsconv.models import gene_net

        return gene_net(
            shapes, outputs, self.bases, self.width, self.dropout, bins=self.bins or None, norm=self.norm
        )

    def logits(self, net: nn.Module, inputs: Tensor) -> Tensor:
        if not self.state["both_strands"]:
            return net(inputs)
        mirrored = inputs.flip(1, 2)  # the channels ACGT, reversed, are their complements
        return (net(inputs).float() + net(mirrored).float()) / 2

    def windows(self, segment: Segment, training: bool) -> Sequence[int]:
        return window_starts(len(segment.data), self.bases)

    def example(self, segment: Segment, position: int, rng: np.random.Generator | None) -> np.ndarray:
        if rng is None:
            return cut(segment.data, position, self.bases)
        reach = round(self.jitter * self.bases)
        window = cut(segment.data, position + int(rng.integers(-reach, reach + 1)), self.bases)
        return reverse_complement(window) if self.state["both_strands"] and rng.random() < 0.5 else window

    def collate(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        return one_hot(np.stack(examples))

    def check_output(self, out: Path) -> None:
        if suffix(out) in (*FASTA, *SITES, *UNREAD, ".bedgraph", ".bw", ".bigwig", ".gff", ".gff3", ".gtf"):
            raise InputError(
                f"the scores are a table, and no {suffix(out)} file; end --out in .csv or .tsv", out
            )

    def header(self, model: Model) -> Sequence[str]:
        scored = model.classes[_scored(model)]
        if self.genome is None:
            return ["file", "id", "status", "label", *(f"score_{name}" for name in scored)]
        place = ["chrom", "pos", "strand", "ref", "alt"]
        scores = [f"{allele}_score_{name}" for allele in ("ref", "alt") for name in scored]
        return ["file", "id", *place, "status", "label", *scores]

    def _is_genome(self, path: Path) -> bool:
        """A folder of variants often holds their genome too."""
        return self.genome is not None and Path(self.genome).resolve() == path.resolve()

    def _reference(self, sites: Path) -> Genome:
        """Opened once, since it may have to be indexed."""
        if "_genome" in self.state:
            return self.state["_genome"]
        if self.genome is None or not Path(self.genome).is_file():
            cause = f"there is no genome {self.genome}" if self.genome else "it holds places and no sequences"
            raise InputError(f"{cause}; give the reference FASTA with --genome", sites)
        genome = Genome(self.genome)
        # The remembered path may lead to another file by now, or from this folder.
        expected = None if "genome" in self.state.get("_given", ()) else self.state.get("genome_fingerprint")
        if expected is not None and genome.fingerprint() != expected:
            cause = "the model was trained on another genome; name the one you mean with --genome"
            raise InputError(cause, genome.path.absolute())
        self.state["_genome"] = genome
        return genome

    def count(self, path: Path) -> int | None:
        return None if self._is_genome(path) else estimate_windows(path, self.bases)

    def scan(self, path: Path) -> Iterator[tuple[Any, np.ndarray | None]]:
        """A record's tag comes with its last window: the alternative one, if it is a variant."""
        if self._is_genome(path):
            return
        if suffix(path) in UNREAD:
            yield Omission(path, "this format is not read; convert it to FASTA or BED"), None
            return
        genome = self._reference(path) if suffix(path) in SITES else None
        check_sites(path, genome)
        for record in read_records(path, genome, self.bases):
            if record.status != OK or record.codes is None:
                yield record, None
                continue
            windows = [
                cut(record.codes, at, self.bases) for at in window_starts(len(record.codes), self.bases)
            ]
            if record.alt_codes is not None:
                windows.append(record.alt_codes)
            for window in windows[:-1]:
                yield None, window
            yield record, windows[-1]

    def rows(
        self, model: Model, path: Path, scored: Iterator[tuple[Any, Any]], tally: Tally
    ) -> Iterator[Sequence[object] | Omission]:
        shown, windows = _scored(model), []
        unscored: Counter[str] = Counter()
        blank = [None] * len(model.classes[shown])
        for record, scores in scored:
            windows.append(scores)
            if record is None:
                continue
            if record.status != OK:
                unscored[record.status] += 1
            label, ref, alt = None, blank, blank
            if scores is not None and record.alt_codes is not None:
                label, ref, alt = model.label(scores), windows[0][shown].tolist(), scores[shown].tolist()
            elif scores is not None:
                scores = scores if len(windows) == 1 else self.pool(np.stack(windows), model.output)
                label, ref = model.label(scores), scores[shown].tolist()
            windows = []
            if self.genome is None:
                yield [str(path), record.name, record.status, label, *ref]
            else:
                place = [record.chrom, record.pos, record.strand, record.ref, record.alt]
                yield [str(path), record.name, *place, record.status, label, *ref, *alt]
        for status, count in unscored.items():
            yield Omission(path, describe(status), records=count)

    def rival(
        self, name: str, train: Sequence[Segment], test: Sequence[Segment], data: Dataset
    ) -> np.ndarray:
        from fsconv.training.presets.kmer_regression import kmer_regression

        return kmer_regression(train, test, data.classes, self.state["both_strands"])


def order_classes(data: Dataset, positive: str | None) -> None:
    """Set the classes and the output: with two, one logit for the positive class, which comes second."""
    classes = sorted({segment.labels[0] for segment in data.segments})
    if positive is not None and (len(classes) > 2 or not any(same_class(x, positive) for x in classes)):
        shown = ", ".join(name[:40] for name in classes[:10])
        raise InputError(f"--positive {positive} must be one of two classes, and the classes are {shown}")
    if len(classes) == 2:
        classes.sort(key=lambda name: same_class(name, positive) if positive else not _NEGATIVE.search(name))
        data.output = "logit"
        data.notes.append(f"The positive class is {classes[1]!r}; --positive changes that.")
    data.classes = classes


def _scored(model: Model) -> slice:
    """The classes that get a column: of two, only the positive one."""
    return slice(1 if model.output == "logit" else 0, None)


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


PRESET = Gene
