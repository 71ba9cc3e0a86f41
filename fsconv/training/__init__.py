"""One training loop, cross-validation, the model file and prediction: the commands, as functions."""

from importlib import import_module
from typing import Any

_HOMES = {
    "design": "designing",
    "train": "fitting",
    "evaluate": "crossval",
    "predict": "prediction",
    "load_model": "model",
    "Model": "model",
}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that the command line can list its options without torch.
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
