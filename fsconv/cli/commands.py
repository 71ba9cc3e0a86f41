"""Each command: one call into the library, and its printing."""

from __future__ import annotations

import os
import platform
from pathlib import Path
from typing import Any

import fsconv
from fsconv import training
from fsconv.data.progress import aligned, counted, shortened
from fsconv.data.receipts import REVIEW_TABLE, SUMMARY_ENDING


def _show(text: object) -> None:
    if os.environ.get("RANK", "0") == "0":
        print(text, flush=True)


def info(model: str | None = None) -> None:
    if model is None:
        import torch

        versions = f"{fsconv.__version__} (torch {torch.__version__}, Python {platform.python_version()})"
        _show(aligned([("fsconv", versions), *fsconv.backends.describe()]))
        return
    loaded = training.load_model(model, "cpu")
    from fsconv.training.store import malformed  # only now are its packages known to be there

    try:
        _show(f"{loaded}\n\n{loaded.learnt_from()}".rstrip())
    except (LookupError, TypeError, ValueError):  # formats 1 and 2 have no checksum
        raise malformed("training", model) from None


def _point_to_omissions(table: Path) -> None:
    if table.exists():
        _show(f"some of the data was left out; {table} lists it")


def shapes(out: str | Path, **arguments: Any) -> None:
    _show(training.design(out=out, **arguments))
    _point_to_omissions(Path(out, "skipped.csv"))
    _show(f"wrote {Path(out, 'shapes.json')} and {Path(out, 'shapes.png')}")


def train(out: str | Path, **arguments: Any) -> None:
    model = training.train(out=out, **arguments)
    _show(f"{model.learnt_from()}\n\nheld out: {model.held_out()}")
    _point_to_omissions(Path(f"{out}.skipped.csv"))
    _show(f"wrote {out}")


def evaluate(out: str, **arguments: Any) -> None:
    report = training.evaluate(out=out, **arguments)
    _show(f"{report}\n")
    _point_to_omissions(report.folder / "skipped.csv")
    _show(f"wrote tables and plots into {report.folder}")


def predict(out: str, **arguments: Any) -> None:
    done = training.predict(out=out, **arguments)
    for omission in shortened(done.omissions):
        _show(f"skipped {omission}")
    _point_to_omissions(Path(f"{out}.skipped.csv"))
    files = counted(done.files - len(done.skipped), "file")
    if done.skipped:
        files += f" ({len(done.skipped)} skipped)"
    rate = f"{done.windows / done.seconds:.0f} windows a second"
    _show(f"wrote {counted(done.rows, 'row')} for {files} to {out}; {rate}")
    if Path(summary := f"{out}{SUMMARY_ENDING}").exists():
        _show(f"{summary} has each file's time searched and its counts")
    if clips := arguments.get("clips"):
        _show(f"mark each row of {Path(clips, REVIEW_TABLE)} right or wrong, and give that table to train")
