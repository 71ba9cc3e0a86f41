"""The hidden receipts by which fsconv knows its own output, and so never takes it for data."""

import json
from collections.abc import Sequence
from pathlib import Path

from fsconv.data.errors import InputError

EVALUATE_RECEIPT = ".evaluate.receipt"
SHAPES_RECEIPT = ".shapes.receipt"
CLIPS_RECEIPT = ".clips.receipt"
REVIEW_TABLE = "review.csv"  # among the clips; once it is marked, it is data
OMISSIONS_ENDING = ".skipped.csv"  # after the name of the model or table that it belongs to
SUMMARY_ENDING = ".summary.csv"  # likewise


def receipt_of(out: Path) -> Path:
    """Where `train` keeps the receipt of a model, and `predict` that of a table."""
    return out.with_name(f".{out.name}.receipt")


def read_receipt(receipt: Path) -> dict[str, list[str]]:
    """The digests that each file may have, by its name from the receipt's folder."""
    if not receipt.exists():
        return {}
    try:
        files = json.loads(receipt.read_bytes())["files"]
        return {name: list(digests) for name, digests in files.items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError("this receipt of earlier output is damaged; delete it", receipt) from None


def _has_receipt(summary: Path) -> bool:
    return receipt_of(summary.parent / summary.name.removesuffix(SUMMARY_ENDING)).exists()


def reports_in(entries: Sequence[Path]) -> set[Path]:
    """Of a folder's entries, the output of `evaluate` and `shapes`, clips, summaries and lists of omissions.

    None of it is data, though its pictures and tables could pass for some.
    """
    reports = {path for path in entries if path.name.endswith(OMISSIONS_ENDING)}
    summaries = (path for path in entries if path.name.endswith(SUMMARY_ENDING))
    reports.update(path for path in summaries if _has_receipt(path))
    for path in entries:
        if path.name in (EVALUATE_RECEIPT, SHAPES_RECEIPT, CLIPS_RECEIPT):
            reports.update(path.parent / name for name in read_receipt(path) if name != REVIEW_TABLE)
    return reports
