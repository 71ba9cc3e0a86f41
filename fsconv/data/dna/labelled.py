"""A training set from DNA files: which files, which labels, which groups."""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from fsconv.data.dataset import Dataset, Segment, digest_of
from fsconv.data.dna.bases import reverse_complement
from fsconv.data.dna.genome import Genome
from fsconv.data.dna.record import OK, Record, contig_key
from fsconv.data.dna.source import BED, FASTA, SITES, SUFFIXES, check_sites, read_records
from fsconv.data.errors import InputError
from fsconv.data.files import find_files, suffix
from fsconv.data.labels import refuse_splits
from fsconv.data.progress import progress

MAX_CLASSES = 1000
_NEGATIVE = re.compile(
    r"(^|[\W_])(0|-1|false|no|not|non\w*|neg|negs|negatives?|random|background|bg|controls?|shuffled|decoys?"
    r"|inactive|benign|neutral|other)($|[\W_\d])",
    re.IGNORECASE,
)


class Origin(NamedTuple):
    """A segment's `info`."""

    chrom: str  # as `contig_key` gives it; "" if unknown
    span: tuple[int, int] | None
    stranded: bool | None  # None if the file cannot tell


def read_labelled(
    paths: Sequence[Path], data: Dataset, genome: Genome | None, size: int, label: str | None
) -> None:
    """Add the files' records to `data`. A variant is its alternative window of `size` bases."""
    files = _choose_files(paths, genome, data.notes)
    for path in files:
        data.notes += check_sites(path, genome)
    for path, file_class in files.items():
        _add_file(path, data, genome, size, label, file_class if len(files) > 1 else None)
    if {segment.labels[0] for segment in data.segments} & set(files.values()):
        refuse_splits(files.values(), paths[0])
    _drop_copies(data)
    _group(data)


def order_classes(data: Dataset, positive: str | None) -> None:
    """Set the classes and the output: with two, one logit for the positive class, which comes second."""
    counts = Counter(segment.labels[0] for segment in data.segments)
    classes = sorted(counts)
    shown = ", ".join(name[:40] for name in classes[:6]) + ", ..." * (len(classes) > 6)
    path = data.segments[0].path
    if len(classes) < 2:
        raise InputError(f"every record has the label {shown}; training needs two classes or more", path)
    if len(classes) > min(MAX_CLASSES, max(len(data.segments) // 2, 2)):
        cause = f"{len(classes):,} labels ({shown}) among {len(data.segments):,} records are not classes"
        raise InputError(f"{cause}; name the right column or INFO key with --label", path)
    if positive is not None and (len(classes) > 2 or positive not in classes):
        raise InputError(f"--positive {positive} must be one of two classes, and the classes are {shown}")
    if len(classes) == 2:
        classes.sort(key=lambda name: name == positive if positive else not _NEGATIVE.search(name))
        data.output = "logit"
        data.notes.append(f"The positive class is {classes[1]!r}; --positive changes that.")
    data.classes = classes


def _choose_files(paths: Sequence[Path], genome: Genome | None, notes: list[str]) -> dict[Path, str]:
    """The files to read, each with the class that its name or its folder gives it."""
    chosen: dict[Path, str] = {}
    for path in paths:
        found = find_files([path], SUFFIXES)
        if path.is_dir():
            # Folders often hold a genome beside its variants, or a table made from its FASTA files.
            kinds = next((k for k in (SITES, FASTA) if any(suffix(file) in k for file in found)), SUFFIXES)
            if genome is None and sum(suffix(file) in FASTA for file in found) > 1:
                kinds = FASTA
            left = [f.name for f in found if suffix(f) not in kinds and not (genome and genome.is_file(f))]
            if left:
                notes.append(f"Not read from {path}: {', '.join(left)}. Name a file itself to use it.")
            found = [file for file in found if suffix(file) in kinds]
        if not found:
            raise InputError(f"no file here ends in {', '.join(SUFFIXES)}", path)
        by_folder = len({file.parent for file in found}) > 1
        chosen |= {f: f.parent.name if by_folder and f.parent != path else _stem(f) for f in found}
    if len(set(chosen.values())) == 1:  # such as yes/seqs.fa and no/seqs.fa
        return {file: file.absolute().parent.name for file in chosen}
    return chosen


def _stem(path: Path) -> str:
    return path.name[: path.name.lower().rindex(suffix(path))]


def _add_file(
    path: Path, data: Dataset, genome: Genome | None, size: int, label: str | None, file_class: str | None
) -> None:
    """`file_class` labels a file in which no record has a label of its own."""
    if suffix(path) in FASTA and file_class is None:
        raise InputError("one FASTA file is one class; give a file for each class, or their folder", path)

    def add(fallback: bool) -> tuple[Counter[str], list[str]]:
        counts: Counter[str] = Counter()
        columns: dict[str, str] = {}
        for record in progress(read_records(path, genome, size, label, True), path.name, unit="record"):
            name = record.label
            if fallback:
                name = file_class or ("" if record.name == "." else record.name)
            status = "no_label" if not name else record.status
            counts[status] += 1
            columns.update(record.columns)
            if status == OK:
                _add_record(record, name, path, data)
        return counts, [key for key in columns if key]

    counts, columns = add(fallback=suffix(path) in FASTA)
    if set(counts) == {"no_label"} and not label and (file_class or suffix(path) in BED):
        counts, columns = add(fallback=True)
    if set(counts) == {"no_label"}:
        raise InputError(
            f"no record has a value for {label or 'label'!r}; name a column or INFO key with --label "
            f"(found: {', '.join(columns[:30]) or 'none'}), or give one file for each class",
            path,
        )
    unused = ", ".join(f"{count:,} {status}" for status, count in counts.items() if status != OK)
    if not counts[OK]:
        raise InputError(f"there is no record to train on{f' ({unused})' * bool(unused)}", path)
    if unused:
        data.notes.append(f"{path}: {counts[OK]:,} records used; left out: {unused}.")


def _add_record(record: Record, label: str, path: Path, data: Dataset) -> None:
    codes = record.codes if record.alt_codes is None else record.alt_codes
    assert codes is not None
    name = record.name
    if record.pos is not None and name in ("", ".", label):
        name = f"{record.chrom}:{record.pos}" + f":{record.ref}>{record.alt}" * bool(record.alt)
    stranded = None if record.pos is None else bool(record.strand)
    origin = Origin(contig_key(record.chrom), record.span, stranded)
    segment = data.add(codes, label, name=name, path=path, columns=dict(record.columns), info=origin)
    # A sequence is the same DNA as its reverse complement.
    segment.identity = min(segment.digest, digest_of(reverse_complement(codes)))


def _drop_copies(data: Dataset) -> None:
    """Keep a sequence on one chromosome only. Copies share a fold, so repeats would tie all together."""
    home: dict[bytes, str] = {}
    kept = [s for s in data.segments if home.setdefault(s.identity, s.info.chrom) == s.info.chrom]
    if dropped := len(data.segments) - len(kept):
        data.notes.append(f"Left out {dropped:,} sequences that repeat one from another chromosome.")
    data.segments[:] = kept


def _group(data: Dataset) -> None:
    """Group by chromosome where it is known, and else by name; add the columns `chrom` and `region`."""
    on: dict[str, list[Segment]] = defaultdict(list)
    for segment in data.segments:
        on[segment.info.chrom].append(segment)
    unplaced = on.pop("", [])
    # Fragments of one gene often share its header. A header on a large part of the set is no gene's name.
    shared = Counter(segment.name for segment in unplaced)
    for segment in unplaced:
        if segment.name and 1 < shared[segment.name] <= max(len(unplaced) // 20, 2):
            segment.group = f">{segment.name}"
        segment.columns = {"region": segment.group, **segment.columns}
    for chrom, segments in on.items():
        region, reach = "", None
        for segment in sorted(segments, key=lambda segment: segment.info.span or (-1, -1)):
            span = segment.info.span
            if span and (reach is None or span[0] > reach):
                region = f"{chrom}:{max(span[0], 0)}"
            reach = max(reach or 0, span[1]) if span else reach
            own = region if span else segment.group
            segment.columns = {"region": own, **segment.columns, "chrom": chrom}
            segment.group = chrom if len(on) > 1 else own
    if len(on) == 1:
        data.notes.append("There is one chromosome, so the groups are runs of overlapping windows.")
    if unplaced:
        data.notes.append(
            f"{len(unplaced):,} sequences name no chromosome. Those of one name or one sequence stay in one "
            "fold; homologues and overlapping windows may not."
        )
