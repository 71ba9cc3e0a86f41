"""What must hold of an installed wheel that has none of its extras."""

from importlib import resources
from importlib.util import find_spec

import torch
import torch.nn.functional as F

import fsconv

for extra in ("matplotlib", "PIL", "pysam", "pydantic", "safetensors", "sklearn", "soundfile"):
    assert find_spec(extra) is None, f"{extra} came with the wheel"

for name in ("py.typed", "kernels/halo_conv.cu", "kernels/hopper.h"):
    assert resources.files("fsconv").joinpath(name).is_file(), f"the wheel lacks {name}"

cross = fsconv.shapes.cross(5)
layer = fsconv.Conv2d(8, 16, cross, padding="same")
x = torch.randn(2, 8, 12, 12, requires_grad=True)
ours = layer(x)
stock = F.conv2d(x, cross.to_dense(layer.weight), layer.bias, padding=2)
torch.testing.assert_close(ours, stock)
torch.testing.assert_close(torch.autograd.grad(ours.sum(), x), torch.autograd.grad(stock.sum(), x))
