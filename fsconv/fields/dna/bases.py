"""Bases as small integers: A, C, G, T are 0 to 3, and an unknown base is -1."""

import numpy as np

UNKNOWN = -1
ONE_HOT_SPREAD = (3 / 16) ** 0.5  # the standard deviation of a channel of 0s and 1s, over even bases
_INVALID = 127
_SPACE = b" \t\r\n"
_AMBIGUOUS = "NRYSWKMBDHVX-."  # IUPAC's other letters, a masked base, and gaps
_CODE_OF = {"A": 0, "C": 1, "G": 2, "T": 3, "U": 3} | dict.fromkeys(_AMBIGUOUS, UNKNOWN)
_CODES = bytes(_CODE_OF.get(bytes([byte]).upper().decode("latin-1"), _INVALID) % 256 for byte in range(256))

# In both tables the last row serves the code -1.
_COMPLEMENT = np.array([3, 2, 1, 0, UNKNOWN], np.int8)
_ONE_HOT = np.vstack([(np.eye(4) - 1 / 4) / ONE_HOT_SPREAD, np.zeros(4)]).astype(np.float32)


def encode(text: str) -> np.ndarray:
    """Read-only int8 codes (L,). Case and white space are ignored; any other character is a ValueError."""
    codes = _translate(text)
    if _INVALID in codes:
        letter = next(c for c in text if _INVALID in _translate(c))
        raise ValueError(f"{letter!r} is not a base or an IUPAC letter")
    return np.frombuffer(codes, np.int8)


def _translate(text: str) -> bytes:
    return text.encode("ascii", "replace").translate(_CODES, _SPACE)


def reverse_complement(codes: np.ndarray) -> np.ndarray:
    return _COMPLEMENT.take(codes[::-1])


def cut(codes: np.ndarray, start: int, size: int) -> np.ndarray:
    """`codes[start : start + size]`, with unknown bases for whatever lies outside."""
    if start >= 0 and start + size <= len(codes):
        return codes[start : start + size]
    window = np.full(size, UNKNOWN, np.int8)
    inside = codes[max(start, 0) : max(start + size, 0)]
    window[max(-start, 0) :][: len(inside)] = inside
    return window


def window_starts(length: int, size: int) -> list[int]:
    """The fewest evenly spaced windows that cover a sequence; a short one is centred in its window."""
    if length <= size:
        return [length // 2 - size // 2]
    gaps = (length - 1) // size
    return [index * (length - size) // gaps for index in range(gaps + 1)]


def one_hot(codes: np.ndarray) -> np.ndarray:
    """(N, L) codes as float32 (N, 4, L), with channels innermost in memory.

    Shifted and scaled to mean 0 and variance 1 over even bases, as He's initialisation assumes. An unknown
    base is all zeros, which is both the average base and the convolution's own padding.
    """
    return _ONE_HOT.take(codes, axis=0).transpose(0, 2, 1)
