"""The networks of the two papers."""

from importlib import import_module
from typing import Any

from fsconv.models.masked import masked_twin
from fsconv.models.shaped import birdsong_net, gene_net, wingbeat_net

__all__ = ["birdsong_net", "gene_net", "masked_twin", "wingbeat_net"]


def __getattr__(name: str) -> Any:
    if name == "wide_net":
        return import_module("fsconv.models.wide").wide_net
    raise AttributeError(f"module 'fsconv.models' has no attribute {name!r}")
