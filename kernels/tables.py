"""Lists of small integers, such as the taps' offsets, that a kernel can index without an upload.

Entries are packed into 32-bit words. A short list is compiled into the kernel, so that no address waits
for a load. A long one is written to scratch memory on every call, from a kernel's arguments.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fsconv.shape import Ints

from .numerics import as_index, device_function
from .plan import Plan, View
from .tiles import Tile

INLINE_WORDS = 16  # each costs a comparison and a select per look-up
WORDS_PER_LAUNCH = 128  # kernel arguments may take 4 KB


class Table(NamedTuple):
    """Entry i is `low` plus field i of `bits` bits."""

    low: int
    bits: int
    length: int  # in words
    words: Ints  # signed; (0,) if they are in memory
    start: int  # of the words in memory, or -1


class Write(NamedTuple):
    tile: Tile


@lru_cache(maxsize=1024)
def _pack(entries: Ints) -> Table:
    low = min(entries)
    if max(entries) - low >= 2**31:
        raise ValueError("the GPU kernels need taps that lie less than 2**31 apart")
    bits = triton.next_power_of_2(max((max(entries) - low).bit_length(), 1))
    fields = 32 // bits
    words = [
        sum(entry - low << bits * field for field, entry in enumerate(entries[first : first + fields]))
        for first in range(0, len(entries), fields)
    ]
    return Table(low, bits, len(words), tuple((word + 2**31) % 2**32 - 2**31 for word in words), -1)


def make_tables(plan: Plan, lists: Sequence[Ints]) -> tuple[tuple[Table, ...], View | None]:
    """A table for each list, and the memory that `look_up` needs for the long ones."""
    tables: list[Table] = []
    stored: list[int] = []
    for entries in lists:
        table = _pack(entries)
        if table.length > INLINE_WORDS:
            stored += table.words
            table = table._replace(words=(0,), start=len(stored) - table.length)
        tables.append(table)
    return tuple(tables), write_to_memory(plan, stored) if stored else None


def write_to_memory(plan: Plan, words: list[int]) -> View:
    """A scratch buffer that holds these signed 32-bit words."""
    words = words + [0] * (-len(words) % WORDS_PER_LAUNCH)
    memory = plan.scratch((len(words),), torch.int32)
    config = Write(Tile(WORDS_PER_LAUNCH, 1, warps=1))
    for first in range(0, len(words), WORDS_PER_LAUNCH):
        plan.add(write_words, 1, (memory, first, tuple(words[first : first + WORDS_PER_LAUNCH])), config)
    return memory


@triton.jit
def write_words(memory: tl.tensor, first: tl.tensor, words: tl.tuple, C: tl.constexpr) -> None:
    memory += as_index(first, False)
    for index in tl.static_range(C.tile.block_m):
        tl.store(memory + index, as_index(words[index], False))


@device_function
def look_up(index: tl.tensor, memory: tl.tensor, T: tl.constexpr, INT64: tl.constexpr) -> tl.tensor:
    """Entries of a table. An index past its end gives any number, and reads nothing."""
    index = index.to(tl.uint32)
    which = index // (32 // T.bits)
    if T.start >= 0:
        word = tl.load(memory + T.start + which, which < T.length, other=0)
    else:
        word = tl.full(index.shape, T.words[0], tl.int32)
        for candidate in tl.static_range(1, T.length):
            word = tl.where(which == candidate, tl.full(index.shape, T.words[candidate], tl.int32), word)
    if T.bits < 32:
        word = word >> (index % (32 // T.bits) * T.bits).to(tl.int32) & (1 << T.bits) - 1
    return as_index(word, INT64) + T.low
