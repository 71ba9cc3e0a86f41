"""The packages that only some features need, and the one line that asks for them."""

from importlib.util import find_spec

_PLOTS = ("matplotlib", "pillow")
_COMMANDS = (*_PLOTS, "filelock", "pydantic", "safetensors", "scikit-learn", "tqdm")
PACKAGES = {  # by the names of the extras in pyproject.toml
    "plots": _PLOTS,
    "commands": _COMMANDS,
    "sound": (*_COMMANDS, "soundfile", "soxr"),
    "dna": (*_COMMANDS, "pysam"),
    "images": _COMMANDS,
}
_IMPORTED_AS = {"scikit-learn": "sklearn", "pillow": "PIL"}


class MissingPackages(ImportError):
    """A feature needs packages that are not installed. The command line shows no traceback."""


def require(extra: str) -> None:
    """Raise `MissingPackages` unless all the packages of `extra` are installed. None of them is imported."""
    missing = [package for package in PACKAGES[extra] if not find_spec(_IMPORTED_AS.get(package, package))]
    if missing:
        raise MissingPackages(f"this needs fsconv's extra {extra!r}; run: pip install {' '.join(missing)}")
