"""`design`: from labelled files to filter shapes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from fsconv.data.omissions import write_omissions
from fsconv.data.progress import quietly
from fsconv.training.corpus import Corpus, Paths, TrainingSet, as_paths
from fsconv.training.options import Run, take
from fsconv.training.outputs import Outputs, nearest_folder
from fsconv.training.plan import make_plan
from fsconv.training.recognition import is_of_design

FILES = ("shapes.json", "shapes.png", "skipped.csv")


def design(data: Paths, preset: str, out: str | Path, **options: Any) -> Any:
    """Design the preset's shapes from all of `data`; write shapes.json and shapes.png into `out`.

    Returns the `Design`. `options` are those of `fsconv shapes`.
    """
    run, out = take(Run, options), Path(out)
    plan = make_plan(preset, "shaped", options)
    outputs = Outputs(out, FILES, is_of_design, out / ".shapes.receipt", as_paths(data))
    outputs.check()
    with quietly(run.quiet):
        corpus = Corpus(data, plan, run, nearest_folder(out), labelled=False)
        source = TrainingSet(corpus, corpus.segments, run.seed)
        result = source.design(plan)
        # Frequency runs upward; an image's rows run downward.
        origin = "lower" if "frequency" in plan.kind.axes else "upper"
        with outputs.writing() as folder:
            result.save(folder / "shapes.json")
            result.plot(axes=plan.kind.axes or None, origin=origin).savefig(folder / "shapes.png", dpi=120)
            write_omissions(folder / "skipped.csv", corpus.data.omissions)
            source.fitted(plan).draw(folder)
    return result
