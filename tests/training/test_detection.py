from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fsconv.fields.sound.detection import Event, add_counts, count_events, figures, merge_windows, overall
from fsconv.fields.sound.sound import Sound
from fsconv.fields.sound.survey import Call, Recording

spans = st.lists(st.tuples(st.integers(0, 50), st.integers(0, 8)), max_size=6)


def half_hour(calls, complete=True):
    return Recording(Sound(Path("a.wav"), 10, 18000), "a", calls, complete)


@given(st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=1, max_size=20))
def test_events_are_the_runs_over_the_threshold(rows):
    scores = np.array(rows)
    expected = [
        Event(run.start, run.stop + 1, name, column[run].max())
        for name, column in zip("ab", scores.T, strict=True)
        for (run,) in ndimage.find_objects(ndimage.label(column >= 0.5)[0])
    ]
    assert merge_windows((((at, at + 2), row) for at, row in enumerate(scores)), "ab", 0.5) == sorted(
        expected
    )


def test_silence_ends_an_event():
    scored = [((0, 2), np.ones(1)), ((1, 3), None), ((2, 4), np.ones(1))]
    assert merge_windows(scored, "a", 0.5) == [Event(0, 2, "a", 1), Event(2, 4, "a", 1)]


@given(spans, spans)
def test_counts_match_comparing_every_pair(marked, detected):
    calls = [Call("a", start, start + length) for start, length in marked]
    events = [Event(start, start + length, "a", 1) for start, length in detected]
    touch = np.array([[c.start <= e.end and e.start <= c.end for e in events] for c in calls], bool)
    touch = touch.reshape(len(calls), len(events))
    counts = count_events(events, half_hour(calls), "a")["a"]
    assert (counts["found"], counts["true"]) == (touch.any(1).sum(), touch.any(0).sum())


def test_figures_judge_false_events_only_where_everything_is_marked():
    calls = [Call("a", 1, 2), Call("b", 5, 6)]
    events = [Event(0, 3, "a", 1), Event(5, 6, "a", 1), Event(10, 15, "b", 1)]
    counts = add_counts(count_events(events, half_hour(calls, complete), "ab") for complete in (True, False))
    assert figures(overall(counts)) == pytest.approx(
        {
            "precision": 1 / 3,
            "recall": 2 / 4,
            "false_per_hour": 4,
            "flagged_share": 9 / 1800 / 2,
            "calls": 4,
            "true_events": 1,
            "false_events": 2,
            "unjudged_events": 3,
        }
    )


def test_precision_is_not_stated_if_no_call_lies_in_a_fully_marked_file():
    events = [Event(0, 3, "a", 1)]
    recordings = half_hour([Call("a", 1, 2)], complete=False), half_hour([])
    result = figures(add_counts(count_events(events, recording, "a") for recording in recordings)["a"])
    assert (result["precision"], result["recall"], result["false_per_hour"]) == (None, 1, 2)


def test_an_event_on_a_mark_with_no_label_is_not_false():
    recording = half_hour([])
    recording.unusable.append(Call("", 1, 2))
    counts = count_events([Event(0, 3, "a", 1), Event(5, 6, "a", 1)], recording, "a")["a"]
    assert (counts["true"], counts["false"], counts["unjudged"]) == (0, 1, 1)
