"""`fsconv demo`: the main job, on synthetic calls."""

import filecmp
import math
import shutil
import tempfile
from functools import partial
from pathlib import Path

import torch

from fsconv import training
from fsconv.data.audio.synthetic import KINDS, write_calls
from fsconv.models import masked_twin
from fsconv.surgery.timing import measure
from fsconv.training import store
from fsconv.training.model import Model
from fsconv.training.outputs import Outputs
from fsconv.training.recognition import is_model, is_of_design

EPOCHS, BATCH = 10, 20
CALLS, SHAPES, MODEL = "synthetic-calls", "shapes", "model.safetensors"


def run(out: str | None = None) -> None:
    """Design, train and time. `out` keeps the calls, the shapes and the model."""
    with tempfile.TemporaryDirectory() as name:
        work = Path(name)
        calls = write_calls(work / CALLS)
        outputs = _outputs(Path(out), work) if out else None
        if outputs:
            outputs.check()
        print("1. Shapes designed from synthetic bird calls\n", flush=True)
        print(training.design(calls, "birdsong", work / SHAPES, quiet=True))
        print("\n2. The birdsong network, on shapes from the training recordings alone\n", flush=True)
        model = training.train(calls, "birdsong", work / MODEL, epochs=EPOCHS, batch=BATCH)
        print(f"held out: {model.held_out()}")
        if outputs:
            with outputs.writing() as folder:
                shutil.copytree(work, folder, ignore=shutil.ignore_patterns(".*"), dirs_exist_ok=True)
            print(f"the calls, the shapes and the model are in {out}")
        print(f"\n3. Forward and backward through the whole network, batch {BATCH}\n", flush=True)
        _time(model, calls)


def _outputs(out: Path, work: Path) -> Outputs:
    """`work` holds the synthetic calls, which are the same in every run."""

    def is_unchanged(path: Path) -> bool:
        return path.is_file() and filecmp.cmp(path, work / path.relative_to(out), shallow=False)

    def recognise(path: Path) -> bool:
        if path.is_relative_to(out / CALLS):
            return is_unchanged(path)
        if not is_unchanged(out / CALLS / "labels.csv"):  # no demo has run here
            return False
        if path.name == MODEL:
            return is_model(path) and store.load(path, "model", tensors=False)[0]["classes"] == sorted(KINDS)
        return is_of_design(path)

    names = [path.relative_to(work).as_posix() for path in sorted(work.rglob("*")) if path.is_file()]
    names += [f"{SHAPES}/shapes.json", f"{SHAPES}/shapes.png", MODEL]
    return Outputs(out, names, recognise, out / ".demo.receipt")


def _time(model: Model, calls: Path) -> None:
    scans = (model.scanner().scan(path) for path in sorted(calls.rglob("*.wav")))
    windows = (window for scan in scans for _, window in scan if window is not None)
    inputs = model.inputs([next(windows) for _ in range(BATCH)])
    taps = sum(len(shape) for shape in model.shapes)
    cells = sum(math.prod(shape.kernel_size) for shape in model.shapes)
    sizes = f"the shapes have {taps} taps; masked dense layers compute all {cells} cells of their frames"
    print(sizes, flush=True)
    ways = {"ours": partial(_forward_and_backward, model.nets[0], inputs)}
    for layout in torch.contiguous_format, torch.channels_last:  # the masked network gets its faster one
        twin = masked_twin(model.nets[0]).to(memory_format=layout)  # type: ignore[call-overload]
        ways[str(layout)] = partial(_forward_and_backward, twin, inputs.clone(memory_format=layout))
    seconds = measure(ways, model.device)
    ours = seconds.pop("ours")
    masked = min(seconds.values())
    where = (
        torch.cuda.get_device_name(model.device) if inputs.is_cuda else f"{torch.get_num_threads()} threads"
    )
    print(f"fsconv {1e3 * ours:.0f} ms, masked dense layers {1e3 * masked:.0f} ms, on {where}")
    print(f"measured speed-up over masked dense layers: {masked / ours:.2f}x")


def _forward_and_backward(net: torch.nn.Module, inputs: torch.Tensor) -> None:
    net(inputs).square().mean().backward()
    net.zero_grad()
