"""Wide single-layer networks with large, pre-trained kernels (Mehri, "On Binary Classification with
Single-Layer Convolutional Neural Networks")."""

from fsconv.models.wide.fft import fft_conv_relu_pool
from fsconv.models.wide.network import WideConv2d, WideNet, wide_net
from fsconv.models.wide.pretrain import Kernels, pretrain

__all__ = ["Kernels", "WideConv2d", "WideNet", "fft_conv_relu_pool", "pretrain", "wide_net"]
