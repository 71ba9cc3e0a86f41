"""Registers fsconv with `torch.load`, torch's FLOP counter and PyYAML.

They look their registrations up before any layer of ours need exist, and `import fsconv` must not wait for
torch. So each registration runs as soon as the module that it concerns has been imported, by anyone.
"""

import sys
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import ModuleType
from typing import Any


def register_with_libraries() -> None:
    after_import("torch", _allow_shapes_in_checkpoints)
    after_import("torch.utils.flop_counter", lambda: import_module("fsconv.flops"))
    after_import("yaml", _allow_shapes_in_yaml)


def _allow_shapes_in_checkpoints() -> None:
    """`_restore` only checks a dictionary of integers and builds a `Shape`, so any file may call it."""
    import torch

    from fsconv.shape import _restore

    torch.serialization.add_safe_globals([_restore])


def _allow_shapes_in_yaml() -> None:
    """Lightning writes hparams.yaml with `yaml.dump`, and reads it with `full_load`, which calls nothing."""
    import yaml  # type: ignore[import-untyped]

    def construct(loader: Any, node: Any) -> Any:
        from fsconv.shape import _restore

        return _restore(*loader.construct_sequence(node, deep=True))

    tag = "tag:yaml.org,2002:python/object/apply:fsconv.shape._restore"
    yaml.add_constructor(tag, construct, Loader=yaml.FullLoader)


def after_import(name: str, action: Callable[[], object]) -> None:
    """Calls `action` once the module has been imported, which may be now."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))


class _ImportWatcher:
    """A finder that leaves one module to the other finders, and adds an action to its loading."""

    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self.name = name
        self.action = action
        self.searching = False

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != self.name or self.searching:
            return None
        self.searching = True
        try:
            spec = find_spec(name)
        finally:
            self.searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _LoaderWithAction(spec.loader, self.action)  # type: ignore[assignment]
        return spec


class _LoaderWithAction:
    def __init__(self, loader: Any, action: Callable[[], object]) -> None:
        self.loader = loader
        self.action = action

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ is not None
        module.__loader__ = module.__spec__.loader = self.loader  # the module keeps no trace of this class
        self.loader.exec_module(module)
        self.action()
