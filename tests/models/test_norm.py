import pytest
import torch
from torch import nn

from fsconv.models import gene_net
from fsconv.models.norm import ChannelsLastNorm1d


@pytest.mark.parametrize("batch, length", [(3, 7), (1, 7), (3, 1)])
def test_it_is_batch_norm_with_channels_innermost(batch, length):
    ours, stock = ChannelsLastNorm1d(5), nn.BatchNorm1d(5)
    x = torch.randn(batch, length, 5).transpose(1, 2)
    for training in (True, False):
        y = ours.train(training)(x)
        torch.testing.assert_close(y, stock.train(training)(x))
        assert y.stride(1) == 1


def test_a_last_batch_of_one_short_sequence_trains():
    net = gene_net([9, 9, 9], size=64, width=0.1, norm=True)
    net(torch.randn(1, 4, 64)).sum().backward()
    assert [name for name, _ in net.features.named_children()][:3] == ["conv1", "conv1_norm", "conv2"]
    assert all(parameter.grad.isfinite().all() for parameter in net.parameters())
    assert net.features.conv3_norm.running_var.eq(1).all()
