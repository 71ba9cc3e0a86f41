"""selftest.cpp under sanitizers, on an emulated old CPU, and on emulated Arm; and each header by itself.

"wide" is AVX-512's vector width, tiles and bfloat16 pairs in baseline instructions, for any machine.
"""

import os
import platform
import shutil
import subprocess
from pathlib import Path

import pytest

from fsconv.backends import cpu

ROOT = Path(__file__).parents[2]


def need(*programs):
    if platform.machine() != "x86_64" or not all(map(shutil.which, programs)):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {' and '.join(programs)} on x86-64")


def build(folder, flags, *options):
    definitions = ["-DFSCONV_SELFTEST=ON", f"-DCMAKE_CXX_FLAGS={flags}", *options]
    subprocess.run(["cmake", "-S", ROOT, "-B", folder, *definitions], check=True)
    subprocess.run(["cmake", "--build", folder, "-j", str(os.cpu_count())], check=True)
    return folder / "selftest"


def passed(*command):
    """The words of each line of the report, by its heading."""
    run = subprocess.run(command, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return {
        heading: words.split() for heading, words in (line.split(":") for line in run.stdout.splitlines())
    }


@pytest.mark.slow
def test_under_address_and_undefined_behaviour_sanitizers(tmp_path):
    program = build(tmp_path, "-Og -fsanitize=address,undefined -fno-sanitize-recover=all")
    report = passed(program, "80")
    assert report["exact"] == [*cpu.instruction_sets(), "wide"]
    assert report["kernels"] == list(cpu.KERNELS)


@pytest.mark.slow
def test_neon(tmp_path):
    need("aarch64-linux-gnu-g++", "qemu-aarch64")
    cross = [
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    ]
    program = build(tmp_path, "-O1", *cross)
    for model, cases, dot_product in (("max", "42", "native"), ("cortex-a72", "18", "emulated")):
        report = passed("qemu-aarch64", "-cpu", model, "-L", "/usr/aarch64-linux-gnu", program, cases)
        assert report["exact"] == ["neon", "wide"]
        assert report["bf16 dot product"] == [dot_product]


def test_a_cpu_without_avx(tmp_path):
    """Unoptimised, so that the linker has every template to merge; none may carry AVX into the baseline."""
    need("qemu-x86_64")
    assert passed("qemu-x86_64", "-cpu", "Nehalem", build(tmp_path, "-O0"), "9")["exact"] == ["sse2", "wide"]


def test_each_header_compiles_by_itself():
    headers = sorted((ROOT / "csrc").glob("*.h"))
    without_python = [header for header in headers if "<pybind11/" not in header.read_text()]
    assert len(without_python) == len(headers) - 1
    subprocess.run(["c++", "-std=c++17", "-fsyntax-only", "-w", "-x", "c++", *without_python], check=True)
