"""What a converted layer runs: its own code, with the dense convolution swapped for the shaped one.

Pickled models name `Route`, its methods and its attributes, so those keep their names.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fsconv import functional
from fsconv.shape import MAX_TAPS, Shape
from fsconv.torch_internals import is_transformed

SHAPED_FUNCTION: dict[Callable[..., Tensor], Callable[..., Tensor]] = {
    **{functional.STOCK_CONV[rank]: functional.CONV[rank] for rank in (1, 2, 3)},
    **{functional.STOCK_TRANSPOSE[rank]: functional.CONV_TRANSPOSE[rank] for rank in (1, 2, 3)},
}
_PATCHED = ("_shaped_route", "_conv_forward", "forward", "_replicate_for_data_parallel")


class Interception(TorchFunctionMode):
    """Hands each call of torch's convolution functions to `handler(function, *args, **kwargs)`."""

    def __init__(self, handler: Callable[..., Tensor]) -> None:
        super().__init__()
        self.handler = handler

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in SHAPED_FUNCTION:
            return self.handler(func, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


class Route:
    """Sends a layer's convolution to the taps that `within` and all its masks leave.

    `masks` are the dotted names of what keeps the holes empty. The shape follows them when they change, and
    the layer is dense again when one is removed. `declared` says that the user, not a mask, made some holes.
    If `direct`, replacing `_conv_forward` is enough; if not, the layer calls torch's functions itself.
    """

    def __init__(
        self, layer: Any, within: np.ndarray, masks: Sequence[str], declared: bool, direct: bool
    ) -> None:
        self.layer = layer
        self.within = within
        self.masks = tuple(masks)
        self.declared = declared
        self.direct = direct
        self.shape: Shape | None = None
        self.refresh()

    def install(self) -> None:
        layer = self.layer
        uninstall(layer)
        layer._shaped_route = self
        self.hook = layer.register_load_state_dict_post_hook(_after_loading).id
        if self.direct:
            layer._conv_forward = self.conv_forward
        else:
            layer.forward = partial(self.forward, layer)
            layer._replicate_for_data_parallel = self.replicate

    def refresh(self) -> None:
        masks = self.find_masks()
        # The masks are held so that no other tensor can take their identity.
        self.seen = masks, _stamps(masks)
        if any(isinstance(mask, Tensor) and mask.is_meta for mask in masks):
            return
        live = self.within
        for mask in masks:
            if mask is None or (isinstance(mask, Tensor) and mask.requires_grad):
                live = self.within if self.declared else np.ones_like(live)
                break
            if isinstance(mask, Tensor):
                live = live & union(mask, live.shape)
        if not 0 < live.sum() < min(live.size, MAX_TAPS + 1):
            self.shape = None
        elif self.shape is None or not np.array_equal(live, self.shape.mask):
            self.shape, self.holes = Shape.from_mask(live), ~live

    def find_masks(self) -> list[Any]:
        return [lookup(self.layer, name) for name in self.masks]

    def conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layer, padding = self.layer, self.layer.padding
        if layer.padding_mode != "zeros":
            input, padding = F.pad(input, layer._reversed_padding_repeated_twice, mode=layer.padding_mode), 0
        stock = functional.STOCK_CONV[len(layer.kernel_size)]
        return self.convolve(stock, input, weight, bias, layer.stride, padding, layer.dilation, layer.groups)

    def forward(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with Interception(self.convolve):
            return type(layer).forward(layer, *args, **kwargs)

    def replicate(self) -> nn.Module:
        """nn.DataParallel copies attributes as they are, which would leave `forward` tied to the original."""
        replica = type(self.layer)._replicate_for_data_parallel(self.layer)
        replica.forward = partial(self.forward, replica)
        return replica

    def convolve(self, stock: Any, input: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        shape = self._current_shape() if isinstance(weight, Tensor) else None
        if shape is not None and weight.shape[2:] == shape.kernel_size:
            taps = shape.from_dense(weight)
            if self._holes_are_empty(weight, taps):
                layout = functional.is_channels_last(weight) or None
                return SHAPED_FUNCTION[stock](input, taps, shape, *args, **kwargs, channels_last=layout)
        return stock(input, weight, *args, **kwargs)

    def _current_shape(self) -> Shape | None:
        if torch.jit.is_tracing():  # a trace is made to run without Python, where the shaped ops are missing
            return None
        masks = self.find_masks()
        if torch.compiler.is_compiling():
            return None if any(mask is None for mask in masks) else self.shape
        if is_transformed(*_tensors(masks)) or any(
            type(m) not in (Tensor, nn.Parameter) for m in _tensors(masks)
        ):
            # Other masks than the layer's own may be batched or fake, and then cannot be read.
            unchanged = all(new is old for new, old in zip(masks, self.seen[0], strict=True))
            return self.shape if unchanged and _stamps(masks) == self.seen[1] else None
        if _stamps(masks) != self.seen[1] or any(mask.is_inference() for mask in _tensors(masks)):
            self.refresh()
        return self.shape

    def _holes_are_empty(self, weight: Tensor, taps: Tensor) -> bool:
        """Catches what no mask's stamp shows: a write through `.data`, a flag that turns masking off."""
        if torch.compiler.is_compiling():
            message = "a converted layer's weight is no longer zero in its holes; call fsconv.convert again"
            torch._assert_async((weight != 0).sum() == (taps != 0).sum(), message)
            return True
        # Reading a GPU's answer would stall its queue at every layer.
        if not weight.is_cpu or type(weight) not in (Tensor, nn.Parameter):
            return True
        if is_transformed(weight):
            weight, taps = torch.func.debug_unwrap(weight), torch.func.debug_unwrap(taps)
            return int(weight.count_nonzero()) == int(taps.count_nonzero())
        return not union(weight, self.holes.shape)[self.holes].any()


def route_of(layer: nn.Module) -> Route | None:
    return vars(layer).get("_shaped_route")


def uninstall(layer: nn.Module) -> None:
    if (route := route_of(layer)) is not None:
        layer._load_state_dict_post_hooks.pop(route.hook, None)
        for name in _PATCHED:
            patch = vars(layer).get(name)
            if patch is route or getattr(getattr(patch, "func", patch), "__self__", None) is route:
                delattr(layer, name)


def lookup(layer: Any, name: str) -> Any:
    for part in name.split("."):
        layer = getattr(layer, part, None)
    return layer


def union(values: Tensor, frame: Sequence[int]) -> np.ndarray:
    """(*frame): where a weight, or a mask that broadcasts to one, is not zero in some channel."""
    live = values.detach().bool().view(torch.uint8)  # `amax` on bytes is several times faster than `any`
    while live.ndim > len(frame):
        live = live.amax(0)
    return np.broadcast_to(live.cpu().numpy() > 0, frame)


def _tensors(masks: list[Any]) -> list[Tensor]:
    return [mask for mask in masks if isinstance(mask, Tensor)]


def _stamps(masks: list[Any]) -> list[Any]:
    """Changes whenever a mask is replaced or written to. Inference tensors keep no count of writes."""
    writes = [
        (None if m.is_inference() else m._version, m.data_ptr(), m.requires_grad) for m in _tensors(masks)
    ]
    return [*map(id, masks), *writes]


def _after_loading(layer: nn.Module, _: Any) -> None:
    """A compiled model reads no stamps, so it learns of a checkpoint's masks here."""
    if (route := route_of(layer)) is not None:
        route.refresh()
