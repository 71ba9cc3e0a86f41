"""The GPU benchmark's cases: forward plus backward beside cuDNN on the masked dense weight."""

import statistics
import time
from typing import NamedTuple

import torch
import torch.nn.functional as F
from test_layers import one_pass
from workloads import LAYOUTS, WORKLOADS, contenders, laid_out

import fsconv

DTYPES = {"bf16": torch.bfloat16, "TF32": torch.float32}
CLASSES = 20
ROUNDS = 7


class Case(NamedTuple):
    family: str
    layer: int | None  # None for a training step of the whole network
    precision: str
    layout: str
    graph: bool = False

    @property
    def words(self):
        return {self.family, "step" if self.layer is None else "layer", self.precision, self.layout}


def all_cases():
    """Those with a target first, in case time runs out."""
    settings = [(precision, layout) for layout in reversed(LAYOUTS) for precision in DTYPES]

    def layers(*families):
        return [Case(f, i, *s) for s in settings for f in families for i in range(len(WORKLOADS[f]))]

    networks = [
        Case(f, None, *s, g) for s in settings for f in ("birdsong", "wingbeat") for g in (True, False)
    ]
    return layers("birdsong", "wingbeat") + networks + layers("gene", "other")


def seconds_each(functions, device):
    """Median seconds a call, turn by turn. Calls come in bursts, so launches hide behind earlier work."""

    def burst(function, calls):
        synchronize = torch.get_device_module(device).synchronize
        synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            function()
        synchronize()
        return (time.perf_counter() - start) / calls

    for function in functions:
        burst(function, 2)  # compiling, and cuDNN's search
    calls = [max(1, int(0.01 / burst(function, 1))) for function in functions]
    rounds = [[burst(*turn) for turn in zip(functions, calls, strict=True)] for _ in range(ROUNDS)]
    return [statistics.median(seconds) for seconds in zip(*rounds, strict=True)]


def copy_bandwidth(device):
    """Bytes read plus bytes written a second."""
    source = torch.randn(2**27 if device == "cuda" else 2**20, device=device)
    target = torch.empty_like(source)
    return 2 * source.nbytes / seconds_each([lambda: target.copy_(source)], device)[0]


def layer_steps(case, device, batch, peer):
    workload, dtype = WORKLOADS[case.family][case.layer], DTYPES[case.precision]
    layer, peers = contenders(workload, case.layout)
    size = (batch, workload.in_channels, *workload.size)
    x = laid_out(torch.randn(size, device=device, dtype=dtype), case.layout)
    modules = [layer, peers["masked"]] if peer else [layer]
    steps, outs = zip(*(one_pass(module.to(device, dtype), x, "all") for module in modules), strict=True)
    assert (outs[0] - outs[-1]).abs().max() < 0.1, f"{workload.name} differs from the masked layer"
    facts = {
        "name": workload.name,
        "flops": 3 * workload.flops(batch)[0],
        "bytes": 3 * (x.nbytes + outs[0].nbytes),
    }
    return steps, facts


def training_step(net, case, x, labels):
    net.to(
        x.device,
        memory_format=torch.channels_last if case.layout == "channels-last" else torch.contiguous_format,
    )
    optimizer = torch.optim.Adam(net.parameters(), 1e-4, fused=True, capturable=x.is_cuda)

    def step():
        optimizer.zero_grad()
        with torch.autocast(x.device.type, torch.bfloat16, case.precision == "bf16", cache_enabled=False):
            loss = F.cross_entropy(net(x), labels)
        loss.backward()
        optimizer.step()

    if not (case.graph and x.is_cuda):
        return step
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(3):
            step()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        step()
    return lambda keeps_tensors_alive=step: graph.replay()


def network_steps(case, device, batch, peer):
    layers = WORKLOADS[case.family]
    net = getattr(fsconv.models, f"{case.family}_net")([layer.shape for layer in layers], CLASSES)
    nets = [net, fsconv.models.masked_twin(net)] if peer else [net]
    x = torch.randn(batch, 1, *layers[0].size, device=device)
    labels = torch.randint(CLASSES, (batch,), device=device)
    name = f"{case.family}, {'CUDA graphs' if case.graph else 'eager'}"
    return [training_step(net, case, x, labels) for net in nets], {"name": name}


def prepare(case, device, batch, peer=True):
    """Functions that run the case, ours and then the peer's, and facts about it."""
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.conv.fp32_precision = "tf32"
    if case.layer is None:
        batch = min(batch, 20)
        steps, facts = network_steps(case, device, batch, peer)
    else:
        steps, facts = layer_steps(case, device, batch, peer)
    kind = "training steps" if case.layer is None else f"{case.family} layers"
    return steps, {"table": f"{kind}, batch {batch}, {case.precision}, {case.layout}", **facts}


def compile_case(case, device, batch):
    """Leaves our kernels for this case in Triton's cache on disk."""
    prepare(case._replace(graph=False), device, batch, peer=False)[0][0]()
    if device == "cuda":
        torch.cuda.empty_cache()


def measure(case, device, batch):
    steps, facts = prepare(case, device, batch)
    ours, masked = seconds_each(steps, device)
    return {**facts, "seconds": ours, "masked_seconds": masked}
