"""What a converted layer runs: its own code, with the dense convolution swapped for the shaped one.

Pickled models name `Route`, its methods and attributes, and `_after_loading`, so those keep their names.
"""

import warnings
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsconv.functional import STOCK_CONV, is_channels_last
from fsconv.shape import MAX_TAPS, Shape
from fsconv.surgery import masks as mask_tools
from fsconv.surgery.calls import SHAPED_FUNCTION, Interception, read_options
from fsconv.surgery.hole_gradient import add_dense_weight_gradient
from fsconv.surgery.masks import MaskSnapshot, is_plain, lookup, used_taps, used_taps_on_device
from fsconv.torch_internals import is_transformed, needs_stock_ops

FORMAT_VERSION = 2  # of a pickled Route; version 1 has no entry for it

_PATCHED_ATTRIBUTES = ("_shaped_route", "_conv_forward", "forward", "_replicate_for_data_parallel")
_HOLES_OPENED = "the holes of a converted layer are no longer empty; call fsconv.convert again"


class Route:
    """Sends a layer's convolution to the taps that its masks leave, or else to the stock function.

    The shape follows the masks when they change, and the layer is dense again when one is removed.

    Args:
        layer: The stock layer, or an instance of a subclass.
        within: (*kernel_size), False at the holes that stay whatever the masks hold.
        masks: The dotted names of the attributes that keep the other holes empty.
        declared: The user made some holes, with `zeros=True` or `shapes`, and no mask stands behind them.
        direct: The layer convolves only through `_conv_forward`. If not, torch's functions are intercepted.
        computes_weight: The convolution is given a masked copy of the weight, and not the Parameter itself.
        holes_get_gradients: The layer zeroes its holes outside autograd.
    """

    def __init__(
        self,
        layer: Any,
        within: np.ndarray,
        masks: Sequence[str],
        *,
        declared: bool,
        direct: bool,
        computes_weight: bool,
        holes_get_gradients: bool,
    ) -> None:
        self.layer = layer
        self.within = within
        self.masks = tuple(masks)
        self.declared = declared
        self.direct = direct
        self.computes_weight = computes_weight
        self.holes_get_gradients = holes_get_gradients
        self.declared_shape = Shape.from_mask(within) if declared else None
        self.shape: Shape | None = None  # None while the layer is dense
        self.snapshot: MaskSnapshot | None = None
        self.holes_filled: bool | None = False  # by a checkpoint, on a GPU; None until the next call looks
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"snapshot": None, "version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.pop("version", 1)
        if version == 1:
            del state["seen"]
            state.update(computes_weight=False, holes_get_gradients=False, snapshot=None, holes_filled=None)
            state["declared_shape"] = Shape.from_mask(state["within"]) if state["declared"] else None
        elif version != FORMAT_VERSION:
            raise ValueError(f"the converted model has format version {version}; upgrade fsconv to open it")
        vars(self).update(state)

    # Attaching to the layer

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

    def conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layer = self.layer
        padding = layer.padding
        if layer.padding_mode != "zeros":
            input = F.pad(input, layer._reversed_padding_repeated_twice, mode=layer.padding_mode)
            padding = 0
        stock = STOCK_CONV[len(layer.kernel_size)]
        return self.convolve(stock, input, weight, bias, layer.stride, padding, layer.dilation, layer.groups)

    def forward(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with Interception(self.convolve):
            return type(layer).forward(layer, *args, **kwargs)

    def replicate(self) -> nn.Module:
        """nn.DataParallel copies attributes as they are, which would leave `forward` tied to the original."""
        replica = type(self.layer)._replicate_for_data_parallel(self.layer)
        replica.forward = partial(self.forward, replica)
        return replica

    # One convolution

    def convolve(
        self,
        stock: Callable[..., Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        """Computes `stock(input, weight, bias, ...)`, on the live taps alone where that is the same."""
        shape = None if needs_stock_ops(input, weight, bias) else self._shape_for(weight)
        if shape is None:
            return stock(input, weight, bias, *args, **kwargs)
        live_weight = shape.from_dense(weight)
        if not self._holes_are_empty(shape, weight, live_weight):
            return stock(input, weight, bias, *args, **kwargs)

        channels_last = is_channels_last(weight) or None
        shaped = SHAPED_FUNCTION[stock]
        if not self._needs_hole_gradients(shape, weight):
            return shaped(input, live_weight, shape, bias, *args, **kwargs, channels_last=channels_last)
        if not torch.compiler.is_compiling() and is_transformed(input, weight, bias):
            return stock(input, weight, bias, *args, **kwargs)

        output = shaped(
            input, live_weight.detach(), shape, bias, *args, **kwargs, channels_last=channels_last
        )
        zero_weight = weight - weight.detach()
        if self.declared_shape is not None:
            zero_weight = self.declared_shape.to_dense(self.declared_shape.from_dense(zero_weight))
        options = read_options(shape.ndim, stock not in STOCK_CONV.values(), args, kwargs)
        return add_dense_weight_gradient(output, input, zero_weight, shape, options)

    def _shape_for(self, weight: Any) -> Shape | None:
        if not isinstance(weight, Tensor) or weight.shape[2:] != self.layer.kernel_size:
            return None
        if self.computes_weight and not self.declared and isinstance(weight, nn.Parameter):
            return None  # something has switched the masking off
        return self._current_shape()

    def _needs_hole_gradients(self, shape: Shape, weight: Tensor) -> bool:
        if not (torch.is_grad_enabled() and weight.requires_grad) or torch.compiler.is_exporting():
            return False
        wipes_holes = self.holes_get_gradients or isinstance(weight, nn.Parameter)
        return wipes_holes and self._masks_make_holes(shape)

    def _masks_make_holes(self, shape: Shape) -> bool:
        """False if all of the shape's holes are declared ones, which never learn."""
        return self.declared_shape is None or len(self.declared_shape) > len(shape)

    # Following the masks

    def find_masks(self) -> list[Any]:
        return [lookup(self.layer, name) for name in self.masks]

    def refresh(self) -> None:
        """Reads the masks, sets the shape from them, and notes their state."""
        masks = self.find_masks()
        self._follow(masks)
        self.snapshot = MaskSnapshot(masks)

    def _follow(self, masks: list[Any]) -> None:
        tensors = _tensors(masks)
        if any(mask.is_meta for mask in tensors):
            return
        live = self.within
        if _masks_are_off(masks):
            live = self.within if self.declared else np.ones_like(live)
        else:
            for mask in tensors:
                live = live & used_taps(mask, live.shape)
        holes = ~live
        if self.shape is not None and holes.tobytes() == self.holes.tobytes():
            return
        self.holes: np.ndarray = holes
        self.shape = Shape.from_mask(live) if holes.any() and 0 < live.sum() <= MAX_TAPS else None

    def _current_shape(self) -> Shape | None:
        masks = self.find_masks()
        if torch.compiler.is_compiling():
            return self.declared_shape if _masks_are_off(masks) else self.shape
        tensors = _tensors(masks)
        unchanged = not masks or (self.snapshot is not None and self.snapshot.is_current(masks))
        if (
            is_transformed(*tensors)
            or not all(map(is_plain, tensors))
            or any(map(mask_tools.is_capturing, tensors))
        ):
            return self.shape if unchanged else None  # the masks cannot be read now
        if not unchanged:
            self.refresh()
        elif tensors and torch.is_grad_enabled() and not any(map(mask_tools.reading_waits, tensors)):
            # A write through `.data` may have opened holes. If their weights are still zero the output does
            # not show it, but they must learn from now on.
            self._follow(masks)
        return self.shape

    # Checking the holes

    def _holes_are_empty(self, shape: Shape, weight: Tensor, live_weight: Tensor) -> bool:
        """Whether the holes may be skipped. Where the answer cannot be read, the device asserts it."""
        if torch.compiler.is_compiling():
            return self._assert_on_device(shape, weight, live_weight)
        if weight.is_meta or not is_plain(weight):
            return True
        if mask_tools.reading_waits(weight):
            if self.holes_filled is None and not (is_transformed(weight) or mask_tools.is_capturing(weight)):
                self.holes_filled = not self._read_holes_are_zero(weight)
            return not self.holes_filled and self._assert_on_device(shape, weight, live_weight)
        if is_transformed(weight):
            return all(self._conditions(shape, weight, live_weight))
        return self._read_holes_are_zero(weight)

    def _read_holes_are_zero(self, weight: Tensor) -> bool:
        filled = used_taps(weight, self.holes.shape)[self.holes].any()
        if filled and self.declared:
            warnings.warn(
                f"weights were written into the holes of {self.layer}, so it now runs as a dense layer",
                stacklevel=1,
            )
        return not filled

    def _assert_on_device(self, shape: Shape, weight: Tensor, live_weight: Tensor) -> bool:
        for condition in self._conditions(shape, weight, live_weight):
            torch._assert_async(condition, _HOLES_OPENED)
        return True

    def _conditions(self, shape: Shape, weight: Tensor, live_weight: Tensor) -> list[Tensor]:
        """Scalars that are True if the weight is zero in the holes, and the masks still close them."""
        conditions = [(weight != 0).sum() == (live_weight != 0).sum()]
        masks = self.find_masks()
        may_learn = torch.is_grad_enabled() and weight.requires_grad
        if may_learn and _tensors(masks) and self._masks_make_holes(shape):
            open_taps = [used_taps_on_device(mask, shape.kernel_size) for mask in _tensors(masks)]
            unmasked = reduce(torch.logical_and, open_taps)[None, None]
            may_be_live = (
                unmasked if self.declared_shape is None else self.declared_shape.from_dense(unmasked)
            )
            conditions.append(may_be_live.sum() == shape.from_dense(unmasked).sum())
        if not torch.compiler.is_compiling() and is_transformed(weight):
            return [torch.func.debug_unwrap(condition).all() for condition in conditions]
        return conditions


def route_of(layer: nn.Module) -> Route | None:
    return vars(layer).get("_shaped_route")


def uninstall(layer: nn.Module) -> None:
    """Takes a layer's route off, if it has one. What other tools have patched stays."""
    route = route_of(layer)
    if route is None:
        return
    layer._load_state_dict_post_hooks.pop(route.hook, None)
    for name in _PATCHED_ATTRIBUTES:
        patch = vars(layer).get(name)
        method = patch.func if isinstance(patch, partial) else patch
        if patch is route or getattr(method, "__self__", None) is route:
            delattr(layer, name)


def _tensors(masks: list[Any]) -> list[Tensor]:
    return [mask for mask in masks if isinstance(mask, Tensor)]


def _masks_are_off(masks: list[Any]) -> bool:
    """Whether a mask has been removed, or has begun to learn."""
    return any(mask is None for mask in masks) or any(mask.requires_grad for mask in _tensors(masks))


def _after_loading(layer: nn.Module, incompatible_keys: Any) -> None:
    """A compiled model cannot read its masks, so it learns of a checkpoint's masks here."""
    route = route_of(layer)
    if route is not None:
        route.holes_filled = None
        route.refresh()
