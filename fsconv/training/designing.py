"""`design`: from labelled files to filter shapes."""

from pathlib import Path
from typing import Any, Literal

from fsconv.data.files import Paths, as_paths
from fsconv.data.omissions import write_omissions
from fsconv.data.progress import quietly
from fsconv.data.receipts import SHAPES_RECEIPT
from fsconv.shaping.design import Design
from fsconv.training.config import make_config
from fsconv.training.options import Run, take
from fsconv.training.outputs import Outputs, nearest_folder
from fsconv.training.processes import choose_device
from fsconv.training.reading import read
from fsconv.training.recognition import is_of_design
from fsconv.training.training_set import TrainingSet

FILES = ("shapes.json", "shapes.png", "skipped.csv")


def design(data: Paths, preset: str, out: str | Path, **options: Any) -> Design:
    """Design the preset's shapes from all of `data`; write shapes.json and shapes.png into `out`.

    Returns the `Design`. `options` are those of `fsconv shapes`.
    """
    run, out = take(Run, options), Path(out)
    config = make_config(preset, "shaped", options)
    outputs = Outputs(out, FILES, is_of_design, out / SHAPES_RECEIPT, as_paths(data))
    outputs.check()
    device = choose_device(run.device)
    with quietly(run.quiet):
        reader = read(data, config.preset, run, nearest_folder(out), for_training=False)
        source = TrainingSet(reader, reader.data.segments, run.seed, device)
        result = source.design(config)
        # Frequency runs upward; an image's rows run downward.
        origin: Literal["lower", "upper"] = "lower" if "frequency" in config.preset.axes else "upper"
        with outputs.writing() as folder:
            result.save(folder / "shapes.json")
            result.plot(axes=config.preset.axes, origin=origin).savefig(folder / "shapes.png", dpi=120)
            write_omissions(folder / "skipped.csv", reader.data.omissions)
            source.pipeline(config).draw(source.segments, run.seed, device, folder)
    return result
