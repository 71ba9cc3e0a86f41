"""The `fsconv` command: argument parsing and printing."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence

from fsconv.cli import commands
from fsconv.cli.parser import parse
from fsconv.data.errors import InputError


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command. The exit status is 0, or 2 for bad input, or 130 after an interruption."""
    try:
        arguments = parse(sys.argv[1:] if argv is None else argv)
        getattr(commands, arguments.pop("command"))(**arguments)
        sys.stdout.flush()
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except InputError as error:
        return _fail(f"error: {error}", 2)
    except OSError as error:
        return _fail(f"error: {InputError(error.strerror or str(error), error.filename)}", 2)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not any(
            s in str(error) for s in ("out of memory", "allocate memory")
        ):
            raise
        return _fail("error: out of memory; try a smaller network or --micro-batch", 2)
    except KeyboardInterrupt:
        return _fail("interrupted; the same command goes on from where it can", 130)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"fsconv: {message}", file=sys.stderr)
    return status
