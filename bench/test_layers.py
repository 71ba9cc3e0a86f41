"""Single layers on the CPU, against the masked layer and the best stock way to run it."""

from timeit import timeit

import pytest
import torch
from random_layers import draw
from workloads import LAYOUTS, WORKLOADS, contenders, laid_out

# Whether we, and the peers, run under bfloat16 autocast. Where the CPU has no instructions for it, the peers
# are far faster without.
PRECISIONS = {"float32": (False, False), "bf16": (True, True), "bf16 against float32": (True, False)}
NETWORK_LAYERS = [
    pytest.param(family, layer, id=layer.name)
    for family in ("birdsong", "wingbeat", "gene")
    for layer in WORKLOADS[family]
]


def one_pass(module, x, step, bfloat16=False):
    """A function that runs "forward", the "input" or "weight" (and bias) gradient, or "all" of the three."""
    module.requires_grad_(step in ("weight", "all"))
    x = x.detach().requires_grad_(step in ("input", "all"))
    leaves = [leaf for leaf in (x, *module.parameters()) if leaf.requires_grad]
    forward = torch.autocast("cpu")(lambda: module(x)) if bfloat16 else lambda: module(x)
    out = forward()
    grad = torch.randn_like(out)
    if step == "forward":
        return forward, out.detach()
    if step == "all":
        return lambda: torch.autograd.grad(forward(), leaves, grad), out.detach()
    return lambda: torch.autograd.grad(out, leaves, grad, retain_graph=True), out.detach()


def race_layer(race, table, workload, batch, layout, step="all", precision="float32"):
    bfloat16, peers_bfloat16 = PRECISIONS[precision]
    layer, peers = contenders(workload, layout)
    x = laid_out(torch.randn(batch, workload.in_channels, *workload.size), layout)
    if "dilated" in peers:  # oneDNN can fall back to code that takes minutes on a whole batch
        masked, dilated = (
            timeit(one_pass(peers[name], x[:1], step, peers_bfloat16)[0], number=1)
            for name in ("masked", "dilated")
        )
        if dilated > max(1, 2 * masked):
            del peers["dilated"]
    ours, out = one_pass(layer, x, step, bfloat16)
    for name, peer in peers.items():
        peers[name], expected = one_pass(peer, x, step, peers_bfloat16)
        assert (out - expected).norm() < (0.1 if bfloat16 else 1e-5) * out.norm(), name  # the same layer
    flops = tuple(count * (3 if step == "all" else 1) for count in workload.flops(batch))
    race(ours, peers, table, name=workload.name, step=step, flops=flops)


@pytest.mark.parametrize("step", ["forward", "input", "weight", "all"])
@pytest.mark.parametrize(("family", "workload"), NETWORK_LAYERS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_network_layer(race, family, workload, layout, step):
    race_layer(race, f"{family} layers, batch 20, float32, {layout}", workload, 20, layout, step)


@pytest.mark.parametrize("workload", WORKLOADS["other"], ids=lambda workload: workload.name)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("batch", [1, 20], ids="batch{:02}".format)
@pytest.mark.parametrize("precision", PRECISIONS)
def test_other_layer(race, workload, layout, batch, precision):
    dense_flops = workload.flops(batch)[0] * workload.shape.mask.size / len(workload.shape)
    if precision == "bf16" and not torch.ops.mkldnn._is_mkldnn_bf16_supported() and dense_flops > 1e9:
        pytest.skip("without bfloat16 instructions, the masked layer would take too long")
    table = f"other layers, batch {batch}, {precision}, {layout}"
    race_layer(race, table, workload, batch, layout, precision=precision)


@pytest.mark.parametrize("number", range(50))
def test_random_layer(race, request, number):
    seed = request.config.getoption("seed")
    workload, batch, layout, bfloat16 = draw(seed, number)
    race_layer(
        race,
        f"random layers, seed {seed}",
        workload,
        batch,
        layout,
        precision="bf16" if bfloat16 else "float32",
    )
