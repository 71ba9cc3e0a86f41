"""The registered ops, `torch.ops.fsconv.*`. Importing this package registers them.

The functions here take an op's tensors, and then its other arguments as one `ConvArgs`.
"""

from fsconv.ops.arguments import ConvArgs
from fsconv.ops.bilinear import CONV, INPUT_GRAD
from fsconv.ops.derivatives import conv, conv_input_grad, conv_weight_grad
from fsconv.ops.fused import FORWARD as CONV_RELU_POOL
from fsconv.ops.fused import conv_relu_pool
from fsconv.ops.history import history_of

__all__ = [
    "CONV",
    "CONV_RELU_POOL",
    "INPUT_GRAD",
    "ConvArgs",
    "conv",
    "conv_input_grad",
    "conv_relu_pool",
    "conv_weight_grad",
    "history_of",
]
