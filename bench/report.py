"""The one table writer: rows as Markdown, and their place in a page."""

import math
import re
from collections.abc import Iterable
from pathlib import Path

Row = dict[str, str]  # cells by the heading of their column


def markdown(rows: Iterable[Row]) -> str:
    """A table whose columns also line up as plain text. A row may leave cells out."""
    rows = list(rows)
    headings = list(dict.fromkeys(heading for row in rows for heading in row))
    body = [[row.get(heading, "") for heading in headings] for row in rows]
    widths = [max(map(len, column)) for column in zip(headings, *body, strict=True)]
    rule = ["-" * width for width in widths]
    lines = (" | ".join(map(str.ljust, cells, widths)) for cells in (headings, rule, *body))
    return "\n".join(f"| {line} |" for line in lines)


def number(value: float) -> str:
    """Three significant digits, or all that stand before the point."""
    if value == 0 or not math.isfinite(value):
        return f"{value:.0f}"
    decimals = max(0, 2 - math.floor(math.log10(abs(value))))
    return f"{value:,.{decimals}f}"


def milliseconds(seconds: float) -> str:
    return number(seconds * 1e3)


def microseconds(seconds: float) -> str:
    return number(seconds * 1e6)


def megabytes(size: float) -> str:
    return f"{size / 1e6:,.1f}" if size < 1e7 else f"{size / 1e6:,.0f}"


def speed_up(ratio: float) -> str:
    """A peer's time over ours. A loss is bold."""
    text = f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.1f}x"
    return f"**{text}**" if round(ratio, 2) < 1 else text


def find_block(text: str, name: str) -> re.Match[str]:
    """What stands between the two marker comments of a table."""
    start = re.escape(f"<!-- table: {name} -->\n")
    block = re.search(rf"(?<={start})(?:(?!<!-- table:).)*?(?=<!-- end -->)", text, re.DOTALL)
    if block is None:
        raise ValueError(f"the page needs the lines '<!-- table: {name} -->' and '<!-- end -->'")
    return block


def replace_block(page: Path, name: str, content: str) -> None:
    """Rewrite one table of the page, and nothing else."""
    text = page.read_text(encoding="utf-8")
    block = find_block(text, name)
    page.write_text(f"{text[: block.start()]}\n{content}\n\n{text[block.end() :]}", encoding="utf-8")
