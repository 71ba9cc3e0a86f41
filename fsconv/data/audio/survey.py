"""Recordings and the calls marked in them, whichever kind of file the marks came from."""

from __future__ import annotations

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path, PureWindowsPath

from fsconv.data.audio.sound import Sound
from fsconv.data.errors import InputError

OVERRUN = 0.05  # seconds by which a mark may pass the end of its file: editors round, and decoders differ


@dataclass(frozen=True)
class Call:
    """A label from `start` to `end` seconds into its file, and from `low` to `high` Hz where known."""

    label: str
    start: float
    end: float
    low: float | None = field(default=None, compare=False)
    high: float | None = field(default=None, compare=False)
    timed: bool = field(default=True, compare=False)  # False: somewhere in the file
    columns: Mapping[str, str] = field(default_factory=dict, compare=False)

    def __post_init__(self) -> None:
        # Labels that look alike are one class: macOS decomposes accents, and pasted text has odd spaces.
        object.__setattr__(self, "label", " ".join(unicodedata.normalize("NFC", self.label).split()))


@dataclass
class Recording:
    sound: Sound
    group: str
    calls: list[Call] = field(default_factory=list)
    complete: bool = False  # every call is marked, so the rest is background


class Survey:
    """Collects marks by recording. `sounds` lists the files that a table may mean by a bare name."""

    def __init__(self, sounds: Callable[[], Iterable[Path]]) -> None:
        self.recordings: dict[Path, Recording] = {}
        self.notes: list[str] = []
        self._sounds = sounds
        self._seen: set[tuple[Path, Call]] = set()
        self._moved: dict[tuple[Path, Path], PureWindowsPath] = {}

    @cached_property
    def _under(self) -> dict[Path, dict[str, list[Path]]]:
        """For each folder, the sound files at any depth in it, by their names with and without the ending."""
        index: dict[Path, dict[str, list[Path]]] = defaultdict(lambda: defaultdict(list))
        for path in self._sounds():
            for folder in _folders(path):
                index[folder][path.name.casefold()].append(path)
                index[folder][path.stem.casefold()].append(path)
        return dict(index)

    def recording(self, path: Path) -> Recording:
        """The one record of that file, under whichever path it is reached."""
        real = path.resolve()
        if real not in self.recordings:
            self.recordings[real] = Recording(Sound.open(path), group=str(path))
        return self.recordings[real]

    def mark(self, recording: Recording, call: Call) -> None:
        """Add a call, once: Raven lists a selection again for each view and channel."""
        length = recording.sound.seconds
        if call.start < 0 or call.end < call.start:
            raise InputError(f"the times {call.start:g} to {call.end:g} s must run forward from 0 or later")
        if call.start > length or call.end > length + OVERRUN:
            name = recording.sound.path
            raise InputError(f"{call.start:g} to {call.end:g} s runs past the end of {name} ({length:g} s)")
        if (recording.sound.path, call) not in self._seen:
            self._seen.add((recording.sound.path, call))
            recording.calls.append(call)

    def named(self, text: str, table: Path) -> Path:
        """The sound file that a table's cell means, even if the path is that of another computer."""
        written = PureWindowsPath(text)  # takes both kinds of slash
        for path in (table.parent / text, table.parent / written.as_posix()):
            if os.path.isfile(path):
                return path
        everywhere = self._under.get(_folders(table)[-1], {})
        candidates = everywhere.get(written.name.casefold())
        if candidates and not written.root:  # a relative path's folders must be there too
            folders = written.parts[:-1][::-1]
            candidates = [c for c in candidates if _shared(c.parent.parts[::-1], folders) == len(folders)]
        if not candidates:
            raise InputError(f"the sound file {text} was not found beside the table or among the inputs")
        path = _nearest(candidates, written.parts[:-1], table)
        # Two folders of another computer, each with a file of this name, and only one of them here.
        if written.root and self._moved.setdefault((table, path), written) != written:
            raise InputError(f"{text} and {self._moved[table, path]} cannot both be {path}; one is missing")
        return path

    def beside(self, table: Path) -> Path | None:
        """The sound file that a table is named after: `dawn.wav` for `dawn.Table.1.selections.txt`.

        Only the nearest folder with sound is searched: another site's recorder writes the same names.
        """
        near = next((self._under[folder] for folder in _folders(table) if folder in self._under), {})
        for name in _shorter_names(table.stem.casefold()):
            if candidates := near.get(name):
                return _nearest(candidates, (), table)
        return None


def _folders(path: Path) -> Sequence[Path]:
    """Those above `path`, nearest first. Links are not followed: they are how users lay data out."""
    return Path(os.path.abspath(path)).parents


def _shorter_names(name: str) -> Iterator[str]:
    while name:
        yield name
        yield re.sub(r"[_ -]+(labels?|annotations?|selections?|raven|audacity)$", "", name)
        name = name.rpartition(".")[0]


def _nearest(candidates: Sequence[Path], written: Sequence[str], table: Path) -> Path:
    """Among files of one name, the one whose folders agree best with the written path, then the table's."""
    home = table.resolve().parent.parts

    def agreement(path: Path) -> tuple[int, ...]:
        folders = path.absolute().parent.resolve().parts
        return (
            _shared(folders[::-1], written[::-1]),
            folders == home,
            _shared(folders, home),  # site/tables and site/audio
            _shared(folders[::-1], home[::-1]),  # tables/site and audio/site
        )

    agreements = {path: agreement(path) for path in candidates}
    best = max(agreements.values())
    # Links to one file are one candidate.
    nearest = list({path.resolve(): path for path in candidates if agreements[path] == best}.values())
    if len(nearest) > 1:
        raise InputError(f"this could mean {nearest[0]} or {nearest[1]}; put the table beside its recording")
    return nearest[0]


def _shared(a: Sequence[str], b: Sequence[str]) -> int:
    """The length of the common beginning."""
    same = [x.casefold() == y.casefold() for x, y in zip(a, b, strict=False)]
    return [*same, False].index(False)
