"""The back ends: `reference` (plain torch), `cpu` (C++) and `gpu`. `base.Backend` says what each has."""

from fsconv.backends.explanation import Explanation, explain
from fsconv.backends.selection import describe, select, use

__all__ = ["Explanation", "describe", "explain", "select", "use"]
