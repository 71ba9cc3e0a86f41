"""Options as fields of frozen dataclasses. The command line, Python and model files all go by these."""

import dataclasses
import math
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal

from fsconv.data.errors import InputError

Stage = Literal["read", "fit", "net", "predict"]


def option(
    default: Any, help: str, stage: Stage = "read", low: float = -math.inf, high: float = math.inf
) -> Any:
    """Declare a dataclass field that is also a flag: `micro_batch` is `--micro-batch`.

    The field's type is bool, int, float, str, a Literal, or a tuple of these, each optionally `| None`.

    Args:
        default: The value if none is given.
        help: The text for `--help`.
        stage: For a preset, the first step that the option changes, so that a sweep repeats no more than it
            must: `read`; `fit`, with the correlation and pre-training; `net`, with the design and the
            windows; or `predict`, which makes it an option of `fsconv predict` too.
        low: The least value of a number.
        high: The greatest value of a number.
    """
    metadata = {"help": help, "stage": stage, "low": low, "high": high}
    return dataclasses.field(default=default, metadata=metadata)


class Option:
    """One such field with its type hint taken apart, for the validator and the parser alike."""

    def __init__(self, field: dataclasses.Field, hint: Any) -> None:
        self.default = field.default
        self.help, self.low, self.high = (field.metadata[key] for key in ("help", "low", "high"))
        self.may_be_none = typing.get_origin(hint) in (typing.Union, types.UnionType)
        if self.may_be_none:
            hint = typing.get_args(hint)[0]
        self.tuple_items = typing.get_args(hint) if typing.get_origin(hint) is tuple else ()
        self.item_type = self.tuple_items[0] if self.tuple_items else hint
        self.choices = (True, False) if self.item_type is bool else typing.get_args(self.item_type)

    def convert(self, value: Any) -> Any:
        """`value`, or its text, as this option's type. A ValueError says what was expected."""
        if value is None and self.may_be_none:
            return None
        if not self.tuple_items:
            return self._convert_item(value)
        items = value if isinstance(value, (list, tuple)) else str(value).split(",")
        if ... not in self.tuple_items and len(items) != len(self.tuple_items):
            raise ValueError(f"{len(self.tuple_items)} values with commas between them")
        return tuple(map(self._convert_item, items))

    def _convert_item(self, value: Any) -> Any:
        if self.choices:
            by_text = {str(choice).lower(): choice for choice in self.choices}
            if str(value).lower() not in by_text:
                raise ValueError(" or ".join(by_text))
            return by_text[str(value).lower()]
        if self.item_type is str:
            return str(value)
        try:
            number = self.item_type(str(value))
        except ValueError:
            number = math.nan
        if self.low <= number <= self.high and abs(number) < math.inf:
            return number
        expected = "a whole number" if self.item_type is int else "a number"
        if math.isfinite(self.low):
            expected += f", at least {self.low}"
        if math.isfinite(self.high):
            expected += f", at most {self.high}"
        raise ValueError(expected)


def options_of(owner: type, *stages: Stage) -> dict[str, Option]:
    """The options of a dataclass by name: those of the given stages, or else all."""
    hints = typing.get_type_hints(owner)
    fields = [field for field in dataclasses.fields(owner) if not stages or field.metadata["stage"] in stages]
    return {field.name: Option(field, hints[field.name]) for field in fields}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def checked(owner: type, values: Mapping[str, Any]) -> dict[str, Any]:
    """Those of `values` that are options of `owner`, converted to their types."""
    result = {}
    for name, declared in options_of(owner).items():
        if name in values:
            try:
                result[name] = declared.convert(values[name])
            except ValueError as error:
                raise InputError(f"{flag(name)} {values[name]}: expected {error}") from None
    return result
