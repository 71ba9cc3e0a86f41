"""Stock and shaped layers as each other's counterparts, and the means to swap them in a model."""

import copy
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fsconv import modules
from fsconv.functional import is_channels_last
from fsconv.modules import ShapedLayer

M = TypeVar("M", bound=nn.Module)


class ChannelMasked(ShapedLayer):
    """A packed layer whose channels use different taps. `mask` is as large as `weight`."""

    mask: Tensor

    def _convolve(self, function: Callable[..., Tensor], x: Tensor, **options: Any) -> Tensor:
        def masked(x: Tensor, weight: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            return function(x, weight * self.mask, *args, **kwargs)

        return super()._convolve(masked, x, **options)


# Written out, since pickle finds a class by its name.
class MaskedConv1d(ChannelMasked, modules.Conv1d): ...


class MaskedConv2d(ChannelMasked, modules.Conv2d): ...


class MaskedConv3d(ChannelMasked, modules.Conv3d): ...


class MaskedConvTranspose1d(ChannelMasked, modules.ConvTranspose1d): ...


class MaskedConvTranspose2d(ChannelMasked, modules.ConvTranspose2d): ...


class MaskedConvTranspose3d(ChannelMasked, modules.ConvTranspose3d): ...


MASKED: dict[type[nn.Module], type[ShapedLayer]] = {
    nn.Conv1d: MaskedConv1d,
    nn.Conv2d: MaskedConv2d,
    nn.Conv3d: MaskedConv3d,
    nn.ConvTranspose1d: MaskedConvTranspose1d,
    nn.ConvTranspose2d: MaskedConvTranspose2d,
    nn.ConvTranspose3d: MaskedConvTranspose3d,
}
SHAPED: dict[type[nn.Module], type[ShapedLayer]] = {
    stock: getattr(modules, stock.__name__) for stock in MASKED
}
STOCK = tuple(MASKED)
FUSED = (modules.ConvReluPool1d, modules.ConvReluPool2d, modules.ConvReluPool3d)


def stock_class(layer: Any) -> Any:
    return getattr(nn, f"Conv{'Transpose' * layer.transposed}{len(layer.kernel_size)}d")


def live_weight(name: str, layer: Any) -> tuple[Tensor, Tensor]:
    """What a shaped layer convolves with, (out, in/groups, taps), and a boolean mask of where it learns."""
    kind = FUSED[0] if isinstance(layer, FUSED) else SHAPED[stock_class(layer)]
    if type(layer).forward is not kind.forward:
        raise TypeError(
            f"layer {name!r} is a {type(layer).__name__} with its own forward, which would be lost"
        )
    if not isinstance(layer.bias, (nn.Parameter, type(None))):
        raise TypeError(f"the bias of layer {name!r} is pruned or parametrized; remove that first")
    weight, mask = layer.weight, torch.ones_like(layer.weight)
    if hasattr(layer, "weight_orig") and hasattr(layer, "weight_mask"):
        weight, mask = layer.weight_orig, layer.weight_mask
    if isinstance(layer, ChannelMasked):
        mask = mask * layer.mask
    return (weight * mask).detach(), mask != 0


def unfused(layer: Any, conv: nn.Module, inplace: bool = False) -> nn.Module:
    """`conv`, followed by the stock ReLU and pool if `layer` has them built in."""
    if not isinstance(layer, FUSED):
        return conv
    pool = [getattr(nn, f"MaxPool{layer.rank}d")(layer.pool)] if max(layer.pool) > 1 else []
    return nn.Sequential(conv, nn.ReLU(inplace), *pool).train(layer.training)


def weight_sharers(model: nn.Module) -> set[nn.Module]:
    """The convolutions whose weight another module holds too."""
    owners = Counter(p for module in model.modules() for p in module.parameters(recurse=False))
    convs: list[Any] = [m for m in model.modules() if isinstance(m, (*STOCK, ShapedLayer))]
    return {conv for conv in convs if any(owners[p] > 1 for p in conv.parameters() if p is not conv.bias)}


def like(layer: Any, kind: type, kernel_size: Any, **changes: Any) -> Any:
    """A new layer of class `kind` with `layer`'s arguments, mode, device and dtype."""
    names = ["stride", "padding", "dilation", "groups", "padding_mode"] + [
        "output_padding"
    ] * layer.transposed
    sample = next(layer.parameters())
    options = {name: getattr(layer, name) for name in names}
    options |= {"bias": layer.bias is not None, "device": sample.device, "dtype": sample.dtype}
    new = kind(layer.in_channels, layer.out_channels, kernel_size, **options | changes).train(layer.training)
    if isinstance(new, ShapedLayer):
        new.channels_last = getattr(layer, "channels_last", False) or any(
            map(is_channels_last, layer.parameters())
        )
    return new


def rebuilt(layer: Any, kind: type, kernel_size: Any, weight: Tensor, **changes: Any) -> Any:
    """`like`, holding `weight` and the layer's own bias. It draws no random numbers."""
    new = like(layer, kind, kernel_size, device="meta", **changes)
    trainable = any(p.requires_grad for p in layer.parameters() if p is not layer.bias)
    new.weight, new.bias = nn.Parameter(weight.detach(), trainable), layer.bias
    return new


def swap(model: nn.Module, replacements: Mapping[nn.Module, nn.Module]) -> nn.Module:
    """Puts each replacement wherever its key is registered. The result is `model`, unless that is a key."""
    for parent in list(model.modules()):
        for name, child in list(parent._modules.items()):
            if child is not None and child in replacements:
                setattr(parent, name, replacements[child])
    return replacements.get(model, model)


def clone(model: M, memo: dict[int, Any] | None = None) -> M:
    """A deep copy. Pruning leaves a weight with a history on the layer, which `deepcopy` alone refuses."""
    memo = {} if memo is None else memo
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


def private_randomness(model: nn.Module) -> Any:
    """A context after which the random generators are as they were."""
    return torch.random.fork_rng(list({p.device for p in model.parameters() if p.is_cuda}))


def check_model(model: Any) -> None:
    if isinstance(model, torch.jit.ScriptModule) or not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, and not scripted; got {type(model).__name__}")
