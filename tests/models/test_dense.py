import pytest
import torch
from torch import nn

from fsconv.models import masked_twin
from fsconv.models.dense import LargeLinear


@pytest.mark.parametrize("rows", [0, 1, 20, 65])
def test_equals_linear(rows):
    ours = LargeLinear(8200, 513)
    ours.load_state_dict({name: torch.randint(-2, 3, p.shape) for name, p in ours.named_parameters()})
    stock = masked_twin(ours)
    assert type(stock) is nn.Linear
    x = torch.randint(-2, 3, (rows, 8200)).float().requires_grad_()

    def outcome(layer):
        out = layer(x)
        return out, *torch.autograd.grad(out, [x, *layer.parameters()], out.detach().sign())

    torch.testing.assert_close(outcome(ours), outcome(stock), rtol=0, atol=0, check_stride=rows > 1)
