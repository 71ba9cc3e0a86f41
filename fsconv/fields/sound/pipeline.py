"""What the birdsong and wingbeat presets share in training: windows, and the network's input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
from torch import Tensor

from fsconv.data.dataset import Segment
from fsconv.fields.interfaces import Pipeline, Window
from fsconv.fields.sound.preset import SoundPreset
from fsconv.fields.sound.spectrogram import STEPS_PER_DB, Spectrogram
from fsconv.fields.sound.windows import Cut
from fsconv.shaping.correlations import Correlation, correlation
from fsconv.shaping.design import Design
from fsconv.shaping.layers import design_shapes

P = TypeVar("P", bound=SoundPreset)
UNIT_DB = 10  # the level that the network sees as 1
MIXED = 0.1  # the share of a detector's training windows that are mixed with another
GAIN = 0.4  # the logarithm of the most by which training scales a window's levels


@dataclass(frozen=True)
class SoundFit:
    """How the model hears sound, and whether it was trained with background."""

    spectrogram: Spectrogram
    detector: bool
    bounds: dict[str, tuple[float, float]]  # in Hz, of each class whose calls were marked with frequencies
    thresholds: dict[str, float] = field(default_factory=dict)  # by class, from held-out files
    # How scores become events: see `smoothed` and `merge_windows`. The defaults are those of older models.
    neighbours: dict[str, int] = field(default_factory=dict)
    sustain: float = 1.0


class SoundPipeline(Pipeline[P, SoundFit]):
    @property
    def size(self) -> tuple[int, int]:
        """A window's (bins, frames)."""
        spectrogram = self.fit.spectrogram
        return spectrogram.bins, self.preset.windowing_at(spectrogram.frame_seconds).frames

    def correlation(self, segments: Sequence[Segment]) -> Correlation:
        calls = (segment for segment in segments if segment.labels)
        stretches = (call.data[:, run] for call in calls for run in call.info.covered(self.size[1]))
        return correlation((self.collate([stretch])[0, 0] for stretch in stretches), self.preset.radius)

    def design(self, correlation: Correlation, dfmax: tuple[int, ...]) -> Design:
        return design_shapes(correlation, dfmax=dfmax, size=self.size)

    def positions(self, segment: Segment) -> Sequence[int]:
        return range(len(segment.info.starts))

    def example(self, segment: Segment, position: int, rng: np.random.Generator | None) -> np.ndarray:
        cut: Cut = segment.info
        array, start, frames = segment.data, cut.starts[position], self.size[1]
        if rng is None:
            return array[:, start : start + frames]
        if cut.stand_ins:
            start = int(rng.choice(cut.stand_ins))
        room = array.shape[1] - frames
        start = int(rng.integers(max(0, start - cut.jitter), min(room, start + cut.jitter) + 1))
        if self.preset.max_stretch == 1:
            return array[:, start : start + frames]
        # The animal sings faster or slower: the window is resampled from a longer or shorter stretch.
        factor = self.preset.max_stretch ** rng.uniform(-1, 1)
        length = min(round(factor * frames), array.shape[1])
        first = np.clip(start + (frames - length) // 2, 0, array.shape[1] - length)
        return array[:, np.linspace(first, first + length - 1, frames).round().astype(int)]

    def collate(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        return np.stack(examples)[:, None] * np.float32(1 / (STEPS_PER_DB * UNIT_DB))

    def targets(self, windows: Sequence[Window], classes: Sequence[str]) -> np.ndarray:
        """A detector's windows each have their own classes."""
        if not self.fit.detector:
            return super().targets(windows, classes)
        heard = (segment.info.labels[position] for segment, position in windows)
        return np.array([[name in labels for name in classes] for labels in heard], np.float32)

    def augment(self, inputs: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Change each window's pitch and level a little. A detector also hears some of them in pairs."""
        bins, changed = inputs.shape[2], inputs.new_zeros(inputs.shape)
        shifts = rng.integers(-self.preset.max_shift, self.preset.max_shift + 1, len(inputs))
        for index, shift in enumerate(shifts.tolist()):
            up, down = max(shift, 0), max(-shift, 0)
            gain = math.exp(rng.uniform(-GAIN, GAIN))
            changed[index, :, up : bins - down] = gain * inputs[index, :, down : bins - up]
        pairs = _round_at_random(MIXED * len(inputs), rng) if self.fit.detector else 0
        if pairs:
            changed[:pairs] = changed[:pairs].maximum(changed[-pairs:])  # in decibels the louder sound wins
            targets[:pairs] = targets[:pairs].maximum(targets[-pairs:])
        return changed, targets


def _round_at_random(number: float, rng: np.random.Generator) -> int:
    """Up or down, so that the mean is `number` even where that is under 1."""
    return int(number) if number.is_integer() else math.floor(number + rng.random())
