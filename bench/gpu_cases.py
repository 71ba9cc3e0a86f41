"""What `make gpu` times: layers, training steps and tiny calls, beside cuDNN.

`warm_up` and `measure` run in the worker processes of gpu_workers.py.
"""

import copy
import gc
from typing import NamedTuple

import torch
from networks import preset_network, training_step
from peers import PASSES, check_same, layer_call, stock_layers, tiny_calls
from timing import Call, as_cuda_graph, time_in_turns
from torch import Tensor, nn
from workloads import BY_NAME, WORKLOADS

import fsconv

DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "tf32": torch.float32, "fp32": torch.float32}
STEP_BATCH = 20
SECONDS = 0.1  # for the rounds of one comparison; a GPU that has no other work is steady


class Case(NamedTuple):
    kind: str  # "layer", "step" or "tiny"
    name: str  # of the layer or the network
    precision: str
    layout: str
    batch: int
    device: str
    best_stock: bool = False  # whether a layer also meets the peers other than masked

    def __str__(self) -> str:
        return f"{self.name} {self.kind} {self.precision} {self.layout}"


class Measured(NamedTuple):
    case: Case
    seconds: dict[str, dict[str, float]]  # by what was run, such as a pass, and then by who ran it
    kernels: str = ""


def list_cases(
    precision: str, layout: str, batch: int, device: str, networks: list[str], best_stock: bool
) -> list[Case]:
    """The steps come first, since they take longest to warm up."""
    steps = [Case("step", name, precision, layout, min(batch, STEP_BATCH), device) for name in networks]
    layers = [Case("layer", name, precision, layout, batch, device, best_stock) for name in BY_NAME]
    return [*steps, *layers]


def tiny_case(device: str) -> Case:
    return Case("tiny", "tiny", "tf32", "contiguous", 1, device)


def family_of(case: Case) -> str:
    return next(family for family, layers in WORKLOADS.items() if BY_NAME[case.name] in layers)


def start_worker(device: str, memory_share: float) -> None:
    torch.set_num_threads(1)
    torch.backends.cudnn.benchmark = True
    if device == "cuda":
        torch.cuda.set_stream(torch.cuda.Stream())  # the default stream can't be captured
        # cuDNN's search would take all free memory as its workspace, and leave the other workers none.
        torch.cuda.set_per_process_memory_fraction(memory_share)


def warm_up(case: Case) -> None:
    """Compile our kernels and let cuDNN search for its own. Both are remembered by this process."""
    _set_precision(case)
    try:
        if case.kind == "layer":
            _warm_up_layer(case)
        else:
            _warm_up_calls(case)
    finally:
        _release_memory(case)


def measure(case: Case) -> Measured:
    """The caller sees to it that nothing else uses the card meanwhile."""
    _set_precision(case)
    if case.device == "cuda":
        torch.cuda.set_per_process_memory_fraction(1.0)
    try:
        return {"layer": _measure_layer, "step": _measure_step, "tiny": _measure_tiny}[case.kind](case)
    finally:
        _release_memory(case)


def _set_precision(case: Case) -> None:
    precision = "ieee" if case.precision == "fp32" else "tf32"
    torch.backends.cudnn.conv.fp32_precision = precision
    torch.backends.cuda.matmul.fp32_precision = precision


def _release_memory(case: Case) -> None:
    if case.device == "cuda":
        gc.collect()
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


def _layers(case: Case) -> tuple[dict[str, nn.Module], Tensor]:
    """Our layer and its peers, and their input. "cuDNN" is the masked layer's convolution alone."""
    workload = BY_NAME[case.name]
    dtype = DTYPES[case.precision]
    layer = workload.module(case.layout)
    peers = stock_layers(workload, layer, case.layout)
    bare = copy.deepcopy(peers["masked"])
    bare.mask = None  # its weight is zero under the holes already
    bare.bias = None
    modules = {"ours": layer, "cuDNN": bare, **(peers if case.best_stock else {"masked": peers["masked"]})}
    x = workload.input(case.batch, case.layout, case.device, dtype)
    return {name: module.to(case.device, dtype) for name, module in modules.items()}, x


def _warm_up_layer(case: Case) -> None:
    modules, x = _layers(case)
    with torch.no_grad():
        check_same(str(case), modules["ours"](x), modules["masked"](x))
    modules.pop("shifted", None)  # it has nothing to compile, and needs more than a worker's share of memory
    for module in modules.values():
        for one_pass in PASSES:
            layer_call(module, x, one_pass)()


def _warm_up_calls(case: Case) -> None:
    calls = _steps(case) if case.kind == "step" else tiny_calls(case.batch, "all", case.device)
    for call in calls.values():
        call()


def _time_from_graphs(calls: dict[str, Call], device: str) -> dict[str, float]:
    if device == "cuda":
        calls = {name: as_cuda_graph(call) for name, call in calls.items()}
    return time_in_turns(calls, SECONDS, device)


def _measure_layer(case: Case) -> Measured:
    modules, x = _layers(case)
    passes = fsconv.backends.explain(modules["ours"], x).passes
    kernels = "; ".join(f"{one.name}: {one.backend} {one.kernel} {one.tile}".rstrip() for one in passes)
    seconds = {}
    for one_pass in PASSES:
        calls = {name: layer_call(module, x, one_pass) for name, module in modules.items()}
        seconds[one_pass] = _time_from_graphs(calls, case.device)
    return Measured(case, seconds, kernels)


def _steps(case: Case) -> dict[str, Call]:
    ours = preset_network(case.name)
    masked = fsconv.models.masked_twin(ours)
    if case.layout == "channels-last":
        masked.to(memory_format=torch.channels_last)
    x = torch.randn(case.batch, *ours.input_size, device=case.device)
    dtype = DTYPES[case.precision]
    nets = {"ours": ours, "masked": masked}
    return {name: training_step(net.to(case.device), x, dtype) for name, net in nets.items()}


def _measure_step(case: Case) -> Measured:
    steps = _steps(case)
    eager = time_in_turns(steps, 5 * SECONDS, case.device)
    return Measured(case, {"eager": eager, "from a graph": _time_from_graphs(steps, case.device)})


def _measure_tiny(case: Case) -> Measured:
    seconds = {
        title: time_in_turns(tiny_calls(case.batch, passes, case.device), 5 * SECONDS, case.device)
        for title, passes in {"forward": "forward", "forward and backward": "all"}.items()
    }
    return Measured(case, seconds)
