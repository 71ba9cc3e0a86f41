"""Registration with torch's dispatcher, and the short cut round it.

`torch.library.register_autograd` alone would be shorter, but it silently gives wrong forward-mode
derivatives, and fails under `torch.func.grad`. So it serves only on an untested torch, where `functional`
hands such calls to stock ops.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fsconv import torch_internals
from fsconv.ops.arguments import ConvArgs
from fsconv.torch_internals import can_bypass_dispatcher, needs_autograd

LIBRARY = torch.library.Library("fsconv", "DEF")

# Takes an op's tensors and then its `ConvArgs`. The dispatcher instead has each field as an argument.
OpFunction = Callable[..., Any]


class Op:
    """A registered op.

    `allocate` checks the arguments and returns empty outputs, which is all that tracing needs. `kernel`
    returns the real ones. `prepare` gives the `Prepared` of an op whose calls a `History` can repeat.
    """

    call_directly: OpFunction  # the kernel with autograd but without the dispatcher; `differentiable` sets it

    def __init__(self, schema: str, allocate: OpFunction, kernel: OpFunction, prepare: Any = None) -> None:
        parameters = re.findall(r"(\S+) (\w+)[,)]", schema.partition("(")[2].partition("->")[0])
        self.fields = [name for kind, name in parameters if not kind.startswith("Tensor")]
        self.tensor_count = len(parameters) - len(self.fields)
        self.kernel = kernel
        self.prepare = prepare
        name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(name, self.for_dispatcher(kernel), "CompositeExplicitAutograd")
        torch.library.register_fake(f"fsconv::{name}", self.for_dispatcher(allocate), lib=LIBRARY)
        self.overload = getattr(torch.ops.fsconv, name).default

    def pack(self, flat: tuple[Any, ...]) -> tuple[Any, ...]:
        """The dispatcher's arguments as tensors and a `ConvArgs`."""
        values: Any = [tuple(v) if isinstance(v, list) else v for v in flat[self.tensor_count :]]
        return *flat[: self.tensor_count], ConvArgs(**dict(zip(self.fields, values, strict=True)))

    def unpack(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """The inverse of `pack`."""
        *tensors, args = inputs
        return *tensors, *[getattr(args, field) for field in self.fields]

    def for_dispatcher(self, function: OpFunction) -> Callable[..., Any]:
        return lambda *flat: function(*self.pack(flat))

    def dispatch(self, *inputs: Any) -> Any:
        """Call the op through the dispatcher."""
        return self.overload(*self.unpack(inputs))


def can_call_kernels(*tensors: Tensor) -> bool:
    """Whether a backward pass may call ops' kernels on these itself, since nothing records or watches it."""
    if torch.is_grad_enabled() or not can_bypass_dispatcher(tensors):
        return False
    return not torch_internals.forward_mode_active()


def differentiable(op: Op, rules: Any) -> OpFunction:
    """Register an op's derivatives, and return the way to call it.

    `rules` is a class with these static methods, of which the last two are optional:

    - `save(ctx, tensors, output)` keeps what the others need. They find the `ConvArgs` in `ctx.args`.
    - `backward(ctx, *grads)` returns a gradient for each of the op's tensors.
    - `jvp(ctx, *tangents)` takes a tangent for each of them.
    - `vmap(call, batch_size, mapped_axes, *tensors, args)` is the rule for `torch.vmap`.
    """
    if not torch_internals.TESTED:
        _register_public_autograd(op, rules)
        return op.dispatch

    def redispatch(*inputs: Any) -> Any:
        return torch_internals.below_autograd(op.overload, *op.unpack(inputs))

    apply_kernel = _recording(op.kernel, rules)
    apply_redispatch = _recording(redispatch, rules)

    def autograd_kernel(*inputs: Any) -> Any:
        return apply_redispatch(*inputs) if needs_autograd(inputs[:-1]) else redispatch(*inputs)

    def call_directly(*inputs: Any) -> Any:
        return apply_kernel(*inputs) if needs_autograd(inputs[:-1]) else op.kernel(*inputs)

    def call(*inputs: Any) -> Any:
        return call_directly(*inputs) if can_bypass_dispatcher(inputs[:-1]) else op.dispatch(*inputs)

    op.call_directly = call_directly
    LIBRARY.impl(op.overload, op.for_dispatcher(autograd_kernel), "Autograd")
    if hasattr(rules, "vmap"):
        _register_transforms(op, rules, call)
    return call


def _autograd_function(rules: Any, **methods: Any) -> Any:
    """A `torch.autograd.Function` whose inputs are an op's tensors and one more, which has no gradient."""

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *rules.backward(ctx, *grads), None

    def jvp(ctx: Any, *tangents: Tensor | None) -> Any:
        with torch_internals.forward_mode_enabled():
            return rules.jvp(ctx, *tangents[:-1])

    methods["backward"] = backward
    if hasattr(rules, "jvp"):
        methods["jvp"] = jvp
    members = {name: staticmethod(method) for name, method in methods.items()}
    return type(rules.__name__, (torch.autograd.Function,), members)


def _recording(run: OpFunction, rules: Any) -> OpFunction:
    """`run`, recorded by autograd."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        ctx.args = inputs[-1]
        rules.save(ctx, inputs[:-1], output)
        return output

    return torch_internals.fast_apply(_autograd_function(rules, forward=forward))


@dataclass
class _Opaque:
    """Hides a `ConvArgs` from `torch.func`, which takes tuples apart."""

    args: ConvArgs


def _register_transforms(op: Op, rules: Any, call: OpFunction) -> None:
    """`torch.func` needs a Function with `setup_context`, which is too slow to serve plain calls too."""

    def forward(*inputs: Any) -> Any:
        return op.dispatch(*inputs[:-1], inputs[-1].args)

    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.args = inputs[-1].args
        rules.save(ctx, inputs[:-1], output)

    def vmap(info: Any, mapped_axes: tuple[int | None, ...], *inputs: Any) -> Any:
        return rules.vmap(call, info.batch_size, mapped_axes, *inputs[:-1], inputs[-1].args)

    function = _autograd_function(rules, forward=forward, setup_context=setup_context, vmap=vmap)
    apply = op.for_dispatcher(lambda *inputs: function.apply(*inputs[:-1], _Opaque(inputs[-1])))
    kernel = partial(torch_internals.transformed_call, op.overload, apply)
    LIBRARY.impl(op.overload, kernel, "FuncTorchDynamicLayerFrontMode")  # the first key under a transform


def _register_public_autograd(op: Op, rules: Any) -> None:
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        *tensors, ctx.args = op.pack(inputs)
        rules.save(ctx, tensors, output)

    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        return *rules.backward(ctx, *grads), *[None] * len(op.fields)

    torch.library.register_autograd(op.overload, backward, setup_context=setup_context, lib=LIBRARY)
