"""The options of the `birdsong` and `wingbeat` presets."""

from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from fsconv.data.errors import InputError
from fsconv.fields.options import option
from fsconv.fields.preset import Preset, Recipe

THRESHOLD = 0.5


class Windowing(NamedTuple):
    """How long a window is, and which windows hold the animal where no times are marked."""

    frames: int
    pick: Literal["loud", "tonal"]


@dataclass(frozen=True)
class SoundPreset(Preset):
    extra = "sound"
    layers = 8
    axes = ("frequency", "time")
    windowing: ClassVar[Windowing]
    radius: ClassVar[tuple[int, int]]  # of the correlation
    max_shift: ClassVar[int]  # bins by which training may move a window up or down

    band: tuple[float, float] | None = option(
        None, "lowest and highest frequency in Hz; by default it covers those of the marked calls", low=0
    )
    label_column: str | None = option(None, "the tables' label column, if not label, species or annotation")
    annotated: bool = option(False, "every call in the marked files is marked: train a detector")
    background: tuple[str, ...] = option((), "folders of sound with none of the classes: train a detector")
    width: float = option(1.0, "scales the network's channels and units", "net", low=0.01, high=8)
    dropout: float = option(0.2, "dropout before each dense layer", "net", low=0, high=0.9)
    format: Literal["files", "events", "raven"] | None = option(
        None,
        "a row for each file (a classifier's default) or each event (a detector's), or Raven's",
        "predict",
    )
    threshold: float | None = option(
        None, f"least score of a detection (default {THRESHOLD})", "predict", low=0, high=1
    )

    def refuse_detections(self) -> None:
        """For a classifier: raise InputError if the options ask for what only a detector can give."""
        if self.format in ("events", "raven") or self.threshold is not None:
            raise InputError(
                "a model trained without background calls every window one of its classes, "
                "and cannot report detections; train it with --annotated or --background"
            )


@dataclass(frozen=True)
class Birdsong(SoundPreset):
    name = "birdsong"
    module = "fsconv.fields.sound.birdsong"
    recipe = Recipe(epochs=20, lr=2e-3, l2=0.05, smoothing=0.1)
    unit = "phrase"
    windowing = Windowing(frames=46, pick="loud")
    radius = (48, 32)
    max_shift = 6

    head: Literal["pooled", "dense"] = option(
        "pooled", "pooled over time, with batch normalisation; or dense, as in the paper", "net"
    )


@dataclass(frozen=True)
class Wingbeat(SoundPreset):
    name = "wingbeat"
    module = "fsconv.fields.sound.wingbeat"
    recipe = Recipe(epochs=10, lr=1e-3, l2=0.05, smoothing=0.1)
    unit = "recording"
    dfmax = (13,)
    windowing = Windowing(frames=49, pick="tonal")
    radius = (128, 32)
    max_shift = 3
