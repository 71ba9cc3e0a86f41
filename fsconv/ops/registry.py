"""Registration with torch's dispatcher. The ops use torch's private names only here.

`torch.library.custom_op` with `register_autograd` would be shorter, but it gives wrong forward-mode
derivatives without a word and fails under `torch.func.grad`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._functorch import pyfunctorch
from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI
from torch.autograd import forward_ad

LIBRARY = torch.library.Library("fsconv", "DEF")


def transforms_active() -> bool:
    """Whether a `torch.func` transform is running."""
    return torch._C._are_functorch_transforms_active()


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def primal(tensor: Tensor) -> Tensor:
    """Inside a `jvp`: the tensor without the tangent that is being pushed, but with those of outer ones."""
    return forward_ad.unpack_dual(tensor).primal


class Options(tuple[Any, ...]):
    """An op's arguments after its tensors. torch.func would take a plain tuple apart."""


class Op:
    """A registered op. `allocate` checks the arguments and returns empty outputs, as tracing needs."""

    def __init__(self, schema: str, allocate: Callable[..., Any], kernel: Callable[..., Any]) -> None:
        name = LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
        LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        torch.library.register_fake(f"fsconv::{name}", allocate, lib=LIBRARY)
        self.overload, self.kernel = getattr(torch.ops.fsconv, name).default, kernel
        self.tensors = schema.partition("->")[0].count("Tensor")

    def differentiable(self, rules: Any) -> Callable[..., Any]:
        """Gives the op the `setup_context`, `backward`, `jvp` and `vmap` of a class; returns how to call it.

        The first three see the op's tensors and then its `Options`; `vmap` gets a way to call the op first.
        """
        op, count = self.overload, self.tensors

        def below_autograd(*args: Any) -> Any:
            with torch._C._AutoDispatchBelowAutograd():
                return op(*args)

        def transformed(*args: Any) -> Any:
            transform = pyfunctorch.retrieve_current_functorch_interpreter()
            if not isinstance(transform, pyfunctorch.FunctionalizeInterpreter):
                return transformable.apply(*args[:count], Options(args[count:]))
            # A Function cannot be functionalized, and the op mutates nothing: it passes through.
            layer = FunctorchFunctionalizeAPI(transform)
            inner: Any = layer.unwrap_tensors(args)
            with layer.redispatch_to_next():
                return layer.wrap_tensors(op(*inner))

        def call(*args: Any) -> Any:
            if torch.compiler.is_compiling() or not _unobserved(args[:count]):
                return op(*args)
            return direct(args)

        def vmap(info: Any, mapped: tuple[Any, ...], *inputs: Any) -> Any:
            return rules.vmap(call, info, mapped, *inputs[:-1], *inputs[-1])

        direct = _recorded(self.kernel, rules, count)
        # torch.func needs a Function with `setup_context`, whose `apply` is several times slower.
        transformable = _function(
            rules,
            forward=lambda *inputs: op(*inputs[:-1], *inputs[-1]),
            setup_context=rules.setup_context,
            vmap=vmap,
        )
        dispatched = _recorded(below_autograd, rules, count)
        LIBRARY.impl(op, lambda *args: dispatched(args), "Autograd")
        if hasattr(rules, "vmap"):  # this key comes first while a torch.func transform runs
            LIBRARY.impl(op, transformed, "FuncTorchDynamicLayerFrontMode")
        return call


def _function(rules: Any, **methods: Any) -> Any:
    methods["backward"] = rules.backward
    if hasattr(rules, "jvp"):
        methods["jvp"] = partial(_with_forward_mode, rules.jvp)
    return type(rules.__name__, (torch.autograd.Function,), {k: staticmethod(v) for k, v in methods.items()})


def _recorded(run: Callable[..., Any], rules: Any, count: int) -> Callable[..., Any]:
    """`run`, whose first `count` arguments are tensors, recorded by autograd when that is needed.

    The result takes the arguments as one tuple.
    """

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs[:-1], *inputs[-1])
        rules.setup_context(ctx, inputs, output)
        return output

    # The Python half of `apply` only serves torch.func.
    apply = super(torch.autograd.Function, _function(rules, forward=forward)).apply

    def record(args: tuple[Any, ...]) -> Any:
        tensors = args[:count]
        if (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)) or forward_mode_active():
            return apply(*tensors, args[count:])
        return run(*args)

    return record


def _with_forward_mode(jvp: Callable[..., Any], *args: Any) -> Any:
    """Torch turns forward mode off inside a jvp, which would zero a jvp of a jvp without a word."""
    with forward_ad._set_fwd_grad_enabled(True):
        return jvp(*args)


def kernels_suffice(*tensors: Tensor) -> bool:
    """Whether a backward pass may call ops' kernels on these itself: nothing records or watches it."""
    recording = torch.is_grad_enabled() or forward_mode_active() or torch.compiler.is_compiling()
    return not recording and _unobserved(tensors)


def _unobserved(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether the dispatcher would only hand these to the kernel. It costs more than a small layer does."""
    if (
        torch._C._len_torch_dispatch_stack()
        or transforms_active()
        or torch._C._is_tracing()
        or torch.overrides.has_torch_function(tensors)
        or torch.autograd._profiler_enabled()
    ):
        return False
    for tensor in tensors:
        if tensor is not None and torch._C._dispatch_keys(tensor).raw_repr() not in _PLAIN:
            return False
    return True


def _key_sets(device: str) -> list[int]:
    """The dispatch keys of an ordinary tensor on such a device, and of one made in inference mode."""
    key, keys = torch._C.DispatchKey, torch._C.DispatchKeySet
    inference = keys(getattr(key, device)) | keys(getattr(key, f"Autocast{device}"))
    ordinary = inference | keys(getattr(key, f"Autograd{device}")) | keys(key.ADInplaceOrView)
    return [inference.raw_repr(), ordinary.raw_repr()]


_PLAIN = frozenset(_key_sets("CPU") + _key_sets("CUDA"))
