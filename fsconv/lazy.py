"""Public names that are imported when first used, so that `fsconv --help` does not wait for torch.

A package imports its names under `if TYPE_CHECKING:`, which editors and type checkers read, and calls
`lazy_exports` with the same names in the `else` branch, which Python runs.
"""

import sys
from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any


def lazy_exports(
    package: str, exports: Mapping[str, Sequence[str]]
) -> tuple[Callable[[str], Any], Callable[[], list[str]], list[str]]:
    """Returns the `__getattr__`, `__dir__` and `__all__` of a package.

    Args:
        package: The package's `__name__`.
        exports: For each submodule, the names that the package takes from it. The submodules become
            attributes of the package too.
    """
    submodule_of = {name: submodule for submodule, names in exports.items() for name in names}
    namespace = vars(sys.modules[package])

    def get_attribute(name: str) -> Any:
        if name in submodule_of:
            submodule = import_module(f"{package}.{submodule_of[name]}")
            namespace[name] = getattr(submodule, name)
            return namespace[name]
        if name in exports:
            return import_module(f"{package}.{name}")
        raise AttributeError(f"module {package!r} has no attribute {name!r}")

    def list_attributes() -> list[str]:
        return sorted({*namespace, *submodule_of, *exports})

    return get_attribute, list_attributes, sorted(submodule_of)
