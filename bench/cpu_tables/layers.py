"""Single layers, against the masked layer and the best stock way to run it."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from matplotlib.figure import Figure
from networks import NETWORKS
from peers import PASSES, check_same, layer_call, stock_layers
from random_layers import draw
from report import Row, milliseconds, speed_up
from timing import time_call, time_in_turns
from workloads import BY_NAME, LAYOUTS, WORKLOADS, Workload

import fsconv
from cpu_tables import Run
from fsconv.backends import cpu

BATCH = 20
FEW_HOLES = ("full box", "causal mask", "hexagon", "wingbeat 4", "wingbeat 5", "gene 2", "gene 3")
MAX_EMULATED_FLOPS = 1e9  # of a masked pass in bfloat16, on a CPU that has no instructions for it


class Result(NamedTuple):
    seconds: float  # ours
    masked: float  # our speed-up over the masked layer
    best: float  # and over the fastest peer

    def pair(self) -> str:
        return f"{speed_up(self.masked)} / {speed_up(self.best)}"


def time_layer(
    run: Run, workload: Workload, batch: int, layout: str, passes: str = "all", autocast: str = "neither"
) -> Result:
    """`autocast` says who runs in bfloat16: "neither", "ours" or "both"."""
    batch = run.size(batch, smoke=1)
    x = workload.input(batch, layout)
    layer = workload.module(layout)
    modules = {"ours": layer, **stock_layers(workload, layer, layout)}
    in_bfloat16 = {name: autocast == "both" or autocast == name for name in modules}

    outputs = {name: layer_call(modules[name], x[:1], "forward", in_bfloat16[name])() for name in modules}
    for name, output in outputs.items():
        check_same(f"{workload.name}, {name}", outputs["ours"], output)

    if "dilated" in modules:  # oneDNN can fall back to code that takes minutes on a whole batch
        masked, dilated = (
            time_call(layer_call(modules[name], x[:1], passes, in_bfloat16[name]))
            for name in ("masked", "dilated")
        )
        if dilated > 2 * masked and dilated * batch > 1:
            del modules["dilated"]

    calls = {name: layer_call(module, x, passes, in_bfloat16[name]) for name, module in modules.items()}
    seconds = time_in_turns(calls, run.seconds)
    ours = seconds.pop("ours")
    return Result(ours, seconds["masked"] / ours, min(seconds.values()) / ours)


def geometric_mean(results: Iterable[Result]) -> Result:
    return Result(*map(statistics.geometric_mean, zip(*results, strict=True)))


def peak_flops(run: Run) -> float:
    """FLOP/s of bare multiply-adds on all threads. The best of several tries, since noise only lowers it."""
    multiply_add = getattr(cpu, "fma_peak", None) or cpu.burn  # its name in release 0.2.0
    rounds = 2_000_000
    seconds = min(time_call(lambda: multiply_add(rounds)) for _ in range(run.size(100, smoke=1)))
    peak = multiply_add(rounds) / seconds
    run.notes.append(f"The peak was {peak / 1e9:.0f} GFLOP/s.")
    return peak


def shares_of_peak(run: Run, workload: Workload, seconds_a_pass: float, peak: float) -> Row:
    batch = run.size(BATCH, smoke=1)
    return {
        "Of peak": f"{workload.flops(batch) / seconds_a_pass / peak:.0%}",
        "Inside": f"{workload.flops(batch, inside=True) / seconds_a_pass / peak:.0%}",
    }


def ratio_cells(result: Result) -> Row:
    return {"x masked": speed_up(result.masked), "x best stock": speed_up(result.best)}


def by_name(*families: str) -> dict[str, Workload]:
    return {workload.name: workload for family in families for workload in WORKLOADS[family]}


def network_layers(run: Run, layout: str, results: dict[str, Result]) -> Iterator[Row]:
    """Fills `results`, by the layer's name."""
    peak = peak_flops(run)
    for name, workload in run.cases(by_name(*NETWORKS)):
        result = results[name] = time_layer(run, workload, BATCH, layout)
        shares = shares_of_peak(run, workload, result.seconds / len(PASSES), peak)
        yield {"Layer": name, "ms": milliseconds(result.seconds), **shares, **ratio_cells(result)}
    for network in NETWORKS:
        if own := [results[name] for name in by_name(network) if name in results]:
            yield {"Layer": f"{network}, geometric mean", **ratio_cells(geometric_mean(own))}


def channels_last(run: Run) -> Iterator[Row]:
    results: dict[str, Result] = {}
    yield from network_layers(run, "channels-last", results)
    run.picture = bar_chart(results, f"Forward plus backward, batch {BATCH}, float32, channels-last")


def contiguous(run: Run) -> Iterator[Row]:
    return network_layers(run, "contiguous", {})


def bar_chart(results: dict[str, Result], title: str) -> Figure:
    """The bars start at 1x on a logarithmic axis, so that a loss points down."""
    figure = Figure(figsize=(7.2, 3), layout="constrained")
    axes = figure.subplots()
    places = np.arange(len(results))
    masked = np.array([result.masked for result in results.values()])
    best = np.array([result.best for result in results.values()])
    axes.bar(places - 0.2, masked - 1, width=0.4, bottom=1, label="against masked")
    axes.bar(places + 0.2, best - 1, width=0.4, bottom=1, label="against best stock")
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_yscale("log", base=2)
    axes.yaxis.set_major_formatter("{x:g}x")
    axes.set_xticks(places, list(results), rotation=50, horizontalalignment="right")
    axes.set(title=title, ylabel="speed-up")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    return figure


def single_passes(run: Run) -> Iterator[Row]:
    peak = peak_flops(run)
    for (name, workload), one_pass in itertools.product(run.cases(by_name("birdsong", "gene")), PASSES):
        results = {layout: time_layer(run, workload, BATCH, layout, one_pass) for layout in LAYOUTS}
        seconds = results["channels-last"].seconds
        row = {"Layer": name, "Pass": one_pass, "ms": milliseconds(seconds)}
        row |= shares_of_peak(run, workload, seconds, peak)
        yield row | {layout.capitalize(): result.pair() for layout, result in results.items()}


def grid(run: Run, workloads: dict[str, Workload], batches: Iterable[int], **options: str) -> Iterator[Row]:
    """A row for each layer, and a column for each batch size and layout. `options` are `time_layer`'s."""
    columns = defaultdict(list)
    for name, workload in run.cases(workloads):
        row = {"Layer": name}
        for batch, layout in itertools.product(batches, LAYOUTS):
            heading = f"Batch {batch}, {layout}"
            result = time_layer(run, workload, batch, layout, **options)
            columns[heading].append(result)
            row[heading] = result.pair()
        yield row
    means = {heading: geometric_mean(results).pair() for heading, results in columns.items()}
    yield {"Layer": "geometric mean", **means}


def other_shapes(run: Run) -> Iterator[Row]:
    return grid(run, by_name("other"), (1, BATCH))


def bfloat16(run: Run) -> Iterator[Row]:
    workloads = by_name("other")
    for row in grid(run, workloads, (1, BATCH), autocast="ours"):
        yield {"Peers in": "float32", **row}
    batches = (1, BATCH)
    if not torch.ops.mkldnn._is_mkldnn_bf16_supported():
        run.notes.append(
            "This CPU has no bfloat16 instructions, so the larger layers' peers stay in float32."
        )
        workloads = {name: layer for name, layer in workloads.items() if is_quick_to_emulate(layer)}
        batches = (1,)
    for row in grid(run, workloads, batches, autocast="both"):
        yield {"Peers in": "bfloat16", **row}


def is_quick_to_emulate(workload: Workload) -> bool:
    return workload.flops(1) * workload.shape.mask.size / len(workload.shape) <= MAX_EMULATED_FLOPS


def few_holes(run: Run) -> Iterator[Row]:
    return grid(run, {name: BY_NAME[name] for name in FEW_HOLES}, (BATCH,))


def depthwise_layers(shapes: dict[str, fsconv.Shape]) -> dict[str, Workload]:
    """Each shape, on the maps of an early and of a late stage of a network."""
    workloads = {}
    for (title, shape), (channels, size) in itertools.product(shapes.items(), ((96, 56), (384, 14))):
        name = f"{title}, {channels} channels of {size} x {size}"
        workloads[name] = Workload(name, shape, channels, channels, (size, size), groups=channels)
    return workloads


def depthwise(run: Run) -> Iterator[Row]:
    boxes = {f"{side}x{side} box": fsconv.shapes.box(side) for side in (7, 13, 21, 31)}
    return grid(run, depthwise_layers(boxes), (1, 8), passes="forward")


def depthwise_training(run: Run) -> Iterator[Row]:
    boxes = {f"{side}x{side} box": fsconv.shapes.box(side) for side in (7, 13)}
    return grid(run, depthwise_layers(boxes | {"51x51 cross": fsconv.shapes.cross(51)}), (2,))


def random_layers(run: Run) -> Iterator[Row]:
    run.notes.append(f"The seed was {run.seed}.")
    layers = [draw(run.seed, number) for number in range(50)]
    by_precision = defaultdict(dict)
    for name, layer in run.cases({layer.workload.name: layer for layer in layers}):
        autocast = "both" if layer.autocast else "neither"
        precision = "bfloat16 autocast" if layer.autocast else "float32"
        by_precision[precision][name] = time_layer(
            run, layer.workload, layer.batch, layer.layout, autocast=autocast
        )

    quantiles = {"least": 0, "lower quartile": 0.25, "median": 0.5, "upper quartile": 0.75, "most": 1}
    for precision, results in sorted(by_precision.items(), reverse=True):
        for statistic, share in quantiles.items():
            result = Result(*np.quantile(list(results.values()), share, axis=0))
            yield {"Layers": f"{len(results)} in {precision}: {statistic}", **ratio_cells(result)}
    for results in by_precision.values():
        for name, result in results.items():
            if result.best < 1:
                yield {"Layers": name, **ratio_cells(result), "ms": milliseconds(result.seconds)}
