"""The tables of `make gpu`."""

from collections import defaultdict
from collections.abc import Iterator
from statistics import geometric_mean

from gpu_cases import Measured, family_of
from report import Row, markdown, microseconds, milliseconds, number, speed_up
from workloads import BY_NAME


def total_seconds(result: Measured, who: str) -> float:
    return sum(seconds[who] for seconds in result.seconds.values())


def speed_ups(result: Measured) -> dict[str, float]:
    """Of the three passes together, by the heading of the column."""
    ours = total_seconds(result, "ours")
    ratios = {f"x {peer}": total_seconds(result, peer) / ours for peer in ("cuDNN", "masked")}
    if result.case.best_stock:
        peers = result.seconds["forward"].keys() - {"ours", "cuDNN"}
        ratios["x best stock"] = min(total_seconds(result, peer) for peer in peers) / ours
    return ratios


def layer_rows(results: list[Measured]) -> Iterator[Row]:
    wide_layers = defaultdict(list)
    for result in results:
        workload = BY_NAME[result.case.name]
        row = {"Layer": workload.name}
        for who in ("ours", "cuDNN"):
            row[f"µs, {who}"] = " / ".join(microseconds(seconds[who]) for seconds in result.seconds.values())
        flops = len(result.seconds) * workload.flops(result.case.batch)
        row["TFLOP/s"] = number(flops / total_seconds(result, "ours") / 1e12)
        ratios = speed_ups(result)
        yield row | {heading: speed_up(ratio) for heading, ratio in ratios.items()}
        family = family_of(result.case)
        if family != "other" and workload.name != f"{family} 1":
            wide_layers[family].append(ratios)
    for family, rows in wide_layers.items():
        means = {heading: speed_up(geometric_mean(row[heading] for row in rows)) for heading in rows[0]}
        yield {"Layer": f"{family} after 1, mean", **means}


def call_rows(results: list[Measured]) -> Iterator[Row]:
    for result in results:
        case = result.case
        title = "tiny call" if case.kind == "tiny" else f"{case.name} step, batch {case.batch}"
        if case.kind == "step":
            title += f", {case.precision}, {case.layout}"
        for how, seconds in result.seconds.items():
            row = {"Wall time": f"{title}, {how}", "ms": milliseconds(seconds["ours"])}
            row["x masked"] = speed_up(seconds["masked"] / seconds["ours"])
            if "bare" in seconds:
                row["x cuDNN"] = speed_up(seconds["bare"] / seconds["ours"])
            yield row


def timing_tables(results: list[Measured]) -> str:
    layers = defaultdict(list)
    calls = []
    for result in results:
        case = result.case
        if case.kind == "layer":
            layers[f"Batch {case.batch}, {case.precision}, {case.layout}"].append(result)
        else:
            calls.append(result)
    legend = (
        "forward / input gradient / weight gradient, from CUDA graphs.\n"
        "Speed-ups are of their sum, and means are geometric. cuDNN is the bare convolution on the masked\n"
        "weight; masked also applies the mask and the bias."
    )
    tables = [f"{title}: {legend}\n\n{markdown(layer_rows(rows))}" for title, rows in layers.items()]
    if calls:
        tables.append(markdown(call_rows(calls)))
    return "\n\n".join(tables)


def kernel_list(results: list[Measured]) -> str:
    return "\n".join(f"{result.case}: {result.kernels}" for result in results if result.kernels)
