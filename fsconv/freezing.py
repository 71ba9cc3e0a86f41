"""`freeze`: layers that transform and pack their weights once, for inference.

A frozen layer gives the kernels a private copy of its weight. Nothing ever writes to that copy, so the
kernels may keep what they work out from it. Each call checks that the copy still equals the weight.

Pickled models name `FrozenWeights`, so it keeps its name and its module.
"""

import threading
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fsconv import torch_internals
from fsconv.backends import cpu
from fsconv.modules import ShapedLayer
from fsconv.surgery.layers import check_model
from fsconv.surgery.route import route_of

ModuleT = TypeVar("ModuleT", bound=nn.Module)

# Makes the (channels, channels / groups, taps) weight from a dense one, or gives None if it has no such form.
LiveTaps = Callable[[Tensor], Tensor | None]

_PACKED_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_NOT_TRAINABLE = (
    "a layer that fsconv.freeze has frozen cannot be trained. Call fsconv.unfreeze(model) to train it, or "
    "requires_grad_(False) on its weight to train only the rest of the model"
)

_reading = threading.Lock()  # marking a storage is not safe while another thread takes its address


def freeze(model: ModuleT) -> ModuleT:
    """Prepares a model for inference: on a CPU, its shaped and converted layers pack their weights only once.

    The model goes into evaluation mode, and training the weights of those layers becomes an error. A layer
    packs its weight in its first call, and again if the weight has changed.

    Args:
        model: Any module, or one layer. It is changed in place.

    Returns:
        The model.
    """
    check_model(model)
    layers = [layer for layer in model.modules() if isinstance(layer, ShapedLayer) or route_of(layer)]
    for layer in layers:
        vars(layer).setdefault("_frozen_weights", FrozenWeights())
    return model.eval()


def unfreeze(model: ModuleT) -> ModuleT:
    """Undoes `freeze`, and frees the packed weights. The model stays in evaluation mode.

    Args:
        model: Any module, or one layer. It is changed in place.

    Returns:
        The model.
    """
    check_model(model)
    for layer in model.modules():
        if vars(layer).pop("_frozen_weights", None) is not None:
            for parameter in filter(_can_pack, layer.parameters()):
                with _reading:
                    torch_internals.remove_mark(parameter)
    return model


class _Copy(NamedTuple):
    values: Tensor  # of the weight, contiguous
    recipe: Hashable  # all else that `constant` was made from
    constant: Tensor | None  # what the kernels get
    stamp: Hashable  # of the weight, if its changes can be noticed without reading it; otherwise None


class FrozenWeights:
    """The constant copies of one module's weights. Copies and pickles of it start empty."""

    def __init__(self) -> None:
        self._by_size: dict[torch.Size, _Copy] = {}  # a converted module may run several convolutions

    def __reduce__(self) -> tuple[Any, ...]:
        return FrozenWeights, ()

    def constant(
        self, weight: Tensor, training: bool, live_taps: LiveTaps | None = None, shape: Hashable = None
    ) -> Any:
        """What a call should give the kernels in the place of `weight`.

        Args:
            weight: The layer's weight as it is now. It may have been computed for this call.
            training: Whether the layer is in training mode.
            live_taps: For a dense weight. The result is None if this function's is.
            shape: What `live_taps` depends on besides the weight.
        """
        if not _can_pack(weight):
            if not torch_internals.is_traced() and isinstance(weight, Tensor) and not weight.is_cpu:
                self._by_size.clear()
            weight = self.untrainable(weight, training)
            return weight if live_taps is None else live_taps(weight)

        dtype = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else weight.dtype
        recipe = (dtype, shape)
        copy = self._by_size.get(weight.shape)
        if copy is None or copy.recipe != recipe or copy.stamp is None or copy.stamp != _stamp(weight):
            copy = self._by_size[weight.shape] = _updated(copy, weight, recipe, dtype, live_taps)
        if copy.constant is None or not _refuse_training(weight, training):
            return copy.constant
        return cpu.share_packed(copy.constant, _RefuseGradient.apply(weight, copy.constant))

    def untrainable(self, weight: Tensor, training: bool) -> Tensor:
        """`weight`, for a call that cannot use a constant. Asking for its gradient is an error."""
        if not _refuse_training(weight, training):
            return weight
        if torch_internals.is_traced() or torch_internals.is_transformed(weight):
            return weight
        return _RefuseGradient.apply(weight, weight.detach())


class _RefuseGradient(torch.autograd.Function):
    """Gives `stand_in`, and fails in any backward pass that goes on to `weight`. The input's does not."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, stand_in: Tensor) -> Tensor:
        return stand_in.detach()

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise RuntimeError(_NOT_TRAINABLE)


def _refuse_training(weight: Any, training: bool) -> bool:
    """Whether autograd would follow the weight. In training mode that is an error at once."""
    is_followed = torch.is_grad_enabled() and isinstance(weight, Tensor) and weight.requires_grad
    if is_followed and training:
        raise RuntimeError(_NOT_TRAINABLE)
    return is_followed


def _can_pack(weight: Any) -> bool:
    """False wherever a graph may be recorded, since that would keep the copy when the weight changes."""
    if not torch_internals.TESTED or torch_internals.is_traced() or torch_internals.has_dispatch_mode():
        return False
    if type(weight) not in (Tensor, nn.Parameter) or torch_internals.is_transformed(weight):
        return False
    return weight.is_cpu and weight.dtype in _PACKED_DTYPES and weight.numel() > 0


def _stamp(weight: Tensor) -> Hashable:
    """Changes with any write that goes through torch. It is None for a weight that is not watched.

    The mark goes when a write begins, also one through `.data` or another alias. The version rises when a
    write ends, which shows one that another thread had begun before the mark was set.
    """
    mark = torch_internals.current_mark(weight)
    if mark is None or weight.is_inference():  # which has no version
        return None
    return mark, weight._version, weight.storage_offset(), weight.stride(), weight.dtype


def _updated(
    old: _Copy | None, weight: Tensor, recipe: Hashable, dtype: torch.dtype, live_taps: LiveTaps | None
) -> _Copy:
    """Reads the weight, and keeps the old constant if that is still right."""
    with _reading:
        stamp = _watch(weight)  # first, so that a write by another thread during the reading is noticed
        if stamp is not None:
            weight = weight.detach().clone()  # comparing takes the address, which would remove the mark
        if old is not None and old.recipe == recipe and _has_values(weight, old.values):
            return old._replace(stamp=stamp)
        # A tensor that is made in inference mode could not serve a later call that needs a gradient.
        with torch.inference_mode(False), torch.no_grad():
            values = weight.detach().clone(memory_format=torch.contiguous_format)
            live = values if live_taps is None else live_taps(values)
            constant = None if live is None else cpu.keep_packed(live.to(dtype))
        return _Copy(values, recipe, constant, stamp)


def _has_values(weight: Tensor, values: Tensor) -> bool:
    return weight.dtype == values.dtype and cpu.same_bytes(weight.detach().contiguous(), values)


def _watch(weight: Tensor) -> Hashable:
    """Marks the weight and returns its stamp, or returns None if each call has to compare the values.

    A computed weight is a new tensor in each call. An alias may be a numpy array, whose writes torch misses.
    """
    if not isinstance(weight, nn.Parameter) or weight.is_inference() or torch_internals.has_aliases(weight):
        return None
    torch_internals.renewed_mark(weight)
    # Another thread may have made an alias meanwhile, and begun to write through it.
    return None if torch_internals.has_aliases(weight) else _stamp(weight)
