"""The `fsconv` command: argument parsing and printing."""

import ctypes
import io
import os
import sys
from collections.abc import Sequence
from typing import Any

from fsconv.cli import commands
from fsconv.cli.parser import parse
from fsconv.data.errors import InputError
from fsconv.extras import MissingPackages, require
from fsconv.fields.registry import preset_class


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The exit status is 0, or 2 for bad input, or 130 after an interruption."""
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        _prepare_process()
        _run(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (InputError, MissingPackages) as error:
        return _fail(f"error: {error}", 2)
    except OSError as error:
        return _fail(f"error: {InputError(error.strerror or str(error), error.filename)}", 2)
    except (MemoryError, RuntimeError) as error:
        says_so = "out of memory" in str(error) or "allocate memory" in str(error)
        if isinstance(error, RuntimeError) and not says_so:
            raise
        return _fail("error: out of memory; try a smaller network or --micro-batch", 2)
    except KeyboardInterrupt:
        return _fail("interrupted; the same command goes on from where it can", 130)
    return 0


def _run(command: str, **arguments: Any) -> None:
    """Ask first for all the packages that the command will need, so that one line names them."""
    if command == "demo":
        require("sound")
        from fsconv.cli import demo

        demo.run(**arguments)
        return
    if "preset" in arguments:
        require(preset_class(arguments["preset"]).extra)
    getattr(commands, command)(**arguments)


def _prepare_process() -> None:
    """Settings of the whole process, which the library leaves to its caller."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a class name that the terminal cannot show
    if sys.platform == "linux" and hasattr(libc := ctypes.CDLL(None), "mallopt"):
        # glibc hands large blocks back as they are freed, and every step would fault its tensors in anew.
        trim_threshold, mmap_max = -1, -4
        libc.mallopt(trim_threshold, 2**31 - 1)
        libc.mallopt(mmap_max, 0)


def _fail(message: str, status: int) -> int:
    print(f"fsconv: {message}", file=sys.stderr)
    return status
