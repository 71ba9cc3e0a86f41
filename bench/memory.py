"""The one memory meter: the peak resident size, as Linux counts it. Elsewhere it gives NaN.

`python bench/memory.py MODULE ARGUMENTS...` runs a module as `python -m` does, and then prints its peak.
This file imports no torch, so that it adds nothing to that figure.
"""

import ctypes
import gc
import math
import runpy
import sys
from collections.abc import Callable
from pathlib import Path


def peak_bytes() -> float:
    """The most memory that this process has held."""
    if sys.platform != "linux":
        return math.nan
    fields = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return 1024 * int(fields["VmHWM"].removesuffix("kB"))


def added_bytes(call: Callable[[], object]) -> float:
    """The most memory that a call holds at once, beyond what the process held before it."""
    if sys.platform != "linux":
        return math.nan
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed pages, unseen
    Path("/proc/self/clear_refs").write_text("5")  # lowers the peak to the present size
    before = peak_bytes()
    call()
    return peak_bytes() - before


if __name__ == "__main__":
    del sys.argv[0]
    try:
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    finally:
        print(f"\npeak bytes: {peak_bytes()}")
