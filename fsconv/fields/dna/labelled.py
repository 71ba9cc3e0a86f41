"""A training set from DNA files: which files, and which labels."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from fsconv.data.conflicts import MAX_CONFLICTS, leave_out_conflicts
from fsconv.data.dataset import Dataset, Segment, Span, digest_of
from fsconv.data.errors import InputError
from fsconv.data.files import find_files, suffix
from fsconv.data.labels import folder_labels, is_missing
from fsconv.data.omissions import Omission
from fsconv.data.progress import counted, listing, progress
from fsconv.data.receipts import receipt_of
from fsconv.data.table import Row, with_decimal_marks
from fsconv.fields.dna import source
from fsconv.fields.dna.alleles import on_other_strand, variant_codes
from fsconv.fields.dna.bases import reverse_complement
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.grouping import Origin, group_sequences
from fsconv.fields.dna.peaks import draw_negatives, gc_share, labels_at_centres
from fsconv.fields.dna.pipeline import GeneFit
from fsconv.fields.dna.preset import SITE_SIZE, Gene
from fsconv.fields.dna.record import NEGATIVE, NO_LABEL, OK, OTHER_LABEL, Record, contig_key, describe
from fsconv.fields.dna.source import BED, FASTA, SITES, SUFFIXES, UNREAD, VCF

PEAK, BACKGROUND = "peak", "background"  # the classes of a lone peak file
MAX_VALUE = 1e30  # float32 holds the differences of such values


def read_labelled(
    paths: Sequence[Path], data: Dataset, preset: Gene, genome: Genome | None, earlier: GeneFit | None
) -> bool:
    """Add the files' records to `data`, in the form that the fit `earlier` needs if there is one.

    Either every file's records carry labels, or values, or each file is one class.
    Returns whether the segments hold both alleles. Otherwise a variant is its alternative window.
    """
    found = {path: _choose_files(path, genome, data) for path in paths}
    files = list(dict.fromkeys(itertools.chain(*found.values())))
    for path in files:
        source.check_sites(path, genome)
    variants = all(suffix(path) in VCF for path in files) and (earlier is None or earlier.variants)
    reader = _Reader(data, preset, genome, variants, trim=not (earlier and earlier.plain_alleles))
    unlabelled = [path for path in files if not reader.has_labels(path)]
    given = data.class_names.unlabelled
    if not unlabelled or (given and len(unlabelled) < len(files)):
        for path in files:
            reader.add_file(path, given if path in unlabelled else None)
    elif reader.label or len(unlabelled) < len(files):
        raise reader.no_labels(unlabelled[0], "label the records of every file, or of none")
    elif len(files) > 1:
        for path, name in folder_labels(found, named_files=True).items():
            reader.add_file(path, name)
    elif suffix(files[0]) in BED:
        reader.add_lone_bed(files[0])
    else:
        way_out = "add a file for each other class, such as negatives, since one file is one class"
        raise reader.no_labels(files[0], way_out)
    if not data.segments:
        data.class_names.check()
        way_out = "Without labels a file goes by its name, and CLASS=NAME+NAME merges files"
        raise InputError(f"--classes leaves out every record. {way_out}", files[0])
    data.tables += files
    if preset.target:
        data.output = "value"
    elif all(suffix(path) in BED for path in files):
        _settle_regions(reader)
    else:
        leave_out_conflicts(data, _shared_regions(data.segments))
    group_sequences(data)
    return variants


def _settle_regions(reader: "_Reader") -> None:
    """Regions are peaks of one class, marks that overlap, or classes that exclude each other."""
    data = reader.data
    marks = [segment for segment in data.segments if not NEGATIVE.search(segment.labels[0])]
    overlapping = sum(len(labels) > 1 for labels in labels_at_centres(marks).values())
    if len({segment.labels for segment in data.segments}) == 1:
        reader.add_negatives((BACKGROUND,))
    elif overlapping > MAX_CONFLICTS * len(marks):
        has_negatives = len(marks) < len(data.segments)
        for segment, labels in labels_at_centres(data.segments).items():
            segment.labels = tuple(label for label in labels if not NEGATIVE.search(label))
        # A window that several files list is one sample.
        data.segments[:] = {(each.span, each.info.strand): each for each in data.segments}.values()
        data.output = "multilabel"
        data.notes.append(f"{overlapping:,} of {len(marks):,} regions overlap, so each mark has a score.")
        if not has_negatives:
            reader.add_negatives(())
    else:
        leave_out_conflicts(data, _shared_regions(data.segments))


def _choose_files(path: Path, genome: Genome | None, data: Dataset) -> list[Path]:
    """A folder often holds a genome beside its variants, or a table made from its FASTA files."""
    found = find_files([path], SUFFIXES + UNREAD)
    if not path.is_dir():
        return found
    found = [file for file in found if not receipt_of(file).exists()]  # not our own scores
    found = [file for file in found if genome is None or not file.samefile(genome.path)]
    sites, fasta = ([file for file in found if suffix(file) in kinds] for kinds in (SITES, FASTA))
    if sites and (genome is not None or len(fasta) < 2):
        chosen = sites
    else:
        chosen = fasta or [file for file in found if suffix(file) in SUFFIXES]
    if not chosen:
        raise InputError(f"no file here ends in {', '.join(SUFFIXES)}", path)
    cause = f"only one kind of file is read from a folder, here that of {chosen[0].name}"
    data.omissions += [Omission(file, cause) for file in sorted(set(found) - set(chosen))]
    return chosen


class _Reader:
    def __init__(self, data: Dataset, preset: Gene, genome: Genome | None, variants: bool, trim: bool):
        self.data, self.genome, self.variants, self.trim = data, genome, variants, trim
        self.size, self.target = preset.size or SITE_SIZE, preset.target
        self.label = preset.target or preset.label
        self.regions: dict[str | None, list[tuple[int, int]]] = defaultdict(list)  # by contig, used or not

    def contig(self, chrom: str) -> str | None:
        return self.genome.contig(chrom) if self.genome else None

    def records(self, path: Path, size: int | None = None) -> Iterator[Record]:
        kept = ["group", self.data.group_by] if self.data.group_by else ["group"]
        return source.read_records(path, self.genome, size, self.label, kept)

    def has_labels(self, path: Path) -> bool:
        return suffix(path) not in FASTA and any(record.label for record in self.records(path))

    def no_labels(self, path: Path, way_out: str) -> InputError:
        if suffix(path) in FASTA:
            return InputError(f"a FASTA file's records have no labels; {way_out}", path)
        records = itertools.islice(self.records(path), 1000)
        columns = dict.fromkeys(key.replace(" ", "_") for record in records for key in record.columns)
        found = listing([key for key in columns if not key.isdecimal()], 30)  # BED's also go by number
        cause = (
            f"no record has a value for {self.label or 'label'!r}; give the right column or INFO key as "
            f"the {'target' if self.target else 'label'} option (found: {found or 'none'})"
        )
        return InputError(cause if self.target else f"{cause}, or else {way_out}", path)

    def add_lone_bed(self, path: Path) -> None:
        """The name column holds the classes, unless it numbers the peaks."""
        names = Counter(record.name for record in self.records(path))
        given = self.data.class_names.unlabelled
        is_named = len(names) > 1 or not (given or all(map(is_missing, names)))
        if is_named and len(names) <= max(names.total() // 2, 2):
            self.label = "name"
            self.add_file(path)
        else:
            self.add_file(path, given or PEAK)

    def add_file(self, path: Path, label: str | None = None) -> None:
        """Add a file's records, with their own labels or all with `label`."""
        statuses: Counter[str] = Counter()
        cells: dict[Segment, Row] = {}  # of the values, which are read once the decimal mark is known
        for record in progress(self.records(path, self.size), path.name, unit="record"):
            if record.region:
                self.regions[self.contig(record.chrom)].append(record.region)
            if self.target:
                name = None if is_missing(record.label) else self.target
            elif self.data.class_names.leaves_out(label or record.label):
                statuses[OTHER_LABEL] += 1
                continue
            else:
                name = self.data.class_names.of(label or record.label)
            statuses[NO_LABEL if name is None else record.status] += 1
            if name is not None and record.status == OK:
                segment = self._add_record(record, (name,), path)
                if self.target:
                    cells[segment] = Row({name: record.label}, path, record.line)
        if self.target:
            _set_values(cells, self.target)
        if not statuses.pop(OK, 0) and not statuses[OTHER_LABEL]:
            unused = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
            raise InputError(f"there is no record to train on ({unused or 'it is empty'})", path)
        self.data.omissions += [Omission(path, describe(s), records=count) for s, count in statuses.items()]

    def add_negatives(self, labels: tuple[str, ...]) -> None:
        """Add a window of the genome for each peak, on its contig and strand, with its share of G and C."""
        assert self.genome is not None
        by_contig = defaultdict(list)
        for peak in self.data.segments:
            by_contig[self.contig(peak.info.written) or ""].append(peak)
        rng = np.random.default_rng(0)  # the negatives are data, which every seed and fold must share
        peaks, shares = len(self.data.segments), []
        for contig, members in progress(by_contig.items(), "drawing negatives", unit="contig"):
            avoided = np.array(self.regions[contig])
            for peak, start in draw_negatives(members, avoided, self.genome, contig, rng):
                record = Record("", chrom=peak.info.written, strand=peak.info.strand, columns=peak.columns)
                record.pos = start + source.bases_before(self.size, record.strand) + 1
                source.with_windows(record, self.genome, self.size)
                negative = self._add_record(record, labels, self.genome.path)
                shares.append((gc_share(peak.data), gc_share(negative.data)))
        if labels and 2 * len(shares) < peaks:
            raise InputError(
                f"between the {peaks:,} peaks there is room for only {len(shares):,} negatives of "
                f"{self.size:,} bases; give a smaller --size, or add a file of negatives",
                self.genome.path,
            )
        if shares:
            of_peaks, of_negatives = np.mean(shares, 0)
            self.data.notes.append(
                f"Drew {counted(len(shares), 'negative')} from the genome, with {of_negatives:.1%} G and C "
                f"against the peaks' {of_peaks:.1%}."
            )

    def _add_record(self, record: Record, labels: tuple[str, ...], path: Path) -> Segment:
        codes = record.codes if record.alt_codes is None else record.alt_codes
        assert codes is not None
        if self.variants:
            codes = variant_codes(record, self.trim)
        name, is_site = record.name, record.pos is not None
        if is_site and name in ("", ".", *labels):
            name = f"{record.chrom}:{record.pos}"
            if record.alt:
                name += f":{record.ref}>{record.alt}"
        chrom = contig_key(self.contig(record.chrom) or record.chrom)
        stranded, centre = (None, None) if record.pos is None else (bool(record.strand), record.pos - 1)
        origin = Origin(chrom, record.region, record.strand, stranded, record.chrom, centre)
        segment = self.data.add(codes, labels, name=name, path=path, columns=record.columns, info=origin)
        segment.span = Span(chrom, *record.span) if record.span else None
        # A sequence is the same DNA as its reverse complement.
        mirrored = on_other_strand(codes) if self.variants else reverse_complement(codes)
        segment.identity = min(segment.digest, digest_of(mirrored))
        return segment


def _set_values(cells: dict[Segment, Row], key: str) -> None:
    """Give the segments of one file the numbers that their cells hold under `key`."""
    for segment, row in zip(cells, with_decimal_marks(cells.values(), [key]), strict=True):
        if "," in row[key] and suffix(row.path) in VCF:  # where a comma is never a decimal mark
            raise row.error(f"the {key} {row[key][:40]!r} is a list; declare one value an allele, Number=A")
        segment.value = row.number(key)
        if abs(segment.value) > MAX_VALUE:
            raise row.error(f"the {key} {row[key][:40]!r} is beyond {MAX_VALUE:g}; learn its logarithm")


def _shared_regions(segments: Sequence[Segment]) -> Iterator[tuple[Segment, Segment]]:
    """Regions of two BED files that hold each other's middle, as the peaks of two marks at one site do."""

    def place(segment: Segment) -> tuple[str, str, float]:
        return segment.info.chrom, segment.info.strand, sum(segment.info.region) / 2

    def holds(segment: Segment, other: Segment) -> bool:
        start, end = segment.info.region
        return place(segment)[:2] == place(other)[:2] and start <= place(other)[2] < end

    regions = sorted((segment for segment in segments if segment.info.region), key=place)
    for one, other in itertools.pairwise(regions):
        if one.path != other.path and holds(one, other) and holds(other, one):
            yield one, other
