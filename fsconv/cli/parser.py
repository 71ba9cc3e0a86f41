"""The command line's grammar. A preset's options join it once the preset is known."""

import argparse
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

from fsconv import __version__
from fsconv.data.errors import InputError
from fsconv.extras import require
from fsconv.fields.options import Option, flag, options_of
from fsconv.fields.preset import Recipe
from fsconv.fields.registry import PRESETS, preset_class
from fsconv.training.options import Evaluation, Prediction, Run, Shaping, Training, listed

_SWITCHES = ("--help", "--quiet", "--no-quiet")
SUMMARIES = {
    "demo": "design shapes and train on synthetic calls, then time the network against masked layers",
    "info": "say what runs where, or describe a model file",
    "shapes": "design filter shapes from labelled data, and draw them",
    "train": "train a model, and measure it on held-out groups",
    "evaluate": "compare filters by cross-validation",
    "predict": "score files with a model",
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """One line, in place of argparse's page of usage."""
        self.exit(2, f"fsconv: error: {message}; see {self.prog} --help\n")


def parse(argv: Sequence[str]) -> dict[str, Any]:
    """The command, and those of its arguments that were given."""
    top = _Parser("fsconv", description="Convolutions with shaped filters, and networks of them.")
    top.add_argument("--version", action="version", version=f"fsconv {__version__}")
    choice = top.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in SUMMARIES.items():
        parser = choice.add_parser(
            name, help=summary, description=summary, argument_default=argparse.SUPPRESS, allow_abbrev=False
        )
        if not argv or argv[0] != name:
            continue
        if name == "demo":
            parser.add_argument("--out", metavar="DIR", help="keep the calls, the shapes and the model here")
        elif name == "info":
            parser.add_argument("model", nargs="?", metavar="MODEL")
        elif name == "predict":
            _predict(parser, argv)
        else:
            _labelled(parser, name, argv)
        # Intermixed, so that options may stand between the paths.
        return {"command": name} | vars(parser.parse_intermixed_args(argv[1:]))
    return vars(top.parse_args(argv or ["--help"]))


def _labelled(parser: argparse.ArgumentParser, command: str, argv: Sequence[str]) -> None:
    parser.add_argument("data", nargs="+", metavar="DATA", help="labelled files or folders")
    parser.add_argument("--preset", required=True, choices=PRESETS, help="with --help, lists its options too")
    out = ("MODEL", "the model file to write") if command == "train" else ("DIR", "the folder to write into")
    parser.add_argument("--out", required=True, metavar=out[0], help=out[1])
    early = _Parser(parser.prog, add_help=False, allow_abbrev=False)
    early.add_argument("--preset", choices=PRESETS)
    name = early.parse_known_args(argv)[0].preset
    kind = preset_class(name) if name else None

    if command == "train":
        parser.add_argument("--filters", help="shaped, refined, or a box such as 3x3 or 5x5+l1")
        if not (kind and "init" in options_of(kind)):  # such a preset's option takes a model too
            parser.add_argument("--init", metavar="MODEL", help="go on from this model's weights")
    if command == "evaluate":
        usual = f" (default: {','.join(kind.filters)})" if kind else ""
        parser.add_argument("--filters", help=f"to compare, such as shaped,3x3+lr=3e-4,5x5+l1{usual}")
        grid: dict[str, Any] = {"action": _Grid, "metavar": "NAME=A,B"}
        parser.add_argument("--sweep", **grid, help="report each value of a setting; may be repeated")
        parser.add_argument("--tune", **grid, help="choose among values inside each training set; likewise")
    _add(parser, options_of({"shapes": Run, "train": Training, "evaluate": Evaluation}[command]))
    _add(parser, options_of(Shaping), {"dfmax": kind.dfmax} if kind else {})
    if command != "shapes":
        _add(parser.add_argument_group("training"), options_of(Recipe), vars(kind.recipe) if kind else {})
    if kind:
        _add(parser.add_argument_group(f"the {name} preset"), options_of(kind))


def _predict(parser: argparse.ArgumentParser, argv: Sequence[str]) -> None:
    parser.add_argument("model", metavar="MODEL", help="with --help, lists its options too")
    parser.add_argument("inputs", nargs="+", metavar="INPUT", help="files or folders")
    parser.add_argument(
        "--out", required=True, metavar="TABLE", help="tab-separated if it ends in .tsv or .txt"
    )
    _add(parser, options_of(Prediction))
    # The model is the first argument that is neither an option nor an option's value.
    for before, argument in itertools.pairwise(argv):
        takes_value = before.startswith("--") and "=" not in before and before not in _SWITCHES
        if argument.startswith("-") or takes_value:
            continue
        require("commands")
        from fsconv.training.store import load

        record = load(argument, "model", tensors=False)[0]
        kind = preset_class(record["preset"])
        _add(
            parser.add_argument_group(f"{kind.name} models"), options_of(kind, "predict"), record["settings"]
        )
        return


def _add(parser: Any, options: Mapping[str, Option], defaults: Mapping[str, Any] | None = None) -> None:
    """Add options, whose values stay text: they are checked where those of Python's callers are.

    The help shows `defaults`, if those are given, in place of the options' own.
    """
    for name, option in options.items():
        text, default = option.help, option.default if defaults is None else defaults.get(name)
        if default not in (None, (), [], "") and default is not False:
            shown = ",".join(map(str, default)) if isinstance(default, (tuple, list)) else default
            text += f" (default: {shown})"
        word = {int: "N", float: "X"}.get(option.item_type, "TEXT")
        style: dict[str, Any] = {"metavar": f"{word},{word}" if option.tuple_items else word}
        if option.item_type is bool:
            style = {"action": argparse.BooleanOptionalAction}
        elif option.tuple_items == (str, ...):  # given twice, it means both
            style |= {"action": "extend", "type": lambda text: text.split(",")}
        parser.add_argument(flag(name), help=text.replace("%", "%%"), default=argparse.SUPPRESS, **style)


class _Grid(argparse.Action):
    """NAME=A,B,C, or NAME=A/B/C where the values hold commas."""

    def __call__(self, parser: Any, namespace: Any, text: Any, option_string: str | None = None) -> None:
        name, _, values = text.partition("=")
        if not values:
            raise InputError(f"{option_string} {text}: expected NAME=A,B, such as lr=1e-3,1e-4")
        setattr(namespace, self.dest, getattr(namespace, self.dest, {}) | {name: listed(values)})
