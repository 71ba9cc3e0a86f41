"""The packages that only some features need, and the one line that asks for them."""

import re
from functools import cache
from importlib.util import find_spec

# As the installed metadata repeats an entry of pyproject.toml: `fsconv[plots]; extra == "commands"`.
_REQUIREMENT = re.compile(r"""([\w.-]+)(?:\[(.*?)\])?[^;]*;.*extra == ["']([\w-]+)["']""")
_IMPORTED_AS = {"scikit-learn": "sklearn", "pillow": "PIL"}


class MissingPackages(ImportError):
    """A feature needs packages that are not installed. The command line shows no traceback."""


@cache
def packages(extra: str) -> tuple[str, ...]:
    """The packages of one of fsconv's extras, with those of the extras that it includes.

    They come from the install's metadata, so a checkout that was never installed knows of none.
    """
    from importlib import metadata  # slow to import

    try:
        requirements = metadata.requires("fsconv") or []
    except metadata.PackageNotFoundError:
        return ()
    found: list[str] = []
    for match in filter(None, map(_REQUIREMENT.match, requirements)):
        name, included, belongs_to = match.groups()
        if belongs_to == extra and name == "fsconv":
            found += [package for other in included.split(",") for package in packages(other)]
        elif belongs_to == extra:
            found.append(name)
    return tuple(found)


def require(extra: str) -> None:
    """Raise `MissingPackages` unless all the packages of `extra` are installed. None of them is imported."""
    missing = [package for package in packages(extra) if not find_spec(_IMPORTED_AS.get(package, package))]
    if missing:
        raise MissingPackages(f"this needs fsconv's extra {extra!r}; run: pip install {' '.join(missing)}")
