"""Random access to a FASTA file, through an index that is known to fit it."""

import bisect
import gzip
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pysam

from fsconv.data.errors import InputError
from fsconv.data.files import is_gzipped
from fsconv.data.progress import say

_BLOCK = 2**16  # the most bytes that one block of a bgzip file holds
_LAST_BLOCK = bytes.fromhex("1f8b08040000000000ff0600424302001b0003000000000000000000")
_HEADER = re.compile(rb"\s*>[ \t]*(\S+)([^\n]*)\n")


@contextmanager
def quiet_htslib() -> Iterator[None]:
    """Keep htslib from printing: its errors are raised anyway."""
    level = pysam.set_verbosity(0)
    try:
        yield
    finally:
        pysam.set_verbosity(level)


def compression(path: Path) -> str | None:
    """`bgzip`, `gzip` or None. Refuses a bgzip file that was cut between two blocks, as gzip would not."""
    try:
        with open(path, "rb") as file:
            if not is_gzipped(file):
                return None
            if not file.read(14).endswith(b"BC"):
                return "gzip"
            file.seek(-len(_LAST_BLOCK), 2)
            if file.read() != _LAST_BLOCK:
                raise InputError("this bgzip file is cut short; copy or download it again", path)
            return "bgzip"
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}", path) from None


def open_indexed(path: Path, scratch: Path) -> tuple[pysam.FastaFile, dict[str, str]]:
    """The open file, and each contig's description: the rest of its header line.

    htslib sees only names in the folder `scratch`, since it would take some of a user's names for URLs.
    """
    kind, fasta = compression(path), scratch / "genome"
    if kind == "gzip":  # only bgzip's blocks allow random access
        with gzip.open(path) as source, open(fasta, "wb") as target:
            shutil.copyfileobj(source, target)
    else:
        fasta.symlink_to(path.resolve())
    try:
        for ending in (".fai", ".gzi") if kind == "bgzip" else (".fai",):
            shutil.copyfile(f"{path}{ending}", f"{fasta}{ending}")
        descriptions = _check_index(fasta, kind == "bgzip")
    except (OSError, ValueError, EOFError, zlib.error):
        if path.stat().st_size > 10**8:
            say(f"Indexing {path}; `samtools faidx` on a plain or bgzipped copy would save this wait.")
        pysam.faidx(str(fasta))
        descriptions = {}
        with suppress(ValueError):  # a new index is right, however odd the file's layout
            descriptions = _check_index(fasta, kind == "bgzip")
    return pysam.FastaFile(str(fasta)), descriptions


def _check_index(fasta: Path, bgzipped: bool) -> dict[str, str]:
    """Each contig's description. A ValueError unless each header and end lies where the index says.

    The files' dates prove nothing: copying and unpacking change them.
    """
    descriptions, end = {}, 0
    with open(fasta, "rb") as file:
        read = _reader(file, Path(f"{fasta}.gzi") if bgzipped else None)
        for line in Path(f"{fasta}.fai").read_text(encoding="utf-8").splitlines():
            name, *numbers = line.split("\t")
            length, offset, line_bases, line_bytes = map(int, numbers)
            header = _HEADER.fullmatch(read(end, offset - end))
            if header is None or header[1] != name.encode():
                raise ValueError(f"{name} starts elsewhere")
            if length > line_bases and not read(offset + line_bases, line_bytes - line_bases).isspace():
                raise ValueError(f"the lines of {name} have another length")
            descriptions[name] = header[2].decode(errors="replace").strip()
            full_lines, rest = divmod(max(length - 1, 0), max(line_bases, 1))
            end = offset + full_lines * line_bytes + min(rest + 1, length)
            if length and not read(end - 1, 1).strip():
                raise ValueError(f"{name} ends earlier")
        if read(end, _BLOCK).strip():
            raise ValueError("the file goes on")
    return descriptions


def _reader(file: BinaryIO, gzi: Path | None) -> Callable[[int, int], bytes]:
    """A function from an offset in the unpacked text and a count to those bytes, one block's at most."""
    # A .gzi file holds a count, and then each later block's offset in the file and in the text.
    blocks = [[0, 0], *np.fromfile(gzi, "<i8")[1:].reshape(-1, 2).tolist()] if gzi else []

    @lru_cache(1)
    def unpacked(block: int) -> bytes:
        file.seek(blocks[block][0])
        return gzip.GzipFile(fileobj=file).read(2 * _BLOCK)

    def read(offset: int, count: int) -> bytes:
        count = min(max(count, 0), _BLOCK)
        if not blocks:
            file.seek(offset)
            return file.read(count)
        block = bisect.bisect_right(blocks, offset, key=lambda offsets: offsets[1]) - 1
        start = offset - blocks[block][1]
        return unpacked(block)[start : start + count]

    return read
