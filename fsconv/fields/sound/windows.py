"""Cuts recordings into segments, and says where in each the network's windows lie."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TypeVar

import numpy as np

from fsconv.fields.sound.preset import Windowing
from fsconv.fields.sound.spectrogram import BLOCK, STEPS_PER_DB, Image
from fsconv.fields.sound.survey import Call, Recording, joined, touching

T = TypeVar("T")
PIECE = 50 * BLOCK  # a longer stretch becomes several segments, so memory stays flat: 7 min of bird song
STAND_INS = 3  # background windows that are kept for each one of an epoch, so that epochs hear fresh ones


@dataclass(frozen=True)
class Cut:
    """Where the windows of a segment lie: the frames of its array at which they start.

    In training a window moves by up to `jitter` frames. `labels`, for detection, has each window's classes.
    """

    starts: Sequence[int]
    jitter: int
    call: Call | None = None
    labels: Sequence[frozenset[str]] | None = None
    expansion: int = 1  # the time expansion of the file, in whose Hz the call is marked
    stand_ins: Sequence[int] = ()  # if given, training draws each window's start from these

    def covered(self, window: int) -> list[slice]:
        """The runs of frames that lie under a window."""
        runs, _ = joined([(start, start + window) for start in self.starts])
        return [slice(*run) for run in runs]


def loudness(window: np.ndarray) -> int:
    """Pixels 9 dB over the threshold, which noise all but never reaches."""
    return int(np.count_nonzero(window > 9 * STEPS_PER_DB))


def pick_loud(windows: Sequence[np.ndarray]) -> np.ndarray:
    """The windows with at least a tenth as much sound as the fullest."""
    amount = np.array([loudness(window) for window in windows])
    return np.flatnonzero(amount >= amount.max() / 10)


def pick_tonal(windows: Sequence[np.ndarray]) -> np.ndarray:
    """The most tonal half. Tones are what is left after a running median along frequency."""
    amount = np.array([np.square(window, dtype=np.float32).sum() for window in windows])
    return np.sort(np.argsort(-amount, kind="stable")[: (len(windows) + 1) // 2])


def sliding(frames: int, window: int) -> list[int]:
    """Starts of windows that overlap by half or a little more, from the first frame to the last."""
    room = max(0, frames - window)
    return np.linspace(0, room, math.ceil(room / (window // 2)) + 1).round().astype(int).tolist()


def pieces(image: Image, start: int, stop: int, window: int) -> Iterator[tuple[int, np.ndarray]]:
    """Frames start..stop in equal parts of at most PIECE, each with its first frame, and a window or more."""
    borders = np.linspace(start, stop, math.ceil((stop - start) / PIECE) + 1).round().astype(int).tolist()
    for left, right in pairwise(borders):
        yield left, image.cut(left, max(right, left + window))


def picked(array: np.ndarray, windowing: Windowing) -> list[int]:
    """The first frames of the windows of `array` (bins, frames) that hold the animal."""
    starts = sliding(array.shape[1], windowing.frames)
    windows = [array[:, start : start + windowing.frames] for start in starts]
    pick = pick_loud if windowing.pick == "loud" else pick_tonal
    return [starts[index] for index in pick(windows)]


class Cutter:
    """The segments of one recording."""

    def __init__(self, recording: Recording, image: Image, windowing: Windowing) -> None:
        self.image, self.windowing, self.window = image, windowing, windowing.frames
        self.calls = sorted(recording.calls, key=lambda call: (call.start, call.end, call.label))
        self.spans = np.array([self._span(call) for call in self.calls], int).reshape(-1, 2)
        self.marked = np.array([*self.spans, *map(self._span, recording.unusable)]).reshape(-1, 2)
        self.rejected = sorted({self._span(call) for call in recording.rejected})
        self.latest = np.maximum.accumulate(self.spans[:, 1])  # end of any call so far
        self.jitter = self.window // 8  # for detection, where a window's labels must hold wherever it moves

    def _span(self, call: Call) -> tuple[int, int]:
        step = self.image.spectrogram.frame_seconds
        start = min(round(call.start / step), self.image.frames - 1)
        return start, min(round(call.end / step) + 1, self.image.frames)

    def for_classes(self) -> Iterator[tuple[np.ndarray, Cut]]:
        """A segment (bins, frames) for each call. A short one gets the sound on both sides of it."""
        last = max(0, self.image.frames - self.window)
        for call, (start, stop) in zip(self.calls, self.spans.tolist(), strict=True):
            if stop - start < self.window:  # any window that holds all of it will do
                left, right = max(0, stop - self.window), min(start, last)
                middle = min(max((start + stop - self.window) // 2, left), right)
                yield self.image.cut(left, right + self.window), Cut([middle - left], self.window // 2, call)
                continue
            for _, array in pieces(self.image, start, stop, self.window):
                yield array, Cut(self._starts(call, array), self.window // 4, call)

    def for_detection(self) -> Iterator[tuple[np.ndarray, Cut]]:
        """A segment for each call, whose windows carry every class that sounds in them.

        The calls of a quick song share their windows, so each takes only those that are new, or else one.
        """
        taken: dict[str, int] = {}  # by class, the first frame of its latest window
        # A scan meets calls at the edge of a window too, so training must.
        reach = self.window - 2 * self.jitter
        whole_file = next((call for call in self.calls if not call.timed), None)
        for call, (start, stop) in zip(self.calls, self.spans.tolist(), strict=True):
            if not call.timed and call is not whole_file:
                continue  # the same windows, which carry this label already
            if call.timed and not call.detected:
                start, stop = start - reach, stop + reach
            for left, array in pieces(self.image, start, stop, self.window):
                starts = self._starts(call, array)
                found = [self._classes(left + at) for at in starts]
                holding_call = [at for at, (sure, _) in enumerate(found) if call.label in sure]
                free_of_doubt = [at for at in holding_call if not found[at][1]]
                kept = free_of_doubt or holding_call or [len(starts) // 2]
                if call.timed:
                    new_from = taken.get(call.label, -math.inf) + self.window // 4
                    kept = [at for at in kept if left + starts[at] >= new_from] or kept[-1:]
                    taken[call.label] = left + starts[kept[-1]]
                labels = [found[at][0] | {call.label} for at in kept]
                yield array, Cut([starts[at] for at in kept], self.jitter, call, labels)

    def _starts(self, call: Call, array: np.ndarray) -> list[int]:
        """A detected event also spans pauses and overhangs its calls, so its times are no marks."""
        is_marked = call.timed and not call.detected
        return sliding(array.shape[1], self.window) if is_marked else picked(array, self.windowing)

    def _classes(self, start: int) -> tuple[frozenset[str], frozenset[str]]:
        """The classes that the window at `start` holds however it is jittered, and those that it may."""
        first = np.searchsorted(self.latest, start - self.jitter)
        last = np.searchsorted(self.spans[:, 0], start + self.window + self.jitter)
        begins, ends = self.spans[first:last].T
        inside = np.minimum(ends, start + self.window - self.jitter) - np.maximum(begins, start + self.jitter)
        near = (ends > start - self.jitter) & (begins < start + self.window + self.jitter)
        held = inside >= np.minimum(ends - begins, self.jitter)
        sure = frozenset(self.calls[first + at].label for at in np.flatnonzero(held))
        touched = frozenset(self.calls[first + at].label for at in np.flatnonzero(near))
        return sure, touched - sure

    def hard_background(self) -> Iterator[tuple[np.ndarray, Cut]]:
        """A segment for each wrong detection, of all its windows that touch no mark. It may have none."""
        for start, stop in self.rejected:
            for left, array in pieces(self.image, start, stop, self.window):
                starts = (self._free_starts(left, left + array.shape[1]) - left).tolist()
                yield array, Cut(starts, self.jitter, None, [frozenset()] * len(starts))

    def _free_starts(self, start: int, stop: int) -> np.ndarray:
        """The first frames of the windows in start..stop that touch no mark, even when jittered."""
        starts = start + np.array(sliding(stop - start, self.window))
        reach = np.column_stack([starts - self.jitter + 1, starts + self.window + self.jitter - 1])
        return starts[~touching(reach, self.marked)]

    def background(self, blocks: int, count: int) -> Iterator[tuple[np.ndarray, Cut]]:
        """About `count` of the free windows, from at most `blocks` blocks spread over the recording.

        Half are the loudest of their block: most of a night is quiet, and the rest causes false detections.
        """
        if not len(starts := self._free_starts(0, self.image.frames)):
            return
        groups = np.split(starts, np.flatnonzero(np.diff(starts // BLOCK)) + 1)
        groups = _spread(groups, blocks)
        quota = math.ceil(count / len(groups))
        kept = STAND_INS * quota
        span = self.window + 2 * self.jitter
        for number, group in enumerate(groups):
            arrays = [self.image.cut(start - self.jitter, start - self.jitter + span) for start in group]
            arrays = sorted((array for array in arrays if array.any()), key=loudness, reverse=True)
            loud = (kept + number % 2) // 2
            if chosen := arrays[:loud] + _spread(arrays[loud:], kept - loud):
                places = [self.jitter + span * at for at in range(len(chosen))]
                own = _spread(places, quota)
                yield (
                    np.hstack(chosen),
                    Cut(own, self.jitter, labels=[frozenset()] * len(own), stand_ins=places),
                )


def _spread(items: list[T], count: int) -> list[T]:
    """At most `count` items, evenly spaced."""
    count = min(count, len(items))
    return [items[(2 * at + 1) * len(items) // (2 * count)] for at in range(count)]
