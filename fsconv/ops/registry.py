"""Registration with torch's dispatcher. All use of torch's private names is in this file.

`torch.library.custom_op` with `register_autograd` would be shorter, but it gives wrong forward-mode
derivatives without a word and fails under `torch.func.grad`.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad

LIBRARY = torch.library.Library("fsconv", "DEF")


def transforms_active() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def define(schema: str, allocate: Callable[..., Any], kernel: Callable[..., Any]) -> Any:
    """Defines an op. `allocate` checks the arguments and returns empty outputs, which is all tracing needs."""
    name = schema.partition("(")[0]
    LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"fsconv::{name}", allocate, lib=LIBRARY)
    return getattr(torch.ops.fsconv, name).default


def differentiable(op: Any, rules: Any) -> Callable[..., Any]:
    """Gives `op` the `setup_context`, `backward` and `jvp` of the class `rules`; returns how to call it."""

    def below_autograd(*args: Any) -> Any:
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args)

    def forward(ctx: Any, *args: Any) -> Any:
        output = below_autograd(*args)
        rules.setup_context(ctx, args, output)
        return output

    def function(**members: Any) -> Any:
        derivatives = {key: vars(rules)[key] for key in ("backward", "jvp") if key in vars(rules)}
        return type(rules.__name__, (torch.autograd.Function,), derivatives | members)

    # torch.func needs a Function with `setup_context`, whose `apply` is several times slower.
    plain = function(forward=staticmethod(forward))
    transformable = function(
        forward=staticmethod(lambda *args: op(*args)),
        setup_context=staticmethod(rules.setup_context),
        generate_vmap_rule=True,
    )

    def autograd_kernel(*args: Any) -> Any:
        if (torch.is_grad_enabled() and torch._C._any_requires_grad(*args)) or forward_mode_active():
            return plain.apply(*args)
        return below_autograd(*args)

    def call(*args: Any) -> Any:
        return transformable.apply(*args) if transforms_active() else op(*args)

    LIBRARY.impl(op, autograd_kernel, "Autograd")
    return call
