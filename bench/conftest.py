"""Times a function beside its peers, turn by turn, so that all of them meet the same noise."""

import statistics
import time
from collections import defaultdict

import pytest
import torch
from report import Result, print_tables

from fsconv.backends import cpu

RESULTS = []
PEAKS = []


def pytest_addoption(parser):
    parser.addoption("--seed", type=int, default=2, help="of the random layers")
    parser.addoption("--seconds", type=float, default=0.6, help="to spend on a case, beyond its 3 rounds")


def timed(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def measure_peak():
    """FLOP/s of bare multiply-adds on all threads."""
    start = time.perf_counter()
    return cpu.burn(1_000_000) / (time.perf_counter() - start)


@pytest.fixture
def race(benchmark, request):
    """race(ours, peers) gives the median seconds of "ours" and of each peer.

    With `table`, the result also gets a row in that table of the summary.
    """

    def run(ours, peers, table=None, **row):
        warm_up = sum(timed(function) for function in (ours, *peers.values()))
        times = defaultdict(list)

        def peers_turn():
            if row.get("flops"):
                PEAKS.append(measure_peak())
            for name, peer in peers.items():
                times[name].append(timed(peer))

        rounds = min(200, 3 + int(request.config.getoption("seconds") / warm_up))
        benchmark.pedantic(lambda: times["ours"].append(timed(ours)), setup=peers_turn, rounds=rounds)
        medians = {name: statistics.median(seconds) for name, seconds in times.items()}
        benchmark.extra_info.update(medians)
        if table:
            RESULTS.append(Result(table, medians, **row))
        return medians

    return run


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter):
    if RESULTS:
        write = terminalreporter.write_line
        peak = statistics.quantiles(PEAKS, n=10)[-1] if len(PEAKS) > 1 else measure_peak()
        threads = torch.get_num_threads()
        write(
            f"\ntorch {torch.__version__}, {cpu.instruction_set()}, {threads} threads, peak {peak / 1e9:.0f} GFLOP/s"
        )
        print_tables(RESULTS, peak, write)
