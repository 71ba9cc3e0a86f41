"""What a run learnt from: a record for the model file and the report, and its text."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from fsconv.data.dataset import UNNAMED_GROUP, Dataset, Segment
from fsconv.data.omissions import Omission
from fsconv.data.progress import aligned, counted, shortened


def summarise(data: Dataset, unit: str, held_out: Sequence[Segment] = ()) -> dict[str, Any]:
    """The tables, classes, groups and omissions of `data`, ready for JSON. `unit` names a segment."""
    totals, held = _class_counts(data.segments), _class_counts(held_out)
    group_sizes = Counter(segment.group for segment in data.segments)
    members = {segment.group: segment.name for segment in data.segments}
    largest = [
        (members[group] if group.startswith(UNNAMED_GROUP) else group, size)
        for group, size in group_sizes.most_common(3)
    ]
    return {
        "unit": unit,
        "output": data.output,
        "tables": list(dict.fromkeys(map(str, data.tables))),
        "classes": {name: {"count": totals[name], "held_out": held[name]} for name in data.classes},
        "background": {"count": totals[None], "held_out": held[None]},
        "groups": {"count": len(group_sizes), "largest": largest},
        "omissions": [asdict(omission) for omission in data.omissions],
    }


def _class_counts(segments: Sequence[Segment]) -> Counter[str | None]:
    """None counts the background."""
    return Counter(label for segment in segments for label in segment.labels or [None])


def describe(summary: Mapping[str, Any], notes: Sequence[str]) -> str:
    """`summary` as text. Every class is named; long lists of tables and omissions are cut short."""
    unit, groups = summary["unit"], summary["groups"]
    classes = list(summary["classes"].items())
    if summary["background"]["count"]:
        classes.append(("(background)", summary["background"]))
    any_held_out = any(counts["held_out"] for _, counts in classes)
    class_lines = []
    for name, counts in classes:
        held_out = f", {counts['held_out'] or 'none'} of them held out" if any_held_out else ""
        class_lines.append(f"{name}: {counted(counts['count'], unit)}{held_out}")
    largest = ", ".join(f"{name} ({counted(size, unit)})" for name, size in groups["largest"] if size > 1)
    sizes = f"the largest: {largest}" if largest else f"each of one {unit}"
    sections = {
        "tables": shortened(summary["tables"]) or ["none"],
        "target" if summary.get("output") == "value" else "classes": class_lines,
        "groups": [f"{groups['count']}; {sizes}"],
        "left out": shortened([Omission(**fields) for fields in summary["omissions"]]) or ["nothing"],
        "notes": notes,
    }
    return aligned(
        [("" if at else title, line) for title, lines in sections.items() for at, line in enumerate(lines)]
    )
