"""Which segments belong together, and so never lie on both sides of a split.

Readers state what they know of each segment: its group, its span, and keys that it may share with others.
`regroup` merges all that any of these connects. No option takes a connection away.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence

from scipy.cluster.hierarchy import DisjointSet

from fsconv.data.dataset import UNNAMED_GROUP, Segment
from fsconv.data.errors import InputError
from fsconv.data.labels import is_missing
from fsconv.data.table import column_key


def link(segments: Iterable[Segment], reason: str) -> None:
    """Keep these segments together. It serves likenesses that are found by comparing, and have no key."""
    key = object()
    for segment in segments:
        segment.links.append((reason, key))


def regroup(segments: Sequence[Segment], by: str | None) -> Counter[str]:
    """Merge the groups that are connected, and give each segment the name of its merged group.

    `by` is the value of --group. Returns how many merges each reason led to.
    """
    groups = DisjointSet(segment.group for segment in segments)
    merges: Counter[str] = Counter()
    for reason, one, other in _connections(segments, by):
        if groups.merge(one.group, other.group):
            merges[reason] += 1
    names: dict[str, str] = {}
    taken: set[str] = set()
    for segment in segments:
        root = groups[segment.group]
        if root not in names:
            name = _chosen_group(segment, by) or segment.group
            if name.startswith(UNNAMED_GROUP):
                name = _declared_group(segment) or name
            while name in taken:  # a cell of --group's column may spell the name of another group
                name += "'"
            names[root] = name
            taken.add(name)
        segment.group = names[root]
    return merges


def _connections(segments: Sequence[Segment], by: str | None) -> Iterator[tuple[str, Segment, Segment]]:
    """(reason, segment, segment): enough pairs to connect all that belong together."""
    first_with: dict[tuple[str, Hashable], Segment] = {}
    for segment in segments:
        links = [("identical content", segment.identity), *segment.links]
        if declared := _declared_group(segment):
            links.insert(0, ("the group column", declared))
        if chosen := _chosen_group(segment, by):
            links.insert(0, (f"--group {by}", chosen))
        for reason, key in links:
            yield reason, first_with.setdefault((reason, key), segment), segment
    for one, other in _overlaps(segments):
        yield "overlap", one, other


def _overlaps(segments: Sequence[Segment]) -> Iterator[tuple[Segment, Segment]]:
    by_source = defaultdict(list)
    for segment in segments:
        if segment.span is not None:
            by_source[segment.span.source].append((segment.span, segment))
    for placed in by_source.values():
        placed.sort(key=lambda pair: pair[0].start)
        reach, furthest = placed[0][0].end, placed[0][1]
        for span, segment in placed[1:]:
            if span.start < reach:
                yield furthest, segment
            if span.end > reach:
                reach, furthest = span.end, segment


def _declared_group(segment: Segment) -> str | None:
    """The segment's cell in a column named `group`, which counts in any table and with any --group."""
    cell = segment.columns.get("group")
    return None if cell is None or is_missing(cell) else cell


def _chosen_group(segment: Segment, by: str | None) -> str | None:
    """The segment's value for --group: a cell of its table row, its folder or its file."""
    if by is None:
        return None
    for key in (by, column_key(by)):
        if key in segment.columns:
            if not segment.columns[key]:
                raise InputError(f"--group {by}: {segment.name} has an empty cell in that column")
            return segment.columns[key]
    if by in ("folder", "file") and segment.path is not None:
        path = segment.path.absolute()
        return str(path.parent if by == "folder" else path)
    if not segment.labels and not segment.columns:  # background, which no table describes
        return None
    choices = ", ".join([*segment.columns, "folder", "file"])
    raise InputError(f"--group {by}: {segment.name} has no such column; choose from {choices}")
