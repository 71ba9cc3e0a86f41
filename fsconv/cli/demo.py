"""`fsconv demo`: the main job, on synthetic calls."""

from __future__ import annotations

import math
import tempfile
from contextlib import nullcontext
from pathlib import Path

import torch

from fsconv import training
from fsconv.cli import commands
from fsconv.data.audio.synthetic import write_calls
from fsconv.training.speed import time_against_masked

EPOCHS, BATCH = 10, 20


def run(out: str | None) -> None:
    with nullcontext(out) if out else tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        calls = write_calls(folder / "synthetic-calls")  # not "calls", which may be the user's own
        print("1. Shapes designed from synthetic bird calls\n", flush=True)
        print(training.design(calls, "birdsong", folder / "shapes", quiet=True))
        print(
            "\n2. The birdsong network, on shapes designed from the training recordings alone\n", flush=True
        )
        model = training.train(calls, "birdsong", folder / "model.safetensors", epochs=EPOCHS, batch=BATCH)
        print(f"held out: {commands.held_out(model)}")
        if out:
            print(f"the calls, the shapes and the model are in {out}")
        print(f"\n3. Forward and backward through the whole network, batch {BATCH}\n", flush=True)
        windows = (
            w for path in sorted(calls.rglob("*.wav")) for _, w in model.preset.scan(path) if w is not None
        )
        inputs = model.inputs([next(windows) for _ in range(BATCH)])
    taps, cells = sum(map(len, model.shapes)), sum(math.prod(shape.kernel_size) for shape in model.shapes)
    print(
        f"the shapes have {taps} taps; masked dense layers compute all {cells} cells of their frames",
        flush=True,
    )
    ours, masked = time_against_masked(model.nets[0], inputs)
    where = (
        torch.cuda.get_device_name(model.device) if inputs.is_cuda else f"{torch.get_num_threads()} threads"
    )
    print(f"fsconv {1e3 * ours:.0f} ms, masked dense layers {1e3 * masked:.0f} ms, on {where}")
    print(f"measured speed-up over masked dense layers: {masked / ours:.2f}x")
