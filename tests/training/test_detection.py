from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from fsconv.data.dataset import Dataset
from fsconv.fields.sound.detection import (
    Event,
    add_counts,
    count_events,
    figures,
    merge_windows,
    neighbours_within_bouts,
    overall,
    smoothed,
)
from fsconv.fields.sound.reader import SoundReader
from fsconv.fields.sound.sound import Sound
from fsconv.fields.sound.survey import Call, Recording, joined
from fsconv.fields.sound.thresholds import THRESHOLDS, choose, sweep

spans = st.lists(st.tuples(st.integers(0, 50), st.integers(0, 8)), max_size=6)


def half_hour(calls, complete=True):
    return Recording(Sound(Path("a.wav"), 10, 18000), "a", calls, complete)


@given(
    st.lists(st.tuples(st.floats(0, 1), st.floats(0, 1)), min_size=1, max_size=20), st.sampled_from([1, 0.5])
)
def test_events_are_the_sustained_runs_that_reach_the_threshold(rows, sustain):
    scores = np.array(rows)
    expected = [
        Event(run.start, run.stop + 1, name, column[run].max())
        for name, column in zip("ab", scores.T, strict=True)
        for (run,) in ndimage.find_objects(ndimage.label(column >= 0.5 * sustain)[0])
        if column[run].max() >= 0.5
    ]
    scored = (((at, at + 2), row) for at, row in enumerate(scores))
    assert merge_windows(scored, "ab", 0.5, sustain) == sorted(expected)


@given(
    st.lists(st.none() | st.floats(0, 1), max_size=12), st.lists(st.integers(0, 4), min_size=1, max_size=3)
)
def test_each_class_is_averaged_over_its_own_neighbours_that_are_not_silent(scores, neighbours):
    scored = [
        ((at, at + 2), None if x is None else np.full(len(neighbours), x)) for at, x in enumerate(scores)
    ]
    for at, ((span, row), score) in enumerate(zip(smoothed(iter(scored), neighbours), scores, strict=True)):
        assert span == (at, at + 2) and (row is None) == (score is None)
        for reach, mean in zip(neighbours, [] if row is None else row, strict=False):
            near = [x for x in scores[max(0, at - reach) : at + reach + 1] if x is not None]
            assert mean == pytest.approx(sum(near) / len(near))


@pytest.mark.parametrize(("calls", "period", "expected"), [(9, 5, 0), (4, 0.3, 2), (50, 0.3, 4), (0, 1, 0)])
def test_only_a_class_that_sings_in_bouts_is_averaged(calls, period, expected):
    marks = [(period * number, period * number + 0.1) for number in range(calls)]
    assert neighbours_within_bouts([marks, [(0, 0.1)]], window_seconds=0.4) == expected


@given(spans)
def test_joined_spans_cover_the_same_time_and_do_not_touch(marked):
    runs, counts = joined([(start, start + length) for start, length in marked])
    assert counts.sum() == len(marked) and (runs[1:, 0] > runs[:-1, 1]).all()
    covered = {second for start, length in marked for second in range(start, start + length)}
    assert {second for run in runs for second in range(*run)} == covered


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
            "f1": 0.4,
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


def scan_of(scores):
    """Windows of 2 s, a second apart."""
    return [((at, at + 2), np.array([score])) for at, score in enumerate(scores)]


@given(st.lists(st.floats(0, 1), min_size=1, max_size=30), spans)
def test_a_sweep_counts_what_a_scan_at_each_threshold_would(scores, marked):
    recording = half_hour([Call("a", start, start + length) for start, length in marked])
    for threshold, counts in sweep(scan_of(scores), recording, "a", (0.2, 0.7)).items():
        runs = ndimage.find_objects(ndimage.label(np.array(scores) >= float(threshold))[0])
        hits = [any(s <= run.stop + 1 and run.start <= s + n for s, n in marked) for (run,) in runs]
        assert (counts["a"]["true"], counts["a"]["false"]) == (sum(hits), len(hits) - sum(hits))
        flagged = sum(run.stop - run.start for (run,) in runs)
        assert counts["a"]["windows_on_calls"] + counts["a"]["stray_windows"] == flagged


def test_the_threshold_separates_calls_from_noise_and_is_never_always_on():
    scores = np.full(100, 0.32)
    scores[[10, 30]], scores[[50, 70]], scores[90] = 0.92, 0.72, 0.1
    recording = half_hour([Call("a", at + 0.5, at + 1.5) for at in (10, 30, 90)])
    counts = sweep(scan_of(scores), recording, "a", THRESHOLDS)
    assert figures(counts["0.05"]["a"])["f1"] == 1  # one event, which covers the whole file
    assert choose(counts, "a") == {"a": 0.85}  # the middle of 0.75 to 0.9


def test_the_other_classes_settle_what_a_classs_own_counts_leave_open():
    scores = [[0.97, 0.97, 0.27], *[[0, 0, 0]] * 4, [0.1, 0.82, 0.1]]
    scan = [((at, at + 2), np.array(row)) for at, row in enumerate(scores)]
    counts = sweep(scan, half_hour([Call(name, 0, 1) for name in "abc"]), "abc", THRESHOLDS)
    assert choose(counts, "a") == {"a": 0.55}
    assert choose(counts, "ab") == {"a": 0.9, "b": 0.9}
    assert choose(counts, "abc")["c"] == 0.2  # a class that clearly needs another threshold gets it


@pytest.mark.parametrize("recording", [half_hour([]), half_hour([Call("a", 1, 2)], complete=False)])
def test_no_threshold_is_chosen_without_both_calls_and_background(recording):
    assert choose(sweep(scan_of([0.9] * 3 + [0.8] * 9), recording, "a", THRESHOLDS), "a") == {}


def test_a_fold_is_judged_at_the_threshold_of_the_other_folds():
    def fold(number, call, noise):
        scan = scan_of([call, 0, 0, 0, 0, 0, noise])
        counts = sweep(scan, half_hour([Call("a", 0, 1)]), "a", THRESHOLDS)
        return {"fold": number, "given": {}, "counts": counts}

    reader = SoundReader(Dataset())
    # Either fold alone could be perfect. Its own run under a second seed must not help it.
    (row,) = reader.summarise([fold(0, 0.92, 0.72), fold(1, 0.42, 0.22)] * 2)["detections"]
    assert (row["precision"], row["recall"]) == (0.5, 0.5)
