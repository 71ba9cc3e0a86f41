"""What the compiler makes of the kernels, and how often it is called. None of this needs a GPU."""

import os
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from routes import DEVICE, PASSES, ROUTES, Case

pytest.importorskip("triton")

import compile_kernels

# The Triton of torch 2.11, whose assembler has a fault. The Makefile installs it into this folder.
OLD_TRITON = os.environ.get("FSCONV_OLD_TRITON")
TRITONS = [
    pytest.param(None, id="installed"),
    pytest.param(
        OLD_TRITON, id="3.6", marks=pytest.mark.skipif(not OLD_TRITON, reason="FSCONV_OLD_TRITON is unset")
    ),
]
# All the benchmark's layers would take minutes to compile.
NARROW_AND_WIDE = "--only=birdsong [28], batch 256", "--layout=channels_last"


def run(triton_folder, *arguments):
    """What a Python process without the interpreter prints. It must succeed."""
    paths = [path for path in (triton_folder, os.environ.get("PYTHONPATH")) if path]
    environment = os.environ | {"TRITON_INTERPRET": "0", "PYTHONPATH": os.pathsep.join(paths)}
    report = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True)
    assert report.returncode == 0, report.stdout + report.stderr
    return report.stdout


@pytest.mark.parametrize("arch", [80, pytest.param(86, marks=pytest.mark.slow), 90])
def test_the_triton_kernels_fit_and_use_tensor_cores(arch):
    report = run(None, compile_kernels.__file__, f"--arch={arch}", "--no-halo", *NARROW_AND_WIDE)
    assert f"sm_{arch} tf32 gemm_weight_grad_kernel" in report


def test_the_halo_kernels_neither_spill_nor_serialise():
    gate = compile_kernels.__file__, "--arch=90", "--kernels=halo|box_sums"
    report = run(None, *gate, "--precision=bf16")
    report += run(None, *gate, *NARROW_AND_WIDE, "--precision", "fp16", "tf32")
    for kernel in "tf32 halo_conv", "fp16 halo_weight_grad", "bf16 box_sums_kernel", "/pool":
        assert kernel in report


@pytest.mark.parametrize("triton_folder", TRITONS)
@pytest.mark.parametrize(
    "options",
    [
        [
            "--routes",
            "--only=^(matrix|grouped)$",
            "--all",
            "--no-halo",
            "--passes=weight_grad",
            "--layout=contiguous",
        ],
        ["--routes", "--only=many taps", "--passes=input_grad"],
        ["--only=birdsong [128], batch 256|depthwise", "--precision", "bf16", "fp32"],
    ],
    ids=["contiguous gradients", "phases and long tables", "every kernel"],
)
def test_both_tritons_give_sound_machine_code(triton_folder, options):
    report = run(triton_folder, compile_kernels.__file__, "--arch=90", "--precision=fp16", *options)
    assert "Triton 3.6." in report or not triton_folder


@pytest.mark.parametrize(
    ("code", "fault"),
    [
        ("UIMAD.WIDE.U32 UR4, UR42, -0x80000000, URZ ;", "ptxas 12.8"),
        ("STL [R1], R2 ;", "spills"),
        (
            "HGMMA.64x32x16.F32.BF16 R24, gdesc[UR4], R24, gsb0 ; WARPGROUP.DEPBAR.LE gsb0, 0x0 ; " * 2,
            "serialised",
        ),
    ],
)
def test_the_gate_fails_on_bad_machine_code(monkeypatch, code, fault):
    job = compile_kernels.jobs_of("", Case(32, 32, (32, 16)), "forward", 90, "bf16", "channels_last")[-1]
    monkeypatch.setattr(compile_kernels, "read_machine_code", lambda cubin: (64, code))
    assert fault in " ".join(compile_kernels.inspect(job)[1])


@pytest.mark.parametrize("triton_folder", TRITONS)
@pytest.mark.skipif(DEVICE == "cuda", reason="the real driver is loaded")
def test_what_reaches_the_driver(triton_folder):
    checks = Path(__file__).with_name("launch_checks.py")
    assert " passed" in run(triton_folder, "-m", "pytest", "-q", "-p", "no:cacheprovider", checks)


@pytest.mark.parametrize("halo", [False, True])
@pytest.mark.parametrize("layout", compile_kernels.LAYOUTS)
@pytest.mark.parametrize("route", ["matrix", "strided", "one input", "four inputs", "depthwise", "3D"])
def test_100_sizes_cause_a_handful_of_compilations(route, layout, halo):
    case = ROUTES[route]
    for name in PASSES:
        binaries = set()
        for n in range(100):
            size = tuple(
                8 + n * (41 - 19 * axis) % 1000 // len(case.size) ** 2 for axis in range(len(case.size))
            )
            sized = replace(case, size=size, batch=2 + n % 31)
            jobs = compile_kernels.jobs_of("", sized, name, 90, "bf16", layout, halo)
            binaries |= {job.binary for job in jobs}
        assert max(Counter(binary[1] for binary in binaries).values()) <= 5, name
