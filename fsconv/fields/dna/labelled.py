"""A training set from DNA files: which files, and which labels."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fsconv.data.conflicts import leave_out_conflicts
from fsconv.data.dataset import Dataset, Segment, Span, digest_of
from fsconv.data.errors import InputError
from fsconv.data.files import find_files, suffix
from fsconv.data.labels import folder_labels
from fsconv.data.omissions import Omission
from fsconv.data.progress import progress
from fsconv.data.receipts import receipt_of
from fsconv.fields.dna.bases import reverse_complement
from fsconv.fields.dna.genome import Genome
from fsconv.fields.dna.grouping import Origin, group_sequences
from fsconv.fields.dna.record import NO_LABEL, OK, OTHER_LABEL, Record, contig_key, describe
from fsconv.fields.dna.source import BED, FASTA, SITES, SUFFIXES, UNREAD, check_sites, read_records


def read_labelled(
    paths: Sequence[Path], data: Dataset, genome: Genome | None, size: int, label: str | None
) -> None:
    """Add the files' records to `data`. A variant is its alternative window of `size` bases.

    Either every file's records carry labels, or each file is one class.
    """
    found = {path: _choose_files(path, genome, data) for path in paths}
    files = list(dict.fromkeys(itertools.chain(*found.values())))
    for path in files:
        check_sites(path, genome)
    reader = _Reader(data, genome, size, label)
    unlabelled = [path for path in files if not reader.has_labels(path)]
    if not unlabelled or (data.class_names.unlabelled and len(unlabelled) < len(files)):
        for path in files:
            given = data.class_names.unlabelled if path in unlabelled else None
            reader.add_file(path, lambda record, given=given: given or record.label)  # type: ignore[misc]
    elif label or len(unlabelled) < len(files):
        raise reader.no_labels(unlabelled[0], "label the records of every file, or of none")
    elif len(files) > 1:
        for path, name in folder_labels(found, named_files=True).items():
            reader.add_file(path, lambda record, name=name: name)  # type: ignore[misc]
    elif suffix(files[0]) in BED and reader.repeats_names(files[0]):
        reader.add_file(files[0], lambda record: record.name)
    else:
        way_out = "add a file for each other class, such as negatives, since one file is one class"
        raise reader.no_labels(files[0], way_out)
    data.tables += files
    leave_out_conflicts(data, _shared_regions(data.segments))
    group_sequences(data)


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
    def __init__(self, data: Dataset, genome: Genome | None, size: int, label: str | None):
        self.data, self.genome, self.size, self.label = data, genome, size, label

    def records(self, path: Path) -> Iterator[Record]:
        return read_records(path, self.genome, self.size, self.label, labelled=True)

    def has_labels(self, path: Path) -> bool:
        return suffix(path) not in FASTA and any(record.label for record in self.records(path))

    def repeats_names(self, path: Path) -> bool:
        """Whether a BED file's name column could hold classes, and doesn't number its peaks."""
        names = Counter(record.name for record in self.records(path))
        return 1 < len(names) <= max(names.total() // 2, 2)

    def no_labels(self, path: Path, way_out: str) -> InputError:
        if suffix(path) in FASTA:
            return InputError(f"a FASTA file's records have no labels; {way_out}", path)
        records = itertools.islice(self.records(path), 1000)
        columns = list(dict.fromkeys(key for record in records for key in record.columns))
        columns = [key for key in columns if not key.isdecimal()]  # BED's columns also go by number
        return InputError(
            f"no record has a value for {self.label or 'label'!r}; give the right column or INFO key as "
            f"the label option (found: {', '.join(columns[:30]) or 'none'}), or else {way_out}",
            path,
        )

    def add_file(self, path: Path, label_of: Callable[[Record], str]) -> None:
        statuses: Counter[str] = Counter()
        for record in progress(self.records(path), path.name, unit="record"):
            if self.data.class_names.leaves_out(label_of(record)):
                statuses[OTHER_LABEL] += 1
                continue
            name = self.data.class_names.of(label_of(record))
            statuses[NO_LABEL if name is None else record.status] += 1
            if name is not None and record.status == OK:
                self._add_record(record, name, path)
        if not statuses.pop(OK, 0) and not statuses[OTHER_LABEL]:
            unused = ", ".join(f"{count:,} {status}" for status, count in statuses.items())
            raise InputError(f"there is no record to train on ({unused or 'it is empty'})", path)
        self.data.omissions += [Omission(path, describe(s), records=count) for s, count in statuses.items()]

    def _add_record(self, record: Record, label: str, path: Path) -> None:
        codes = record.codes if record.alt_codes is None else record.alt_codes
        assert codes is not None
        name, is_site = record.name, record.pos is not None
        if is_site and name in ("", ".", label):
            name = f"{record.chrom}:{record.pos}"
            if record.alt:
                name += f":{record.ref}>{record.alt}"
        contig = self.genome.contig(record.chrom) if self.genome else None
        chrom = contig_key(contig or record.chrom)
        origin = Origin(chrom, record.region, record.strand, bool(record.strand) if is_site else None)
        segment = self.data.add(codes, label, name=name, path=path, columns=record.columns, info=origin)
        segment.span = Span(chrom, *record.span) if record.span else None
        # A sequence is the same DNA as its reverse complement.
        segment.identity = min(segment.digest, digest_of(reverse_complement(codes)))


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
