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
        # Many sites' recorders write the same names, so a name is always looked up with a folder.
        self._under: dict[tuple[str, Path], list[Path]] = defaultdict(list)  # by any folder above the file
        self._ending_in: dict[tuple[str, ...], list[Path]] = defaultdict(list)  # by its path's last parts
        self._folders_with_sound: set[Path] = set()
        self._written_as: dict[tuple[Path, Path], PureWindowsPath] = {}
        for path in sounds:
            above = list(_above(path))
            folders = [_key(part) for part in above[0].parts]
            self._folders_with_sound.update(above)
            for name in (_key(path.name), _key(path.stem)):
                for folder in above:
                    self._under[name, folder].append(path)
                for first in range(len(folders) + 1):
                    self._ending_in[(*folders[first:], name)].append(path)

    def named(self, text: str, table: Path) -> Path:
        """The file at the path `text`. Of another computer's path, only the last parts need match."""
        written = PureWindowsPath(text)  # takes both kinds of slash
        for path in (table.parent / text, table.parent / written.as_posix()):
            if os.path.isfile(path):
                return path
        parts = tuple(map(_key, written.parts))
        endings = [parts[first:] for first in range(len(parts))] if written.root else [parts]
        candidates = next((self._ending_in[ending] for ending in endings if ending in self._ending_in), None)
        if not candidates:
            raise InputError(f"the sound file {text} was not found beside the table or among the inputs")
        path = _closest(candidates, table)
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
        while site and name:
            for stem in (name, TABLE_WORD.sub("", name)):
                if candidates := self._under.get((stem, site)):
                    return _closest(self._narrowed(candidates, stem, site, table), table)
            name = name.rpartition(".")[0]
        return None

    def _narrowed(self, candidates: list[Path], name: str, site: Path, table: Path) -> list[Path]:
        """Those in a folder named like the table's, if any are: `audio/site` for `tables/site`."""
        alike = self._ending_in.get((_key(_above(table)[0].name), name), [])
        if len(alike) >= len(candidates):
            return candidates
        return [path for path in alike if site in _above(path)] or candidates


def _key(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _above(path: Path) -> Sequence[Path]:
    """The folders above `path`, nearest first. Links are not followed: they are how users lay data out."""
    return Path(os.path.abspath(path)).parents


def _shared_end(path: Path, folders: Sequence[str]) -> int:
    """How many of the last `folders` are also the last folders of `path`."""
    pairs = zip(reversed(_above(path)[0].parts), reversed(folders), strict=False)
    return [*(_key(own) == _key(other) for own, other in pairs), False].index(False)


def _closest(candidates: Sequence[Path], table: Path) -> Path:
    """Among files of one name, the one whose folders agree best with the table's."""
    home = _above(table)

    def agreement(path: Path) -> tuple[int, ...]:
        return (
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
