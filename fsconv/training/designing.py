"""`design`: from labelled files to filter shapes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fsconv.data.files import atomic
from fsconv.data.progress import quietly
from fsconv.training.corpus import Corpus, Paths, TrainingSet, writable
from fsconv.training.options import Run, take
from fsconv.training.plan import make_plan


def design(data: Paths, preset: str, out: str | Path, **options: Any) -> Any:
    """Design the preset's shapes from all of `data`; write shapes.json and shapes.png into `out`.

    Returns the `Design`. `options` are those of `fsconv shapes`.
    """
    run, out = take(Run, options), Path(out)
    plan = make_plan(preset, "shaped", options)
    with quietly(run.quiet):
        corpus = Corpus(data, plan, run, writable(out, folder=True), labelled=False)
        source = TrainingSet(corpus, corpus.segments, run.seed)
        result = source.design(plan)
        with atomic(out / "shapes.json") as text, atomic(out / "shapes.png") as picture:
            text.write_text(result.to_json(), encoding="utf-8")
            # Frequency runs upward; an image's rows run downward.
            origin = "lower" if "frequency" in plan.kind.axes else "upper"
            result.plot(axes=plan.kind.axes or None, origin=origin).savefig(picture, dpi=120)
        source.fitted(plan).draw(out)
    return result
