"""Samples that carry two labels, where only one is learnt."""

from collections import Counter
from collections.abc import Collection, Iterable

from fsconv.data.dataset import Dataset, Segment
from fsconv.data.errors import InputError
from fsconv.data.omissions import Omission

MAX_CONFLICTS = 0.1  # of all samples; more are no slips, but classes that don't exclude each other


def leave_out_conflicts(
    data: Dataset, alike: Iterable[tuple[Segment, Segment]] = (), within_files: bool = True
) -> None:
    """Leave out the samples that have a copy under another label, or refuse the data if many have.

    `alike` has further pairs that show the same thing, though their arrays differ. Without
    `within_files`, two samples of one file are no conflict.
    """
    first_with: dict[bytes, Segment] = {}
    copies = [(first_with.setdefault(segment.digest, segment), segment) for segment in data.segments]
    pairs = [(one, other) for one, other in (*copies, *alike) if one.labels != other.labels]
    pairs = [(one, other) for one, other in pairs if within_files or one.path != other.path]
    digests = {segment.digest for pair in pairs for segment in pair}
    conflicting = {segment for segment in data.segments if segment.digest in digests}
    if len(conflicting) > MAX_CONFLICTS * len(data.segments):
        one, other = pairs[0]
        raise InputError(
            f"{one.name} is both {one.labels[0]!r} and {other.labels[0]!r}, and {len(conflicting):,} of "
            f"{len(data.segments):,} samples have two labels, where only one is learnt; "
            "train a model for each label, or give the samples that have both a class of their own",
            one.path,
        )
    leave_out(data, conflicting, "the same sample also has another label")


def leave_out(data: Dataset, unwanted: Collection[Segment], cause: str) -> None:
    """Take segments out of `data`, and count them for each file."""
    counts = Counter(str(segment.path) for segment in data.segments if segment in unwanted)
    data.omissions += [Omission(path, cause, records=count) for path, count in counts.items()]
    data.segments[:] = [segment for segment in data.segments if segment not in unwanted]
