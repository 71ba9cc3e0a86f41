"""Recordings and the calls marked in them, whichever kind of file the marks came from."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from fsconv.data.errors import InputError
from fsconv.data.labels import NO_CALL, same_class
from fsconv.data.omissions import Omission
from fsconv.data.selection import Selection
from fsconv.fields.sound.locate import Locator
from fsconv.fields.sound.sound import Sound

OVERRUN = 0.05  # seconds by which a mark may pass the end of its file: editors round, and decoders differ


@dataclass(frozen=True)
class Call:
    """A label from `start` to `end` seconds into its file, and from `low` to `high` Hz where known."""

    label: str
    start: float
    end: float
    low: float | None = field(default=None, compare=False)
    high: float | None = field(default=None, compare=False)
    timed: bool = field(default=True, compare=False)  # False: somewhere in the file
    columns: Mapping[str, str] = field(default_factory=dict, compare=False)
    detected: bool = field(default=False, compare=False)  # the times are an event's, and overhang the call


@dataclass
class Recording:
    sound: Sound
    group: str
    calls: list[Call] = field(default_factory=list)
    complete: bool = False  # every call is marked, so the rest is background
    unusable: list[Call] = field(default_factory=list)  # marks that are neither a call nor background
    rejected: list[Call] = field(default_factory=list)  # detections that a review found to be wrong
    unselected: set[Call] = field(default_factory=set)  # marks whose label --classes leaves out
    quiet: list[tuple[float, float]] = field(default_factory=list)  # (start, end), marked as holding no call
    clip_folder: Path | None = None  # a folder within its class's, taken to hold clips of one recording

    @property
    def quiet_seconds(self) -> float:
        """The time that is marked as holding no call. Where such marks overlap, it counts once."""
        return float(np.diff(joined(self.quiet)[0]).sum())

    def check_times(self, call: Call) -> bool:
        """Refuse impossible times. Returns whether the call lies in the part that a damaged file has lost."""
        sound = self.sound
        if call.start < 0 or call.end < call.start:
            raise InputError(f"the times {call.start:g} to {call.end:g} s must run forward from 0 or later")
        is_past_end = call.start > sound.seconds or call.end > sound.seconds + OVERRUN
        if is_past_end and not sound.lost_end:
            times = f"{call.start:g} to {call.end:g} s"
            raise InputError(f"{times} runs past the end of {sound.path} ({sound.seconds:g} s)")
        return is_past_end

    @property
    def can_judge(self) -> bool:
        """Whether a class is known to be absent wherever it is not marked."""
        return self.complete or (bool(self.calls) and not any(call.timed for call in self.calls))

    def judge(self, spans: np.ndarray, label: str) -> tuple[np.ndarray, np.ndarray]:
        """Which spans (N, 2) touch a call of the class, and which are known to hold none: two masks (N,)."""
        on_call = touching(spans, spans_of(self.calls, label))
        in_doubt = on_call | touching(spans, spans_of(self.unusable))
        is_judged = self.can_judge | touching(spans, spans_of(self.rejected, label))
        return on_call, is_judged & ~in_doubt


def spans_of(calls: Iterable[Any], label: str | None = None) -> np.ndarray:
    """The times (N, 2) of the calls or events, or of those with that label."""
    return np.array([(call.start, call.end) for call in calls if label in (None, call.label)]).reshape(-1, 2)


def joined(spans: ArrayLike, gap: float = 0) -> tuple[np.ndarray, np.ndarray]:
    """Join the spans (N, 2) that lie at most `gap` apart: the runs (M, 2), and how many spans each has."""
    starts, ends = np.sort(np.reshape(spans, (-1, 2)).T)
    first = np.flatnonzero(starts - np.r_[-np.inf, ends][:-1] > gap)
    counts = np.diff(first, append=len(starts))
    return np.column_stack([starts[first], ends[first + counts - 1]]), counts


def touching(spans: np.ndarray, others: np.ndarray) -> np.ndarray:
    """Boolean (N,): which of `spans` (N, 2) touch one of `others` (M, 2)."""
    other_starts, other_ends = np.sort(others.T)
    begun = np.searchsorted(other_starts, spans[:, 1], "right")
    return begun > np.searchsorted(other_ends, spans[:, 0], "left")


class Survey:
    """Collects marks by recording. `sounds` lists the files that a table may mean by a bare name."""

    def __init__(self, sounds: Callable[[], Iterable[Path]], classes: Selection) -> None:
        self.recordings: dict[Path, Recording] = {}
        self.tables: list[Path] = []
        self.omissions: list[Omission] = []
        self._sounds = sounds
        self.classes = classes
        self._seen: set[tuple[Path, Call]] = set()

    @cached_property
    def locator(self) -> Locator:
        return Locator(self._sounds())

    def recording(self, path: Path) -> Recording:
        """The one record of that file, under whichever path it is reached."""
        real = path.resolve()
        if real not in self.recordings:
            self.recordings[real] = Recording(Sound.open(path), group=str(path))
        return self.recordings[real]

    def mark(self, recording: Recording, call: Call) -> None:
        """Add a call, once: Raven lists a selection again for each view and channel."""
        sound = recording.sound
        is_past_end = recording.check_times(call)
        label = call.label
        if not same_class(label, NO_CALL):
            call = replace(call, label=self.classes.of(label) or "")
            if self.classes.leaves_out(label):
                recording.unselected.add(replace(call, label=label))
                if not self.classes.ignores(label):
                    return  # another animal, which is background where all the calls are marked
        if (sound.path, call) in self._seen:
            return
        self._seen.add((sound.path, call))
        if same_class(call.label, NO_CALL):
            recording.quiet.append((call.start, call.end))
        elif is_past_end or not call.label:
            recording.unusable.append(call)
        else:
            recording.calls.append(call)

    def mark_file(self, recording: Recording, label: str) -> None:
        """Add a label that has no times."""
        self.mark(recording, Call(label, 0.0, recording.sound.seconds, timed=False))
