"""What is learnt from one training part of the data: the fit, the shapes and the networks."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from fsconv import __version__
from fsconv.data.dataset import Segment
from fsconv.data.errors import as_input_error
from fsconv.fields.interfaces import Pipeline, Reader
from fsconv.fields.registry import parts_of
from fsconv.shape import Shape
from fsconv.shaping.design import Design
from fsconv.training import store
from fsconv.training.batches import Windows
from fsconv.training.config import Config
from fsconv.training.continuing import take_weights
from fsconv.training.divergence import has_diverged
from fsconv.training.loop import Trainer, Watcher
from fsconv.training.losses import Scale
from fsconv.training.model import Model
from fsconv.training.processes import Stored, broadcast_from_rank0, load_or_make, world
from fsconv.training.splits import group_numbers


class TrainingSet:
    """The segments that a model may learn from, which are some of those that `reader` has read."""

    def __init__(
        self,
        reader: Reader,
        segments: Sequence[Segment],
        seed: int,
        device: torch.device,
        earlier: Model | None = None,
    ):
        self.reader, self.segments, self.seed, self.device = reader, segments, seed, device
        self.earlier = earlier  # a model to go on from, whose fit, shapes and weights are taken over
        self._learnt: dict[tuple[object, ...], Any] = {}

    def _once(self, config: Config, what: object, learn: Callable[[], Any]) -> Any:
        """Share the result of `learn` among all configs whose options of the stage "fit" agree."""
        key = what, *config.preset.settings("fit").values()
        if key not in self._learnt:
            self._learnt[key] = learn()
        return self._learnt[key]

    def pipeline(self, config: Config) -> Pipeline:
        """The preset's pipeline, fitted to these segments."""
        if self.earlier:
            return replace(self.earlier.pipeline, preset=config.preset)
        fit = partial(self.reader.fit, config.preset, self.segments, np.random.default_rng(self.seed))
        return parts_of(config.preset).pipeline(config.preset, self._once(config, "fit", fit))

    def design(self, config: Config) -> Design:
        """The shapes for the preset's network."""
        pipeline = self.pipeline(config)
        with as_input_error("no shapes can be designed from this data: "):
            correlation = self._once(config, "correlation", partial(pipeline.correlation, self.segments))
            return pipeline.design(correlation, config.dfmax)

    def train(self, config: Config, checkpoint: Path, title: str, watcher: Watcher | None = None) -> Model:
        """Train the ensemble's networks in turn. Member N resumes from any file `checkpoint`.N."""
        data, recipe, members = self.reader.data, config.recipe, config.preset.members
        shapes = [Shape.box(config.box)] * config.preset.layers if config.box else []
        if config.filter == "shaped":
            shapes = list(self.design(config).shapes)
        model = Model(self.pipeline(config), data.classes, data.output, shapes, [], self.device)
        model.precision = recipe.precision
        if self.earlier:
            model.shapes, model.scale = self.earlier.shapes, self.earlier.scale
        elif data.output == "value":
            model.scale = Scale.of(self.segments)
        if config.filter == "refined":
            model.shapes = self._refined_shapes(config, model, Path(f"{checkpoint}.shapes"), title)
        histories, diverged = [], False
        for member in range(members):
            single = replace(model, nets=[])
            trainer = Trainer(
                single, self.segments, recipe, self.seed, member, Path(f"{checkpoint}.{member}")
            )
            name = title if members == 1 else f"{title}, member {member + 1}/{members}"
            history = trainer.run(partial(self._new_network, config, model, member), name, watcher)
            if member < members - 1:
                trainer.save()
            model.nets += single.nets
            histories.append(history)
            losses = [row["loss"] for row in history]
            diverged |= broadcast_from_rank0(partial(has_diverged, single, self.segments, losses))
        model.training = {"filter": config.name, "recipe": asdict(recipe), "seed": self.seed}
        model.training |= {"history": histories, "diverged": diverged}
        return model

    def _refined_shapes(self, config: Config, model: Model, checkpoint: Path, title: str) -> list[Shape]:
        """They are saved, since a resumed run must have the shapes that its networks were begun with."""

        def refine() -> Stored:
            trainer = Trainer(model, self.segments, config.recipe, self.seed, 0, checkpoint)
            with as_input_error("no shapes can be refined on this data: "):
                shapes = trainer.refine(f"{title}, refining shapes")
            return {"shapes": [shape.to_dict() for shape in shapes]}, {}

        record, _ = load_or_make(checkpoint, "checkpoint", refine)
        return [Shape.from_dict(shape) for shape in record["shapes"]]

    def _new_network(self, config: Config, model: Model, member: int) -> nn.Module:
        net = model.build()  # first, so that a network which cannot be built costs no pre-training
        if self.earlier:
            take_weights(self.earlier, member, net)
            return net
        pretrain = partial(model.pipeline.pretrain, self.segments, model.shapes, self.seed, self.device)
        if initialise := self._once(config, tuple(model.shapes), pretrain):
            initialise(net, member)
        return net

    def key(self, config: Config, *more: Any) -> str:
        """A name for all that decides what `config` learns here, so that stale work is never taken up."""
        preset, data = config.preset, self.reader.data
        settings = preset.settings("read", "fit", "net")
        asked = preset.name, settings, asdict(config.recipe), config.filter, config.dfmax, self.seed
        # The fit holds what the reader concluded from the files beside their arrays, such as the strand.
        learnt = asdict(self.pipeline(config).fit), data.classes, data.output
        return store.fingerprint(__version__, asked, learnt, self.digest(config, self.segments), more)

    def digest(self, config: Config, segments: Sequence[Segment]) -> str:
        """Of the segments, their groups, and each window and target that `config` makes of them."""
        pipeline = self.pipeline(config)
        digest = hashlib.sha256(group_numbers(segments).tobytes())
        for segment in segments:
            digest.update(segment.digest + repr(segment.labels).encode())
        windows = Windows(pipeline, segments)
        for segment, position in windows:
            digest.update(pipeline.example(segment, position, None).tobytes())
        if self.reader.data.output in ("multilabel", "value"):  # where the labels do not tell the targets
            digest.update(pipeline.targets(windows, self.reader.data.classes).tobytes())
        return digest.hexdigest()


def drop_checkpoints(checkpoint: Path) -> None:
    """Remove the files that `TrainingSet.train` wrote under this name."""
    if world()[0] == 0 and checkpoint.parent.is_dir():
        for path in checkpoint.parent.iterdir():
            if path.stem == checkpoint.name and (path.suffix[1:].isdigit() or path.suffix == ".shapes"):
                path.unlink()
