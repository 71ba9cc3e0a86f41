"""Shaped convolutions as modules, with the signatures of their `torch.nn` namesakes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsconv import functional
from fsconv.conv_params import IntOrInts, Padding, conv_params
from fsconv.shape import Ints, Shape, per_axis
from fsconv.state import ShapeMixin

CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}
_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")

Device = torch.device | str | int | None


class ShapedLayer(ShapeMixin):
    """The base of all shaped convolutions.

    Attributes:
        shape: The taps and their frame.
        weight: (C_out, C_in / groups, taps), or (C_in, C_out / groups, taps) if transposed.
        bias: (C_out,), or None.
        channels_last: Makes the output channels-last whatever the input's layout. In 2D and 3D,
            `.to(memory_format=...)` sets it.
    """

    rank: int  # the number of spatial axes
    transposed = False
    channels_last = False
    weight: Tensor
    bias: Tensor | None
    padding_mode: Any
    _frozen_weights: Any = None  # the `FrozenWeights` that `fsconv.freeze` gives a layer

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Shape | IntOrInts,
        stride: IntOrInts = 1,
        padding: Padding = 0,
        dilation: IntOrInts = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Makes a layer whose weight holds only the taps of a shape.

        Args:
            in_channels: C_in, the channels of the input.
            out_channels: C_out, the channels of the output.
            kernel_size: A `Shape`, or an int or tuple for the full box.
            stride: The step of the filter over the input, for all axes or for each.
            padding: The cells added on each side, "valid" for none, or "same" to keep the input's size.
            dilation: A factor on the shape's offsets.
            groups: The number of groups of channels that are convolved separately.
            bias: Whether to add a learnt value to each output channel.
            padding_mode: "zeros", "reflect", "replicate" or "circular".
            device, dtype: Those of the parameters.
        """
        nn.Module.__init__(self)  # `super()` would reach the stock class that a transposed layer derives from
        _check_channels(in_channels, out_channels, groups)
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {_PADDING_MODES}; got {padding_mode!r}")
        self.shape = as_shape(kernel_size, self.rank)
        params = conv_params(self.rank, self.shape, stride, padding, dilation)
        self.in_channels = in_channels
        self.out_channels = out_channels
        self.groups = groups
        self.stride = params.stride
        self.dilation = params.dilation
        self.padding = padding if isinstance(padding, str) else tuple(before for before, _ in params.padding)
        self.padding_mode = padding_mode
        self.output_padding = (0,) * self.rank

        if self.transposed:
            weight_size = (in_channels, out_channels // groups, len(self.shape))
        else:
            weight_size = (out_channels, in_channels // groups, len(self.shape))
        self.weight = nn.Parameter(torch.empty(weight_size, device=device, dtype=dtype))
        self.register_parameter("bias", nn.Parameter(self.weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Torch's own initialisation, for the fan-in of the live taps."""
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        fan_in = self.weight.shape[1] * self.weight.shape[2]
        if self.bias is not None and fan_in:
            bound = 1 / math.sqrt(fan_in)
            nn.init.uniform_(self.bias, -bound, bound)

    def extra_repr(self) -> str:
        parts = [
            f"{self.in_channels}, {self.out_channels}",
            f"kernel_size={self.kernel_size}, taps={len(self.shape)}, stride={self.stride}",
        ]
        defaults = {
            "padding": (0,) * self.rank,
            "dilation": (1,) * self.rank,
            "output_padding": (0,) * self.rank,
            "groups": 1,
            "padding_mode": "zeros",
        }
        for name, default in defaults.items():
            if getattr(self, name) != default:
                parts.append(f"{name}={getattr(self, name)}")
        if self.bias is None:
            parts.append("bias=False")
        return ", ".join(parts)

    def _effective_weight(self) -> Tensor:
        return self.weight

    def _convolve(self, function: Callable[..., Tensor], input: Tensor, **options: Any) -> Tensor:
        """Calls one of `fsconv.functional`'s convolutions with this layer's arguments."""
        padding: Padding = self.padding
        if self.padding_mode != "zeros":
            params = conv_params(self.rank, self.shape, self.stride, padding, self.dilation)
            input = F.pad(input, params.pad_argument(), mode=self.padding_mode)
            padding = 0
        if isinstance(input, torch.fx.Proxy):
            function = _as_fx_node(function)
        weight = self._effective_weight()
        if self._frozen_weights is not None:
            weight = self._frozen_weights.constant(weight, self.training)
        return function(
            input,
            weight,
            self.shape,
            self.bias,
            self.stride,
            padding,
            dilation=self.dilation,
            groups=self.groups,
            channels_last=self.channels_last or None,
            **options,
        )

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        # `.to(memory_format=...)` skips a 3D weight, so watch what it does to a stand-in for the dense one.
        parameter = next(self.parameters(), None)
        if self.rank in CHANNELS_LAST and parameter is not None:
            layout = CHANNELS_LAST[self.rank] if self.channels_last else torch.contiguous_format
            stand_in = parameter.detach().new_zeros((2,) * (self.rank + 2)).contiguous(memory_format=layout)
            self.channels_last = functional.is_channels_last(fn(stand_in))
        return super()._apply(fn, recurse)


def as_shape(kernel_size: Shape | IntOrInts, rank: int) -> Shape:
    """A `Shape` as it is; an int or a tuple as the full box."""
    if isinstance(kernel_size, Shape):
        return kernel_size
    return Shape.box(per_axis(kernel_size, rank, "kernel_size, unless it is an fsconv.Shape,", minimum=1))


def _check_channels(in_channels: int, out_channels: int, groups: int) -> None:
    if groups < 1:
        raise ValueError(f"groups must be a positive integer; got {groups}")
    for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
        if channels < 0 or channels % groups:
            raise ValueError(f"{name} must be divisible by groups={groups}, and not negative; got {channels}")


def _as_fx_node(function: Callable[..., Tensor]) -> Callable[..., Any]:
    """`function` as one node of a torch.fx graph, as a stock layer would be."""

    def record(input: Any, weight: Any, shape: Shape, *args: Any, **options: Any) -> Any:
        shape_arguments = (shape.offsets, shape.kernel_size, shape.to_dict()["origin"])
        shape_node = input.tracer.create_proxy("call_function", Shape, shape_arguments, {})
        return input.tracer.create_proxy(
            "call_function", function, (input, weight, shape_node, *args), options
        )

    return record


class _Conv(ShapedLayer):
    def forward(self, input: Tensor) -> Tensor:
        """(N, C_in, *size) to (N, C_out, *output size), or the same without N."""
        return self._convolve(functional.CONV[self.rank], input)


class _ConvTranspose(ShapedLayer):
    """Each subclass also derives from its stock namesake, so that `spectral_norm` picks the right axis."""

    transposed = True

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Shape | IntOrInts,
        stride: IntOrInts = 1,
        padding: IntOrInts = 0,
        output_padding: IntOrInts = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: IntOrInts = 1,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        """Makes a transposed layer whose weight holds only the taps of a shape.

        Args:
            in_channels, out_channels, kernel_size, groups, bias, dilation, device, dtype: As for `Conv2d`.
            stride: The factor by which the output is finer than the input.
            padding: The cells cut from each side of the output.
            output_padding: The cells added at the end of each axis of the output.
            padding_mode: Only "zeros".
        """
        if padding_mode != "zeros":
            raise ValueError(f"a transposed convolution has only padding_mode='zeros'; got {padding_mode!r}")
        padding = per_axis(padding, self.rank, "padding", minimum=0)
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            bias,
            "zeros",
            device,
            dtype,
        )
        self.output_padding = per_axis(output_padding, self.rank, "output_padding", minimum=0)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """(N, C_in, *size) to (N, C_out, *output size), or the same without N.

        With a stride, several output sizes fit one input. `output_size` picks one, as `output_padding` does.
        """
        output_padding = self.output_padding
        if output_size is not None:
            output_padding = self._output_padding_for(input, output_size)
        return self._convolve(functional.CONV_TRANSPOSE[self.rank], input, output_padding=output_padding)

    def _output_padding_for(self, input: Tensor, output_size: Sequence[int]) -> Ints:
        if len(output_size) not in (self.rank, input.ndim):
            raise ValueError(f"output_size needs {self.rank} or {input.ndim} entries; got {len(output_size)}")
        params = conv_params(self.rank, self.shape, self.stride, self.padding, self.dilation)
        smallest = params.input_size(input.shape[-self.rank :])
        largest = [size + stride - 1 for size, stride in zip(smallest, self.stride, strict=True)]
        wanted = output_size[-self.rank :]
        if not all(low <= size <= high for low, size, high in zip(smallest, wanted, largest, strict=True)):
            raise ValueError(
                f"output_size must lie between {smallest} and {largest}; got {list(output_size)}"
            )
        return tuple(size - low for size, low in zip(wanted, smallest, strict=True))


class _ConvReluPool(ShapedLayer):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Shape | IntOrInts,
        stride: IntOrInts = 1,
        padding: Padding = 0,
        dilation: IntOrInts = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Device = None,
        dtype: torch.dtype | None = None,
        *,
        pool: IntOrInts = 2,
    ) -> None:
        """Makes a convolution with a built-in ReLU and max-pool. Its `state_dict` is the convolution's.

        Args:
            pool: The size and stride of the max-pool, for all axes or for each; 1 for no pool.
            in_channels, out_channels, kernel_size, stride, padding, dilation, groups, bias, padding_mode,
                device, dtype: As for `Conv2d`.
        """
        super().__init__(
            in_channels,
            out_channels,
            kernel_size,
            stride,
            padding,
            dilation,
            groups,
            bias,
            padding_mode,
            device,
            dtype,
        )
        self.pool = per_axis(pool, self.rank, "pool", minimum=1)

    def forward(self, input: Tensor) -> Tensor:
        """(N, C_in, *size) to (N, C_out, *pooled size), or the same without N."""
        return self._convolve(functional.conv_relu_pool, input, pool=self.pool)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, pool={self.pool}"


class Conv1d(_Conv):
    """`nn.Conv1d` over the taps of a 1D `Shape`.

    Maps (N, C_in, L) to (N, C_out, L_out), with a weight of (C_out, C_in / groups, taps).
    """

    rank = 1


class Conv2d(_Conv):
    """`nn.Conv2d` over the taps of a 2D `Shape`.

    Maps (N, C_in, H, W) to (N, C_out, H_out, W_out), with a weight of (C_out, C_in / groups, taps).
    """

    rank = 2


class Conv3d(_Conv):
    """`nn.Conv3d` over the taps of a 3D `Shape`.

    Maps (N, C_in, D, H, W) to (N, C_out, D_out, H_out, W_out), with a weight of (C_out, C_in / groups, taps).
    """

    rank = 3


class ConvTranspose1d(_ConvTranspose, nn.ConvTranspose1d):  # type: ignore[override]
    """`nn.ConvTranspose1d` over the taps of a 1D `Shape`.

    Maps (N, C_in, L) to (N, C_out, L_out), with a weight of (C_in, C_out / groups, taps).
    """

    rank = 1


class ConvTranspose2d(_ConvTranspose, nn.ConvTranspose2d):  # type: ignore[override]
    """`nn.ConvTranspose2d` over the taps of a 2D `Shape`.

    Maps (N, C_in, H, W) to (N, C_out, H_out, W_out), with a weight of (C_in, C_out / groups, taps).
    """

    rank = 2


class ConvTranspose3d(_ConvTranspose, nn.ConvTranspose3d):  # type: ignore[override]
    """`nn.ConvTranspose3d` over the taps of a 3D `Shape`.

    Maps (N, C_in, D, H, W) to (N, C_out, D_out, H_out, W_out), with a weight of (C_in, C_out / groups, taps).
    """

    rank = 3


class ConvReluPool1d(_ConvReluPool):
    """`Conv1d`, ReLU and `nn.MaxPool1d(pool)` as one op, which keeps only the pooled output.

    Maps (N, C_in, L) to (N, C_out, L_out), with a weight of (C_out, C_in / groups, taps).
    """

    rank = 1


class ConvReluPool2d(_ConvReluPool):
    """`Conv2d`, ReLU and `nn.MaxPool2d(pool)` as one op, which keeps only the pooled output.

    Maps (N, C_in, H, W) to (N, C_out, H_out, W_out), with a weight of (C_out, C_in / groups, taps).
    """

    rank = 2


class ConvReluPool3d(_ConvReluPool):
    """`Conv3d`, ReLU and `nn.MaxPool3d(pool)` as one op, which keeps only the pooled output.

    Maps (N, C_in, D, H, W) to (N, C_out, D_out, H_out, W_out), with a weight of (C_out, C_in / groups, taps).
    """

    rank = 3
