"""Worker processes that warm up side by side, and then are timed one at a time.

Compiling and cuDNN's search take seconds a layer, and the search is remembered only by the process that made
it. So a case is timed by the worker that warmed it up, while all the others wait.
"""

import multiprocessing
import os
import signal
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any

from gpu_cases import Case, Measured, measure, start_worker, warm_up

OUT_OF_TIME = "out of time"
LAST_START = 15  # seconds before the warm-up's deadline. To stop a worker loses all the cases that it holds


class Worker:
    def __init__(self, device: str, memory_share: float) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork
        self.executor = ProcessPoolExecutor(1, context)
        self.pid = self.executor.submit(os.getpid).result()
        self.executor.submit(start_worker, device, memory_share).result()
        self.is_stopped = False

    def call(self, function: Callable[[Case], Any], case: Case, deadline: float) -> Any:
        """A call that passes the deadline stops the worker, so that it leaves the card to the others."""
        if self.is_stopped or time.monotonic() > deadline:
            raise TimeoutError(OUT_OF_TIME)
        future = self.executor.submit(function, case)
        if wait([future], deadline - time.monotonic()).not_done:
            self.stop()
            raise TimeoutError(OUT_OF_TIME)
        return future.result()

    def stop(self) -> None:
        if not self.is_stopped:
            self.is_stopped = True
            with suppress(ProcessLookupError):  # it may have crashed
                os.kill(self.pid, signal.SIGKILL)
            self.executor.shutdown()


def measure_cases(
    cases: list[Case], processes: int, warm_up_deadline: float, deadline: float
) -> tuple[list[Measured], dict[Case, str]]:
    """What was measured, and why each other case was not. Deadlines are values of `time.monotonic`."""
    pending = deque(cases)
    workers: list[Worker] = []
    owners: dict[Case, Worker] = {}
    failures: dict[Case, str] = {}

    def warm_up_pending() -> None:
        worker = None
        while time.monotonic() < warm_up_deadline - LAST_START:
            try:
                case = pending.popleft()
            except IndexError:
                return
            try:
                if worker is None:
                    worker = Worker(case.device, 0.85 / processes)
                    workers.append(worker)
                worker.call(warm_up, case, warm_up_deadline)
                owners[case] = worker
            except Exception as error:
                failures[case] = _describe(error)
                worker = None  # after a CUDA error, a process can't use the card again

    results = []
    try:
        with ThreadPoolExecutor(processes) as threads:
            for _ in range(processes):
                threads.submit(warm_up_pending)
        for case in cases:
            if case not in owners:
                failures.setdefault(case, OUT_OF_TIME)
                continue
            try:
                results.append(owners[case].call(measure, case, deadline))
            except Exception as error:
                failures[case] = _describe(error)
    finally:
        for worker in workers:
            worker.stop()
    return results, failures


def _describe(error: Exception) -> str:
    """With the worker's traceback, which the executor hands over as the cause."""
    if isinstance(error, TimeoutError):
        return OUT_OF_TIME
    return f"{type(error).__name__}: {error}\n{error.__cause__ or ''}"
