"""Runs the GPU tests, then the headline timings, then `fsconv demo`. It needs no network.

The tests' verdict is printed first, and again at the top of the summary. Whatever has not run when its share
of the time is up is reported as such, and fails the command.
"""

import argparse
import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch
from gpu_cases import DTYPES, Case, Measured, list_cases, tiny_case
from gpu_tables import kernel_list, timing_tables
from gpu_workers import OUT_OF_TIME, measure_cases
from networks import NETWORKS
from workloads import LAYOUTS

ROOT = Path(__file__).resolve().parents[1]
PYTEST = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-p", "no:benchmark"]
TESTS = [
    "tests/kernels/test_gpu_routes.py",
    "tests/kernels/test_gpu_halo.py",
    "tests/kernels/test_gpu_device.py",
    "tests/test_backends.py",
    "tests/training/test_steps.py",
]
GPU_BACKENDS_ONLY = "(not test_backends.py or triton or halo)"
LARGE = "2_to_the_31"  # these tests run one after another, for the memory that they take
SANITIZED = ["tests/kernels/test_gpu_routes.py", "tests/kernels/test_gpu_halo.py", "-k", "exact"]
NO_TESTS_SELECTED = 5  # pytest's exit status
DEMO = [sys.executable, "-m", "fsconv", "demo"]
DEMO_READERS = ("soundfile", "soxr")
WORKER_BYTES = 4 * 2**30  # of the card's memory, for each byte of an element

# By when each stage must end, as shares of --minutes. A stage that ends early leaves its time to the next.
TESTS_END, WARM_UP_END, TIMING_END = 0.45, 0.7, 0.87


class Verdict(NamedTuple):
    is_fine: bool
    text: str


class Job:
    """A command that runs beside this process, with its output in a log."""

    def __init__(self, command: list[str], log: Path, **environment: str) -> None:
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=os.environ | environment,
                stdout=file,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # so that its own workers can be stopped with it
            )

    def wait(self, deadline: float) -> int | None:
        """Its exit status, or None if it had to be stopped."""
        try:
            return self.process.wait(max(deadline - time.monotonic(), 0))
        except subprocess.TimeoutExpired:
            return None
        finally:
            self.stop()

    def stop(self) -> None:
        if self.process.poll() is None:
            self.process.send_signal(signal.SIGINT)  # pytest then reports what it has run
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(3)
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()

    def lines(self) -> list[str]:
        return self.log.read_text(errors="replace").strip().splitlines() or ["no output"]


def judge(statuses: dict[Job, int | None]) -> Verdict:
    """The worst of how the jobs ended, their last lines, and the first few tests that failed."""
    is_fine = bool(statuses) and all(status == 0 for status in statuses.values())
    only_late = bool(statuses) and not any(statuses.values())
    word = "passed" if is_fine else "OUT OF TIME" if only_late else "FAILED"
    lines = [f"{word} ({'; '.join(job.lines()[-1][:200] for job in statuses) or 'no test was selected'})"]
    for job, status in statuses.items():
        if status != 0:
            failures = [line[:160] for line in job.lines() if line.startswith(("FAILED", "ERROR"))]
            lines += [*failures[:8], f"see {job.log}"]
    return Verdict(is_fine, "\n  ".join(lines))


def run_tests(files: list[str], processes: int, out: Path, deadline: float) -> Verdict:
    missing = [file for file in files if not (ROOT / file.partition("::")[0]).exists()]
    present = [file for file in files if file not in missing]
    if not present:
        return Verdict(False, f"FAILED (missing: {', '.join(missing)})")
    side_by_side = ["-n", str(processes), "--dist", "worksteal"] if processes > 1 else []
    commands = {
        "tests": [*PYTEST, *present, *side_by_side, "-k", f"{GPU_BACKENDS_ONLY} and not {LARGE}"],
        "large-tests": [*PYTEST, *present, "-k", f"{GPU_BACKENDS_ONLY} and {LARGE}"],
    }
    jobs = [Job(command, out / f"{name}.log", OMP_NUM_THREADS="1") for name, command in commands.items()]
    try:
        statuses = {job: job.wait(deadline) for job in jobs}
    finally:
        for job in jobs:
            job.stop()
    verdict = judge({job: status for job, status in statuses.items() if status != NO_TESTS_SELECTED})
    if missing:
        return Verdict(False, f"FAILED (missing: {', '.join(missing)}); the others: {verdict.text}")
    return verdict


def run_sanitizer(out: Path, deadline: float) -> Verdict:
    places = os.pathsep.join([os.environ["PATH"], os.environ.get("CUDA_HOME", "/usr/local/cuda") + "/bin"])
    sanitizer = shutil.which("compute-sanitizer", path=places)
    if sanitizer is None:
        return Verdict(False, "NOT RUN, since it is not installed")
    command = [sanitizer, "--error-exitcode", "1", *PYTEST, *SANITIZED]
    # Inside torch's pool of memory, an access out of bounds would go unseen.
    job = Job(command, out / "sanitizer.log", PYTORCH_NO_CUDA_MEMORY_CACHING="1")
    return judge({job: job.wait(deadline)})


def run_demo(out: Path, deadline: float) -> Verdict:
    if lacking := [name for name in DEMO_READERS if importlib.util.find_spec(name) is None]:
        return Verdict(True, f"NOT RUN, since this Python lacks its readers: pip install {' '.join(lacking)}")
    job = Job(DEMO, out / "demo.log")
    verdict = judge({job: job.wait(deadline)})
    accuracy = [line for line in job.lines() if line.startswith("held out")]
    return verdict._replace(text="\n  ".join([verdict.text, *accuracy]))


def judge_timings(results: list[Measured], failures: dict[Case, str], out: Path) -> Verdict:
    if not failures:
        return Verdict(True, f"all {len(results)} cases ran")
    log = out / "timings.log"
    log.write_text("\n".join(f"{case}: {reason}" for case, reason in failures.items()))
    errors = {case: reason for case, reason in failures.items() if reason != OUT_OF_TIME}
    lines = [f"{'FAILED' if errors else 'OUT OF TIME'} ({len(results)} cases ran, {len(failures)} did not)"]
    lines += [f"{case}: {reason.splitlines()[0][:160]}" for case, reason in errors.items()][:5]
    return Verdict(False, "\n  ".join([*lines, f"see {log}"]))


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add(
        "--out", type=Path, default=os.environ.get("OUT", ROOT / "build" / "gpu"), help="for logs and figures"
    )
    add("--minutes", type=float, default=4.5, help="for everything (default 4.5)")
    add("--batch", type=int, default=256, help="of the layers (default 256)")
    add("--precision", nargs="+", choices=DTYPES, default=["bf16"])
    add("--layout", nargs="+", choices=LAYOUTS, default=["channels-last"])
    add("--networks", nargs="*", choices=NETWORKS, default=["birdsong"], help="whose training step is timed")
    add("--best-stock", action="store_true", help="also time dilated layers and shifted matrix products")
    add("--only", default="", metavar="WORDS", help="the cases with all these words, as 'birdsong 2 layer'")
    add("--tests", nargs="+", default=TESTS, metavar="FILE", help="other test files")
    add("--sanitize", action="store_true", help="also run compute-sanitizer, with as many minutes again")
    add("--no-tests", action="store_true")
    add("--no-timings", action="store_true")
    add("--no-demo", action="store_true")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="cpu tries out this script, with no graphs")
    return parser


def choose_cases(options: argparse.Namespace) -> list[Case]:
    cases = [tiny_case(options.device)]
    for precision in options.precision:
        for layout in options.layout:
            settings = options.batch, options.device, options.networks, options.best_stock
            cases += list_cases(precision, layout, *settings)
    return [case for case in cases if set(options.only.split()) <= set(str(case).split())]


def count_workers(options: argparse.Namespace, cores: int) -> int:
    if options.device == "cpu":
        return cores
    element_bytes = max(DTYPES[precision].itemsize for precision in options.precision)
    that_fit = torch.cuda.get_device_properties(0).total_memory // (WORKER_BYTES * element_bytes)
    return max(1, min(cores, that_fit))


def describe_machine(device: str) -> str:
    if device == "cpu":
        return f"The CPU in place of a GPU, torch {torch.__version__}"
    triton = (
        importlib.import_module("triton").__version__ if importlib.util.find_spec("triton") else "missing"
    )
    return f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton}"


def main(arguments: list[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_args(arguments)
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU; --device cpu tries out the script without one")
    cases = choose_cases(options)
    if not cases:
        parser.error(f"no case has all the words {options.only!r}")
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    cores = min(len(os.sched_getaffinity(0)), 16)
    start = time.monotonic()
    budget = 60 * options.minutes
    verdicts: dict[str, Verdict] = {}

    def report(stage: str, verdict: Verdict) -> None:
        verdicts[stage] = verdict
        print(f"{stage}: {verdict.text}\n  [after {time.monotonic() - start:.0f} s]", flush=True)

    if not options.no_tests:
        report("tests", run_tests(options.tests, max(1, cores - 1), out, start + TESTS_END * budget))
    results: list[Measured] = []
    if not options.no_timings:
        deadlines = start + WARM_UP_END * budget, start + TIMING_END * budget
        results, failures = measure_cases(cases, count_workers(options, cores), *deadlines)
        print(f"\n{kernel_list(results)}\n")
        report("timings", judge_timings(results, failures, out))
        figures = [result._asdict() | {"case": result.case._asdict()} for result in results]
        (out / "figures.json").write_text(json.dumps(figures, indent=1))
    if options.sanitize:
        paused = time.monotonic()
        report("compute-sanitizer", run_sanitizer(out, paused + budget))
        budget += time.monotonic() - paused
    if not options.no_demo:
        report("demo", run_demo(out, start + budget))

    verdict_lines = "\n".join(f"{stage}: {verdict.text}" for stage, verdict in verdicts.items())
    summary = "\n\n".join([verdict_lines, describe_machine(options.device), timing_tables(results)])
    (out / "summary.md").write_text(f"{summary}\n\n{kernel_list(results)}\n", encoding="utf-8")
    print(f"\n===== Summary =====\n{summary}")
    return 0 if all(verdict.is_fine for verdict in verdicts.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
