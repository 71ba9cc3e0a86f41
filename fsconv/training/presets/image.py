"""Photographs, classified by wide single-layer networks."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np

import fsconv
from fsconv.data import images
from fsconv.data.dataset import Dataset, Segment
from fsconv.data.errors import InputError
from fsconv.data.labelled_images import read_labelled_images
from fsconv.data.progress import progress
from fsconv.training.options import Recipe, option
from fsconv.training.preset import Preset, Tally

if TYPE_CHECKING:
    from torch import nn

    from fsconv.models.wide import Kernels
    from fsconv.shape import Shape
    from fsconv.training.model import Model

_LUMA = np.array([0.299, 0.587, 0.114], np.float32)
_PATCHES_PER_IMAGE, _FEWEST_PATCHES, _MOST_PATCHES = 50, 200_000, 1_000_000


@dataclass
class ImagePreset(Preset):
    name = "image"
    recipe = Recipe(
        epochs=100, batch=50, micro_batch=50, optimizer="sgd", schedule="constant", l2=1e-3, patience=10
    )
    layers = 1
    axes = ("row", "column")
    filters = ("default",)
    suffixes = images.SUFFIXES
    unit = "image"

    resize: int = option(200, "pixels along an image's shorter side after scaling", low=2, high=4096)
    crop: int | None = option(None, "side of the square that the network sees; 96% of --resize", "net", low=2)
    kernels: int = option(512, "kernels in the wide layer", "fit", low=1)
    kernel_size: int = option(32, "their side, unless --filters gives a shape", "net", low=1, high=128)
    pool_size: int = option(8, "side and stride of the max-pool", "net", low=1)
    second_conv: int = option(0, "4x4 kernels in a second convolution (the paper has 256)", "net", low=0)
    hidden: int = option(1024, "units in the dense layer", "net", low=1)
    dropout: float = option(0.0, "share of those units dropped in training", "net", low=0, high=0.99)
    init: Literal["pretrained", "random"] = option("pretrained", "kernels: pretrained or random", "net")
    freeze: bool = option(True, "keep the kernels fixed, until any --finetune epochs", "net")
    ensemble: int = option(1, "networks to train, each on its own set of kernels", "net", low=1)
    sets: int = option(8, "sets of kernels that the autoencoder learns", "fit", low=1)
    patches: int | None = option(
        None, "patches for pre-training; 50 an image, from 200,000 to a million", "fit", low=2
    )
    components: int | None = option(None, "principal components of a patch to keep; 65%", "fit", low=1)
    pretrain_epochs: int = option(5, "passes of the autoencoder over the patches", "fit", low=1)
    draw_kernels: bool = option(False, "make `fsconv shapes` pre-train too, and write kernels.png", "net")
    radius: int = option(32, "largest lag of the correlation, in pixels", "fit", low=1, high=512)
    blocks: tuple[int, ...] = option(
        (2, 2, 2, 2), "convs between the 2x2 pools of the network that shapes are designed for", "net", low=1
    )

    @property
    def side(self) -> int:
        return self.crop or round(0.96 * self.resize)

    @property
    def members(self) -> int:
        return self.ensemble

    def check(self) -> None:
        if self.side > self.resize:
            raise InputError(f"--crop {self.crop} does not fit images scaled to --resize {self.resize}")
        if self.init == "pretrained" and self.ensemble > self.sets:
            raise InputError(f"--ensemble {self.ensemble} needs as many --sets of kernels, not {self.sets}")

    def read(self, paths: Sequence[Path], data: Dataset) -> None:
        read_labelled_images(paths, data, self.resize)

    def fit(self, segments: Sequence[Segment], rng: np.random.Generator) -> None:
        arrays = [segment.data for segment in segments]
        sample = (array[:, ::4, ::4].astype(np.float64) for array in arrays)
        mean, square = np.mean([(part.mean((1, 2)), (part**2).mean((1, 2))) for part in sample], axis=0)
        self.state["mean"] = mean.astype(np.float32)
        self.state["std"] = np.sqrt(np.maximum(square - mean**2, 1)).astype(np.float32)
        # Pre-training waits until a network asks for it, and is then shared by all with the same shape.
        seed = int(rng.integers(2**31))
        self.state["_kernels"] = functools.cache(functools.partial(self._pretrain, arrays, seed))

    def _pretrain(self, arrays: Sequence[np.ndarray], seed: int, shape: int | Shape, device: Any) -> Kernels:
        from fsconv.models.wide import pretrain

        patches = self.patches or min(max(_PATCHES_PER_IMAGE * len(arrays), _FEWEST_PATCHES), _MOST_PATCHES)
        with progress(None, "pre-training", total=100, unit="%") as bar:
            kernels = pretrain(
                arrays,
                shape,
                self.kernels * self.sets,
                patches=patches,
                dimensions=self.components,
                epochs=self.pretrain_epochs,
                seed=seed,
                device=device,
                report=lambda done: bar.update(int(100 * done) - bar.n),
            )
        return kernels.for_standardized(self.state["mean"], self.state["std"])

    def _pretrained(self, shape: int | Shape) -> Kernels:
        try:
            return self.state["_kernels"](shape, self.state["_device"])
        except ValueError as error:
            raise InputError(str(error)) from None

    def draw(self, folder: Path) -> None:
        if self.draw_kernels:
            self._pretrained(self.kernel_size).picture().save(folder / "kernels.png")

    def correlation(self, segments: Sequence[Segment]) -> Any:
        return fsconv.correlation((np.tensordot(_LUMA, s.data, 1) for s in segments), self.radius)

    def design(self, correlation: Any, dfmax: tuple[int, ...]) -> Any:
        return fsconv.design_shapes(correlation, self.blocks, pool=2, dfmax=dfmax, size=(self.side,) * 2)

    def build(self, shapes: Sequence[Shape], outputs: int, member: int) -> nn.Module:
        from fsconv.models.wide import wide_net

        try:
            net = wide_net(
                self.kernels,
                shapes[0] if shapes else self.kernel_size,
                self.side,
                self.pool_size,
                outputs,
                hidden=self.hidden,
                second_conv=self.second_conv,
                dropout=self.dropout,
                frozen=self.freeze,
            )
        except ValueError as error:
            raise InputError(str(error)) from None
        if self.init == "pretrained" and "_kernels" in self.state:  # a saved model brings its own
            net.conv.load_kernels(self._pretrained(net.conv.shape).split(self.kernels)[member])
        return net

    def example(self, segment: Segment, position: int, rng: np.random.Generator | None) -> np.ndarray:
        return images.crop(segment.data, self.side, rng)

    def collate(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        batch = np.stack(examples, dtype=np.float32)
        batch -= self.state["mean"][:, None, None]
        batch /= self.state["std"][:, None, None]
        return batch

    def header(self, model: Model) -> Sequence[str]:
        return ["file", "label", *(f"score_{name}" for name in model.classes)]

    def scan(self, path: Path) -> Iterator[tuple[Any, np.ndarray | None]]:
        yield None, images.crop(images.read_image(path, self.resize), self.side)

    def rows(
        self, model: Model, path: Path, scored: Iterator[tuple[Any, Any]], tally: Tally
    ) -> Iterator[Sequence[object]]:
        for _, scores in scored:
            yield [str(path), model.label(scores), *scores]


PRESET = ImagePreset
