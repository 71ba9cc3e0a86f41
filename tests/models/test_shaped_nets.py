import pytest
import torch
from torch import nn

from fsconv import Shape, models
from fsconv.models.pooling import BinPool

TALL, GAPPED = Shape.parse(".#.\n.##\n###\n##.\n.#."), Shape.parse("#.#.#####.#.#")
SMALL = {
    "birdsong": lambda **more: models.birdsong_net([TALL] * 7 + [3], 5, (24, 17), 0.5, **more),
    "banded birdsong": lambda **more: models.birdsong_net([TALL] * 8, 5, (40, 17), 0.25, bands=3, **more),
    "wingbeat": lambda **more: models.wingbeat_net([Shape([(0, 0), (-4, 1)])] * 8, 5, 16, 0.25, **more),
    "gene": lambda **more: models.gene_net([GAPPED, 9, 9], size=203, **more),
    "binned gene": lambda **more: models.gene_net([GAPPED, 9, 9], size=203, bins=2, **more),
}


@pytest.mark.parametrize(
    ("build", "channels", "units"),
    [
        (
            lambda: models.birdsong_net([3] * 8, 14),
            [32, 32, 64, 64, 128, 128, 256, 256],
            [256 * 32 * 5, 512, 512],
        ),
        (
            lambda: models.wingbeat_net([3] * 8, 16),
            [64, 64, 128, 128, 256, 256, 512, 512],
            [512 * 38 * 6, 1024, 1024],
        ),
        (lambda: models.gene_net([9] * 3), [64, 128, 256], [256 * 31]),
    ],
)
def test_the_papers_sizes(build, channels, units):
    with torch.device("meta"):
        net = build()
        assert net(torch.empty(20, *net.input_size)).shape == (20, net.head[-1].out_features)
    assert [conv.out_channels for conv in net.features] == channels
    assert [layer.in_features for layer in net.head if isinstance(layer, nn.Linear)] == units


@pytest.mark.parametrize("name", SMALL)
def test_fused_unfused_and_masked_forms_agree(name):
    fused, unfused = SMALL[name](), SMALL[name](fused=False)
    unfused.load_state_dict(fused.state_dict())
    assert sum(isinstance(m, nn.ReLU) for m in unfused.features) == sum(
        "conv" in n for n, _ in fused.features.named_children()
    )
    x = torch.randn(3, *fused.input_size, requires_grad=True)

    def outcome(net):
        out = net(x)
        return out, *torch.autograd.grad(out.square().sum(), [x, *net.parameters()])

    expected = outcome(unfused)
    torch.testing.assert_close(outcome(fused), expected)
    torch.testing.assert_close(outcome(models.masked_twin(fused))[:2], expected[:2])


def test_bands_are_maxima_of_the_last_maps_mean_over_time():
    net = models.birdsong_net([3] * 8, 5, (64, 46), 0.25, bands=4)
    x = torch.randn(2, 1, 64, 46)
    pooled = net.features[:8](x).mean(3).unflatten(2, (4, 2)).amax(3)
    torch.testing.assert_close(net(x), net.head[-1](pooled.transpose(1, 2).flatten(1)))


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: models.birdsong_net([3] * 7, 2), "8 convolutions"),
        (lambda: models.birdsong_net([3] * 8, 2, size=(7, 46)), "at least 8"),
        (lambda: SMALL["gene"]()(torch.ones(2, 4, 200)), "203"),
    ],
)
def test_bad_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


@pytest.mark.parametrize(("length", "bins"), [(8, 4), (31, 8), (5, 3), (7, 1), (6, 6)])
def test_bins_are_those_of_torchs_adaptive_pools(length, bins):
    x = torch.randint(3, (2, 3, length)).double().requires_grad_()  # with ties
    for reduction, stock in (("mean", nn.AdaptiveAvgPool1d), ("max", nn.AdaptiveMaxPool1d)):
        outputs = BinPool(bins, reduction)(x), stock(bins)(x)
        torch.testing.assert_close(*[(y, torch.autograd.grad(y.exp().sum(), x)) for y in outputs])


@pytest.mark.parametrize("name", ["banded birdsong", "binned gene"])
def test_no_head_uses_an_adaptive_pool_which_a_gpu_refuses_in_deterministic_mode(name):
    net = SMALL[name]()
    with torch.profiler.profile() as profile:
        net(torch.randn(2, *net.input_size)).sum().backward()
    assert not [event.name for event in profile.events() if "adaptive" in event.name.lower()]
