"""`explain`: which kernels a layer runs."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fsconv.backends import selection
from fsconv.backends.base import Backend


class ExplainedPass(NamedTuple):
    name: str  # of a function of `base.Backend`, such as "forward" or "weight_grad"
    backend: str
    kernel: str
    tile: str


@dataclass
class Explanation:
    """The passes that a call ran, in order. `print` shows them as a table."""

    passes: list[ExplainedPass] = field(default_factory=list)

    def __str__(self) -> str:
        if not self.passes:
            return "no kernel of fsconv runs"
        rows = [("pass", "back end", "kernel", "tile"), *self.passes]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


@dataclass
class _Recorder:
    """Stands in for a back end, and notes the kernel of each pass that it hands on."""

    backend: Backend
    explanation: Explanation

    def __getattr__(self, name: str) -> Callable[..., Any]:
        def run(*arguments: Any) -> Any:
            result = getattr(self.backend, name)(*arguments)
            if result is not False:  # `backward_pool` may decline
                choice = self.backend.choose(name, *arguments)
                backend_name = selection.name_of(self.backend)
                self.explanation.passes.append(ExplainedPass(name, backend_name, *choice))
            return result

        return run


def explain(layer: nn.Module, x: Tensor) -> Explanation:
    """The kernel and tile of each pass of `layer(x)`, forward and, unless it is frozen, backward.

    Some choices depend on the values, so it runs the layer once. The layer's gradients and buffers, and
    torch's random numbers, stay as they were.

    Args:
        layer: A shaped or converted layer, or any module that holds some and returns one tensor.
        x: An input of the real size, dtype, layout and device.
    """
    explanation = Explanation()
    x = x.detach().requires_grad_(x.is_floating_point())
    leaves = [tensor for tensor in (x, *layer.parameters()) if tensor.requires_grad]
    is_frozen = any(getattr(module, "_frozen_weights", None) is not None for module in layer.modules())
    buffers = {name: buffer.clone() for name, buffer in layer.named_buffers()}
    with (
        torch.set_grad_enabled(not is_frozen),
        torch.random.fork_rng([x.device] if x.is_cuda else []),
        selection.wrapped(lambda backend: _Recorder(backend, explanation)),
    ):
        out = torch.func.functional_call(layer, buffers, (x.clone(),))  # a layer may work in place
        if out.requires_grad:
            torch.autograd.grad(out, leaves, torch.ones_like(out), allow_unused=True)
    return explanation
