"""Times a function beside its peers, turn by turn, so that all of them meet the same noise."""

import statistics
import time
from collections import defaultdict

import pytest
import torch
from report import Result, print_tables

from fsconv.backends import cpu

RESULTS = []
REMARKS = []
PEAKS = []
LONG_ROUND = 4  # seconds; a round that long evens out its own noise, and is timed once


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=21, help="of the random layers")
    parser.addoption("--seconds", type=float, default=0.6, help="to spend on a case, beyond its 3 rounds")


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_peak():
    """FLOP/s of bare multiply-adds on all threads."""
    start = time.perf_counter()
    return cpu.fma_peak(2_000_000) / (time.perf_counter() - start)


class Race:
    def __init__(self, benchmark, seconds):
        self.benchmark, self.seconds = benchmark, seconds

    def __call__(self, ours, peers, table=None, **row):
        """The median seconds of "ours" and of each peer. With `table`, they get a row in the summary."""
        warm_up = sum(timed(function) for function in (ours, *peers.values()))
        times = defaultdict(list)

        def peers_turn():
            if row.get("flops"):
                PEAKS.append(measure_peak())
            for name, peer in peers.items():
                times[name].append(timed(peer))

        rounds = 1 if warm_up > LONG_ROUND else min(200, 3 + int(self.seconds / warm_up))
        self.benchmark.pedantic(lambda: times["ours"].append(timed(ours)), setup=peers_turn, rounds=rounds)
        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        self.benchmark.extra_info.update(medians)
        if table:
            self.report(table, medians, **row)
        return medians

    def report(self, table, seconds, **row):
        RESULTS.append(Result(table, seconds, **row))

    def remark(self, line):
        REMARKS.append(line)


@pytest.fixture
def race(benchmark, request):
    return Race(benchmark, request.config.getoption("seconds"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    write = terminalreporter.write_line
    peak = (
        statistics.quantiles(PEAKS, n=10)[-1] if len(PEAKS) > 10 else max(measure_peak() for _ in range(20))
    )
    write(f"\ntorch {torch.__version__}, {cpu.instruction_set()}, {torch.get_num_threads()} threads")
    write(f"peak of bare multiply-adds: {peak / 1e9:.0f} GFLOP/s")
    for line in REMARKS:
        write(line)
    print_tables(RESULTS, peak, write)
