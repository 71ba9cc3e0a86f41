"""`predict` for DNA: a row for each sequence, region or ALT allele."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fsconv.data.errors import InputError
from fsconv.data.files import suffix
from fsconv.data.omissions import Omission
from fsconv.data.scores import pool, predicted_label
from fsconv.fields.dna import source
from fsconv.fields.dna.bases import cut, window_starts
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.pipeline import GeneFit
from fsconv.fields.dna.preset import Gene
from fsconv.fields.dna.record import OK, Record, describe
from fsconv.fields.interfaces import Row, Scanner, Tagged, Tally

_TRACKS = (".bedgraph", ".bw", ".bigwig", ".gff", ".gff3", ".gtf")


class GeneScanner(Scanner[Gene, GeneFit]):
    suffixes = source.SUFFIXES + source.UNREAD
    skips_bad_files = False
    _genome: Genome | None = None

    @property
    def _shown(self) -> slice:
        """The classes that get a column: of two, only the positive one."""
        return slice(1 if self.output == "logit" else 0, None)

    def header(self) -> Sequence[str]:
        ending = suffix(self.out)
        if ending in (*source.FASTA, *source.SITES, *source.UNREAD, *_TRACKS):
            raise InputError(
                f"the scores are a table, and no {ending} file; end --out in .csv or .tsv", self.out
            )
        names = self.classes[self._shown]
        if self.preset.genome is None:
            return ["file", "id", "status", "label", *(f"score_{name}" for name in names)]
        scores = [f"{allele}_score_{name}" for allele in ("ref", "alt") for name in names]
        return ["file", "id", "chrom", "pos", "strand", "ref", "alt", "status", "label", *scores]

    def _is_genome(self, path: Path) -> bool:
        """A folder of variants often holds their genome too."""
        return self.preset.genome is not None and Path(self.preset.genome).resolve() == path.resolve()

    def _open_genome(self, sites: Path) -> Genome:
        name = self.preset.genome
        if name is None or not Path(name).is_file():
            cause = f"there is no genome {name}" if name else "it holds places and no sequences"
            raise InputError(f"{cause}; give the reference FASTA with --genome", sites)
        genome = Genome(name)
        # The remembered path may lead to another file by now, or from this folder.
        expected = None if "genome" in self.given else self.fit.genome_fingerprint
        if expected is not None and genome.fingerprint() != expected:
            cause = "the model was trained on another genome; name the one you mean with --genome"
            raise InputError(cause, genome.path.absolute())
        return genome

    def count(self, path: Path) -> int | None:
        return None if self._is_genome(path) else source.estimate_windows(path, self.fit.size)

    def scan(self, path: Path) -> Iterator[Tagged]:
        """A record is the tag of its last window: the alternative one, if it is a variant."""
        if self._is_genome(path) or suffix(path) in source.UNREAD:
            return
        if suffix(path) in source.SITES and self._genome is None:  # once, since it may have to be indexed
            self._genome = self._open_genome(path)
        source.check_sites(path, self._genome)
        size = self.fit.size
        for record in source.read_records(path, self._genome, size):
            if record.status != OK or record.codes is None:
                yield record, None
                continue
            windows = [cut(record.codes, start, size) for start in window_starts(len(record.codes), size)]
            if record.alt_codes is not None:
                windows.append(record.alt_codes)
            for window in windows[:-1]:
                yield None, window
            yield record, windows[-1]

    def rows(self, path: Path, scored: Iterator[Tagged], tally: Tally) -> Iterator[Row | Omission]:
        if suffix(path) in source.UNREAD:
            yield Omission(path, "this format is not read; convert it to FASTA or BED")
        window_scores = []
        unscored: Counter[str] = Counter()
        for record, scores in scored:
            if scores is None:
                unscored[record.status] += 1
            else:
                window_scores.append(scores)
            if record is not None:
                yield self._row(path, record, window_scores)
                window_scores = []
        for status, count in unscored.items():
            yield Omission(path, describe(status), records=count)

    def _row(self, path: Path, record: Record, window_scores: list[np.ndarray]) -> list[object]:
        label = None
        ref = alt = [None] * len(self.classes)
        if window_scores and record.alt_codes is not None:
            ref, alt = (scores.tolist() for scores in window_scores)
            label = predicted_label(window_scores[1], self.classes, self.output)
        elif window_scores:
            pooled = pool(np.array(window_scores), self.output)
            ref = pooled.tolist()
            label = predicted_label(pooled, self.classes, self.output)
        if self.preset.genome is None:
            return [str(path), record.name, record.status, label, *ref[self._shown]]
        place = [record.chrom, record.pos, record.strand, record.ref, record.alt]
        return [str(path), record.name, *place, record.status, label, *ref[self._shown], *alt[self._shown]]
