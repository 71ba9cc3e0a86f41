"""Shaped convolutions as modules, with the signatures of their `torch.nn` namesakes."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsconv import functional, state
from fsconv.conv_params import IntOrInts, Padding, conv_params
from fsconv.shape import Shape, per_axis

_PADDING_MODES = ("zeros", "reflect", "replicate", "circular")
_CHANNELS_LAST = {2: torch.channels_last, 3: torch.channels_last_3d}


class ShapedLayer(nn.Module):
    """What all shaped layers share. `kernel_size` is a `Shape`, or an int or tuple for the full box.

    `weight` holds the live taps only. `channels_last` makes the output channels-last whatever the input's
    layout; `.to(memory_format=...)` sets it in 2D and 3D.
    """

    rank: int
    transposed = False
    channels_last = False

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
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        if groups < 1:
            raise ValueError(f"groups must be a positive integer; got {groups}")
        for name, channels in (("in_channels", in_channels), ("out_channels", out_channels)):
            if channels < 0 or channels % groups:
                raise ValueError(
                    f"{name} must be divisible by groups={groups}, and not negative; got {channels}"
                )
        if padding_mode not in _PADDING_MODES:
            raise ValueError(f"padding_mode must be one of {_PADDING_MODES}; got {padding_mode!r}")
        self.shape = as_shape(kernel_size, self.rank)
        taps = conv_params(self.rank, self.shape, stride, padding, dilation)
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.stride, self.dilation = taps.stride, taps.dilation
        self.padding = padding if isinstance(padding, str) else tuple(before for before, _ in taps.padding)
        self.padding_mode = padding_mode
        self.output_padding = (0,) * self.rank
        whole, split = (in_channels, out_channels) if self.transposed else (out_channels, in_channels)
        weight = torch.empty(whole, split // groups, len(self.shape), device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.bias: nn.Parameter | None
        self.register_parameter("bias", nn.Parameter(weight.new_empty(out_channels)) if bias else None)
        self.reset_parameters()

    @property
    def kernel_size(self) -> tuple[int, ...]:
        return self.shape.kernel_size

    def reset_parameters(self) -> None:
        """Torch's own initialisation, for the fan-in of the live taps."""
        nn.init.kaiming_uniform_(self.weight, a=math.sqrt(5))
        fan_in = self.weight.shape[1] * self.weight.shape[2]
        if self.bias is not None and fan_in:
            nn.init.uniform_(self.bias, -1 / math.sqrt(fan_in), 1 / math.sqrt(fan_in))

    def extra_repr(self) -> str:
        parts = [f"{self.in_channels}, {self.out_channels}, kernel_size={self.kernel_size}"]
        parts += [f"taps={len(self.shape)}", f"stride={self.stride}"]
        zeros, ones = (0,) * self.rank, (1,) * self.rank
        usual = {
            "padding": zeros,
            "dilation": ones,
            "output_padding": zeros,
            "groups": 1,
            "padding_mode": "zeros",
        }
        parts += [f"{name}={getattr(self, name)}" for name in usual if getattr(self, name) != usual[name]]
        return ", ".join(parts + ["bias=False"] * (self.bias is None))

    def _convolve(self, function: Callable[..., Tensor], x: Tensor, **options: Any) -> Tensor:
        padding: Padding = self.padding
        if self.padding_mode != "zeros":
            taps = conv_params(self.rank, self.shape, self.stride, padding, self.dilation)
            x, padding = F.pad(x, taps.pad_argument(), mode=self.padding_mode), 0
        if isinstance(x, torch.fx.Proxy):
            function = partial(_fx_node, function)
        return function(
            x,
            self.weight,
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
        if self.rank in _CHANNELS_LAST and (parameter := next(self.parameters(), None)) is not None:
            layout = _CHANNELS_LAST[self.rank] if self.channels_last else torch.contiguous_format
            probe = parameter.detach().new_zeros((2,) * (self.rank + 2))
            self.channels_last = functional.is_channels_last(fn(probe.contiguous(memory_format=layout)))
        return super()._apply(fn, recurse)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[prefix + state.KEY] = state.encode(self.shape)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:  # type: ignore[override]
        _, _, missing_keys, _, error_messages = args
        try:
            if not state.adopt(state_dict, prefix, self.shape):
                missing_keys.append(prefix + state.KEY)
        except ValueError as error:
            error_messages.append(f"{prefix}weight: {error}")
        else:
            super()._load_from_state_dict(state_dict, prefix, *args)


def _fx_node(
    function: Callable[..., Tensor], x: Any, weight: Any, shape: Shape, *args: Any, **options: Any
) -> Any:
    """The call as one node of a torch.fx graph, as a stock layer would be."""
    rebuilt = x.tracer.create_proxy(
        "call_function", Shape, (shape.offsets, shape.kernel_size, shape.to_dict()["origin"]), {}
    )
    return x.tracer.create_proxy("call_function", function, (x, weight, rebuilt, *args), options)


def as_shape(kernel_size: Shape | IntOrInts, rank: int) -> Shape:
    """A `Shape` as it is; an int or a tuple as the full box."""
    if isinstance(kernel_size, Shape):
        return kernel_size
    return Shape.box(per_axis(kernel_size, rank, "kernel_size, unless it is an fsconv.Shape,", minimum=1))


class _Conv(ShapedLayer):
    def forward(self, input: Tensor) -> Tensor:
        return self._convolve(functional.CONV[self.rank], input)


class _ConvTranspose(ShapedLayer):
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
        device: Any = None,
        dtype: torch.dtype | None = None,
    ) -> None:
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
        extra = self.output_padding if output_size is None else self._padding_for(input, output_size)
        return self._convolve(functional.CONV_TRANSPOSE[self.rank], input, output_padding=extra)

    def _padding_for(self, x: Tensor, size: Sequence[int]) -> tuple[int, ...]:
        if len(size) not in (self.rank, x.ndim):
            raise ValueError(f"output_size needs {self.rank} or {x.ndim} entries; got {len(size)}")
        taps = conv_params(self.rank, self.shape, self.stride, self.padding, self.dilation)
        least = taps.input_size(x.shape[-self.rank :])
        extra = tuple(n - low for n, low in zip(size[-self.rank :], least, strict=True))
        if not all(0 <= e < s for e, s in zip(extra, self.stride, strict=True)):
            most = [low + s - 1 for low, s in zip(least, self.stride, strict=True)]
            raise ValueError(f"output_size must lie between {least} and {most}; got {list(size)}")
        return extra


class _ConvReluPool(ShapedLayer):
    """Takes ConvNd's arguments and `pool`, and shares its `state_dict`."""

    def __init__(self, *args: Any, pool: IntOrInts = 2, device: Any = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs | {"device": device})  # named, since `skip_init` looks for it
        self.pool = per_axis(pool, self.rank, "pool", minimum=1)

    def forward(self, input: Tensor) -> Tensor:
        return self._convolve(functional.conv_relu_pool, input, pool=self.pool)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, pool={self.pool}"


class Conv1d(_Conv):
    """`nn.Conv1d` over the taps of a `Shape`."""

    rank = 1


class Conv2d(_Conv):
    """`nn.Conv2d` over the taps of a `Shape`."""

    rank = 2


class Conv3d(_Conv):
    """`nn.Conv3d` over the taps of a `Shape`."""

    rank = 3


class ConvTranspose1d(_ConvTranspose):
    """`nn.ConvTranspose1d` over the taps of a `Shape`."""

    rank = 1


class ConvTranspose2d(_ConvTranspose):
    """`nn.ConvTranspose2d` over the taps of a `Shape`."""

    rank = 2


class ConvTranspose3d(_ConvTranspose):
    """`nn.ConvTranspose3d` over the taps of a `Shape`."""

    rank = 3


class ConvReluPool1d(_ConvReluPool):
    """`Conv1d`, ReLU and `nn.MaxPool1d(pool)` as one op."""

    rank = 1


class ConvReluPool2d(_ConvReluPool):
    """`Conv2d`, ReLU and `nn.MaxPool2d(pool)` as one op."""

    rank = 2


class ConvReluPool3d(_ConvReluPool):
    """`Conv3d`, ReLU and `nn.MaxPool3d(pool)` as one op."""

    rank = 3
