"""The recipes that are about speed. Their code comes from docs/recipes.md, so the table times just that."""

import copy
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from peers import check_same, layer_call
from report import Row, milliseconds, speed_up
from timing import time_in_turns
from torch import Tensor, nn

from cpu_tables import Run
from fsconv import shapes

PAGE = Path(__file__).resolve().parents[2] / "docs" / "recipes.md"
MODES = {"inference": "forward", "training": "all"}
LAYOUTS = {"contiguous": torch.contiguous_format, "channels-last": torch.channels_last}
SLAK_STAGES = [(96, 56, 51), (192, 28, 49), (384, 14, 47), (768, 7, 13)]  # channels, side, kernel's length


def recipes(run: Run) -> Iterator[Row]:
    for name, make_rows in {"gather": gather_rows, "branches": branch_rows}.items():
        if run.only in name:
            yield from make_rows(run)


def run_recipe(heading: str) -> dict[str, Any]:
    """The names that the first example under a heading defines."""
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1]
    names: dict[str, Any] = {"__name__": "recipe"}
    exec(re.findall(r"```python\n(.*?)```", section, re.DOTALL)[0], names)
    return names


def compare(run: Run, name: str, mode: str, ours: nn.Module, before: nn.Module, x: Tensor) -> Row:
    with torch.no_grad():
        check_same(name, ours(x), before(x))
    modules = {"ours": ours, "before": before}
    calls = {key: layer_call(copy.deepcopy(module), x, MODES[mode]) for key, module in modules.items()}
    seconds = time_in_turns(calls, run.seconds)
    return {
        "Case": name,
        "Mode": mode,
        "ms": milliseconds(seconds["ours"]),
        "x before": speed_up(seconds["before"] / seconds["ours"]),
    }


class ChannelsToEnd(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return x.permute(0, 2, 3, 1)


def gather_rows(run: Run) -> Iterator[Row]:
    recipe = run_recipe("`unfold`, gather and `Linear` as one layer")
    x = torch.randn(1, 1, *run.size((512, 768), smoke=(8, 8)))
    earlier = shapes.causal(9, centre=False).offsets
    nearest = sorted(range(len(earlier)), key=lambda index: earlier[index][0] ** 2 + earlier[index][1] ** 2)
    for count in run.size((8, 24), smoke=(8,)):
        gathering = recipe["Gathering"](9, sorted(nearest[:count]), count)
        layer = nn.Sequential(recipe["as_one_layer"](gathering), ChannelsToEnd())
        rest = nn.Sequential(nn.ReLU(), nn.Linear(count, count), nn.ReLU(), nn.Linear(count, 2))
        for mode in MODES:
            yield compare(run, f"Gather of {count} neighbours", mode, layer, gathering, x)
        for mode in MODES:
            ours, peer = nn.Sequential(layer, rest), nn.Sequential(gathering, rest)
            yield compare(run, f"Context model of {count} neighbours", mode, ours, peer, x)


def branch_rows(run: Run) -> Iterator[Row]:
    recipe = run_recipe("Parallel branches as one cross")
    for channels, side, length in run.size(SLAK_STAGES, smoke=[(4, 8, 7)]):
        branches = recipe["Branches"](channels, length, 5).eval()
        layer = recipe["as_one_cross"](branches)
        x = torch.randn(run.size(8, smoke=1), channels, side, side)
        for layout, memory_format in LAYOUTS.items():
            name = f"Branches of {length}x5, {channels} channels of {side}x{side}, {layout}"
            ours, before, x = (each.to(memory_format=memory_format) for each in (layer, branches, x))
            yield compare(run, name, "inference", ours, before, x)
