"""Synthetic bird calls in noise, for the demo and for trying the commands without recordings."""

from pathlib import Path

import numpy as np
import soundfile
from scipy import signal

from fsconv.data.table import write_table

RATE = 32000
KINDS = ("rising", "falling", "trill", "warble")


def syllable(kind: str, pitch: float, rate: int = RATE) -> np.ndarray:
    """One call of about 0.2 s. The kinds share their range of pitch, so that only the pattern tells."""
    phase = np.linspace(0, 1, round(0.2 * rate))
    contour = {
        "rising": 0.7 + 0.6 * phase,
        "falling": 1.3 - 0.6 * phase,
        "trill": 1.3 - 0.6 * (4 * phase % 1),
        "warble": 1 + 0.06 * np.sin(2 * np.pi * 2 * phase),
    }[kind]
    angle = 2 * np.pi * pitch * np.cumsum(contour) / rate
    return (np.sin(angle) + 0.3 * np.sin(2 * angle)) * signal.windows.tukey(len(phase), 0.3)


def _recording(
    path: Path, seconds: float, calls: list[tuple[str, float, float]], rng: np.random.Generator
) -> None:
    """Write (kind, start, pitch) calls over noise that falls off with frequency, as it does outdoors."""
    samples = signal.lfilter([0.004], [1, -0.8], rng.standard_normal(round(seconds * RATE)))
    for kind, start, pitch in calls:
        sound = syllable(kind, pitch) * rng.uniform(0.02, 0.1)
        samples[round(start * RATE) :][: len(sound)] += sound
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, RATE)


def write_calls(folder: str | Path, seed: int = 0, recordings: int = 12) -> Path:
    """Write `recordings` files for each of four kinds, a phrase in each, and labels.csv. Returns `folder`."""
    folder, rng, rows = Path(folder), np.random.default_rng(seed), []
    for kind in KINDS:
        for number in range(1, recordings + 1):
            starts = rng.uniform(0.2, 0.3) + np.cumsum([0, *rng.uniform(0.22, 0.4, 2)])
            pitch = rng.uniform(2800, 3600)
            name = f"audio/{kind}{number:02}.wav"
            _recording(folder / name, 2.0, [(kind, start, pitch) for start in starts], rng)
            rows.append((name, kind, starts[0], starts[-1] + 0.2))
    write_table(folder / "labels.csv", ("path", "label", "start", "end"), rows)
    return folder


def write_survey(folder: str | Path, seed: int = 0, recordings: int = 10, seconds: float = 20.0) -> Path:
    """Write recordings with a call every 2 s or so, each with a complete Raven table. Returns `folder`."""
    folder, rng = Path(folder), np.random.default_rng(seed)
    columns = ("Begin Time (s)", "End Time (s)", "Low Freq (Hz)", "High Freq (Hz)", "Species")
    for number in range(1, recordings + 1):
        starts = np.sort(rng.uniform(0, seconds - 0.25, round(seconds / 2)))
        calls = [(KINDS[rng.integers(len(KINDS))], start, rng.uniform(2800, 3600)) for start in starts]
        _recording(folder / f"site{number:02}.wav", seconds, calls, rng)
        rows = [
            (selection, "Spectrogram 1", 1, start, start + 0.2, round(0.6 * pitch), round(1.4 * pitch), kind)
            for selection, (kind, start, pitch) in enumerate(calls, 1)
        ]
        table = folder / f"site{number:02}.Table.1.selections.txt"
        write_table(table, ("Selection", "View", "Channel", *columns), rows)
    return folder
