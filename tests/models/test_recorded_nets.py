"""A network that is traced, exported or transformed computes what it does by itself."""

import pytest
import torch

from fsconv.models import birdsong_net, gene_net
from fsconv.models.wide import wide_net

NETS = {
    "gene": (lambda: gene_net([3] * 3, size=140, width=0.1, bins=2, norm=True), (4, 140)),
    "birdsong": (lambda: birdsong_net([3] * 8, 2, (40, 9), 0.1, bands=3, norm=True), (1, 40, 9)),
    "wide, by FFT": (lambda: wide_net(4, 13, 20, 2, hidden=4), (3, 20, 20)),
}


@pytest.fixture(params=NETS)
def case(request):
    build, size = NETS[request.param]
    torch.manual_seed(0)
    return build().eval(), torch.randn(6, *size)


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")
def test_a_trace_serves_any_batch_size(case):
    net, inputs = case
    traced = torch.jit.trace(net, inputs[:2], check_trace=False)
    torch.testing.assert_close(traced(inputs), net(inputs))


def test_export(case):
    net, inputs = case
    torch.testing.assert_close(torch.export.export(net, (inputs,)).module()(inputs), net(inputs))


def test_gradients_of_each_sample(case):
    net, inputs = case
    by_sample = torch.func.vmap(torch.func.grad(lambda sample: net(sample[None]).sum()))(inputs)
    torch.testing.assert_close(by_sample, *torch.autograd.grad(net(inputs.requires_grad_()).sum(), inputs))


def test_an_empty_batch(case):
    net, inputs = case
    assert net(inputs[:0]).shape == net(inputs)[:0].shape
