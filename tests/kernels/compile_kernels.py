"""Compiles the kernels that the benchmark's layers select, with no GPU, and checks the machine code.

A kernel fails if it spills registers, needs more shared memory than its GPU has, holds an instruction that an
assembler is known to get wrong, has its wgmma serialised, or is a matrix kernel without tensor-core
instructions and asynchronous loads. Run it without TRITON_INTERPRET.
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

ROOT = Path(__file__).parents[2]
sys.path += [str(ROOT / "tests"), str(ROOT / "bench")]

from routes import PASSES, ROUTES, Case, maker  # noqa: E402
from workloads import WORKLOADS  # noqa: E402

from fsconv.backends import gpu  # noqa: E402
from fsconv.kernels import compiler  # noqa: E402
from fsconv.kernels.plan import CudaKernel, Launch, Machine, TensorMap  # noqa: E402

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "fp32": torch.float32}
LAYOUTS = ("channels_last", "contiguous")
MACHINES = {  # A100, RTX 3090, H100, B200, RTX 5090
    80: Machine(80, 108, 166912),
    86: Machine(86, 82, 101376),
    90: Machine(90, 132, 232448, (torch.bfloat16, torch.float16, torch.float32)),
    100: Machine(100, 148, 232448),
    120: Machine(120, 170, 101376),
}
# ptxas 12.8, which Triton 3.6 carries, makes this of a 64-bit shift by 31, and then subtracts a wrong term.
MISCOMPILED = re.compile(r"UIMAD\.WIDE\.U32 [^;]*-0x80000000")


class Job(NamedTuple):
    title: str
    arch: int
    precision: str
    launch: Launch

    @property
    def name(self):
        kernel = self.launch.kernel
        return kernel.name if isinstance(kernel, CudaKernel) else kernel.function.__name__

    @property
    def binary(self):
        """All that a compilation depends on."""
        kernel = self.launch.kernel
        signature = None if isinstance(kernel, CudaKernel) else compiler.triton_signature(self.launch)
        return self.arch, self.name, kernel, signature

    @property
    def tile(self):
        kernel = self.launch.kernel
        if not isinstance(kernel, CudaKernel):
            return "x".join(map(str, kernel.config.tile[:3]))
        numbers = dict(re.findall(r"int (\w+) = (\d+)", kernel.constants))
        shown = [numbers[name] for name in ("BLOCK_N", "WARPGROUPS", "X_STAGES", "ROW_BYTES")]
        pooled = any(int(numbers.get(f"POOL_{axis}", 1)) > 1 for axis in "IJK")
        return "/".join(shown) + ("/pool" if pooled else "")

    @property
    def configuration(self):
        """Layers that share these differ only in constants of their address arithmetic."""
        if self.name.startswith("gemm"):
            config = self.launch.kernel.config
            return self.arch, self.name, self.precision, config.tile, config.thin
        if self.name.startswith("halo"):
            return self.arch, self.name, self.precision, self.tile
        return self.arch, self.name


def jobs_of(title, case, name, arch, precision, layout, halo=True):
    """The launches of one pass, from the back end itself, on tensors without data."""
    machine = MACHINES[arch] if halo else MACHINES[arch]._replace(halo_dtypes=())
    with mock.patch.multiple(gpu, _machine=lambda _: machine, _allows_tf32=lambda _: precision == "tf32"):
        plan = gpu.plan_of(name, *case.arguments(name, maker(layout, DTYPES[precision], "meta")))
    return [Job(f"{title}, {name}, {layout}", arch, precision, launch) for launch in plan.launches]


def workload_cases():
    for layer, batch in itertools.product(itertools.chain(*WORKLOADS.values()), (256, 20)):
        pool = 4 if len(layer.size) == 1 else 2
        sizes = layer.in_channels, layer.out_channels, layer.size
        case = Case(*sizes, layer.shape.offsets, layer.stride, layer.groups, pool)
        yield f"{layer.name}, batch {batch}", replace(case, batch=batch)


def read_machine_code(cubin):
    """(the registers that a thread takes, the instructions)."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(cubin)
        tools = triton.knobs.nvidia
        usage = subprocess.check_output([tools.cuobjdump.path, "-res-usage", file.name], text=True)
        code = subprocess.check_output(
            [tools.nvdisasm.path, "-c", "-ndf", file.name], text=True, stderr=subprocess.DEVNULL
        )
    return int(re.search(r"REG:(\d+)", usage)[1]), code


def cuda_faults(kernel, registers, code):
    faults = []
    blocks = int(re.search(r"BLOCKS_PER_SM = (\d+)", kernel.constants)[1])
    if blocks * (kernel.shared_bytes + 1024) > 228 * 1024 or blocks * kernel.threads * registers > 2**16:
        faults.append("its blocks do not fit one multiprocessor")
    if "UTMALDG" not in code:
        faults.append("an operand isn't loaded asynchronously")
    if "serialized" in compiler.compile_cuda(kernel)[1]:
        faults.append("the assembler says that wgmma is serialised")
    return faults + wgmma_faults(code)


def wgmma_faults(code):
    """Serialised, each wgmma is followed by a wait for all of them."""
    steps = re.findall(r"HGMMA|WARPGROUP\.DEPBAR\.LE gsb0, 0x0", code)
    if "HGMMA" not in steps:
        return ["no tensor-core instructions"]
    overlapping = ("HGMMA", "HGMMA") in itertools.pairwise(steps)
    return [] if overlapping else ["wgmma is serialised"]


def triton_faults(job, code):
    launch, config = job.launch, job.launch.kernel.config
    compiled = compiler.compile_triton(launch.kernel, compiler.triton_signature(launch), job.arch)
    if any(isinstance(argument, TensorMap) for argument in launch.arguments):
        return wgmma_faults(code) + ([] if "UTMALDG" in code else ["an operand isn't loaded asynchronously"])
    if not job.name.startswith("gemm") or job.precision == "fp32":
        return []
    faults = []
    ptx = compiled.asm["ptx"]
    hopper = job.arch == 90 and config.tile.block_m >= 64
    if not re.search(r"wgmma\.mma_async" if hopper else r"mma\.sync|tcgen05\.mma", ptx):
        faults.append("no tensor-core instructions")
    waits = re.search(r"tt\.load .*x\d+x!tt\.ptr<b?f\d+>", compiled.asm["ttgir"])  # for a whole tile
    one_step = job.name == "gemm_kernel" and config.tap_count * config.inputs <= config.tile.block_k
    if not (config.thin or one_step) and (waits or not re.search(r"cp\.async\.c[ag]\.shared", ptx)):
        faults.append("an operand isn't loaded asynchronously")
    return faults


def inspect(job):
    """A line of facts about a job's binary, and its faults."""
    binary, _ = compiler.build(job.launch, job.arch)
    registers, code = read_machine_code(binary.cubin)
    kernel = job.launch.kernel
    faults = (
        cuda_faults(kernel, registers, code) if isinstance(kernel, CudaKernel) else triton_faults(job, code)
    )
    if re.search(r"\b(LDL|STL)\b", code):
        faults.append("spills")
    if MISCOMPILED.search(code):
        faults.append("an instruction that ptxas 12.8 gets wrong")
    if binary.shared_bytes > MACHINES[job.arch].shared_bytes:
        faults.append("too much shared memory")
    facts = f"sm_{job.arch} {job.precision} {job.name:25} {job.tile:17} {registers:3} registers"
    return f"{facts} {binary.shared_bytes / 1024:5.1f} KiB  {job.title}", faults


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--arch", type=int, nargs="+", choices=MACHINES, default=[80, 86, 90])
    parser.add_argument("--precision", nargs="+", choices=DTYPES, default=["bf16", "tf32"])
    parser.add_argument("--layout", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument("--passes", nargs="+", choices=PASSES, default=PASSES)
    parser.add_argument("--no-halo", action="store_true", help="the Triton kernels alone on Hopper too")
    parser.add_argument("--kernels", default="", help="the kernels whose names match this pattern")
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
        for job in jobs_of(title, case, *setting, halo=not options.no_halo):
            if re.search(options.kernels, job.name):
                jobs.setdefault(job.binary if options.all else job.configuration, []).append(job)
    failures = 0
    for alike in jobs.values():
        job = random.Random(len(alike) + alike[0].arch).choice(alike)  # a spread of passes and layouts
        facts, faults = inspect(job)
        print(facts + "".join(f"  FAULT: {fault}" for fault in faults), flush=True)
        failures += bool(faults)
    print(f"Triton {triton.__version__}: {len(jobs)} kernels, {failures} with faults")
    return 1 if failures or not jobs else 0


if __name__ == "__main__":
    sys.exit(main())
