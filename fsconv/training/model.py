"""A trained model, its scores and its file."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsconv.data.dataset import Output
from fsconv.data.errors import InputError
from fsconv.shape import Shape
from fsconv.training import steps, store
from fsconv.training.options import Precision, checked, flag, options
from fsconv.training.preset import Preset, Window
from fsconv.training.presets import preset_class
from fsconv.training.processes import choose_device

MAX_WAITING = 4096  # tags held back for a batch to fill
CPU_BATCH_BYTES = 2**20  # of input; past this, activations fall out of the caches and batches get slower


def probabilities(logits: Tensor, output: Output) -> Tensor:
    """(N, outputs) -> (N, classes). A logit that has overflowed gives NaN, and not a certainty."""
    logits = logits.where(logits.isfinite(), torch.nan)
    if output == "softmax":
        return logits.softmax(1)
    return (torch.cat([-logits, logits], 1) if output == "logit" else logits).sigmoid()


def _score(
    preset: Preset, nets: list[nn.Module], output: Output, precision: Precision, inputs: Tensor
) -> list[Tensor]:
    with torch.no_grad(), steps.autocast(inputs.device, precision):
        logits = [preset.logits(net, inputs).float() for net in nets]
    return [torch.stack([probabilities(each, output) for each in logits])]


def combine(scores: np.ndarray, how: str, output: Output) -> np.ndarray:
    """An ensemble's scores (N, classes) from its members' (members, N, classes).

    In a vote, each member gives one vote to its answer. One further vote is shared among the classes by
    their average scores, which breaks ties and cannot overturn a majority.
    """
    average = scores.mean(0)
    if how == "average" or len(scores) == 1:
        return average
    ballots = (
        scores >= 0.5 if output == "multilabel" else scores.argmax(2)[..., None] == range(scores.shape[2])
    )
    return (ballots.sum(0, dtype=np.float32) + average) / (len(scores) + 1)


@dataclass
class Model:
    """Everything that turns a user's file into scores: preprocessing, shapes, classes and networks."""

    preset: Preset
    classes: list[str]
    output: Output
    shapes: list[Shape]
    nets: list[nn.Module]  # more than one in an ensemble
    device: torch.device
    combine: str = "average"
    training: dict[str, Any] = field(default_factory=dict)  # how it was trained, and how well it did
    precision: Precision = "auto"
    _scorer: tuple[list[nn.Module], steps.Replayed] | None = field(default=None, init=False, repr=False)

    def build(self, member: int) -> nn.Module:
        outputs = 1 if self.output == "logit" else len(self.classes)
        return self.preset.build(self.shapes, outputs, member).to(self.device)

    def label(self, scores: np.ndarray) -> str:
        """The best class for scores (classes,); with a score a class, all that reach 0.5, joined by `;`."""
        if self.output == "multilabel":
            return ";".join(self.classes[i] for i in np.flatnonzero(scores >= 0.5))
        return self.classes[scores.argmax()]

    def inputs(self, examples: Sequence[np.ndarray]) -> Tensor:
        return steps.to_device(torch.from_numpy(self.preset.collate(examples)), self.device)

    def member_scores(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        """Probabilities (members, N, classes) of one batch."""
        if self._scorer is None or self._scorer[0] != self.nets:
            step = partial(_score, self.preset, list(self.nets), self.output, self.precision)
            self._scorer = list(self.nets), steps.Replayed(step, steps.graphs_for(self.device))
        for net in self.nets:
            if net.training:
                net.eval()
        (scores,) = self._scorer[1](self.inputs(examples))
        return scores.to("cpu", copy=True).numpy()

    def scores(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        """Probabilities (N, classes) of one batch."""
        return combine(self.member_scores(examples), self.combine, self.output)

    def score_windows(self, windows: Sequence[Window]) -> np.ndarray:
        """Probabilities (members, N, classes) of any number of windows."""
        examples = ((None, self.preset.example(segment, at, None)) for segment, at in windows)
        return np.concatenate([self.member_scores(batch) for _, batch in self._batches(examples)], 1)

    def stream(self, items: Iterable[tuple[Any, np.ndarray | None]]) -> Iterator[tuple[Any, Any]]:
        """(tag, example) -> (tag, probabilities (classes,)), in order and in constant memory."""
        for tags, batch in self._batches(items):
            scores = iter(self.scores(batch) if batch else ())
            for tag, has_example in tags:
                yield tag, next(scores) if has_example else None

    def _batches(
        self, items: Iterable[tuple[Any, np.ndarray | None]]
    ) -> Iterator[tuple[list[tuple[Any, bool]], list[np.ndarray]]]:
        tags: list[tuple[Any, bool]] = []
        batch: list[np.ndarray] = []
        size = 0
        for tag, example in items:
            if example is not None and batch and example.shape != batch[0].shape:
                yield tags, batch
                tags, batch = [], []
            tags.append((tag, example is not None))
            if example is not None:
                batch.append(example)
                size = size or self._batch_size(example)
            if (batch and len(batch) >= size) or len(tags) >= MAX_WAITING:
                yield tags, batch
                tags, batch = [], []
        if tags:
            yield tags, batch

    def _batch_size(self, example: np.ndarray) -> int:
        room = CPU_BATCH_BYTES * (1 if self.device.type == "cpu" else 8)
        return int(np.clip(room // self.preset.collate([example]).nbytes, 32, 1024))

    def save(self, path: str | Path) -> None:
        """Write the one file that `load_model` reads, atomically."""
        state = self.preset.saved_state()
        arrays = {name: state.pop(name) for name in list(state) if isinstance(state[name], np.ndarray)}
        tensors = store.prefixed("state", arrays)
        for member, net in enumerate(self.nets):
            tensors |= store.prefixed(f"net.{member}", net.state_dict())
        record = {
            "preset": self.preset.name,
            "settings": {name: getattr(self.preset, name) for name in options(self.preset)},
            "state": state,
            "classes": self.classes,
            "output": self.output,
            "shapes": [shape.to_dict() for shape in self.shapes],
            "members": len(self.nets),
            "training": self.training,
        }
        store.save(path, "model", record, tensors)


class _SavedState(dict[str, Any]):
    """A preset's state as a file gave it. Only the preset knows which entries it needs."""

    def __missing__(self, key: str) -> Any:
        raise InputError(f"the model file is damaged: its state lacks {key!r}")


def load_model(path: str | Path, device: str | None = None, **settings: Any) -> Model:
    """Open a model file. `settings` are those of its preset that apply to prediction."""
    record, tensors = store.load(path, "model")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError("the model has weights that are not numbers; train it again, at a lower --lr", path)
    target = choose_device(device)
    kind = preset_class(record["preset"])
    free = [name for name, field in options(kind).items() if field.metadata["stage"] == "predict"]
    if fixed := [name for name in settings if name not in free]:
        raise InputError(f"{flag(fixed[0])} is no option for predicting with a {kind.name} model")
    settings = checked(kind, settings)
    try:
        preset = kind(**checked(kind, record["settings"]) | settings)
        arrays = {name: tensor.numpy() for name, tensor in store.under("state", tensors).items()}
        preset.state = _SavedState(record["state"] | arrays)
        preset.state["_given"] = set(settings)
        shapes = [Shape.from_dict(shape) for shape in record["shapes"]]
        model = Model(preset, record["classes"], record["output"], shapes, [], target)
        model.training = record["training"]
        for member in range(record["members"]):
            with torch.random.fork_rng(devices=[]):
                net = model.build(member)
            net.load_state_dict(store.under(f"net.{member}", tensors))
            model.nets.append(net.eval())
        if store.under(f"net.{len(model.nets)}", tensors):
            raise ValueError("it holds more networks than it lists")
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        if "memory" in str(error):  # the device's fault, not the file's
            raise
        cause = str(error).removeprefix("the model file is damaged: ")
        raise InputError(f"the model file is damaged: {cause[:200]}", path) from error
    preset.check()
    return model
