"""Spectrograms with the background noise removed, computed in independent blocks of time.

A pixel depends only on the file and its place in it. So training, which cuts out calls, and
scanning, which walks through hours of sound in constant memory, see the same numbers.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import scipy  # loads its parts on first use

from fsconv.data.errors import InputError
from fsconv.data.omissions import Omission
from fsconv.fields.sound.sound import Decoder, Sound

BLOCK = 1024  # frames that share one estimate of the noise: 8 s of bird song
STEPS_PER_DB = 2
MIN_BINS = 8  # three pools of 2 must leave one row
BAND_TOPS = (50.0, 500_000.0)  # Hz
SILENCE_DB = -130.0  # under the rounding noise of 16-bit samples
STEADY_DB = 6.0  # a frequency that stays this far above its neighbours holds a tone, not noise
RUMBLE_BINS = 8  # except in the lowest bins, where it is wind, traffic or the mains
NEIGHBOURS = 31  # bins in a running median along frequency
DAMAGED = "the sound is damaged"


@dataclass(frozen=True)
class Spectrogram:
    """How a recording becomes a (bins, frames) image. Frame t is centred on sample t * hop.

    A pixel is one byte: the level above the noise, less `threshold_db`, in half decibels, and never
    negative. The noise is each frequency's median over time (`noise="time"`), or each frame's running
    median along frequency (`noise="frequency"`), which leaves tones and removes knocks and wind.
    """

    rate: int
    size: int  # samples in a frame
    hop: int
    low_bin: int
    high_bin: int  # the first bin left out
    noise: str
    threshold_db: float
    expansion: int | None = None  # the time expansion at which it hears; None: as each file plays

    @property
    def bins(self) -> int:
        return self.high_bin - self.low_bin

    @property
    def band(self) -> tuple[float, float]:
        """The lowest and highest frequency, in Hz."""
        return self.low_bin * self.rate / self.size, self.high_bin * self.rate / self.size

    @property
    def frame_seconds(self) -> float:
        return self.hop / self.rate

    def with_band(self, low: float, high: float) -> Spectrogram:
        """Only the bins from `low` to `high` Hz.

        The rate rises if `high` is out of reach, and falls if under a quarter of the bins would lie below it.
        """
        if not 0 <= low < high or not BAND_TOPS[0] <= high <= BAND_TOPS[1]:
            raise InputError(
                f"the band {low:g} to {high:g} Hz must run upward from 0 Hz or more, "
                f"to between {BAND_TOPS[0]:g} and {BAND_TOPS[1]:g} Hz"
            )
        top = min(max(self.band[1], high), 4 * high)
        rate = 50 * math.ceil(top * self.size / self.high_bin / 50)  # round rates resample fastest
        # Keep the time step, as far as frames then overlap by between a half and seven eighths.
        hop = min(max(round(self.frame_seconds * rate), self.size // 8), self.size // 2)
        width = rate / self.size
        high_bin = min(self.high_bin, math.ceil(high / width))
        result = replace(self, rate=rate, hop=hop, low_bin=int(low / width), high_bin=high_bin)
        if result.bins < MIN_BINS:
            raise InputError(
                f"the band {low:g} to {high:g} Hz is too narrow: it holds {result.bins} frequency bins, and "
                f"the network's three pools need {MIN_BINS}; widen it to {math.ceil(MIN_BINS * width)} Hz"
            )
        return result

    def for_sound(self, sound: Sound) -> Spectrogram:
        """The same image, in the seconds and Hz of a file whose time expansion may be another."""
        if self.expansion is None:
            return self
        rate = round(self.rate * self.expansion / sound.expansion)
        return replace(self, rate=rate, expansion=sound.expansion)

    def frames(self, sound: Sound) -> int:
        """How many frames are centred inside the recording."""
        return -(-sound.length * self.rate // (sound.rate * self.hop))

    def block(self, decoder: Decoder, index: int) -> np.ndarray:
        """Frames index * BLOCK and on, to the next block or the recording's end: (bins, frames)."""
        sound = decoder.sound
        stop = min((index + 1) * BLOCK, self.frames(sound))
        start = max(0, stop - BLOCK)  # a short last block looks back, for a full estimate of the noise
        level = self._decibels(decoder, start, stop)
        level -= _noise_over_time(level, self.low_bin) if self.noise == "time" else _running_median(level)
        level = level[index * BLOCK - start :]
        level -= self.threshold_db
        level *= STEPS_PER_DB
        # Above the file's own Nyquist frequency there is only what the resampler leaks.
        level[:, max(0, math.ceil(sound.rate * self.size / (2 * self.rate)) - self.low_bin) :] = 0
        return np.rint(level, out=level).clip(0, 255).astype(np.uint8).T

    def _decibels(self, decoder: Decoder, start: int, stop: int) -> np.ndarray:
        """(frames, bins), with a full-scale sine at 0 dB."""
        first = start * self.hop - self.size // 2
        samples = decoder.read(first, first + (stop - start - 1) * self.hop + self.size, self.rate)
        taper = (np.hanning(self.size + 1)[:-1] * (4 / self.size)).astype(np.float32)
        # Channels add as power: a sum of waveforms would cancel sound that reaches them out of phase.
        power = np.zeros((stop - start, self.bins), np.float32)
        for channel in samples:
            frames = np.lib.stride_tricks.sliding_window_view(channel, self.size)[:: self.hop]
            power += np.abs(scipy.fft.rfft(frames * taper)[:, self.low_bin : self.high_bin]) ** 2
        return 10 * np.log10(power / len(samples) + 10 ** (SILENCE_DB / 10))


class Image:
    """One recording's spectrogram, computed where it is looked at. Best read from left to right."""

    def __init__(self, sound: Sound, spectrogram: Spectrogram) -> None:
        spectrogram = spectrogram.for_sound(sound)
        if sound.seconds < spectrogram.size / spectrogram.rate:
            needed = f"one frame of the spectrogram takes {spectrogram.size / spectrogram.rate:.3g} s"
            raise InputError(f"too short: it lasts {sound.seconds:.2g} s, and {needed}", sound.path)
        self.sound = sound
        self.spectrogram = spectrogram
        self.frames = spectrogram.frames(sound)
        self.decoder = Decoder(sound)
        self._block = lru_cache(maxsize=3)(partial(spectrogram.block, self.decoder))

    def omissions(self) -> list[Omission]:
        """The damage in the frames that were cut so far, and the recording's lost end."""
        sound = self.sound
        damage = [Omission(sound.path, DAMAGED, *times) for times in self.decoder.damage()]
        return [*damage, sound.lost_end] if sound.lost_end else damage

    def cut(self, start: int, stop: int) -> np.ndarray:
        """Frames start..stop: (bins, stop - start), zero outside the recording."""
        out = np.zeros((self.spectrogram.bins, stop - start), np.uint8)
        for left, right in _pieces(max(start, 0), min(stop, self.frames)):
            index, first = divmod(left, BLOCK)
            out[:, left - start : right - start] = self._block(index)[:, first : first + right - left]
        return out


def _pieces(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """start..stop, split at the blocks' borders."""
    while start < stop:
        border = min(stop, (start // BLOCK + 1) * BLOCK)
        yield start, border
        start = border


def _noise_over_time(level: np.ndarray, low_bin: int) -> np.ndarray:
    """(frames, bins) -> (1, bins): each frequency's median, over the frames that are not digital silence."""
    sounding = level[level.max(axis=1) > SILENCE_DB + 1]
    rows = np.ascontiguousarray((sounding if len(sounding) else level).T)
    rows.sort(axis=1)  # numpy's vectorised sort is several times faster than its median
    median = rows[None, :, rows.shape[1] // 2]
    # A whistle that fills most of a short clip is its own median, and would vanish.
    ceiling = _running_median(median) + STEADY_DB
    ceiling[:, : max(0, RUMBLE_BINS - low_bin)] = np.inf
    return np.minimum(median, ceiling)


def _running_median(level: np.ndarray) -> np.ndarray:
    """(frames, bins) -> the same, along frequency."""
    # scipy's fast median (since 1.15) is for one dimension only, so the padded rows are laid end to end.
    reach = NEIGHBOURS // 2
    padded = np.pad(level, ((0, 0), (reach, reach)), mode="symmetric")
    return scipy.ndimage.median_filter(padded.ravel(), NEIGHBOURS).reshape(padded.shape)[:, reach:-reach]


BIRDSONG = Spectrogram(rate=32000, size=512, hop=256, low_bin=0, high_bin=256, noise="time", threshold_db=3)
WINGBEAT = Spectrogram(8000, size=1024, hop=256, low_bin=0, high_bin=307, noise="frequency", threshold_db=3)
# Harmonics 25 Hz apart need narrow bins: where they fill half of the bins, they are their own running median.
HUMMINGBIRD = replace(WINGBEAT, rate=1000, hop=128)
