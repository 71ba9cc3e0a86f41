"""What the commands need to know about one kind of data."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from fsconv.data.dataset import Dataset, Output, Segment
from fsconv.data.omissions import Omission
from fsconv.training.options import Recipe

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fsconv.shape import Shape
    from fsconv.training.model import Model

Window = tuple[Segment, int]  # a segment, and a position in it that only the preset interprets


@dataclass
class Tally:
    """Where a prediction run stands. It survives an interruption."""

    rows: int = 0  # written so far, over all files
    carry: dict[str, Any] = field(default_factory=dict)  # the preset's own, JSON-ready


@dataclass
class Preset:
    """Subclass as a dataclass: fields made by `option` are command-line options, saved with the model.

    The order is `read` once, then for each training set, on a shallow copy: `fit`, `correlation`,
    `design`, `build`, and batches of `windows`. A loaded model has the settings and `state`, nothing else.
    """

    name: ClassVar[str]
    recipe: ClassVar[Recipe] = Recipe()
    layers: ClassVar[int]  # convs that take a shape
    ndim: ClassVar[int] = 2
    axes: ClassVar[tuple[str, ...]] = ()  # names for plots, such as ("frequency", "time")
    dfmax: ClassVar[tuple[int, ...]] = (9,)
    filters: ClassVar[tuple[str, ...]] = ("shaped", "3x3")  # evaluate compares these; train takes the first
    rivals: ClassVar[tuple[str, ...]] = ()  # further names for --filters, served by `rival`
    suffixes: ClassVar[tuple[str, ...]] = ()  # of the files that predict takes from folders
    unit: ClassVar[str] = "segment"  # what reports call a segment
    skips_bad_files: ClassVar[bool] = True  # else an InputError from `scan` stops predict

    # What `fit` learnt: JSON-ready values or numpy arrays. Keys that start with "_" are not saved;
    # from `read` on, "_device" is the run's device. In a loaded model, "_given" names the settings that
    # the caller gave, as against those that the file remembers.
    state: dict[str, Any] = field(default_factory=dict, init=False, repr=False)

    def check(self) -> None:
        """Raise InputError for settings that don't go together."""

    def saved_state(self) -> dict[str, Any]:
        return {name: value for name, value in self.state.items() if not name.startswith("_")}

    # Reading and fitting

    def read(self, paths: Sequence[Path], data: Dataset) -> None:
        """Add every labelled segment to `data`. May fill in settings that were left at None."""
        raise NotImplementedError

    def fit(self, segments: Sequence[Segment], rng: np.random.Generator) -> None:
        """Put into `state` what is learnt before the network: normalisation, pre-trained kernels."""

    def correlation(self, segments: Sequence[Segment]) -> Any:
        """`fsconv.correlation` or `categorical_correlation` of the training segments."""
        raise NotImplementedError

    def design(self, correlation: Any, dfmax: tuple[int, ...]) -> Any:
        """`fsconv.design_shapes` for this network."""
        raise NotImplementedError

    def draw(self, folder: Path) -> None:
        """Write pictures of what `fit` learnt, for `fsconv shapes`."""

    # The network

    @property
    def members(self) -> int:
        """Networks in the ensemble, trained one after another."""
        return 1

    def build(self, shapes: Sequence[Shape], outputs: int, member: int) -> nn.Module:
        """A network from a batch to logits (N, outputs). Parameters without `requires_grad` stay frozen.

        `shapes` is empty for the filter "default". To load a model this is called with the saved `state`.
        """
        raise NotImplementedError

    def logits(self, net: nn.Module, inputs: Tensor) -> Tensor:
        """Logits (N, outputs) when scoring, never when training: the place to average over strands."""
        return net(inputs)

    # Windows and batches

    def windows(self, segment: Segment, training: bool) -> Sequence[int]:
        """The positions of a segment's windows; at least one when scoring."""
        return (0,)

    def example(self, segment: Segment, position: int, rng: np.random.Generator | None) -> np.ndarray:
        """One window, in the form that `scan` gives too. `rng` is given in training, for jitter and crops."""
        return segment.data

    def collate(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        """The network's float32 input (N, C, ...): the place to normalise or one-hot a whole batch."""
        return np.stack(examples).astype(np.float32, copy=False)

    def targets(self, windows: Sequence[Window], classes: Sequence[str], output: Output) -> np.ndarray:
        """Float32 (N, classes), 1 for each class in the window; two columns for a single logit too."""
        return np.array([[name in s.labels for name in classes] for s, _ in windows], np.float32)

    def augment(self, inputs: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Alter a training batch, on the CPU. Targets (N, classes) may become soft."""
        return inputs, targets

    def pool(self, scores: np.ndarray, output: Output) -> np.ndarray:
        """A segment's scores (classes,) from those of its windows (windows, classes)."""
        return scores.max(0) if output == "multilabel" else scores.mean(0)

    # Prediction: `scan` cuts a file up, the model scores batches (across files), `rows` writes the answers

    def check_output(self, out: Path) -> None:
        """See the output's name before all else, to choose a format by it or to refuse it."""

    def header(self, model: Model) -> Sequence[str]:
        """The output's columns, one of them `label`. Raise InputError here to refuse the job."""
        raise NotImplementedError

    def scan(self, path: Path) -> Iterator[tuple[Any, np.ndarray | None]]:
        """Stream (tag, example) in constant memory. A tag is anything; a None example gets None scores.

        `(Omission(...), None)` reports a part that cannot be scanned, and does not reach `rows`.
        An InputError gives the whole file up.
        """
        raise NotImplementedError

    def count(self, path: Path) -> int | None:
        """About how many examples `scan` will give, if that is cheap to tell: for the progress bar."""
        return None

    def rows(
        self, model: Model, path: Path, scored: Iterator[tuple[Any, Any]], tally: Tally
    ) -> Iterator[Sequence[object] | Omission]:
        """Output rows and omissions of a file, from its (tag, probabilities (classes,)) in `scan`'s order."""
        raise NotImplementedError

    # Evaluation beyond the standard figures

    def assess(self, model: Model, data: Dataset, test: Sequence[Segment]) -> Any:
        """JSON-ready counts for one held-out fold, or None. `model.stream(self.scan(path))` scans a file."""
        return None

    def summarise(self, assessed: Sequence[Any]) -> dict[str, Any]:
        """Figures from `assess` over the folds. Numbers are printed; a list of dicts becomes a CSV file."""
        return {}

    def rival(
        self, name: str, train: Sequence[Segment], test: Sequence[Segment], data: Dataset
    ) -> np.ndarray:
        """Probabilities (len(test), classes) from the method `name` of `rivals`."""
        raise NotImplementedError
