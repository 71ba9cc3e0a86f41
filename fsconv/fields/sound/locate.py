"""Finds the sound file that a table means, by a path in a cell or by the table's own name."""

import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path, PureWindowsPath

from fsconv.data.errors import InputError
from fsconv.fields.sound.sound import READABLE

TABLE_WORD = re.compile(r"[_ -]+(labels?|annotations?|selections?|raven|audacity)$")  # dawn_labels.txt


class Locator:
    """Names are compared without regard to letter case, or to how their accents are stored."""

    def __init__(self, sounds: Iterable[Path]) -> None:
        self._by_name: dict[str, list[Path]] = defaultdict(list)
        self._folders_with_sound: set[Path] = set()
        self._written_as: dict[tuple[Path, Path], PureWindowsPath] = {}
        for path in sounds:
            self._by_name[_key(path.name)].append(path)
            self._by_name[_key(path.stem)].append(path)
            self._folders_with_sound.update(_above(path))

    def named(self, text: str, table: Path) -> Path:
        """The file at the path `text`. Of another computer's path, only the last parts need match."""
        written = PureWindowsPath(text)  # takes both kinds of slash
        for path in (table.parent / text, table.parent / written.as_posix()):
            if os.path.isfile(path):
                return path
        candidates = self._by_name.get(_key(written.name), [])
        if not written.root:
            folders = written.parent.parts
            candidates = [path for path in candidates if _shared_end(path, folders) == len(folders)]
        if not candidates:
            raise InputError(f"the sound file {text} was not found beside the table or among the inputs")
        path = _closest(candidates, written.parent.parts, table)
        other = self._written_as.setdefault((table, path), written)
        if written.root and other != written:
            raise InputError(f"{text} and {other} cannot both be {path}; one is missing")
        return path

    def beside(self, table: Path) -> Path | None:
        """The file that a table is named after: `dawn.wav` for `dawn.Table.1.selections.txt`.

        Only the nearest folder with sound is searched: another site's recorder writes the same names.
        """
        site = next((folder for folder in _above(table) if folder in self._folders_with_sound), None)
        name = _key(table.stem)
        while name:
            for stem in (name, TABLE_WORD.sub("", name)):
                if candidates := [path for path in self._by_name.get(stem, []) if site in _above(path)]:
                    return _closest(candidates, (), table)
            name = name.rpartition(".")[0]
        return None


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _above(path: Path) -> Sequence[Path]:
    """The folders above `path`, nearest first. Links are not followed: they are how users lay data out."""
    return Path(os.path.abspath(path)).parents


def _shared_end(path: Path, folders: Sequence[str]) -> int:
    """How many of the last `folders` are also the last folders of `path`."""
    pairs = zip(reversed(_above(path)[0].parts), reversed(folders), strict=False)
    return [*(_key(own) == _key(other) for own, other in pairs), False].index(False)


def _closest(candidates: Sequence[Path], written: Sequence[str], table: Path) -> Path:
    """Among files of one name, the one whose folders agree best with the written ones, then the table's."""
    home = _above(table)

    def agreement(path: Path) -> tuple[int, ...]:
        return (
            _shared_end(path, written),
            len(set(home) & set(_above(path))),  # site/tables and site/audio
            _shared_end(path, home[0].parts),  # tables/site and audio/site
            path.suffix.lower() in READABLE,
        )

    best = max(map(agreement, candidates))
    # Links to one file are one candidate.
    closest = list({path.resolve(): path for path in candidates if agreement(path) == best}.values())
    if len(closest) > 1:
        raise InputError(f"this could mean {closest[0]} or {closest[1]}; put the table beside its recording")
    return closest[0]
