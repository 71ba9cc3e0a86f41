"""A shape's picture in matplotlib."""

import matplotlib.pyplot as plt
from matplotlib.axes import Axes
from matplotlib.collections import PatchCollection
from matplotlib.patches import Rectangle
from matplotlib.ticker import MaxNLocator

from fsconv.shape import Ints


def draw(offsets: tuple[Ints, ...], frame: Ints, origin: Ints, ax: Axes | None = None) -> Axes:
    """One square per tap, on axes that count offsets. The planes of a 3D shape lie side by side."""
    ax = plt.gca() if ax is None else ax
    depth, height, width = (1, 1, *frame)[-3:]
    front, top, left = (0, 0, *origin)[-3:]
    pitch = width + 1  # from one plane to the next
    taps = [(0, 0, *offset)[-3:] for offset in offsets]
    squares = [Rectangle((z * pitch + x - 0.5, y - 0.5), 1, 1) for z, y, x in taps]
    ax.add_collection(PatchCollection(squares, facecolor="C0", edgecolor="white", linewidth=0.5))
    ax.plot(0, 0, "k.")
    first = -front * pitch - left - 0.5
    ax.set(xlim=(first, first + depth * pitch - 1), ylim=(height - top - 0.5, -top - 0.5), aspect="equal")
    for axis in (ax.xaxis, ax.yaxis):
        axis.set_major_locator(MaxNLocator(5, integer=True, min_n_ticks=1))
    if depth > 1:
        planes = range(-front, depth - front)
        ax.set_xticks([z * pitch for z in planes], [f"plane {z}" for z in planes])
    return ax
