"""What the compiler makes of the kernels, and how often it is called. None of this needs a GPU."""

import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
from routes import PASSES, ROUTES

pytest.importorskip("triton")

import compile_kernels


def compiled(*options):
    """The script's report, from a process without the interpreter."""
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, compile_kernels.__file__, *options]
    return subprocess.run(command, env=environment, capture_output=True, text=True)


def test_the_workloads_kernels_fit_and_use_tensor_cores():
    architectures = 80, 86, 90
    with ThreadPoolExecutor() as pool:
        reports = list(pool.map(compiled, (f"--arch={arch}" for arch in architectures)))
    for arch, report in zip(architectures, reports, strict=True):
        assert report.returncode == 0, report.stdout + report.stderr
        assert f"sm_{arch} tf32 matrix_sums_kernel" in report.stdout


def test_phases_and_long_tables_compile():
    report = compiled("--routes", "--only=many taps", "--arch=90", "--precision=fp16", "--passes=input_grad")
    assert report.returncode == 0, report.stdout + report.stderr


@pytest.mark.parametrize("layout", compile_kernels.LAYOUTS)
@pytest.mark.parametrize("route", ["matrix", "strided", "one input", "four inputs", "depthwise", "3D"])
def test_100_sizes_cause_a_handful_of_compilations(route, layout):
    case = ROUTES[route]
    for name in PASSES:
        binaries = set()
        for n in range(100):
            size = tuple(
                8 + n * (41 - 19 * axis) % 1000 // len(case.size) ** 2 for axis in range(len(case.size))
            )
            sized = replace(case, size=size, batch=2 + n % 31)
            binaries |= {job.binary for job in compile_kernels.jobs_of("", sized, name, 90, "bf16", layout)}
        assert max(Counter(binary[1] for binary in binaries).values()) <= 5, name
