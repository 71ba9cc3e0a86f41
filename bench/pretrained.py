"""What `shape_filters` does to a pretrained ResNet-18, on a folder of photographs with cat/ and dog/.

It needs timm, which fetches timm/resnet18.a1_in1k from the model hub. There is no training. A photograph
counts as right if the highest of the 1,000 ImageNet scores is that of a breed of its animal.
"""

import argparse
import copy
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image, ImageOps
from torch import Tensor, nn

import fsconv

BREEDS = {"cat": range(281, 286), "dog": range(151, 269)}  # classes of ImageNet
SAMPLES = 32  # of each animal, for the design
SCORED = 100  # others of each animal


def read(path: Path) -> Tensor:
    """(3, 224, 224): the central square, standardised as for ImageNet."""
    pixels = np.asarray(ImageOps.fit(Image.open(path).convert("RGB"), (224, 224))) / 255
    standardised = (pixels - (0.485, 0.456, 0.406)) / (0.229, 0.224, 0.225)
    return torch.tensor(standardised, dtype=torch.float32).permute(2, 0, 1)


def top_classes(model: nn.Module, photographs: Tensor) -> Tensor:
    with torch.no_grad():
        return torch.cat([model(batch).argmax(1) for batch in photographs.split(20)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--skip", type=int, default=0, help="photographs of each animal to pass over")
    args = parser.parse_args()
    torch.set_num_threads(1)
    stock = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    paths = [sorted((args.data / animal).iterdir())[args.skip :][: SAMPLES + SCORED] for animal in BREEDS]
    photographs = torch.stack([torch.stack([read(path) for path in row]) for row in paths])
    samples, scored = photographs[:, :SAMPLES].flatten(0, 1), photographs[:, SAMPLES:].flatten(0, 1)

    before = top_classes(stock, scored)

    def report(name: str, classes: Tensor) -> None:
        rows = zip(classes.split(SCORED), BREEDS.values(), strict=True)
        right = sum(top in breeds for row, breeds in rows for top in row.tolist()) / len(classes)
        print(f"{name}: {right:.1%} right, {(classes == before).float().mean():.1%} with the same top class")

    report("stock", before)
    for dfmax in (None, 9):
        model = copy.deepcopy(stock)
        design = fsconv.shape_filters(model, samples, dfmax)
        report(f"dfmax={dfmax}", top_classes(model, scored))
        for name, shape in zip(design.names, design.shapes, strict=True):
            if not shape.is_box or shape.kernel_size != stock.get_submodule(name).kernel_size:
                print(f"{name}\n{shape}")


if __name__ == "__main__":
    main()
