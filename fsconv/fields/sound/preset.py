"""The options of the `birdsong` and `wingbeat` presets."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple

from fsconv.data.errors import InputError
from fsconv.data.labels import same_class
from fsconv.fields.options import checked, option
from fsconv.fields.preset import Preset, Recipe

THRESHOLD = 0.5  # for a class that has none of its own
AVERAGED_THRESHOLD = 0.35  # the same if its scores are averaged, which lowers their peaks
MIN_FRAMES = 8  # three pools of 2 must leave one column


class Windowing(NamedTuple):
    """How long a window is, and which windows hold the animal where no times are marked."""

    frames: int
    pick: Literal["loud", "tonal"]


@dataclass(frozen=True)
class SoundPreset(Preset):
    extra = "sound"
    layers = 8
    axes = ("frequency", "time")
    input_options: ClassVar[tuple[str, ...]] = ("band", "window")
    windowing: ClassVar[Windowing]  # without --window
    max_frames: ClassVar[int]  # in a window
    radius: ClassVar[tuple[int, int]]  # of the correlation
    max_shift: ClassVar[int]  # bins by which training may move a window up or down
    max_stretch: ClassVar[float] = 1  # the factor by which it may change the tempo

    band: tuple[float, float] | None = option(
        None, "lowest and highest frequency in Hz; by default it covers those of the marked calls", low=0
    )
    window: float | None = option(
        None,
        "seconds of sound that the network sees at once; 0.37 for birdsong, 1.57 for wingbeat",
        low=0,
        high=1e6,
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
        None, "least score of a detection, in place of each class's own", "predict", low=0, high=1
    )
    class_threshold: tuple[str, ...] = option((), "the same for single classes, such as owl=0.8", "predict")

    def windowing_at(self, frame_seconds: float) -> Windowing:
        """The windows that --window asks for, in a spectrogram with that time step."""
        if self.window is None:
            return self.windowing
        frames = round(self.window / frame_seconds)
        if not MIN_FRAMES <= frames <= self.max_frames:
            limits = f"{MIN_FRAMES * frame_seconds:.3g} to {self.max_frames * frame_seconds:.3g} s"
            raise InputError(f"--window {self.window:g}: in this band a window lasts from {limits}")
        return self.windowing._replace(frames=frames)

    def given_thresholds(self, classes: Sequence[str]) -> dict[str, float]:
        """The thresholds that the options set, by class."""
        given = {} if self.threshold is None else dict.fromkeys(classes, self.threshold)
        for entry in self.class_threshold:
            label, _, text = entry.rpartition("=")
            name = next((name for name in classes if same_class(name, label)), None)
            if name is None:
                raise InputError(
                    f"--class-threshold {entry}: expected CLASS=X, for one of {', '.join(classes)}"
                )
            given[name] = checked(type(self), {"threshold": text})["threshold"]
        return given

    def refuse_detections(self) -> None:
        """For a classifier: raise InputError if the options ask for what only a detector can give."""
        if self.format in ("events", "raven") or self.threshold is not None or self.class_threshold:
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
    max_frames = 640
    radius = (48, 32)
    max_shift = 6
    max_stretch = 1.28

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
    max_frames = 160
    radius = (128, 32)
    max_shift = 3
    input_options = (*SoundPreset.input_options, "animal")

    animal: Literal["insect", "hummingbird"] = option(
        "insect", "insect: to 2.4 kHz in bins of 8 Hz; or hummingbird, the paper's: to 300 Hz in bins of 1 Hz"
    )
