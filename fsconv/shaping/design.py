"""`Design`: the shapes chosen for a network, as a report and as versioned JSON."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from fsconv.atomic import atomic
from fsconv.extras import require
from fsconv.shape import Ints, Shape
from fsconv.shaping.correlations import Correlation

if TYPE_CHECKING:
    from matplotlib.figure import Figure

FORMAT = "fsconv-design"
FORMAT_VERSION = 2  # version 1 had no nulls


@dataclass(frozen=True)
class LayerDesign:
    """One conv's taps, and how the design came to them. Figures that its method lacks are None."""

    offsets: tuple[Ints, ...]
    kernel_size: Ints
    origin: Ints | None  # None centres an even frame as torch does
    stride: Ints  # cells of the network's input to one cell of this layer's
    degenerate: bool  # the taps leave out an axis that the data has
    # The largest root-mean-square distance between two taps' inputs, in standard deviations.
    data_term: float | None = None
    box: Ints | None = None  # the box with the nearest number of taps
    box_data_term: float | None = None
    penalty: float | None = None
    violation: float | None = None  # of the lasso's KKT conditions
    name: str = ""  # of the module, where the design is for a given model

    @property
    def shape(self) -> Shape:
        return Shape(self.offsets, self.kernel_size, self.origin)


@dataclass(frozen=True)
class Design:
    """One `LayerDesign` per conv. The correlation is kept for `plot`, and is not stored."""

    layers: tuple[LayerDesign, ...]
    dfmax: int
    correlation: Correlation | None = field(default=None, compare=False, repr=False)

    @property
    def shapes(self) -> list[Shape]:
        """One shape for each convolution, in the network's order."""
        return [layer.shape for layer in self.layers]

    @property
    def names(self) -> list[str]:
        """The modules' names if the design is for a given model, and else "layer 1" and so on."""
        return [layer.name or f"layer {i}" for i, layer in enumerate(self.layers, 1)]

    def to_dict(self) -> dict[str, Any]:
        """The versioned form, ready for JSON."""
        layers = [asdict(layer) for layer in self.layers]
        return {"format": FORMAT, "version": FORMAT_VERSION, "dfmax": self.dfmax, "layers": layers}

    def to_json(self) -> str:
        """`to_dict` as JSON, a layer to a line."""
        stored = self.to_dict()
        layers = ",".join(f"\n  {json.dumps(layer)}" for layer in stored.pop("layers"))
        header = json.dumps(stored).removesuffix("}")
        return f'{header}, "layers": [{layers}]}}\n'

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the design as JSON. If that fails, an earlier file stays whole.

        Raises:
            FileExistsError: `path` holds something other than a design.
        """
        _check_replaceable(Path(path))
        with atomic(path) as scratch:
            scratch.write_text(self.to_json(), encoding="utf-8")

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Design:
        """The design that `to_dict` stored."""
        if not isinstance(stored, Mapping) or stored.get("format") != FORMAT:
            raise ValueError(f'not a design: it lacks "format": "{FORMAT}"')
        if (version := stored.get("version")) not in (1, FORMAT_VERSION):
            raise ValueError(
                f"the design has format version {version!r}, and this fsconv reads 1 to {FORMAT_VERSION}"
            )
        try:
            layers = tuple(_read_layer(entry) for entry in stored["layers"])
            return cls(layers, int(stored["dfmax"]))
        except KeyError as error:
            raise ValueError(f"the design lacks the key {error}") from None
        except TypeError as error:
            raise ValueError(f"the design is malformed: {error}") from None

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> Design:
        """The design in a file that `save` or `fsconv shapes` wrote."""
        try:
            return cls.from_dict(json.loads(Path(path).read_bytes()))
        except (ValueError, RecursionError) as error:
            raise ValueError(f"cannot read {os.fspath(path)} as a JSON design: {error}") from None

    def plot(self, axes: Sequence[str] | None = None, origin: Literal["upper", "lower"] = "upper") -> Figure:
        """A figure of the correlation and of each shape.

        Args:
            axes: The names of the data's axes.
            origin: Where index 0 of the vertical axis lies; "lower" suits spectrograms.
        """
        require("plots")
        from fsconv.shaping.plot import plot_design

        return plot_design(self, axes, origin)

    def __str__(self) -> str:
        lines = [f"DFMax {self.dfmax}"]
        for name, layer in zip(self.names, self.layers, strict=True):
            remark = ", degenerate" if layer.degenerate else ""
            if layer.box is not None:
                box = "x".join(map(str, layer.box))
                remark += (
                    f"; data term {layer.data_term:.3f}, against {layer.box_data_term:.3f} for a box of {box}"
                )
            lines += [
                "",
                f"{name}: {len(layer.offsets)} taps{remark}",
                str(layer.shape) if len(layer.kernel_size) <= 3 else str(layer.offsets),
            ]
        return "\n".join(lines)


def _check_replaceable(path: Path) -> None:
    if not path.exists():
        return
    if path.is_file():
        if path.stat().st_size == 0:
            return
        with suppress(ValueError):
            Design.load(path)
            return
    raise FileExistsError(
        f"{path} exists and is not an fsconv design; choose another name, or delete it first"
    )


def _read_layer(entry: Mapping[str, Any]) -> LayerDesign:
    values = {item.name: entry[item.name] for item in fields(LayerDesign)}
    values["offsets"] = tuple(map(tuple, values["offsets"]))
    values |= {key: tuple(values[key]) for key in ("kernel_size", "stride")}
    if values["origin"] is not None:
        values["origin"] = tuple(values["origin"])
    if values["box"] is not None:
        values["box"] = tuple(values["box"])
        values |= {key: float(values[key]) for key in ("data_term", "box_data_term")}
    if values["penalty"] is not None:
        values |= {key: float(values[key]) for key in ("penalty", "violation")}
    layer = LayerDesign(**values)
    if len(layer.kernel_size) <= 3:
        _ = layer.shape  # so that bad taps are refused now, with the file's name
    return layer
