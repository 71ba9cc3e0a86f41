"""The registered ops, `torch.ops.fsconv.*`. Importing this package registers them."""

from fsconv.ops.derivatives import conv, conv_input_grad, conv_weight_grad
from fsconv.ops.fused import conv_relu_pool

__all__ = ["conv", "conv_input_grad", "conv_relu_pool", "conv_weight_grad"]
