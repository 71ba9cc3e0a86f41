"""Convolutions whose filter is any list of offsets.

Public names load when first used, so that importing the package does not wait for torch.
"""

from importlib import import_module
from typing import Any

_EXPORTS = {
    "shape": "Shape",
    "functional": "conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d conv_relu_pool",
    "modules": "Conv1d Conv2d Conv3d ConvTranspose1d ConvTranspose2d ConvTranspose3d "
    "ConvReluPool1d ConvReluPool2d ConvReluPool3d",
    "shaping": "correlation categorical_correlation lasso design_shapes",
    "surgery": "convert plan_conversion to_dense shape_filters",
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names.split()}
_SUBMODULES = {*_EXPORTS, "backends", "data", "models", "ops", "shapes", "training"}

__all__ = sorted(_HOMES)
__version__ = "0.2.0"


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"fsconv.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'fsconv' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"fsconv.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_SUBMODULES})
