"""From marked recordings to a data set: the calls, the background, and which of them belong together."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from fsconv.data.dataset import Dataset, Segment
from fsconv.data.errors import InputError
from fsconv.data.groups import link
from fsconv.data.omissions import Omission
from fsconv.data.progress import counted, listing, progress
from fsconv.fields.sound.fingerprints import fingerprints_of, sharing_pairs
from fsconv.fields.sound.spectrogram import Image
from fsconv.fields.sound.survey import Call, Recording
from fsconv.fields.sound.windows import Cut, Cutter

BACKGROUND_BLOCKS = 1000  # most blocks decoded in search of background: 2 hours of bird song
BACKGROUND_WINDOWS = 1000  # taken from them, or as many as the calls have if that is more
# As BirdNET and OpenSoundscape name their clips: 0.912_3_dawn_12.0s_15.0s, or dawn_12.0s_15.0s.
CLIP_NAME = re.compile(r"(?:\d\.\d+_\d+_)?(?P<recording>.+)_[\d.]+s_[\d.]+s")

CutterFactory = Callable[[Recording], Cutter]


def add_calls(
    data: Dataset, recordings: Sequence[Recording], cutter_for: CutterFactory, detector: bool
) -> None:
    """Add the segments of every call that can be heard, and report the others."""
    for recording in progress(recordings, "reading", unit="file"):
        cutter = cutter_for(recording)
        unheard: Counter[str] = Counter()
        for array, cut in cutter.for_detection() if detector else cutter.for_classes():
            assert cut.call is not None
            if cause := _why_unheard(cut.call, array, cutter.image):
                unheard[cause] += 1
            else:
                _add(data, recording, array, cut)
        data.omissions += cutter.image.omissions()
        data.omissions += [Omission(recording.sound.path, cause, records=n) for cause, n in unheard.items()]


def _why_unheard(call: Call, array: np.ndarray, image: Image) -> str | None:
    """A label on sound that does not hold the call would teach the network that noise is that call."""
    if call.timed and any(call.start < end and start < call.end for start, end in image.decoder.damage()):
        return "marked in damaged sound"
    low, high = image.spectrogram.band
    if (call.low or 0) >= min(high, image.sound.rate / 2) or (call.high or math.inf) <= low:
        return "marked at frequencies outside the band, or above those that the file holds"
    return None if array.any() else "marked, but silent in the band"


def _add(data: Dataset, recording: Recording, array: np.ndarray, cut: Cut) -> Segment:
    path, call = recording.sound.path, cut.call
    if call is None:
        name, labels = f"{path} background", []
    else:
        name = f"{path} {call.start:g}-{call.end:g} s" if call.timed else str(path)
        labels = sorted({call.label}.union(*cut.labels or ()))
    mark = call or next(iter(recording.calls or recording.rejected), None)
    columns = mark.columns if mark else {}
    cut = replace(cut, expansion=recording.sound.expansion)
    return data.add(array, labels, name=name, group=recording.group, path=path, columns=columns, info=cut)


def add_background(data: Dataset, recordings: Sequence[Recording], cutter_for: CutterFactory) -> None:
    """Sample the unmarked time of fully marked recordings, each in proportion to its length."""
    wanted = max(BACKGROUND_WINDOWS, sum(len(segment.info.starts) for segment in data.segments))
    total = sum(recording.sound.seconds for recording in recordings)
    reported = set(data.omissions)
    taken = 0
    sources = []
    for recording in progress(recordings, "background", unit="file"):
        cutter, share = cutter_for(recording), recording.sound.seconds / total
        before = taken
        for array, cut in cutter.background(math.ceil(share * BACKGROUND_BLOCKS), math.ceil(share * wanted)):
            _add(data, recording, array, cut)
            taken += len(cut.starts)
        data.omissions += [omission for omission in cutter.image.omissions() if omission not in reported]
        if taken > before:
            sources.append(recording)
        elif not recording.calls:
            data.omissions.append(Omission(recording.sound.path, "it has no sound that can be background"))
    if not taken:
        raise InputError(
            "there is no background: all the sound that could serve is marked as calls, or silent"
        )
    described = []
    if marked := [recording.sound.path for recording in sources if recording.calls]:
        described.append(
            f"the unmarked time of {counted(len(marked), 'file')} with marks ({listing(marked)})"
        )
    if quiet := [recording.sound.path for recording in sources if not recording.calls]:
        described.append(f"all of {counted(len(quiet), 'file')} with no calls ({listing(quiet)})")
    data.notes.append(f"Background: {taken} windows, drawn from {' and from '.join(described)}.")


def add_hard_background(data: Dataset, recordings: Sequence[Recording], cutter_for: CutterFactory) -> None:
    """Add the detections that a review found to be wrong. Unlike other background, they are not sampled."""
    taken = 0
    for recording in progress(recordings, "wrong detections", unit="file"):
        unused = 0
        for array, cut in cutter_for(recording).hard_background():
            if cut.starts and array.any():
                _add(data, recording, array, cut)
                taken += len(cut.starts)
            else:
                unused += 1
        if unused:
            cause = "marked wrong, but silent, or too near a call or an unjudged detection to be background"
            data.omissions.append(Omission(recording.sound.path, cause, records=unused))
    data.notes.append(f"Hard background: {counted(taken, 'window')} of detections that were marked wrong.")


def link_recordings(data: Dataset, recordings: Sequence[Recording], rate: int) -> None:
    """Keep together the files that come from one recording. Their sound is compared at `rate`."""
    segments: dict[Path | None, Segment] = {segment.path: segment for segment in data.segments}
    used = [recording for recording in recordings if recording.sound.path in segments]
    one_of = [segments[recording.sound.path] for recording in used]  # a file is in one group already
    for recording, segment in zip(used, one_of, strict=True):
        if recording.clip_folder and data.group_by != "file":
            segment.links.append(("lying in one folder within their class's", recording.clip_folder))
        if clip := CLIP_NAME.fullmatch(recording.sound.path.stem):
            segment.links.append(("being named as clips of one recording", clip["recording"]))
    if len(used) > 1:
        fingerprints = [fingerprints_of(each, rate) for each in progress(used, "comparing", unit="file")]
        for one, other in sorted(sharing_pairs(fingerprints)):
            link([one_of[one], one_of[other]], "shared sound")


def refuse_two_labels(recordings: Sequence[Recording]) -> None:
    """For a classifier: raise InputError if one stretch of sound has two labels."""
    for recording in recordings:
        labels = defaultdict(list)
        for call in recording.calls:
            labels[call.start, call.end].append(call.label)
        for (start, end), names in labels.items():
            if len(names) > 1:
                raise InputError(
                    f"{recording.sound.path} is marked {' and '.join(names)} from {start:g} to {end:g} s, "
                    "and a classifier names one class; "
                    "keep one label, or train a detector with --annotated or --background"
                )
