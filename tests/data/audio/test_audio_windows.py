from itertools import repeat
from pathlib import Path
from types import SimpleNamespace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from fsconv.fields.sound.preset import Windowing
from fsconv.fields.sound.sound import Sound
from fsconv.fields.sound.survey import Call, Recording
from fsconv.fields.sound.windows import PIECE, Cutter, pick_loud, pick_tonal, sliding

WINDOW = 46


class Ruler:
    """An image of one frame a second, whose pixels count its frames from 1000."""

    spectrogram = SimpleNamespace(frame_seconds=1.0)

    def __init__(self, frames):
        self.frames = frames

    def cut(self, start, stop):
        return np.arange(start, stop)[None] + 1000


def cutter(frames, calls):
    return Cutter(
        Recording(Sound(Path("a.wav"), 1, frames), "a", calls), Ruler(frames), Windowing(WINDOW, "loud")
    )


def extremes(array, cut):
    """For each window, the frames that it covers when jittered as far as it can be, either way."""
    for start in cut.stand_ins or cut.starts:
        ends = max(0, start - cut.jitter), min(array.shape[1] - WINDOW, start + cut.jitter)
        yield [set(array[0, at : at + WINDOW] - 1000) for at in ends]


def frames_of(call):
    return set(range(call.start, call.end + 1))


@st.composite
def marked(draw):
    frames = draw(st.integers(5, 600))
    spans = draw(
        st.lists(st.tuples(st.sampled_from("ab"), st.integers(0, frames - 1), st.integers(0, 90)), max_size=5)
    )
    return frames, list({Call(label, start, min(frames - 1, start + n)): 0 for label, start, n in spans})


@given(st.integers(1, 3000))
def test_sliding_windows_cover_every_frame(frames):
    starts = sliding(frames, WINDOW)
    assert starts[0] == 0 and starts[-1] == max(0, frames - WINDOW)
    assert all(0 < step <= WINDOW // 2 for step in np.diff(starts))


@settings(max_examples=60)
@given(marked())
def test_a_short_call_is_never_dropped_and_gets_the_sound_around_it(case):
    frames, calls = case
    segments = list(cutter(frames, calls).for_classes())
    assert len(segments) == len(calls)
    for array, cut in segments:
        call = frames_of(cut.call)
        for seen in (seen for pair in extremes(array, cut) for seen in pair):
            assert len(seen) == WINDOW and seen <= set(range(max(frames, WINDOW)))
            assert call <= seen if len(call) < WINDOW else seen <= call


@settings(max_examples=60)
@given(marked())
def test_a_detectors_labels_hold_wherever_a_window_moves(case):
    frames, calls = case
    source = cutter(frames, calls)
    segments = list(source.for_detection())
    assert len(segments) == len(calls)
    for array, cut in [*segments, *source.background(10, 100)]:
        for labels, pair in zip(cut.labels if cut.call else repeat(None), extremes(array, cut), strict=False):
            for seen in pair:
                heard = {call.label for call in calls if frames_of(call) & seen}
                assert labels <= heard if cut.call else not heard


def test_two_species_at_once_are_both_targets():
    _, cut = next(cutter(500, [Call("a", 100, 110), Call("b", 100, 110)]).for_detection())
    assert set(cut.labels) == {frozenset("ab")}


def test_the_calls_of_a_quick_song_do_not_repeat_each_others_windows():
    def windows(period):
        calls = [Call("a", start, start + 8) for start in range(100, 100 + 20 * period, period)]
        return sum(len(cut.starts) for _, cut in cutter(5000, calls).for_detection())

    assert (windows(period=15), windows(period=200)) == (22, 60)


def test_background_is_bounded_and_spread_over_a_long_recording():
    segments = list(cutter(1_000_000, []).background(20, 100))
    assert len(segments) == 20 and sum(len(cut.starts) for _, cut in segments) == 100
    assert len({array[0, start] for array, cut in segments for start in cut.stand_ins}) == 300
    assert segments[0][0].max() < 100_000 and segments[-1][0].min() > 900_000


def test_a_long_stretch_is_split_without_loss():
    arrays = [array for array, _ in cutter(3 * PIECE, [Call("a", 0, 2 * PIECE + 5)]).for_classes()]
    assert len(arrays) == 3
    np.testing.assert_array_equal(np.hstack(arrays)[0], np.arange(2 * PIECE + 6) + 1000)


def test_picking():
    windows = np.zeros((4, 8, 8), np.uint8)
    windows[1, 3], windows[3, 5], windows[2] = 60, 40, 2
    assert pick_tonal(windows).tolist() == pick_loud(windows).tolist() == [1, 3]
