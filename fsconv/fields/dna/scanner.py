"""`predict` for DNA: a row for each sequence, region or ALT allele."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TextIO

import numpy as np

from fsconv.data.errors import InputError
from fsconv.data.files import suffix
from fsconv.data.omissions import Omission
from fsconv.data.scores import pool, predicted_label
from fsconv.fields.dna import source
from fsconv.fields.dna.alleles import split_variant, unchanged, variant_codes
from fsconv.fields.dna.annotate import annotated_header, annotated_records, info_keys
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

    @property
    def _annotates(self) -> bool:
        """Whether the output is the input VCF with further INFO values, and no table."""
        return suffix(self.out) == ".vcf"

    @property
    def _only_effect(self) -> bool:
        """A number that was learnt from variants belongs to a change, so a window alone has none."""
        return self.fit.variants and self.output == "value"

    @property
    def _has_effect(self) -> bool:
        """The difference between two scores is shown only if training could give it a meaning."""
        return self.fit.variants or self.output == "value"

    def header(self) -> Sequence[str]:
        ending = suffix(self.out)
        if ending in (*source.FASTA, *source.SITES, *source.UNREAD, *_TRACKS) and not self._annotates:
            cause = f"the scores cannot be a {ending} file; end --out in .csv or .tsv, or for a VCF in .vcf"
            raise InputError(cause, self.out)
        place = [] if self.preset.genome is None else ["chrom", "pos", "strand", "ref", "alt"]
        return ["file", "id", *place, *self._answer_columns()]

    def _answer_columns(self) -> list[str]:
        if self._only_effect:
            return ["status", "effect"]
        columns = ["status"] if self.output == "value" else ["status", "label"]
        names = self.classes[self._shown]
        if self.preset.genome is None:
            return [*columns, *(f"score_{name}" for name in names)]
        columns += [f"{allele}_score_{name}" for allele in ("ref", "alt") for name in names]
        return [*columns, "effect"] if self._has_effect else columns

    def check_inputs(self, files: Sequence[Path]) -> None:
        files = [path for path in files if not self._is_genome(path) and suffix(path) not in source.UNREAD]
        others = [path for path in files if suffix(path) not in source.VCF]
        if self._annotates and (others or len(files) != 1):
            cause = "a VCF of scores is a copy of one VCF or BCF input; give just that, or end --out in .csv"
            raise InputError(cause, self.out)
        if self._only_effect and others:
            raise InputError("the model predicts the effects of variants, so it needs a VCF", others[0])

    def writer(self, file: TextIO) -> Callable[[Row], None]:
        if not self._annotates:
            return super().writer(file)

        def write(row: Row) -> None:
            if len(row) == 1:  # a line of the VCF, and not the table's header
                file.write(f"{row[0]}\n")

        return write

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
        per_variant = 1 if self._only_effect else 2
        return None if self._is_genome(path) else source.estimate_windows(path, self.fit.size, per_variant)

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
            examples = self._examples(record)
            for example in examples[:-1]:
                yield None, example
            yield record, examples[-1]

    def _examples(self, record: Record) -> list[np.ndarray]:
        """Those of the sequence or the reference, and then that of the ALT allele if there is one."""
        codes, size = record.codes, self.fit.size
        assert codes is not None
        if self.fit.variants and record.alt_codes is not None:
            variant = variant_codes(record, trim=not self.fit.plain_alleles)
            return [variant] if self._only_effect else [unchanged(*split_variant(variant)[:2]), variant]
        windows = [cut(codes, start, size) for start in window_starts(len(codes), size)]
        if self.fit.variants:
            return [unchanged(window) for window in windows]
        return windows if record.alt_codes is None else [*windows, record.alt_codes]

    def rows(self, path: Path, scored: Iterator[Tagged], tally: Tally) -> Iterator[Row | Omission]:
        if suffix(path) in source.UNREAD:
            yield Omission(path, "this format is not read; convert it to FASTA or BED")
        unscored: Counter[str] = Counter()
        answered = self._answered(scored, unscored)
        if self._annotates and suffix(path) in source.VCF:
            keys = info_keys(self._answer_columns())
            yield [annotated_header(path, keys)]
            tally.rows -= 1  # the header is no record
            answers = (answer for _, answer in answered)
            yield from ([line] for line in annotated_records(path, list(keys.values()), answers))
        else:
            for record, answer in answered:
                place = [record.chrom, record.pos, record.strand, record.ref, record.alt]
                yield [str(path), record.name, *([] if self.preset.genome is None else place), *answer]
        for status, count in unscored.items():
            yield Omission(path, describe(status), records=count)

    def _answered(self, scored: Iterator[Tagged], unscored: Counter[str]) -> Iterator[tuple[Record, Row]]:
        """Each record with its cells under `_answer_columns`. Those without scores are counted by status."""
        columns = self._answer_columns()
        window_scores = []
        for record, scores in scored:
            if scores is None:
                unscored[record.status] += 1
            else:
                window_scores.append(scores)
            if record is not None:
                cells = [record.status, *(self._answer(record, window_scores) if window_scores else ())]
                yield record, cells + [None] * (len(columns) - len(cells))
                window_scores = []

    def _answer(self, record: Record, window_scores: list[np.ndarray]) -> list[object]:
        """The cells after the status, as far as the record has any."""
        if self._only_effect:
            return window_scores[0].tolist()
        if record.alt_codes is None:
            by_allele = [pool(np.array(window_scores), self.output)]
        else:
            by_allele = window_scores
        cells: list[object] = []
        if self.output != "value":
            cells.append(predicted_label(by_allele[-1], self.classes, self.output))
        for scores in by_allele:
            cells += scores[self._shown].tolist()
        if record.alt_codes is not None and self._has_effect:
            ref, alt = (scores[self._shown] for scores in by_allele)
            cells.append(float((alt - ref)[alt.argmax()]))  # of several classes, the likeliest
        return cells
