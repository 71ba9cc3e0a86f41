"""What libsndfile does not tell of a WAV file: where its samples really end, and its time expansion.

Recorders write the header's sizes last. After a flat battery they are zero or stale, and past 4 GiB
they wrap around.
"""

from __future__ import annotations

import io
import os
import re
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import soundfile

SAMPLE_BYTES = {"PCM_U8": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LYRICSBEGIN")  # how the tags that players append begin
WRAP = 2**32
MAX_CHUNKS = 1000
TRAILER_BYTES = 8192  # room for padding and small tags after the last chunk or frame


class Chunk(NamedTuple):
    name: bytes
    start: int  # of its content
    size: int


@dataclass(frozen=True)
class Wav:
    data_start: int
    stated_bytes: int  # of samples, by the header
    found_bytes: int
    expansion: int  # how many times slower than life it plays

    @classmethod
    def inspect(cls, path: Path) -> Wav | None:
        """None for any other kind of file."""
        with open(path, "rb") as file:
            head = file.read(12)
            if head[:4] != b"RIFF" or head[8:] != b"WAVE":
                return None
            chunks = _chunks(file, len(head))
            data = next((chunk for chunk in chunks if chunk.name == b"data"), None)
            if data is None:
                return None
            end = _end_of_samples(file, data)
            chunks += _chunks(file, end)
            return cls(data.start, data.size, end - data.start, _expansion(file, chunks))

    def read(self, path: Path, subtype: str, channels: int, start: int, stop: int) -> np.ndarray:
        """Samples start..stop as (samples, channels) float32, whatever length the header states."""
        frame_bytes = channels * SAMPLE_BYTES[subtype]
        stored = np.fromfile(
            path, np.uint8, (stop - start) * frame_bytes, offset=self.data_start + start * frame_bytes
        )
        raw = {"samplerate": 1, "channels": channels, "subtype": subtype, "endian": "LITTLE", "format": "RAW"}
        return soundfile.read(io.BytesIO(stored.tobytes()), dtype="float32", always_2d=True, **raw)[0]


def _chunks(file: BinaryIO, position: int) -> list[Chunk]:
    """The chunks from `position` on, up to the first bytes that are not one."""
    chunks: list[Chunk] = []
    while len(chunks) < MAX_CHUNKS:
        file.seek(position)
        head = file.read(9)
        if head.startswith(b"\0"):  # pads a chunk of odd size, though some writers leave it out
            head, position = head[1:], position + 1
        if len(head) < 8 or not re.fullmatch(rb"\w[\w ]{3}", head[:4]):
            break
        name, size = struct.unpack_from("<4sI", head)
        chunks.append(Chunk(name, position + 8, size))
        position += 8 + size
    return chunks


def _end_of_samples(file: BinaryIO, data: Chunk) -> int:
    """The stated end, give or take a wrap, if chunks or tags follow it. Otherwise the file's end."""
    size = os.fstat(file.fileno()).st_size
    for end in range(data.start + data.size, size, WRAP):
        following = _chunks(file, end)
        file.seek(end)
        is_tag = size - end < 2**24 and file.read(16).startswith(TAGS)
        ends = [chunk.start + chunk.size for chunk in following]
        if is_tag or any(size - TRAILER_BYTES <= chunk_end <= size for chunk_end in ends):
            return end
    return size


def _expansion(file: BinaryIO, chunks: list[Chunk]) -> int:
    """The field `TE` of GUANO, the metadata of bat recorders."""
    for chunk in chunks:
        if chunk.name == b"guan":
            file.seek(chunk.start)
            if field := re.search(rb"^\s*TE\s*:\s*([1-9]\d?)\b", file.read(min(chunk.size, 2**20)), re.M):
                return int(field[1])
    return 1
