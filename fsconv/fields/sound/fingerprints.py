"""Finds recordings that share sound: copies, in any format, and overlapping clips of one recording.

A fingerprint is taken at each peak of loudness, so it does not depend on where a file begins. Its bits
compare neighbouring frequencies before and after the peak. They follow the random detail of the noise,
which a copy keeps and which no second recording of the same call has.
"""

from collections import Counter
from collections.abc import Sequence

import numpy as np
import scipy  # loads its parts on first use

from fsconv.fields.sound.sound import Decoder
from fsconv.fields.sound.survey import Recording

FRAME = 1024  # samples on each side of a peak
BLOCK = 64 * FRAME  # samples decoded at once
SMOOTHING = 8  # samples; the standard deviation of the average that gives the loudness
LOWEST_BIN = 16
BITS = 384
MOST_DIFFERENT_BITS = BITS // 5  # unrelated sound differs in half of them
KEY_BYTES = 8
SHARED_PEAKS = 3  # or a tenth of a short clip's; a recorder may begin every file with the same click


def sharing_pairs(fingerprints: Sequence[np.ndarray]) -> set[tuple[int, int]]:
    """Pairs of indices into `fingerprints`: enough to connect all the recordings that share sound.

    Near copies agree in some run of bits, so they become neighbours when sorted from that run on.
    """
    owners = np.repeat(np.arange(len(fingerprints)), [len(each) for each in fingerprints])
    stacked = np.concatenate(fingerprints)
    set_bits = np.array([byte.bit_count() for byte in range(256)], np.uint8)
    matches: set[tuple[int, int]] = set()  # of peaks
    for first in range(0, stacked.shape[1] - KEY_BYTES + 1, 2):
        keys = np.ascontiguousarray(stacked[:, first : first + KEY_BYTES]).view(">u8")
        order = np.argsort(keys.ravel(), kind="stable")
        left, right = order[:-1], order[1:]
        near = set_bits[stacked[left] ^ stacked[right]].sum(axis=1) <= MOST_DIFFERENT_BITS
        near &= owners[left] != owners[right]
        matches.update(zip(np.minimum(left, right)[near], np.maximum(left, right)[near], strict=True))
    shared = Counter((int(owners[one]), int(owners[other])) for one, other in matches)
    return {
        (one, other)
        for (one, other), count in shared.items()
        if count >= min(SHARED_PEAKS, len(fingerprints[one]) / 10, len(fingerprints[other]) / 10)
    }


def fingerprints_of(recording: Recording, rate: int) -> np.ndarray:
    """(peaks, BITS / 8) bytes, from around the marked calls and from the middle of the file."""
    rate = min(rate, recording.sound.rate)
    blocks = {int(recording.sound.seconds / 2 * rate) // BLOCK}
    for call in recording.calls:
        blocks.update(range(int(call.start * rate) // BLOCK, int(call.end * rate) // BLOCK + 1))
    decoder = Decoder(recording.sound)
    length = int(recording.sound.seconds * rate)
    found = []
    for block in sorted(blocks):
        start, stop = max(0, block * BLOCK - FRAME), min(length, (block + 1) * BLOCK + FRAME)
        found.append(_at_peaks(decoder.read(start, stop, rate).mean(axis=0, dtype=np.float64)))
    return np.concatenate(found)


def _at_peaks(samples: np.ndarray) -> np.ndarray:
    # The difference of samples leaves out wind and hum, whose peaks are too broad to place.
    loudness = scipy.ndimage.gaussian_filter1d(np.diff(samples, prepend=0) ** 2, SMOOTHING)
    is_peak = (loudness == scipy.ndimage.maximum_filter1d(loudness, FRAME)) & (loudness > 0)
    peaks = FRAME + np.flatnonzero(is_peak[FRAME:-FRAME])
    peaks = peaks[np.diff(peaks, prepend=0) > FRAME // 2]  # a steady tone ties everywhere
    frames = samples[peaks[:, None] + np.arange(-FRAME, FRAME)].reshape(-1, 2, FRAME)
    spectra = np.abs(scipy.fft.rfft(frames * np.hanning(FRAME)))[..., LOWEST_BIN : LOWEST_BIN + BITS + 1]
    before, after = spectra[:, 0], spectra[:, 1]
    # Whether the gain from before to after is greater in each bin than in the one below it.
    bits = after[:, 1:] * before[:, :-1] > after[:, :-1] * before[:, 1:]
    is_varied = np.abs(bits.mean(axis=1) - 0.5) < 0.15  # not so beside digital silence
    return np.packbits(bits[is_varied], axis=1)
