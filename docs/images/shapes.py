"""Draws shapes.png, the README's picture."""

from pathlib import Path

import matplotlib.pyplot as plt

from fsconv import Shape, shapes

EXAMPLES = {
    "Cross": shapes.cross(5),
    "PixelCNN's mask": shapes.causal(7),
    "Hexagon": shapes.hexagon(5),
    "Designed from bird song": Shape.parse("...##..\n#.###.#\n..##..."),
}

figure, axes = plt.subplots(1, len(EXAMPLES), figsize=(9, 2), layout="constrained")
for ax, (name, shape) in zip(axes, EXAMPLES.items(), strict=True):
    shape.plot(ax)
    ax.set_title(f"{name}\n{len(shape)} taps in {shape.mask.size} cells", fontsize=10)
    ax.set(xticks=[], yticks=[], facecolor="0.93")
figure.savefig(Path(__file__).with_suffix(".png"), dpi=100)
