"""The figure that the commands' pictures are drawn on."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from matplotlib import rc_context
from matplotlib.figure import Figure


@contextmanager
def saved_figure(path: Path, width: float, height: float) -> Iterator[Figure]:
    """Yield a figure of that many inches, and then save it."""
    # Class names are the user's text: a $ in one is no formula, and a missing glyph is no cause for alarm.
    with rc_context({"text.parse_math": False, "text.usetex": False}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")
        figure = Figure((width, height), layout="constrained")
        yield figure
        figure.savefig(path, dpi=110)


def caption(text: str, length: int = 30) -> str:
    """The start of a user's text, fit to draw. A class may be a folder whose name is not UTF-8."""
    return text[:length].encode(errors="replace").decode()
