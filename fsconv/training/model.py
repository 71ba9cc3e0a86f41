"""A trained model, its scores and its file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import ConfigDict, ValidationError, create_model
from torch import Tensor, nn

from fsconv.data.errors import InputError
from fsconv.data.progress import aligned
from fsconv.data.scores import Output, combine
from fsconv.fields.interfaces import Pipeline, Scanner, Tagged, Window
from fsconv.fields.options import checked, flag, options_of
from fsconv.fields.preset import Precision, Preset
from fsconv.fields.registry import parts_of, preset_class
from fsconv.shape import Shape
from fsconv.training import steps, store
from fsconv.training.losses import Scale, loss_sum, probabilities
from fsconv.training.metrics import describe_figures
from fsconv.training.processes import choose_device
from fsconv.training.summary import describe

MAX_WAITING = 4096  # tags held back for a batch to fill
CPU_BATCH_BYTES = 2**20  # of input; past this, activations fall out of the caches and batches get slower


def _score(
    pipeline: Pipeline, nets: list[nn.Module], output: Output, precision: Precision, inputs: Tensor
) -> list[Tensor]:
    """Logits (members, N, outputs) and probabilities (members, N, classes)."""
    with torch.no_grad(), steps.autocast(inputs.device, precision):
        logits = torch.stack([pipeline.logits(net, inputs).float() for net in nets])
    return [logits, probabilities(logits, output)]


@dataclass
class Model:
    """Everything that turns a user's file into scores: preprocessing, shapes, classes and networks."""

    pipeline: Pipeline
    classes: list[str]
    output: Output
    shapes: list[Shape]
    nets: list[nn.Module]  # more than one in an ensemble
    device: torch.device
    combine: str = "average"
    training: dict[str, Any] = field(default_factory=dict)  # how it was trained, and how well it did
    precision: Precision = "auto"
    scale: Scale | None = None  # of the output "value"
    _scorer: tuple[list[nn.Module], steps.Replayed] | None = field(default=None, init=False, repr=False)

    @property
    def preset(self) -> Preset:
        return self.pipeline.preset

    def __str__(self) -> str:
        weights = sum(p.numel() for net in self.nets for p in net.parameters())
        settings = ", ".join(f"{name}={value}" for name, value in self.preset.settings().items())
        lines = {
            "preset": f"{self.preset.name} ({settings})",
            "target" if self.output == "value" else "classes": ", ".join(self.classes),
            "output": self.output,
            "filter": str(self.training.get("filter")),
            "taps": " ".join(str(len(shape)) for shape in self.shapes) or "a full box",
            "networks": f"{len(self.nets)}, with {weights:,} weights in all",
            "held out": self.held_out(),
        }
        return aligned(list(lines.items()))

    def held_out(self) -> str:
        """How it did on the held-out groups, in one line."""
        return describe_figures(self.training.get("held_out"), self.preset.unit)

    def learnt_from(self) -> str:
        """The tables, classes, groups and omissions of its data, as text. Formats 1 and 2 have none."""
        summary = self.training.get("data")
        return describe(summary, self.training["notes"]) if summary else ""

    def build(self) -> nn.Module:
        """A new network with random weights."""
        outputs = 1 if self.output == "logit" else len(self.classes)
        return self.pipeline.build(self.shapes, outputs).to(self.device)

    def scanner(self, out: Path = Path(), given: Iterable[str] = ()) -> Scanner:
        """The preset's scanner, for the table `out`. `given` names the options that the user gave."""
        scanner_class = parts_of(self.preset).scanner
        return scanner_class(self.preset, self.pipeline.fit, self.classes, self.output, out, set(given))

    def inputs(self, examples: Sequence[np.ndarray]) -> Tensor:
        """One batch, as the networks take it."""
        return steps.to_device(torch.from_numpy(self.pipeline.collate(examples)), self.device)

    def _run(self, examples: Sequence[np.ndarray]) -> Sequence[Tensor]:
        """What `_score` gives for one batch. It is valid until the next call."""
        if self._scorer is None or self._scorer[0] != self.nets:
            step = partial(_score, self.pipeline, list(self.nets), self.output, self.precision)
            self._scorer = list(self.nets), steps.Replayed(step, steps.graphs_for(self.device))
        for net in self.nets:
            if net.training:
                net.eval()
        return self._scorer[1](self.inputs(examples))

    def member_scores(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        """Probabilities (members, N, classes) of one batch, or its values in the training data's unit."""
        _, scores = self._run(examples)
        if self.scale is not None:
            scores = scores * self.scale.spread + self.scale.centre
        return scores.to("cpu", copy=True).numpy()

    def scores(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        """Probabilities (N, classes) of one batch."""
        return combine(self.member_scores(examples), self.combine, self.output)

    def score_windows(self, windows: Sequence[Window]) -> np.ndarray:
        """Probabilities (members, N, classes) of any number of windows."""
        return np.concatenate([self.member_scores(batch) for batch in self._window_batches(windows)], 1)

    def window_logits(self, windows: Sequence[Window]) -> Tensor:
        """The first network's logits (N, outputs) of any number of windows, on the CPU."""
        results = map(self._run, self._window_batches(windows))
        return torch.cat([logits[0].to("cpu", copy=True) for logits, _ in results])

    def targets(self, windows: Sequence[Window]) -> Tensor:
        """What the networks should answer for these windows (N, classes)."""
        targets = torch.from_numpy(self.pipeline.targets(windows, self.classes))
        return targets if self.scale is None else (targets - self.scale.centre) / self.scale.spread

    def loss(self, logits: Tensor, windows: Sequence[Window]) -> float:
        """The mean loss of `logits` (N, outputs) as answers for these windows."""
        return loss_sum(logits, self.targets(windows), self.output).item() / len(windows)

    def stream(self, items: Iterable[Tagged]) -> Iterator[Tagged]:
        """(tag, example) -> (tag, probabilities (classes,)), in order and in constant memory."""
        for tags, batch in self._batches(items):
            scores = iter(self.scores(batch) if batch else ())
            for tag, has_example in tags:
                yield tag, next(scores) if has_example else None

    def _window_batches(self, windows: Sequence[Window]) -> Iterator[list[np.ndarray]]:
        examples = ((None, self.pipeline.example(segment, position, None)) for segment, position in windows)
        return (batch for _, batch in self._batches(examples))

    def _batches(self, items: Iterable[Tagged]) -> Iterator[tuple[list[tuple[Any, bool]], list[np.ndarray]]]:
        """Batches of examples of one shape, each after its (tag, whether that tag has an example)."""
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
        return int(np.clip(room // self.pipeline.collate([example]).nbytes, 32, 1024))

    def save(self, path: str | Path) -> None:
        """Write the one file that `load_model` reads, atomically."""
        settings, state, tensors = asdict(self.preset), {}, {}
        for name, value in asdict(self.pipeline.fit).items():
            if name in settings:  # an option that the data has settled, such as a window's size
                settings[name] = value
            elif isinstance(value, np.ndarray):
                tensors[f"state.{name}"] = torch.from_numpy(value)
            else:
                state[name] = value
        for member, net in enumerate(self.nets):
            tensors |= store.prefixed(f"net.{member}", net.state_dict())
        record = {
            "preset": self.preset.name,
            "settings": settings,
            "state": state,
            "classes": self.classes,
            "output": self.output,
            "shapes": [shape.to_dict() for shape in self.shapes],
            "members": len(self.nets),
            "training": self.training,
        }
        if self.scale is not None:
            record["scale"] = self.scale._asdict()
        store.save(path, "model", record, tensors)


def load_model(path: str | Path, device: str | None = None, **settings: Any) -> Model:
    """Open a model file. `settings` are those options of its preset that apply to prediction."""
    record, tensors = store.load(path, "model")
    if not all(tensor.isfinite().all() for tensor in tensors.values()):
        raise InputError("the model has weights that are not numbers; train it again, at a lower --lr", path)
    target, kind = choose_device(device), preset_class(record["preset"])
    if fixed := [name for name in settings if name not in options_of(kind, "predict")]:
        raise InputError(f"{flag(fixed[0])} is no option for predicting with the {kind.name} preset")
    settings = checked(kind, settings)
    try:
        preset = kind(**record["settings"] | checked(kind, record["settings"]) | settings)
        arrays = {name: tensor.numpy() for name, tensor in store.under("state", tensors).items()}
        parts = parts_of(preset)
        fit = _as_fit(parts.fit, record["settings"] | record["state"] | arrays)
        shapes = [Shape.from_dict(shape) for shape in record["shapes"]]
        model = Model(parts.pipeline(preset, fit), record["classes"], record["output"], shapes, [], target)
        model.training = record["training"]
        if model.output == "value":
            model.scale = Scale(**record["scale"])
        for member in range(record["members"]):
            with torch.random.fork_rng(devices=[]):
                net = model.build()
            net.load_state_dict(store.under(f"net.{member}", tensors))
            model.nets.append(net.eval())
        if store.under(f"net.{len(model.nets)}", tensors):
            raise ValueError("it holds more networks than it lists")
    except ValidationError as error:
        raise store.malformed(error.errors()[0]["loc"][-1], path) from None
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        if "memory" in str(error):  # the device's fault, not the file's
            raise
        raise InputError(f"the model file is damaged: {str(error)[:200]}", path) from error
    return model


def _as_fit(fit_class: type, values: dict[str, Any]) -> Any:
    """The dataclass `fit_class` from those of `values` that it has fields for, with their types checked."""
    allow_arrays = ConfigDict(arbitrary_types_allowed=True)
    return create_model("Stored", __config__=allow_arrays, fit=(fit_class, ...))(fit=values).fit  # type: ignore[attr-defined]
