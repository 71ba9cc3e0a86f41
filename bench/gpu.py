"""Runs the GPU tests, compute-sanitizer and the GPU benchmark offline, and prints the table last.

Compiling takes most of the time, so the tests and the benchmark's compilations are spread over the cores.
Whatever has not run when the time is up is reported as such.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path
from statistics import geometric_mean

import torch
import triton
from gpu_cases import all_cases, compile_case, copy_bandwidth, measure

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider"]
ROUTES = "tests/kernels/test_gpu_routes.py"
TESTS = [ROUTES, "tests/kernels/test_gpu_device.py", "tests/test_backends.py", "-k", "triton or test_gpu"]


def run_together(commands, log, deadline, **environment):
    """Runs the commands at once, and says how the worst of them ended."""
    environment = {**os.environ, "OMP_NUM_THREADS": "1", **environment}
    with log.open("w") as file:
        jobs = [subprocess.Popen(c, cwd=ROOT, env=environment, stdout=file, stderr=file) for c in commands]
        codes = []
        for job in jobs:
            try:
                codes.append(job.wait(max(deadline - time.monotonic(), 0)))
            except subprocess.TimeoutExpired:
                job.kill()
    verdict = "FAILED" if any(codes) else "OUT OF TIME" if len(codes) < len(jobs) else "passed"
    return verdict if verdict == "passed" else f"{verdict}, see {log}"


def test_commands(workers):
    listing = subprocess.check_output([*PYTEST, "--collect-only", *TESTS], cwd=ROOT, text=True)
    tests = [line for line in listing.splitlines() if "::" in line]
    large = [test for test in tests if "2_to_the_31" in test]  # one after another, for the memory they take
    rest = [test for test in tests if test not in large]
    return [[*PYTEST, *share] for share in (large, *(rest[i::workers] for i in range(workers))) if share]


def sanitize(log, deadline):
    places = os.pathsep.join([os.environ["PATH"], os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"])
    if not (sanitizer := shutil.which("compute-sanitizer", path=places)):
        return "not installed"
    command = [sanitizer, "--error-exitcode", "1", *PYTEST, f"{ROUTES}::test_small_integers_are_exact"]
    # Inside torch's pool of memory, an access out of bounds would go unseen.
    return run_together([command], log, deadline, PYTORCH_NO_CUDA_MEMORY_CACHING="1")


def print_tables(rows, bandwidth):
    tables = defaultdict(list)
    for row in rows:
        tables[row["table"]].append(row)
    for title, table in tables.items():
        print(f"\n{title:52} {'ms':>8} {'TFLOP/s':>8} {'of copy':>8} {'x masked':>8}")
        ratios = [row["masked_seconds"] / row["seconds"] for row in table]
        for row, ratio in zip(table, ratios, strict=True):
            seconds, speed = row["seconds"], ""
            if "flops" in row:
                speed = f"{row['flops'] / seconds / 1e12:8.1f} {row['bytes'] / seconds / bandwidth:8.0%}"
            print(f"  {row['name']:50} {seconds * 1e3:8.3f} {speed:17} {ratio:8.2f}")
        print(f"  {'geometric mean':77} {geometric_mean(ratios):8.2f} (least {min(ratios):.2f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path(os.environ.get("OUT", ROOT / "build" / "gpu")))
    parser.add_argument("--minutes", type=float, default=8)
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument(
        "--only", default="", help="the cases that have all these words, as 'birdsong step bf16'"
    )
    parser.add_argument("--no-tests", action="store_true", help="the benchmark alone")
    parser.add_argument("--device", default="cuda", choices=["cuda", "cpu"], help="cpu tries out this script")
    parser.add_argument("--compile", type=int, nargs=2, help=argparse.SUPPRESS)  # a worker's share: i of n
    options = parser.parse_args()
    device, out = options.device, options.out.resolve()
    if device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    cases = [case for case in all_cases() if set(options.only.split()) <= case.words]
    if options.compile:
        for case in cases[options.compile[0] :: options.compile[1]]:
            compile_case(case, device, options.batch)
        return 0

    start, budget = time.monotonic(), 60 * options.minutes
    out.mkdir(parents=True, exist_ok=True)
    workers = min(len(os.sched_getaffinity(0)), 12)
    checks = {}
    if not options.no_tests:
        checks["tests"] = run_together(test_commands(workers), out / "tests.log", start + 0.35 * budget)
        checks["compute-sanitizer"] = sanitize(out / "sanitizer.log", start + 0.45 * budget)
    shares = [
        [sys.executable, Path(__file__).resolve(), *sys.argv[1:], "--compile", str(i), str(workers)]
        for i in range(workers)
    ]
    run_together(shares, out / "compile.log", start + 0.6 * budget)

    machine = torch.cuda.get_device_name() if device == "cuda" else "CPU"
    figures = {"machine": machine, "torch": torch.__version__, "triton": triton.__version__}
    figures |= {"copy_bytes_per_second": copy_bandwidth(device), "checks": checks, "rows": []}
    for case in cases:
        if time.monotonic() > start + 0.95 * budget:
            break
        figures["rows"].append(measure(case, device, options.batch))
        (out / "figures.json").write_text(json.dumps(figures, indent=1))
    done, bandwidth = len(figures["rows"]), figures["copy_bytes_per_second"]
    checks["benchmark"] = (
        "passed" if done == len(cases) else f"OUT OF TIME after {done} of {len(cases)} cases"
    )
    print(
        f"{machine}, torch {torch.__version__}, triton {triton.__version__}, copy {bandwidth / 1e9:.0f} GB/s"
    )
    print_tables(figures["rows"], bandwidth)
    print("\n" + "; ".join(f"{name}: {verdict}" for name, verdict in checks.items()))
    return int(any(verdict not in ("passed", "not installed") for verdict in checks.values()))


if __name__ == "__main__":
    sys.exit(main())
