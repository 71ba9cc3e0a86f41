"""What a converted layer runs: its own code, with the dense convolution swapped for the shaped one.

Pickled models name `Route`, its methods and attributes, `KernelUse`, `PatchedForward` and `_after_loading`,
so those keep their names.
"""

import math
import warnings
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fsconv.functional import STOCK_CONV, is_channels_last
from fsconv.shape import MAX_TAPS, Shape
from fsconv.surgery import masks as mask_tools
from fsconv.surgery.calls import SHAPED_FUNCTION, PatchedForward, interception_in_forward, read_options
from fsconv.surgery.hole_gradient import add_dense_weight_gradient, can_add_dense_weight_gradient
from fsconv.surgery.masks import MaskSnapshot, lookup, used_taps, used_taps_on_device
from fsconv.torch_internals import assert_on_device, is_exporting, is_transformed, needs_stock_ops

FORMAT_VERSION = 2  # of a pickled Route; version 1 has no entry for it

_PATCHED_ATTRIBUTES = ("_shaped_route", "_conv_forward", "forward", "_replicate_for_data_parallel")
_HOLES_OPENED = "the holes of a converted layer are no longer empty; call fsconv.convert again"


class KernelUse(NamedTuple):
    """When a route runs our kernels and not torch's. This decides its speed, and never what it computes."""

    inference: bool = True  # in calls that give the weight no gradient
    training: bool = True
    weight_gradient: bool | None = None  # None if it was not timed
    timed_on: tuple[str, torch.dtype] | None = None  # the device's type, and the dtype that was computed in


class Route:
    """Sends a layer's convolution to the taps that its masks leave, or else to the stock function.

    The shape follows the masks when they change, and the layer is dense again when one is removed.

    Args:
        layer: The stock layer, an instance of a subclass, or another module that calls torch's functions.
        within: (*kernel_size), False at the holes that stay whatever the masks hold.
        masks: The dotted names of the attributes that keep the other holes empty.
        declared: The user made some holes, with `zeros=True` or `shapes`, and no mask stands behind them.
        direct: The layer convolves only through `_conv_forward`. If not, torch's functions are intercepted.
        computes_weight: The convolution is given a masked copy of the weight, and not the Parameter itself.
        holes_get_gradients: The layer zeroes its holes outside autograd.
        is_plain: The layer has no holes, and runs on all taps.
        is_watched: The holes were found by watching the whole model, and the layer alone may not show them.
        mask_owner: The module in which `masks` are looked up, if that is not the layer.
        weight_size: In a module that is no stock layer, the size of the weights that this route takes.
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
        is_plain: bool = False,
        is_watched: bool = False,
        mask_owner: nn.Module | None = None,
        weight_size: tuple[int, ...] | None = None,
    ) -> None:
        self.layer = layer
        self.within = within
        self.masks = tuple(masks)
        self.declared = declared
        self.direct = direct
        self.computes_weight = computes_weight
        self.holes_get_gradients = holes_get_gradients
        self.is_plain = is_plain
        self.is_watched = is_watched
        self.mask_owner = layer if mask_owner is None else mask_owner
        self.weight_size = weight_size
        self.frame: tuple[int, ...] = within.shape
        self.use = KernelUse()
        self.hook = -1  # the id of its hook on the layer, once it is installed
        self.siblings: tuple[Route, ...] = ()  # the module's routes for weights of other sizes
        self.declared_shape = Shape.from_mask(within) if declared else None
        self.shape: Shape | None = None  # None while the layer is dense
        self.snapshot: MaskSnapshot | None = None
        self.holes_filled: bool | None = False  # as last read; None makes the next call look, on a GPU too
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"snapshot": None, "version": FORMAT_VERSION}

    def __setstate__(self, state: dict[str, Any]) -> None:
        version = state.pop("version", 1)
        if version == 1:
            del state["seen"]
            state.update(computes_weight=False, holes_get_gradients=False, snapshot=None, holes_filled=None)
            state["declared_shape"] = Shape.from_mask(state["within"]) if state["declared"] else None
            state.update(is_plain=False, is_watched=False, mask_owner=state["layer"], weight_size=None)
            state.update(frame=state["within"].shape, use=KernelUse(), siblings=())
        elif version != FORMAT_VERSION:
            raise ValueError(f"the converted model has format version {version}; upgrade fsconv to open it")
        vars(self).update(state)

    # What stands in for the layer's methods

    def conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layer = self.layer
        padding = layer.padding
        if layer.padding_mode != "zeros":
            input = F.pad(input, layer._reversed_padding_repeated_twice, mode=layer.padding_mode)
            padding = 0
        stock = STOCK_CONV[len(layer.kernel_size)]
        return self.convolve(stock, input, weight, bias, layer.stride, padding, layer.dilation, layer.groups)

    def forward(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        may_train = torch.is_grad_enabled()
        if not any(route._is_on(False) or route._is_on(may_train) for route in (self, *self.siblings)):
            return type(layer).forward(layer, *args, **kwargs)
        with interception_in_forward(self.convolve):
            return type(layer).forward(layer, *args, **kwargs)

    def replicate(self) -> nn.Module:
        """nn.DataParallel copies attributes as they are, which would leave `forward` tied to the original."""
        replica = type(self.layer)._replicate_for_data_parallel(self.layer)
        replica.forward = PatchedForward(self.forward, replica)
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
        for sibling in self.siblings:
            if sibling._takes(weight):
                return sibling.convolve(stock, input, weight, bias, *args, **kwargs)
        shape = None
        is_on = self._takes(weight) and self._is_on(torch.is_grad_enabled() and weight.requires_grad)
        if is_on and not needs_stock_ops(input, weight, bias):
            shape = self._box_for(input, weight) if self.is_plain else self._shape_for(weight)
        if getattr(self.layer, "_frozen_weights", None) is not None:
            return self._convolve_frozen(shape, stock, input, weight, bias, *args, **kwargs)
        if shape is None:
            return stock(input, weight, bias, *args, **kwargs)
        dense_gradient = self._needs_dense_gradient(shape, weight)
        if dense_gradient and not can_add_dense_weight_gradient(input, weight, bias):
            return stock(input, weight, bias, *args, **kwargs)

        live_weight = self._live_taps(shape, weight, detach=dense_gradient)
        if live_weight is None:
            return stock(input, weight, bias, *args, **kwargs)

        shaped = _shaped_function(stock, weight)
        if not dense_gradient:
            return shaped(input, live_weight, shape, bias, *args, **kwargs)
        output = shaped(input, live_weight, shape, None if bias is None else bias.detach(), *args, **kwargs)
        if self.declared_shape is not None:  # these holes get no gradient
            weight = self.declared_shape.to_dense(self.declared_shape.from_dense(weight))
        options = read_options(shape.ndim, stock not in STOCK_CONV.values(), args, kwargs)
        on_our_kernels = self._dense_gradient_is_ours(output)
        return add_dense_weight_gradient(output, input, weight, bias, shape, options, on_our_kernels)

    def _convolve_frozen(
        self,
        shape: Shape | None,
        stock: Callable[..., Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        *args: Any,
        **kwargs: Any,
    ) -> Tensor:
        frozen, training = self.layer._frozen_weights, self.layer.training
        if shape is not None:
            live_weight = frozen.constant(weight, training, partial(self._live_taps, shape), shape)
            if live_weight is not None:
                return _shaped_function(stock, weight)(input, live_weight, shape, bias, *args, **kwargs)
        return stock(input, frozen.untrainable(weight, training), bias, *args, **kwargs)

    def _live_taps(self, shape: Shape, weight: Tensor, detach: bool = False) -> Tensor | None:
        """The weight of the shaped convolution, or None if the holes are not empty."""
        source = weight.detach() if detach else weight
        live_weight = source.flatten(2) if self.is_plain else shape.from_dense(source)
        return live_weight if self.is_plain or self._holes_are_empty(shape, weight, live_weight) else None

    def shape_in_use(self) -> Shape | None:
        """The taps that the layer runs on now, or None if it runs torch's kernels."""
        self.refresh()
        if self.holes_filled or not (self.use.inference or self.use.training):
            return None
        parameter = next(self.layer.parameters(), None)
        if self.is_plain and parameter is not None and not self._was_timed_for(parameter):
            return None
        return self.shape

    def _is_on(self, weight_learns: bool) -> bool:
        return self.use.training if weight_learns else self.use.inference

    def _takes(self, weight: Any) -> bool:
        if not isinstance(weight, Tensor):
            return False
        return (
            weight.shape[2:] == self.frame if self.weight_size is None else weight.shape == self.weight_size
        )

    def _box_for(self, input: Tensor, weight: Tensor) -> Shape | None:
        """A plain layer has no work to save, so it uses our kernels only in calls like those timed."""
        if self.use.timed_on is None:
            return self.shape
        if torch.compiler.is_compiling() or is_transformed(input, weight):
            return None
        is_ordinary = mask_tools.is_plain(input) and mask_tools.is_plain(weight)
        return self.shape if is_ordinary and self._was_timed_for(input) else None

    def _was_timed_for(self, tensor: Tensor) -> bool:
        if self.use.timed_on is None:
            return True
        device, dtype = self.use.timed_on
        if tensor.device.type != device:
            return False
        return dtype == (
            torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else tensor.dtype
        )

    def _shape_for(self, weight: Tensor) -> Shape | None:
        if self.computes_weight and not self.declared and isinstance(weight, nn.Parameter):
            return None  # something has switched the masking off
        return self._current_shape()

    def _needs_dense_gradient(self, shape: Shape, weight: Tensor) -> bool:
        if not (torch.is_grad_enabled() and weight.requires_grad) or is_exporting():
            return False
        if self.use.weight_gradient is False:
            return True
        if self.is_plain:
            return False
        wipes_holes = self.holes_get_gradients or isinstance(weight, nn.Parameter)
        return wipes_holes and self._masks_make_holes(shape)

    def _dense_gradient_is_ours(self, output: Tensor) -> bool:
        if math.prod(self.frame) > MAX_TAPS:
            return False
        if self.use.weight_gradient is not None and self._was_timed_for(output):
            return self.use.weight_gradient
        return output.is_cpu and output.dtype == torch.float32

    def _masks_make_holes(self, shape: Shape) -> bool:
        """False if all of the shape's holes are declared ones, which never learn."""
        return self.declared_shape is None or len(self.declared_shape) > len(shape)

    # Following the masks

    def find_masks(self) -> list[Any]:
        return [lookup(self.mask_owner, name) for name in self.masks]

    def refresh(self) -> None:
        """Reads the masks, sets the shape from them, and notes their state."""
        masks = self.find_masks()
        self._follow(masks)
        self.snapshot = MaskSnapshot(masks)

    def reread(self) -> None:
        """Reads the masks now, and the weight in the next call."""
        self.holes_filled = None
        self.refresh()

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
        has_shape = (holes.any() or self.is_plain) and 0 < live.sum() <= MAX_TAPS
        self.shape = Shape.from_mask(live) if has_shape else None

    def _current_shape(self) -> Shape | None:
        masks = self.find_masks()
        if torch.compiler.is_compiling():
            return self.declared_shape if _masks_are_off(masks) else self.shape
        tensors = _tensors(masks)
        unchanged = not masks or (self.snapshot is not None and self.snapshot.is_current(masks))
        if (
            is_transformed(*tensors)
            or not all(map(mask_tools.is_plain, tensors))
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
        if weight.is_meta or not mask_tools.is_plain(weight):
            return True
        if mask_tools.reading_waits(weight):
            if self.holes_filled is None and not (is_transformed(weight) or mask_tools.is_capturing(weight)):
                self.holes_filled = not self._read_holes_are_zero(weight)
            return not self.holes_filled and self._assert_on_device(shape, weight, live_weight)
        if is_transformed(weight):
            return all(self._conditions(shape, weight, live_weight))
        holes_are_zero = self._read_holes_are_zero(weight)
        self.holes_filled = not holes_are_zero
        return holes_are_zero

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
            assert_on_device(condition, _HOLES_OPENED)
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


def routes_of(module: nn.Module) -> tuple[Route, ...]:
    route = route_of(module)
    return () if route is None else (route, *route.siblings)


def install(routes: Sequence[Route]) -> None:
    """Attaches the routes of one module, in the place of any that it has."""
    route, *siblings = routes
    layer = route.layer
    uninstall(layer)
    route.siblings = tuple(siblings)
    layer._shaped_route = route
    route.hook = layer.register_load_state_dict_post_hook(_after_loading).id
    if route.direct:
        layer._conv_forward = route.conv_forward
    else:
        layer.forward = PatchedForward(route.forward, layer)
        layer._replicate_for_data_parallel = route.replicate


def uninstall(layer: nn.Module) -> None:
    """Takes a layer's route off, if it has one. What other tools have patched stays."""
    route = route_of(layer)
    if route is None:
        return
    layer._load_state_dict_post_hooks.pop(route.hook, None)
    vars(layer).pop("_frozen_weights", None)
    for name in _PATCHED_ATTRIBUTES:
        patch = vars(layer).get(name)
        method = patch.func if isinstance(patch, partial) else patch
        if patch is route or getattr(method, "__self__", None) is route:
            delattr(layer, name)


def _shaped_function(stock: Callable[..., Tensor], weight: Tensor) -> Callable[..., Tensor]:
    return partial(SHAPED_FUNCTION[stock], channels_last=is_channels_last(weight) or None)


def _tensors(masks: list[Any]) -> list[Tensor]:
    return [mask for mask in masks if isinstance(mask, Tensor)]


def _masks_are_off(masks: list[Any]) -> bool:
    """Whether a mask has been removed, or has begun to learn."""
    return any(mask is None for mask in masks) or any(mask.requires_grad for mask in _tensors(masks))


def _after_loading(layer: nn.Module, incompatible_keys: Any) -> None:
    """A compiled model cannot read its masks, so it learns of a checkpoint's masks here."""
    for route in routes_of(layer):
        route.reread()
