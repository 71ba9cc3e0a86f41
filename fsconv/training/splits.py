"""Splits that keep every group whole and the classes in proportion."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import compress

import numpy as np
from scipy.sparse import coo_array

from fsconv.data.dataset import Segment
from fsconv.data.errors import InputError
from fsconv.data.progress import listing
from fsconv.fields.interfaces import Reader


def numbered(values: Iterable[Hashable]) -> np.ndarray:
    """The values as 0, 1, ... in the order in which they first appear."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(value, len(numbers)) for value in values])


def group_numbers(segments: Sequence[Segment]) -> np.ndarray:
    return numbered(segment.group for segment in segments)


def assign(segments: Sequence[Segment], shares: Sequence[float], seed: int) -> np.ndarray:
    """The part (N,) of each segment, for parts of the given relative sizes.

    Groups go, largest first, to the part that most lacks their classes. (scikit-learn's StratifiedGroupKFold
    does the like for equal parts and one label a segment only.)
    """
    groups = group_numbers(segments)
    labels = [segment.labels or ("",) for segment in segments]  # the background is a class here
    rows = np.repeat(groups, [len(each) for each in labels])
    columns = numbered(label for each in labels for label in each)
    counts = coo_array((np.ones(len(rows)), (rows, columns))).tocsr()  # (groups, classes)
    counts.data /= counts.sum(0)[counts.indices]  # a rare class weighs as much as a common one
    order = np.random.default_rng(seed).permutation(counts.shape[0])
    order = order[np.lexsort((counts.indices[counts.indptr[order]], -counts.sum(1)[order]))]

    size = np.asarray(shares, float)
    held, members = np.zeros((counts.shape[1], len(size))), np.zeros(len(size))
    parts = np.empty(len(order), int)
    for group in order:
        row = slice(counts.indptr[group], counts.indptr[group + 1])
        which, mass = counts.indices[row], counts.data[row]
        # The growth of sum(held^2 / size); the count of groups settles ties, so that no fold stays empty.
        part = ((mass @ held[which] / (mass @ mass) + 0.5 + 1e-9 * members) / size).argmin()
        held[which, part] += mass
        members[part] += 1
        parts[group] = part
    return parts[groups]


def hold_out(segments: Sequence[Segment], share: float, seed: int) -> tuple[list[Segment], list[Segment]]:
    """(kept, held out). The second is empty if there are too few groups to spare any."""
    if share == 0:
        return list(segments), []
    return divide(segments, keep_learnable(segments, assign(segments, (1 - share, share), seed) == 1))


def keep_learnable(segments: Sequence[Segment], held: np.ndarray) -> np.ndarray:
    """Boolean `held` (N,), less the groups without which a class would have nothing to be learnt from."""
    held, groups = held.copy(), group_numbers(segments)
    learnable = {label for segment in compress(segments, ~held) for label in segment.labels or [""]}
    for i in np.flatnonzero(held).tolist():
        if held[i] and not learnable.issuperset(segments[i].labels or [""]):
            held[groups == groups[i]] = False
            learnable.update(segments[i].labels or [""])
    return held


def in_test_groups(reader: Reader, names: Sequence[str]) -> np.ndarray:
    """Boolean (N,): the reader's segments that --test-groups holds out, with all others of their groups."""
    segments = reader.data.segments
    groups: set[str] = set()
    for name in map(str.strip, names):
        named = {segment.group for segment in segments if reader.is_in_group(segment, name)}
        if not named:
            known = listing(list(dict.fromkeys(segment.group for segment in segments)), 10)
            raise InputError(f"--test-groups: there is no group {name!r}; the groups are {known}")
        groups |= named
    held = np.array([segment.group in groups for segment in segments])
    learnable = {label for segment in compress(segments, ~held) for label in segment.labels}
    if lost := [name for name in reader.data.classes if name not in learnable]:
        raise InputError(f"--test-groups leaves nothing of {listing(lost, 10)} to train on")
    return held


def divide(segments: Sequence[Segment], held: np.ndarray) -> tuple[list[Segment], list[Segment]]:
    """(the segments that boolean `held` leaves, those that it marks)."""
    return list(compress(segments, ~held)), list(compress(segments, held))
