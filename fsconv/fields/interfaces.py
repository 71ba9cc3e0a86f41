"""A preset's code: a `Reader` for labelled files, a `Pipeline` for training, and a `Scanner` for predict.

Each is generic in the preset's class `P` and in its fit `F`. The fit is a frozen dataclass of what is
learnt before the network, such as a normalisation. A model file keeps it beside the preset's options.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TextIO, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from fsconv.data.dataset import Dataset, Segment
from fsconv.data.omissions import Omission
from fsconv.data.scores import Output
from fsconv.data.table import TableWriter
from fsconv.fields.preset import Preset
from fsconv.shape import Shape
from fsconv.shaping.correlations import Correlation
from fsconv.shaping.design import Design

P = TypeVar("P", bound=Preset)
F = TypeVar("F")
Window = tuple[Segment, int]  # a segment, and a position in it that only the pipeline interprets
Tagged = tuple[Any, np.ndarray | None]  # a scanner's own tag, with an example or later with its scores
Stream = Callable[[Iterable[Tagged]], Iterator[Tagged]]  # turns each example into its scores (classes,)
Row = Sequence[object]  # of the table that `predict` writes
Table = list[dict[str, Any]]  # of a report: each row by the names of the columns
Findings = Sequence[tuple[Path, Any]]  # every input file with its `Tally.findings`, or None if it was skipped
Initialiser = Callable[[nn.Module, int], None]  # sets first weights in the network of an ensemble's member


@dataclass(frozen=True)
class Pipeline(ABC, Generic[P, F]):
    """From segments to shapes, to a network, and to its batches."""

    preset: P
    fit: F

    # What is learnt from the training segments

    @abstractmethod
    def correlation(self, segments: Sequence[Segment]) -> Correlation:
        """`fsconv.correlation` or `categorical_correlation` of the segments."""

    @abstractmethod
    def design(self, correlation: Correlation, dfmax: tuple[int, ...]) -> Design:
        """`fsconv.design_shapes` for this network."""

    def pretrain(
        self, segments: Sequence[Segment], shapes: Sequence[Shape], seed: int, device: torch.device
    ) -> Initialiser | None:
        """Learn first weights without labels. None keeps the network's random ones."""
        return None

    def draw(self, segments: Sequence[Segment], seed: int, device: torch.device, folder: Path) -> None:
        """Write further pictures for `fsconv shapes`."""

    def baseline(
        self, name: str, train: Sequence[Segment], test: Sequence[Segment], classes: Sequence[str]
    ) -> np.ndarray:
        """Probabilities or values (len(test), classes) from the method `name` of `Preset.baselines`."""
        raise NotImplementedError(name)

    # The network

    @abstractmethod
    def build(self, shapes: Sequence[Shape], outputs: int) -> nn.Module:
        """A network from a batch to logits (N, outputs). `shapes` is empty for the filter "default".

        Parameters without `requires_grad` stay frozen until fine-tuning.
        """

    def logits(self, net: nn.Module, inputs: Tensor) -> Tensor:
        """Logits (N, outputs) when scoring, never when training: the place to average over strands."""
        return net(inputs)

    # Windows and batches

    def positions(self, segment: Segment) -> Sequence[int]:
        """Where the segment's windows lie; at least one."""
        return (0,)

    @abstractmethod
    def example(self, segment: Segment, position: int, rng: np.random.Generator | None) -> np.ndarray:
        """One window's array, as `Scanner.scan` gives it too. `rng` is given in training, for jitter."""

    @abstractmethod
    def collate(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        """The network's float32 input (N, C, ...): the place to normalise or one-hot a whole batch."""

    def targets(self, windows: Sequence[Window], classes: Sequence[str]) -> np.ndarray:
        """Float32 (N, classes): 1 for each class in a window. A single logit has two columns too.

        If a number is learnt, the one column holds the segment's value.
        """
        if windows and windows[0][0].value is not None:
            return np.array([[segment.value] for segment, _ in windows], np.float32)
        return np.array([[name in segment.labels for name in classes] for segment, _ in windows], np.float32)

    def augment(self, inputs: Tensor, targets: Tensor, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        """Alter a training batch, on the CPU. Targets (N, classes) may become soft."""
        return inputs, targets


@dataclass
class Tally:
    """What the rows of earlier files add up to. It survives an interruption of `predict`."""

    rows: int = 0
    seconds: float = 0.0  # of sound
    findings: Any = None  # the scanner's JSON-ready record of the latest file, for its further outputs


@dataclass
class Scanner(ABC, Generic[P, F]):
    """One run of `predict`: `scan` cuts a file up, the model scores the examples, `rows` gives answers."""

    suffixes: ClassVar[tuple[str, ...]]  # of the files that are taken from folders
    skips_bad_files: ClassVar[bool] = True  # else an InputError about one file stops the run
    summarises: ClassVar[bool] = False  # whether it has a `summary`, and `write_clips`

    preset: P
    fit: F
    classes: Sequence[str]
    output: Output
    out: Path = Path()  # the table to be written, whose ending may choose the format
    given: Collection[str] = ()  # the options that the user gave, as against those that the model remembers
    clips: bool = False  # whether `write_clips` will be called

    @abstractmethod
    def header(self) -> Sequence[str]:
        """The table's columns, with `label` for classes. Raise InputError here to refuse the whole job."""

    def check_inputs(self, files: Sequence[Path]) -> None:
        """Raise InputError if these files cannot be scored into `out`. No work has been done yet."""

    def writer(self, file: TextIO) -> Callable[[Row], None]:
        """The function that writes the header and each row into `file`: the place for another format."""
        return TableWriter(file, self.out).write

    @abstractmethod
    def scan(self, path: Path) -> Iterator[Tagged]:
        """Stream (tag, example) in constant memory. An example of None gets None for its scores.

        An InputError gives the whole file up. For a part of it, send an `Omission` to `rows` as a tag.
        """

    def count(self, path: Path) -> int | None:
        """About how many examples `scan` will give, if that is cheap to tell: for the progress bar."""
        return None

    @abstractmethod
    def rows(self, path: Path, scored: Iterator[Tagged], tally: Tally) -> Iterator[Row | Omission]:
        """A file's rows and omissions, from its (tag, probabilities (classes,)) in the order of `scan`."""

    def summary(self, findings: Findings) -> Iterable[Row]:
        """The header and rows of a second table, which is written beside `out` unless it is empty."""
        return ()

    def write_clips(self, folder: Path, findings: Findings) -> None:
        """Write the files of --clips, with which a person checks the rows."""
        raise NotImplementedError


class Reader(ABC, Generic[P, F]):
    """Reads labelled files once, and is then fitted to each training part of them."""

    def __init__(self, data: Dataset) -> None:
        self.data = data
        self.earlier: F | None = None  # the fit of the model in --init, which stands in for `fit`'s

    @abstractmethod
    def read(self, preset: P, paths: Sequence[Path]) -> None:
        """Add every labelled segment to `self.data`."""

    @abstractmethod
    def fit(self, preset: P, segments: Sequence[Segment], rng: np.random.Generator) -> F:
        """What the pipeline and the scanner need to know of these training segments."""

    def is_in_group(self, segment: Segment, name: str) -> bool:
        """Whether `name`, which a user gave in --test-groups, stands for this segment's group."""
        return name == segment.group or (segment.path is not None and name == segment.path.name)

    def calibrate(self, scanner: Any, stream: Stream, held: Sequence[Segment]) -> F:
        """For `train`: the scanner's fit, with what is chosen on held-out segments, such as thresholds."""
        return scanner.fit

    def assess(self, scanner: Any, stream: Stream, test: Sequence[Segment]) -> Any:
        """JSON-ready counts of the field's own for a held-out fold, or None. `scanner` is the preset's."""
        return None

    def summarise(self, assessed: Sequence[Any]) -> dict[str, Table]:
        """Tables by name, from what `assess` gave over the folds. The table `extra` is printed too."""
        return {}


class Parts(NamedTuple):
    """The classes of one preset."""

    reader: type[Reader]
    fit: type
    pipeline: Callable[[Any, Any], Pipeline]  # a class, or a function that chooses one by (preset, fit)
    scanner: type[Scanner]
