"""Stock and shaped layers as each other's counterparts, and what all changes to a model need."""

import copy
from collections import Counter
from contextlib import AbstractContextManager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import prune

from fsconv import modules
from fsconv.functional import is_channels_last
from fsconv.modules import ShapedLayer

ModuleT = TypeVar("ModuleT", bound=nn.Module)


class ChannelMasked(ShapedLayer):
    """A packed layer whose channels use different taps. `mask` is as large as `weight`."""

    mask: Tensor

    def _effective_weight(self) -> Tensor:
        return self.weight * self.mask


# Pickles find these classes by their names and by this module's.
class MaskedConv1d(ChannelMasked, modules.Conv1d): ...


class MaskedConv2d(ChannelMasked, modules.Conv2d): ...


class MaskedConv3d(ChannelMasked, modules.Conv3d): ...


class MaskedConvTranspose1d(ChannelMasked, modules.ConvTranspose1d): ...  # type: ignore[override]


class MaskedConvTranspose2d(ChannelMasked, modules.ConvTranspose2d): ...  # type: ignore[override]


class MaskedConvTranspose3d(ChannelMasked, modules.ConvTranspose3d): ...  # type: ignore[override]


SHAPED: dict[type[nn.Module], type[ShapedLayer]] = {
    nn.Conv1d: modules.Conv1d,
    nn.Conv2d: modules.Conv2d,
    nn.Conv3d: modules.Conv3d,
    nn.ConvTranspose1d: modules.ConvTranspose1d,
    nn.ConvTranspose2d: modules.ConvTranspose2d,
    nn.ConvTranspose3d: modules.ConvTranspose3d,
}
MASKED: dict[type[nn.Module], type[ShapedLayer]] = {
    nn.Conv1d: MaskedConv1d,
    nn.Conv2d: MaskedConv2d,
    nn.Conv3d: MaskedConv3d,
    nn.ConvTranspose1d: MaskedConvTranspose1d,
    nn.ConvTranspose2d: MaskedConvTranspose2d,
    nn.ConvTranspose3d: MaskedConvTranspose3d,
}
STOCK = tuple(SHAPED)
FUSED = (modules.ConvReluPool1d, modules.ConvReluPool2d, modules.ConvReluPool3d)


def stock_class(layer: Any) -> Any:
    """The class of `torch.nn` that has the layer's direction and number of axes."""
    direction = "ConvTranspose" if layer.transposed else "Conv"
    return getattr(nn, f"{direction}{len(layer.kernel_size)}d")


def is_stock_conv(module: nn.Module) -> bool:
    return isinstance(module, STOCK) and not isinstance(module, ShapedLayer)


def has_stock_conv_forward(layer: Any) -> bool:
    return type(layer)._conv_forward is stock_class(layer)._conv_forward


def site_name(module_name: str, weight_size: tuple[int, ...] | None) -> str:
    """A module that is no layer of torch's may run several convolutions, so their weights tell them apart."""
    if weight_size is None:
        return module_name
    return f"{module_name}[{'x'.join(map(str, weight_size))}]"


def is_pruned(layer: nn.Module) -> bool:
    return hasattr(layer, "weight_orig") and hasattr(layer, "weight_mask")


def has_plain_bias(layer: Any) -> bool:
    return layer.bias is None or isinstance(layer.bias, nn.Parameter)


def weight_parameters(layer: Any) -> list[nn.Parameter]:
    """The Parameters behind the weight: itself, or what pruning or a parametrization computes it from."""
    return [parameter for parameter in layer.parameters() if parameter is not layer.bias]


def weight_sharers(model: nn.Module) -> set[nn.Module]:
    """The convolutions whose weight another module holds too."""
    owners = Counter(
        parameter for module in model.modules() for parameter in module.parameters(recurse=False)
    )
    convs = [module for module in model.modules() if isinstance(module, (*STOCK, ShapedLayer))]
    return {conv for conv in convs if any(owners[weight] > 1 for weight in weight_parameters(conv))}


def sets_weight(hook: Any) -> bool:
    """Whether a hook is one by which torch prunes or normalises a weight."""
    return isinstance(hook, prune.BasePruningMethod) or type(hook).__module__.startswith("torch.nn.utils.")


def has_weight_hooks(layer: nn.Module) -> bool:
    """Whether hooks wait for the gradient of the layer's weight. They expect it in its present size."""
    weights = weight_parameters(layer)
    return any(weight._backward_hooks or weight._post_accumulate_grad_hooks for weight in weights)


def has_user_hooks(layer: nn.Module) -> bool:
    if layer._forward_hooks or layer._backward_hooks or layer._backward_pre_hooks or has_weight_hooks(layer):
        return True
    return not all(sets_weight(hook) for hook in layer._forward_pre_hooks.values())


def like(layer: Any, kind: type, kernel_size: Any, **changes: Any) -> Any:
    """A new layer of class `kind` with `layer`'s arguments, mode, device and dtype, apart from `changes`."""
    parameter = next(layer.parameters())
    options = {
        "stride": layer.stride,
        "padding": layer.padding,
        "dilation": layer.dilation,
        "groups": layer.groups,
        "bias": layer.bias is not None,
        "padding_mode": layer.padding_mode,
        "device": parameter.device,
        "dtype": parameter.dtype,
    }
    if layer.transposed:
        options["output_padding"] = layer.output_padding
    new = kind(layer.in_channels, layer.out_channels, kernel_size, **options | changes)
    new.train(layer.training)
    if isinstance(new, ShapedLayer):
        has_channels_last_weight = any(map(is_channels_last, layer.parameters()))
        new.channels_last = has_channels_last_weight or getattr(layer, "channels_last", False)
    return new


def rebuilt(layer: Any, kind: type, kernel_size: Any, weight: Tensor) -> Any:
    """`like`, holding `weight` and the layer's own bias. It draws no random numbers."""
    new = like(layer, kind, kernel_size, device="meta")
    new.weight = nn.Parameter(weight.detach(), requires_grad=is_trainable(layer))
    new.bias = layer.bias
    return new


def is_trainable(layer: nn.Module) -> bool:
    return any(weight.requires_grad for weight in weight_parameters(layer))


def clone(model: ModuleT, memo: dict[int, Any] | None = None) -> ModuleT:
    """A deep copy. Pruning leaves a weight with a history on the layer, which `deepcopy` alone refuses."""
    memo = {} if memo is None else memo
    for module in model.modules():
        for value in vars(module).values():
            if isinstance(value, Tensor) and not value.is_leaf:
                memo[id(value)] = value.detach().clone()
    return copy.deepcopy(model, memo)


def private_randomness(model: nn.Module) -> AbstractContextManager[None]:
    """A context after which the random generators are as they were."""
    devices = {parameter.device for parameter in model.parameters() if parameter.is_cuda}
    return torch.random.fork_rng(list(devices))


def check_model(model: Any) -> None:
    if isinstance(model, torch.jit.ScriptModule) or not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, and not scripted; got {type(model).__name__}")
