"""Labelled segments, with their arrays in an on-disk cache."""

import hashlib
import mmap
import tempfile
import weakref
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fsconv.data.omissions import Omission
from fsconv.data.scores import Output
from fsconv.data.selection import NOT_SELECTED, Selection

UNNAMED_GROUP = "#"  # with a number, the group of a segment that was given none


def digest_of(array: np.ndarray) -> bytes:
    return hashlib.sha256(array.tobytes()).digest()[:12]


class ArrayCache:
    """Arrays in one nameless file, mapped back on demand: the system keeps in memory what fits."""

    def __init__(self, folder: str | Path | None = None):
        self._folder = folder or tempfile.gettempdir()
        # Unbuffered, so that a full disk shows in `add`, and not at some later flush.
        self._file = tempfile.TemporaryFile(buffering=0, dir=folder)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._map: mmap.mmap | None = None
        self._entries: list[tuple[int, np.dtype, tuple[int, ...]]] = []
        self.nbytes = 0

    def add(self, array: np.ndarray) -> int:
        """Store an array and return its index."""
        self._entries.append((self.nbytes, array.dtype, array.shape))
        padding = bytes(16 - array.nbytes % 16)  # aligns the next array, and no entry is empty
        unwritten = memoryview(array.tobytes() + padding)
        self.nbytes += len(unwritten)
        try:
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]
        except OSError as error:
            # Not an InputError, which a reader would blame on the file that it is reading.
            cause = f"the data cannot be cached here ({error.strerror}); name a folder with room in --cache"
            raise OSError(error.errno, cause, self._folder) from None
        return len(self._entries) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        """A read-only view; only the parts that are touched get read."""
        offset, dtype, shape = self._entries[index]
        if self._map is None or offset >= len(self._map):
            self._map = mmap.mmap(self._file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(shape, dtype, self._map, offset)


class Span(NamedTuple):
    """The half-open stretch of a source, such as a chromosome, that a segment was cut from."""

    source: Hashable
    start: float
    end: float


@dataclass(eq=False, slots=True)
class Segment:
    """One labelled thing: a phrase, a recording, a sequence, a photograph. The network sees its windows."""

    name: str
    labels: tuple[str, ...]  # exactly one, unless the output is multilabel
    group: str  # segments of one group never lie on both sides of a split
    path: Path | None
    columns: Mapping[str, str]  # the other cells of its table row, for --group
    info: Any  # the field's own record of it
    digest: bytes  # of the array
    identity: bytes  # shared by copies, which stay in one fold; the digest, unless the reader knows better
    links: list[tuple[str, Hashable]]  # (reason, key): segments that share one stay in one fold
    span: Span | None  # segments whose spans overlap stay in one fold
    _cache: ArrayCache = field(repr=False)
    _index: int
    value: float | None = None  # the number to learn, if the output is "value"; `labels` then has its name

    @property
    def data(self) -> np.ndarray:
        return self._cache[self._index]


class Dataset:
    """What a reader fills. It adds segments, tables and omissions, and may set the other attributes."""

    def __init__(self, cache: str | Path | None = None, group_by: str | None = None):
        self.group_by = group_by  # the value of --group
        self.segments: list[Segment] = []
        self.output: Output = "softmax"
        self.classes: list[str] = []  # left empty, the sorted labels
        self.class_names = Selection()  # every reader turns its labels into classes with this
        self.tables: list[Path] = []  # every file that labels were read from
        self.omissions: list[Omission] = []  # all that was given and is not used
        self.notes: list[str] = []  # shown to the user and kept in reports
        self.merges: Counter[str] = Counter()  # how many groups were joined to others, for each reason
        self._cache = ArrayCache(cache)

    def class_of(self, path: Path, label: str) -> str | None:
        """The class of a file with this label. If it has none, the file is listed as left out."""
        name = self.class_names.of(label)
        if name is None:
            cause = NOT_SELECTED if self.class_names.leaves_out(label) else "the label is missing"
            self.omissions.append(Omission(path, cause))
        return name

    def add(
        self,
        data: np.ndarray,
        labels: str | Sequence[str],
        *,
        name: str,
        group: str | None = None,
        path: Path | None = None,
        columns: Mapping[str, str] | None = None,
        info: Any = None,
        links: Iterable[tuple[str, Hashable]] = (),
        span: Span | None = None,
    ) -> Segment:
        """Cache `data`, which must not depend on other segments. With no group, it is a group of its own."""
        digest = digest_of(data)
        segment = Segment(
            name,
            (labels,) if isinstance(labels, str) else tuple(labels),
            f"{UNNAMED_GROUP}{len(self.segments)}" if group is None else group,
            path,
            columns or {},
            info,
            digest,
            digest,
            list(links),
            span,
            self._cache,
            self._cache.add(data),
        )
        self.segments.append(segment)
        return segment
