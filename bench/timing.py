"""The one timer, for the CPU and for CUDA."""

import random
import statistics
import time
from collections.abc import Callable, Mapping

import torch

Call = Callable[[], object]

LONG_CALL = 3.0  # seconds. Such a call evens out its own noise, and its set-up is a negligible part of it
BURST = 0.005  # seconds. Shorter calls are repeated, so that the clock and the wait for a GPU don't count
SHORT_CALL = 20 * BURST  # up to here, set-up or the page faults of fresh memory can be most of a call
MIN_ROUNDS = 3
WARM_UP_CALLS = 4  # malloc can take that many to hand a peer's freed memory back, which takes milliseconds


def time_call(call: Call, repeats: int = 1, device: str = "cpu") -> float:
    """The mean seconds of `repeats` calls in a row, until the device has finished them."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def time_in_turns(calls: Mapping[str, Call], seconds: float, device: str = "cpu") -> dict[str, float]:
    """The median seconds of each call. They take turns, so that all of them meet the same noise.

    The first call of each is a warm-up, unless it takes longer than LONG_CALL: then it is the only one. So
    whatever compiles on its first call must have been called before. The others take turns for about
    `seconds` in all, and for at least MIN_ROUNDS rounds.

    A call pays for the state in which the one before it left the heap: in a fixed order, whichever follows
    the peer that frees the most would look slowest. So each round has its own order, and a short call runs
    untimed at the start of its turn.
    """
    first = {name: time_call(call, device=device) for name, call in calls.items()}
    samples: dict[str, list[float]] = {name: [] for name in calls if first[name] <= LONG_CALL}

    stop = time.perf_counter() + seconds
    shuffler = random.Random(0)
    rounds = 0
    while samples and (rounds < MIN_ROUNDS or time.perf_counter() < stop):
        for name, times in shuffler.sample(list(samples.items()), len(samples)):
            latest = times[-1] if times else first[name]  # a first call can be mostly lazy imports
            repeats = _warm_up(calls[name], device) if latest <= SHORT_CALL else 1
            times.append(time_call(calls[name], repeats, device))
        rounds += 1
    return first | {name: statistics.median(times) for name, times in samples.items()}


def _warm_up(call: Call, device: str) -> int:
    """Runs the call a few times, and returns how many calls fill a burst."""
    times = [time_call(call, device=device)]
    while len(times) < WARM_UP_CALLS and sum(times) < WARM_UP_CALLS * BURST:
        times.append(time_call(call, device=device))
    return max(1, round(BURST / min(times)))


def as_cuda_graph(call: Call) -> Call:
    """A replay of the call's kernels, which takes the host out of its time.

    The current stream must not be the default one, which can't be captured. A backward pass runs on the
    stream of its forward pass, so that one must have run on the current stream too.
    """
    for _ in range(2):  # compiling and cuDNN's search can't be captured
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        call()
    return lambda keeps_tensors_alive=call: graph.replay()
