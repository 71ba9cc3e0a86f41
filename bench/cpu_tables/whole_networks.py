"""The presets' networks, against stock networks that compute the same."""

import copy
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import onnxruntime
import torch
from memory import added_bytes
from networks import NETWORKS, preset_network, training_step
from peers import layer_call, stock_layers
from report import Row, megabytes, milliseconds, speed_up
from timing import Call, time_in_turns
from torch import Tensor, nn
from workloads import WORKLOADS

import fsconv
from cpu_tables import Run

BATCH = 20
CASES = {name: name for name in NETWORKS}


def masked_forms(run: Run, net: nn.Module) -> dict[str, nn.Module]:
    """The masked network: "eager" in the usual layout, "contiguous" if that is another, and "compiled"."""
    forms = {"eager": fsconv.models.masked_twin(net)}
    if len(net.input_size) > 2:  # torch has no channels-last 1D convolution
        forms["contiguous"] = copy.deepcopy(forms["eager"])
        forms["eager"].to(memory_format=torch.channels_last)
    torch.compiler.reset()
    compiler = run.size("inductor", smoke="eager")
    return forms | {"compiled": torch.compile(copy.deepcopy(forms["eager"]), backend=compiler)}


def best_stock_network(name: str, net: nn.Module, batch: int, passes: str) -> nn.Module:
    """The masked network, with each convolution run in the fastest stock way for that layer."""
    layout = "contiguous" if name == "gene" else "channels-last"
    twin = fsconv.models.masked_twin(net)
    for workload, path, twin_path in zip(WORKLOADS[name], convolutions(net), convolutions(twin), strict=True):
        layer = workload.module(layout)
        layer.load_state_dict(net.get_submodule(path).state_dict())
        peers = stock_layers(workload, layer, layout)
        x = workload.input(min(batch, 2), layout)
        seconds = time_in_turns({way: layer_call(peer, x, passes) for way, peer in peers.items()}, 0)
        twin.set_submodule(twin_path, peers[min(seconds, key=seconds.get)])
    return twin


def convolutions(net: nn.Module) -> list[str]:
    """Their paths. No other layer of these networks has a parameter of more than two axes."""
    return [name.removesuffix(".weight") for name, weight in net.named_parameters() if weight.ndim > 2]


def time_steps(run: Run, nets: dict[str, nn.Module], batch: int) -> tuple[dict[str, float], Row]:
    """The seconds of each network's training step, and cells with the memory of its forward pass."""
    x = torch.randn(batch, *nets["ours"].input_size)
    steps = {form: training_step(net, x) for form, net in nets.items()}
    steps["compiled"]()  # compiles it
    seconds = time_in_turns(steps, run.seconds)
    headings = {"ours": "MB", "eager": "The peer's MB, eager", "compiled": "Compiled"}
    memory = {heading: megabytes(added_bytes(partial(nets[form], x))) for form, heading in headings.items()}
    return seconds, memory


def speed_cells(seconds: dict[str, float]) -> Row:
    masked = min(seconds[form] for form in ("eager", "contiguous", "compiled") if form in seconds)
    return {
        "ms": milliseconds(seconds["ours"]),
        "x masked": speed_up(masked / seconds["ours"]),
        "x best stock": speed_up(min(masked, seconds["best stock"]) / seconds["ours"]),
    }


def training(run: Run) -> Iterator[Row]:
    batch = run.size(BATCH, smoke=1)
    for name, _ in run.cases(CASES):
        net = preset_network(name)
        best_stock = best_stock_network(name, net, batch, "all")
        seconds, memory = time_steps(
            run, {"ours": net, "best stock": best_stock, **masked_forms(run, net)}, batch
        )
        yield {"Network": name, **speed_cells(seconds), **memory}


def plain_network(run: Run) -> Iterator[Row]:
    plain = masked_forms(run, preset_network("birdsong", shapes=[3] * 8))
    seconds, memory = time_steps(run, {"ours": preset_network("birdsong"), **plain}, run.size(BATCH, smoke=1))
    ours = seconds.pop("ours")
    ratio = speed_up(min(seconds.values()) / ours)
    yield {"Network": "birdsong", "ms": milliseconds(ours), "x plain 3x3": ratio, **memory}


def onnx_runtime_call(net: nn.Module, x: Tensor, path: Path) -> Call:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the exporter's own deprecations
        torch.onnx.export(net, (x,), path, input_names=["x"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry("session.force_spinning_stop", "1")  # idle threads slow the next in turn
    return partial(onnxruntime.InferenceSession(path, options).run, None, {"x": x.numpy()})


def frozen(net: nn.Module) -> nn.Module:
    """A frozen copy. Release 0.2.0, which can be timed too, has no `freeze`."""
    return fsconv.freeze(copy.deepcopy(net)) if hasattr(fsconv, "freeze") else net


def inference(run: Run, batch: int) -> Iterator[Row]:
    for name, _ in run.cases(CASES):
        net = preset_network(name).eval()
        x = torch.randn(batch, *net.input_size)
        nets = {"ours": frozen(net), "best stock": best_stock_network(name, net, batch, "forward")}
        nets |= masked_forms(run, net)
        calls = {form: partial(module, x) for form, module in nets.items()}
        exported = fsconv.models.masked_twin(net).eval()
        calls["onnx"] = onnx_runtime_call(exported, x, run.folder / f"{name}.onnx")
        with torch.no_grad():
            calls["compiled"]()  # compiles it
            seconds = time_in_turns(calls, run.seconds)
        against_onnx = speed_up(seconds["onnx"] / seconds["ours"])
        yield {"Network": name, **speed_cells(seconds), "x ONNX Runtime": against_onnx}


def inference_alone(run: Run) -> Iterator[Row]:
    return inference(run, batch=1)


def inference_in_batches(run: Run) -> Iterator[Row]:
    return inference(run, run.size(BATCH, smoke=2))
