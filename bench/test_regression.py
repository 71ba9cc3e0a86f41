"""Our layers alone, under pytest-benchmark, which stores a run and compares a later one with it.

docs/performance.md shows how to compare two checkouts.
"""

import pytest
from peers import layer_call, tiny_calls
from workloads import BY_NAME, LAYOUTS

pytestmark = pytest.mark.benchmark(max_time=0.5, min_rounds=3)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", BY_NAME)
def test_layer(benchmark, name, layout):
    workload = BY_NAME[name]
    benchmark.group = f"{name}, {layout}"
    x = workload.input(20, layout)
    layer = workload.module(layout)
    gradients = benchmark(layer_call(layer, x))
    assert [gradient.shape for gradient in gradients] == [x.shape, layer.weight.shape, layer.bias.shape]


@pytest.mark.parametrize("passes", ["forward", "recorded"])
def test_tiny_call(benchmark, passes):
    benchmark.group = f"tiny call, {passes}"
    assert benchmark(tiny_calls(1, passes)["ours"]).shape == (1, 4, 8, 8)
