"""Times fsconv on the CPU, and writes the tables and pictures of docs/performance.md.

Each table replaces only itself. Nothing is written after --smoke or --only, or when PYTHONPATH leads to
another checkout's fsconv, unless --page names a page.
"""

import argparse
import os
import pkgutil
import shlex
import sys
import tempfile
import time
import traceback
from pathlib import Path

import cpuinfo
import torch
from cpu_tables import HEADLINE, TABLES, Run
from report import find_block, markdown, replace_block

import fsconv
from fsconv.backends import cpu

ROOT = Path(__file__).resolve().parents[1]


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    names = f"any of {', '.join(TABLES)}; or all. The default is {', '.join(HEADLINE)}"
    parser.add_argument("tables", nargs="*", metavar="TABLE", default=HEADLINE, help=names)
    parser.add_argument("--seconds", type=float, default=0.5, help="for the rounds of one case (default 0.5)")
    parser.add_argument("--seed", type=int, default=21, help="of the random layers (default 21)")
    parser.add_argument("--only", default="", metavar="TEXT", help="the cases with this text in their name")
    parser.add_argument("--smoke", action="store_true", help="one small case a table, to try the harness")
    parser.add_argument("--page", type=Path, help="a copy of the page to write to, with images/ beside it")
    return parser


def describe_machine() -> str:
    processor = cpuinfo.get_cpu_info().get("brand_raw", "an unknown CPU")
    threads = f"{torch.get_num_threads()} threads"
    if policy := os.environ.get("OMP_WAIT_POLICY"):  # it changes the time of short calls several times over
        threads += f" (`OMP_WAIT_POLICY={policy}`)"
    return f"{threads} of {processor} ({cpu.instruction_set()}), torch {torch.__version__}"


def command_for(name: str, options: argparse.Namespace) -> str:
    """The command that repeats one table."""
    words = [name]
    for option in ("seconds", "seed", "only"):
        if getattr(options, option) != make_parser().get_default(option):
            words += [f"--{option}", str(getattr(options, option))]
    if options.smoke:
        words.append("--smoke")
    return f'make bench ARGS="{shlex.join(words)}"'


def run_table(name: str, options: argparse.Namespace, machine: str, page: Path | None) -> None:
    torch.manual_seed(0)
    make_rows = pkgutil.resolve_name(f"cpu_tables.{TABLES[name]}")
    with tempfile.TemporaryDirectory() as folder:
        seconds = 0 if options.smoke else options.seconds
        run = Run(Path(folder), seconds, options.seed, options.only, options.smoke)
        rows = []
        for row in make_rows(run):
            rows.append(row)
            print(f"  {'  '.join(row.values())}", file=sys.stderr, flush=True)

    caption = " ".join([f"`{command_for(name, options)}`, on {machine}.", *run.notes])
    content = f"{markdown(rows)}\n\n{caption}"
    print(f"\n{content}\n", flush=True)
    if page is None:
        return
    if run.picture is not None:
        (page.parent / "images").mkdir(exist_ok=True)
        run.picture.savefig(page.parent / "images" / f"{name}.png", dpi=100)
        content = f"![The speed-ups of the table below, as bars](images/{name}.png)\n\n{content}"
    replace_block(page, name, content)


def choose_page(options: argparse.Namespace) -> Path | None:
    """Only whole tables of this checkout's own fsconv belong in its docs."""
    is_own = Path(fsconv.__file__).resolve().parents[1] == ROOT
    if options.page is None and is_own and not options.smoke and not options.only:
        return ROOT / "docs" / "performance.md"
    return options.page


def main(arguments: list[str] | None = None) -> int:
    parser = make_parser()
    options = parser.parse_intermixed_args(arguments)
    names = list(TABLES) if "all" in options.tables else options.tables
    page = choose_page(options)
    for name in names:
        if name not in TABLES:
            parser.error(f"there is no table {name!r}; choose from {', '.join(TABLES)}")
        try:
            if page is not None:
                find_block(page.read_text(encoding="utf-8"), name)
        except (OSError, ValueError) as error:
            parser.error(f"{page}: {error}")

    print(f"Timing {Path(fsconv.__file__).parent}, and writing to {page or 'no page'}.", flush=True)
    machine = describe_machine()
    failed = []
    for name in names:
        start = time.monotonic()
        try:
            run_table(name, options, machine, page)
        except Exception:  # a long run goes on to the other tables
            traceback.print_exc()
            failed.append(name)
        print(f"{name} took {time.monotonic() - start:.0f} s.", flush=True)
    if failed:
        print(f"FAILED, and left as they were: {', '.join(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
