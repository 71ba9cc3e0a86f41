"""The options of the `image` preset."""

from dataclasses import dataclass
from typing import Literal

from fsconv.data.errors import InputError
from fsconv.fields.options import option
from fsconv.fields.preset import Preset, Recipe


@dataclass(frozen=True)
class ImagePreset(Preset):
    """Photographs, classified by wide single-layer networks."""

    name = "image"
    module = "fsconv.fields.images.parts"
    extra = "images"
    recipe = Recipe(
        epochs=100, batch=50, micro_batch=50, optimizer="sgd", schedule="constant", l2=1e-3, patience=10
    )
    unit = "image"
    layers = 1
    axes = ("row", "column")
    filters = ("default",)
    input_options = ("resize",)

    resize: int = option(200, "pixels along an image's shorter side after scaling", low=2, high=4096)
    crop: int | None = option(None, "side of the square that the network sees; 96% of --resize", "net", low=2)
    kernels: int = option(512, "kernels in the wide layer", "fit", low=1)
    kernel_size: int = option(32, "their side, unless --filters gives a shape", "fit", low=1, high=128)
    pool_size: int = option(8, "side and stride of the max-pool", "net", low=1)
    second_conv: int = option(0, "4x4 kernels in a second convolution (the paper has 256)", "net", low=0)
    hidden: int = option(1024, "units in the dense layer", "net", low=1)
    dropout: float = option(0.0, "share of those units dropped in training", "net", low=0, high=0.99)
    init: Literal["pretrained", "random"] = option(
        "pretrained", "kernels: pretrained or random; for train, also a model to go on from", "fit"
    )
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

    def __post_init__(self) -> None:
        if self.side > self.resize:
            raise InputError(f"--crop {self.crop} does not fit images scaled to --resize {self.resize}")
        if self.init == "pretrained" and self.ensemble > self.sets:
            raise InputError(f"--ensemble {self.ensemble} needs as many --sets of kernels, not {self.sets}")
