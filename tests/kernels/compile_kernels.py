"""Compiles the kernels that the benchmark's layers select, with no GPU, and checks the machine code.

A kernel fails if it spills registers, needs more shared memory than its GPU has, or is a matrix kernel
without tensor-core instructions and asynchronous loads. Run it without TRITON_INTERPRET.
"""

import argparse
import itertools
import random
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "tests"), str(ROOT / "bench")]

from routes import PASSES, ROUTES, Case, maker  # noqa: E402
from workloads import WORKLOADS  # noqa: E402

from fsconv.backends import gpu  # noqa: E402
from fsconv.kernels import launch  # noqa: E402

MACHINES = {  # A100, RTX 3090, H100, B200, RTX 5090
    80: launch.Machine(80, 108, 166912),
    86: launch.Machine(86, 82, 101376),
    90: launch.Machine(90, 132, 232448),
    100: launch.Machine(100, 148, 232448),
    120: launch.Machine(120, 170, 101376),
}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "fp32": torch.float32}
LAYOUTS = ("channels_last", "contiguous")


class Job(NamedTuple):
    title: str
    arch: int
    precision: str
    launch: launch.Launch
    tensors: list

    @property
    def config(self):
        return self.launch.config

    @property
    def binary(self):
        """What Triton compiles anew for: the constants, and the type of every other argument."""

        def kind(value):
            return tuple(map(kind, value)) if isinstance(value, tuple) else (value > 2**32, value % 2)

        tensors = tuple(t if t is None else (t.dtype, t.data_ptr() % 16) for t in self.tensors)
        return self.arch, self.launch.kernel.__name__, tensors, kind(self.launch.arguments[:-1]), self.config

    @property
    def configuration(self):
        """Layers that share these differ only in constants of their address arithmetic."""
        name = self.launch.kernel.__name__
        if not name.startswith("matrix"):
            return self.arch, name
        return self.arch, name, self.precision, self.config.tile, self.config.thin


def jobs_of(title, case, name, arch, precision, layout):
    """The launches of one pass, from the back end itself, on tensors without data."""
    jobs = []

    def record(plan, tensors):
        tensors += tuple(torch.empty(size, dtype=dtype, device="meta") for size, dtype in plan.buffers)
        for step in plan.launches:
            used = [None if slot is None else tensors[slot] for slot in step.slots]
            jobs.append(Job(f"{title}, {name}, {layout}", arch, precision, step, used))

    with (
        mock.patch.multiple(
            gpu, _machine=lambda _: MACHINES[arch], _allows_tf32=lambda _: precision == "tf32"
        ),
        mock.patch.object(gpu, "_plan", gpu._plan.__wrapped__),
        mock.patch.object(launch.Plan, "run", record),
    ):
        getattr(gpu, name)(*case.arguments(name, maker(layout, DTYPES[precision], "meta")))
    return jobs


def workload_cases():
    for layer, batch in itertools.product(itertools.chain(*WORKLOADS.values()), (256, 20)):
        pool = 4 if len(layer.size) == 1 else 2
        sizes = layer.in_channels, layer.out_channels, layer.size
        case = Case(*sizes, layer.shape.offsets, layer.stride, layer.groups, pool)
        yield f"{layer.name}, batch {batch}", replace(case, batch=batch)


def compile_job(job):
    """The binary of a real launch: Triton's own front end sees the arguments, and only the driver is fake."""
    driver = mock.Mock()
    driver.get_current_device.return_value = job.arch
    driver.get_current_target.return_value = GPUTarget("cuda", job.arch, 32)
    triton.runtime.driver.set_active(driver)
    step = job.launch
    return step.kernel.warmup(*job.tensors, *step.arguments, grid=(step.programs,), **step.options)


def inspect(job):
    """A line of facts about a job's binary, and its faults."""
    binary = compile_job(job)
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(binary.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        # LLVM can leave a few bytes of stack that nothing touches, so the instructions decide.
        disassemble = [triton.knobs.nvidia.nvdisasm.path, "-c", "-ndf", file.name]
        code = subprocess.run(disassemble, capture_output=True, check=True).stdout if stack else b""
    faults = ["spills"] if re.search(rb"\b(LDL|STL)\b", code) else []
    if binary.metadata.shared > MACHINES[job.arch].shared_bytes:
        faults.append("too much shared memory")
    if binary.name.startswith("matrix") and job.precision != "fp32":
        ptx = binary.asm["ptx"]
        hopper = job.arch == 90 and job.config.tile.rows >= 64
        if not re.search(r"wgmma\.mma_async" if hopper else r"mma\.sync|tcgen05\.mma", ptx):
            faults.append("no tensor-core instructions")
        waits = re.search(r"tt\.load .*x\d+x!tt\.ptr<b?f\d+>", binary.asm["ttgir"])  # for a whole tile
        config = job.config
        one_step = binary.name == "matrix_kernel" and config.tap_count * config.inputs <= config.tile.depth
        if not (config.thin or one_step) and (waits or not re.search(r"cp\.async\.c[ag]\.shared", ptx)):
            faults.append("an operand isn't loaded asynchronously")
    tile = "x".join(map(str, job.config.tile[:3]))
    facts = f"sm_{job.arch} {job.precision} {binary.name:18} {tile:11} {registers:3} registers"
    return f"{facts} {binary.metadata.shared / 1024:5.1f} KiB  {job.title}", faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, nargs="+", choices=MACHINES, default=[80, 86, 90])
    parser.add_argument("--precision", nargs="+", choices=DTYPES, default=["bf16", "tf32"])
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--routes", action="store_true", help="the tests' small layers instead")
    parser.add_argument("--only", default="", help="the layers whose titles match this pattern")
    parser.add_argument("--all", action="store_true", help="every binary, and not one for each tile")
    options = parser.parse_args()
    cases = [
        c for c in (ROUTES.items() if options.routes else workload_cases()) if re.search(options.only, c[0])
    ]
    jobs = {}
    settings = cases, options.passes, options.arch, options.precision, options.layout
    for (title, case), *setting in itertools.product(*settings):
        for job in jobs_of(title, case, *setting):
            jobs.setdefault(job.binary if options.all else job.configuration, []).append(job)
    failures = 0
    for alike in jobs.values():
        job = random.Random(len(alike) + alike[0].arch).choice(alike)  # a spread of passes and layouts
        facts, faults = inspect(job)
        print(facts + "".join(f"  FAULT: {fault}" for fault in faults), flush=True)
        failures += bool(faults)
    print(f"{len(jobs)} kernels, {failures} with faults")
    return 1 if failures or not jobs else 0


if __name__ == "__main__":
    sys.exit(main())
