"""The presets by name. Each module, imported on first use, names its class `PRESET`."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING

from fsconv.data.errors import InputError

if TYPE_CHECKING:
    from fsconv.training.preset import Preset

NAMES = ("birdsong", "wingbeat", "gene", "image")


def preset_class(name: str) -> type[Preset]:
    if name not in NAMES:
        raise InputError(f"there is no preset {name!r}; choose from {', '.join(NAMES)}")
    return importlib.import_module(f"{__name__}.{name}").PRESET
