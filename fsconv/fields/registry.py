"""The presets by name."""

from importlib import import_module
from typing import TYPE_CHECKING

from fsconv.data.errors import InputError
from fsconv.extras import require
from fsconv.fields.dna.preset import Gene
from fsconv.fields.images.preset import ImagePreset
from fsconv.fields.preset import Preset
from fsconv.fields.sound.preset import Birdsong, Wingbeat

if TYPE_CHECKING:
    from fsconv.fields.interfaces import Parts

PRESETS: dict[str, type[Preset]] = {each.name: each for each in (Birdsong, Wingbeat, Gene, ImagePreset)}


def preset_class(name: str) -> type[Preset]:
    """The preset that --preset names."""
    if name not in PRESETS:
        raise InputError(f"there is no preset {name!r}; choose from {', '.join(PRESETS)}")
    return PRESETS[name]


def parts_of(preset: Preset) -> "Parts":
    """Import the preset's code, and with it the packages of its field alone."""
    require(preset.extra)
    return import_module(preset.module).PARTS
