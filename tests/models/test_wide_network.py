import pytest
import torch
import torch.nn.functional as F

from fsconv.models.wide import Kernels, WideConv2d, wide_net
from fsconv.shape import Shape

RING = Shape.parse("###\n#.#\n###")


def test_the_papers_sizes():
    with torch.device("meta"):
        plain, deeper = wide_net(), wide_net(pool=16, second_conv=256)
    assert [tuple(p.shape) for p in plain.parameters()] == [
        *[(512, 3, 32 * 32), (512, 161, 161)],
        *[(1024, 512 * 20 * 20), (1024,), (2, 1024), (2,)],
    ]
    assert deeper.second[0].weight.shape == (256, 512, 4, 4)
    assert deeper.head[0].in_features == 256 * 3 * 3


@pytest.mark.parametrize("shape", [RING, RING.dilate(6)], ids=["small", "by FFT"])
def test_a_shaped_layer_matches_the_direct_convolution(shape):
    layer = WideConv2d(3, 4, shape, (18, 21), 2).double()
    torch.nn.init.normal_(layer.bias)
    input = torch.randn(2, 3, 18, 21, dtype=torch.float64)
    expected = F.max_pool2d(F.relu(F.conv2d(input, shape.to_dense(layer.weight)) + layer.bias), 2)
    results = [
        (y, *torch.autograd.grad(y.square().sum(), layer.parameters())) for y in (layer(input), expected)
    ]
    torch.testing.assert_close(*results)
    with pytest.raises(ValueError, match="fixes the input's size"):
        layer(input[:, :, 1:])


def test_weights_do_not_load_under_another_shape():
    state = wide_net(2, Shape.parse("#.\n.#"), 8, 2, hidden=4).state_dict()
    wide_net(2, Shape.parse("#.\n.#"), 8, 2, hidden=4).load_state_dict(state)
    with pytest.raises(RuntimeError, match="shape"):
        wide_net(2, Shape.parse(".#\n#."), 8, 2, hidden=4).load_state_dict(state)


@pytest.mark.parametrize("second_conv", [0, 3])
def test_frozen_kernels_stay_until_released(second_conv):
    torch.manual_seed(0)
    kernels = Kernels(torch.randn(4, 3, 8), torch.randn(4), RING)
    net = wide_net(kernels, input_size=14, pool=2, classes=5, hidden=8, second_conv=second_conv, frozen=True)
    assert net.conv.bias[:, 3, 7].equal(kernels.bias)
    torch.testing.assert_close(net.conv.kernels().bias, kernels.bias)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, weight_decay=0.1)

    def step():
        F.cross_entropy(net(torch.randn(5, 3, 14, 14)), torch.arange(5)).backward()
        optimizer.step()

    step()
    assert net.conv.weight.equal(kernels.weight)
    assert net.conv.bias.std((1, 2)).min() > 0
    net.requires_grad_()
    step()
    assert not net.conv.weight.equal(kernels.weight)


def test_dropout_acts_in_training_only():
    net, input = wide_net(2, 3, 8, 2, hidden=64, dropout=0.5), torch.randn(2, 3, 8, 8)
    assert not net(input).equal(net(input))
    assert net.eval()(input).equal(net(input))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"input_size": 38}, "too small"),
        ({"input_size": 64, "second_conv": 4}, "second convolution"),
        ({"kernel_size": Shape([0, 1])}, "2D"),
        ({"kernels": Kernels(torch.ones(4, 3, 8), torch.ones(4), RING), "kernel_size": 3}, "the layer takes"),
        ({"pool": 0}, "at least 1"),
    ],
)
def test_impossible_networks_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        wide_net(**arguments)
