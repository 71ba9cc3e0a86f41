"""Finding and opening files."""

import gzip
import io
import json
import zlib
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from fsconv.atomic import atomic
from fsconv.data.errors import InputError
from fsconv.data.receipts import reports_in

GZIP_MAGIC = b"\x1f\x8b"
Paths = str | Path | Sequence[str | Path]


def as_paths(paths: Paths) -> list[Path]:
    return [Path(paths)] if isinstance(paths, (str, Path)) else [Path(path) for path in paths]


def suffix(path: Path) -> str:
    """The lower-case ending that tells the format: `.fa` for `Reads.FA.gz`."""
    return Path(path.name.lower().removesuffix(".gz").removesuffix(".bgz")).suffix


def is_gzipped(file: io.BufferedReader) -> bool:
    """Whether a file that was just opened holds gzip data, whatever its name. Nothing is consumed."""
    return file.peek(len(GZIP_MAGIC)).startswith(GZIP_MAGIC)


def find_files(inputs: Iterable[str | Path], suffixes: Collection[str] | None) -> list[Path]:
    """The named files, and the files under the named folders that have one of `suffixes`, sorted.

    None stands for any suffix. Hidden entries and fsconv's own reports are passed over. Linked folders are
    followed, but never in a circle.
    """
    found: list[Path] = []
    for path in map(Path, inputs):
        if not path.exists():
            raise InputError("no such file or folder", path)
        found += _walk(path, suffixes, frozenset()) if path.is_dir() else [path]
    return found


def _walk(folder: Path, suffixes: Collection[str] | None, above: frozenset[Path]) -> Iterator[Path]:
    real = folder.resolve()
    if real in above:
        return
    entries = sorted(folder.iterdir())
    reports = reports_in(entries)
    for path in entries:
        if path.name.startswith(".") or path.name == "__MACOSX" or path in reports:
            continue
        if path.is_dir():
            yield from _walk(path, suffixes, above | {real})
        elif suffixes is None or suffix(path) in suffixes:
            yield path


@contextmanager
def open_text(path: Path, errors: str = "strict") -> Iterator[TextIO]:
    """Open UTF-8 text, gzipped or not. A failure to read it becomes an `InputError`."""
    try:
        with open(path, "rb") as stored:
            data = gzip.GzipFile(fileobj=stored) if is_gzipped(stored) else stored
            with io.TextIOWrapper(data, encoding="utf-8-sig", errors=errors) as file:
                yield file
    except UnicodeDecodeError:
        raise InputError("this is not UTF-8 text; save it as UTF-8", path) from None
    except (OSError, EOFError, zlib.error) as error:
        raise InputError(f"cannot be read: {getattr(error, 'strerror', None) or error}", path) from None


def write_json(path: str | Path, value: Any) -> None:
    """Write atomically. JSON has no NaN or infinity, so those become null."""
    finite = json.loads(json.dumps(value), parse_constant=lambda _: None)
    with atomic(path) as scratch:
        scratch.write_text(json.dumps(finite, indent=1) + "\n", encoding="utf-8")
