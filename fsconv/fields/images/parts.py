"""The code of the `image` preset."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fsconv.data.dataset import Segment
from fsconv.data.errors import as_input_error
from fsconv.data.progress import progress
from fsconv.data.scores import predicted_label
from fsconv.fields.images.labelled import read_labelled_images
from fsconv.fields.images.pictures import SUFFIXES, crop, read_image
from fsconv.fields.images.preset import ImagePreset
from fsconv.fields.interfaces import Initialiser, Parts, Pipeline, Reader, Row, Scanner, Tagged, Tally
from fsconv.models.wide import Kernels, pretrain, wide_net
from fsconv.shape import Shape
from fsconv.shaping.correlations import Correlation, correlation
from fsconv.shaping.design import Design
from fsconv.shaping.layers import design_shapes

LUMA = np.array([0.299, 0.587, 0.114], np.float32)
PATCHES_PER_IMAGE, FEWEST_PATCHES, MOST_PATCHES = 50, 200_000, 1_000_000


@dataclass(frozen=True)
class ImageFit:
    """The pixels' statistics in each colour."""

    mean: np.ndarray  # float32 (3,)
    std: np.ndarray  # float32 (3,)


class ImageReader(Reader[ImagePreset, ImageFit]):
    def read(self, preset: ImagePreset, paths: Sequence[Path]) -> None:
        read_labelled_images(paths, self.data, preset.resize)

    def fit(self, preset: ImagePreset, segments: Sequence[Segment], rng: np.random.Generator) -> ImageFit:
        samples = (segment.data[:, ::4, ::4].astype(np.float64) for segment in segments)
        moments = [(sample.mean((1, 2)), (sample**2).mean((1, 2))) for sample in samples]
        mean, mean_square = np.mean(moments, axis=0)
        std = np.sqrt(np.maximum(mean_square - mean**2, 1))
        return ImageFit(mean.astype(np.float32), std.astype(np.float32))


class ImagePipeline(Pipeline[ImagePreset, ImageFit]):
    def correlation(self, segments: Sequence[Segment]) -> Correlation:
        grey = (np.tensordot(LUMA, segment.data, 1) for segment in segments)
        return correlation(grey, self.preset.radius)

    def design(self, correlation: Correlation, dfmax: tuple[int, ...]) -> Design:
        size = self.preset.side, self.preset.side
        return design_shapes(correlation, self.preset.blocks, pool=2, dfmax=dfmax, size=size)

    def pretrain(
        self, segments: Sequence[Segment], shapes: Sequence[Shape], seed: int, device: torch.device
    ) -> Initialiser | None:
        if self.preset.init == "random":
            return None
        sets = self._kernels(segments, shapes, seed, device).split(self.preset.kernels)
        return lambda net, member: net.conv.load_kernels(sets[member])  # type: ignore[operator, union-attr]

    def draw(self, segments: Sequence[Segment], seed: int, device: torch.device, folder: Path) -> None:
        if self.preset.draw_kernels:
            self._kernels(segments, [], seed, device).picture().save(folder / "kernels.png")

    def _kernels(
        self, segments: Sequence[Segment], shapes: Sequence[Shape], seed: int, device: torch.device
    ) -> Kernels:
        preset = self.preset
        usual_patches = min(max(PATCHES_PER_IMAGE * len(segments), FEWEST_PATCHES), MOST_PATCHES)
        with as_input_error(), progress(None, "pre-training", total=100, unit="%") as bar:
            kernels = pretrain(
                [segment.data for segment in segments],
                shapes[0] if shapes else preset.kernel_size,
                preset.kernels * preset.sets,
                patches=preset.patches or usual_patches,
                dimensions=preset.components,
                epochs=preset.pretrain_epochs,
                seed=int(np.random.default_rng(seed).integers(2**31)),
                device=device,
                report=lambda done: bar.update(int(100 * done) - bar.n),
            )
        return kernels.for_standardized(self.fit.mean, self.fit.std)

    def build(self, shapes: Sequence[Shape], outputs: int) -> nn.Module:
        preset = self.preset
        with as_input_error():
            return wide_net(
                preset.kernels,
                shapes[0] if shapes else preset.kernel_size,
                preset.side,
                preset.pool_size,
                outputs,
                hidden=preset.hidden,
                second_conv=preset.second_conv,
                dropout=preset.dropout,
                frozen=preset.freeze,
            )

    def example(self, segment: Segment, position: int, rng: np.random.Generator | None) -> np.ndarray:
        return crop(segment.data, self.preset.side, rng)

    def collate(self, examples: Sequence[np.ndarray]) -> np.ndarray:
        batch = np.stack(examples, dtype=np.float32)
        batch -= self.fit.mean[:, None, None]
        batch /= self.fit.std[:, None, None]
        return batch


class ImageScanner(Scanner[ImagePreset, ImageFit]):
    suffixes = SUFFIXES

    def header(self) -> Sequence[str]:
        return ["file", "label", *(f"score_{name}" for name in self.classes)]

    def scan(self, path: Path) -> Iterator[Tagged]:
        yield None, crop(read_image(path, self.preset.resize), self.preset.side)

    def rows(self, path: Path, scored: Iterator[Tagged], tally: Tally) -> Iterator[Row]:
        for _, scores in scored:
            assert scores is not None
            yield [str(path), predicted_label(scores, self.classes, self.output), *scores]


PARTS = Parts(ImageReader, ImageFit, ImagePipeline, ImageScanner)
