"""The calls of torch's private functions, and the answers to "what is watching this call?".

Private names may change with any release, so they are used only on a torch that has been tested. On a newer
one `TESTED` is False: each function here then falls back on public names, or says that its callers must
check `TESTED` first. Nothing private is read at import.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.autograd import forward_ad

NEWEST_TESTED = (2, 14)
TESTED = tuple(int(part) for part in torch.__version__.split(".")[:2]) <= NEWEST_TESTED


def is_traced() -> bool:
    """Whether the call is being recorded into a graph, so that it must not branch on a tensor's values."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing()


def is_exporting() -> bool:
    """Whether `torch.export` records the call. In torch 2.11 the public way says so of any compiled call."""
    return torch.compiler._is_exporting_flag if TESTED else torch.compiler.is_exporting()


def is_transformed(*tensors: Tensor | None) -> bool:
    """Whether a `torch.func` transform or forward-mode differentiation follows a call on these tensors."""
    if TESTED:
        return torch._C._are_functorch_transforms_active() or forward_mode_active()
    for tensor in tensors:
        if not isinstance(tensor, Tensor):
            continue
        if not torch.compiler.is_compiling() and torch.func.debug_unwrap(tensor) is not tensor:
            return True
        if forward_ad.unpack_dual(tensor).tangent is not None:
            return True
    return False


def needs_stock_ops(*tensors: Tensor | None) -> bool:
    """Whether a call must be made of torch's own ops.

    ONNX and TorchScript run where ours do not exist. And only private names let ours be transformed.
    """
    if torch.jit.is_tracing() or (is_exporting() and torch.onnx.is_in_onnx_export()):
        return True
    return not TESTED and is_transformed(*tensors)


def is_watched(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether a compiler, tracer, mode, subclass, transform or profiler may want to see a call on these."""
    return bool(
        not TESTED
        or torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
        or torch.overrides.has_torch_function(tensors)
        or torch.autograd._profiler_enabled()
    )


def can_bypass_dispatcher(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether the dispatcher would only hand these to the kernel. It costs more than a small layer does."""
    if is_watched(tensors):
        return False
    plain = _plain_key_sets()
    for tensor in tensors:
        if tensor is not None and torch._C._dispatch_keys(tensor).raw_repr() not in plain:
            return False
    return True


@cache
def _plain_key_sets() -> frozenset[int]:
    """The dispatch keys of an ordinary CPU or CUDA tensor, and of one made in inference mode."""
    key, key_set = torch._C.DispatchKey, torch._C.DispatchKeySet
    found = []
    for device in "CPU", "CUDA":
        inference = key_set(getattr(key, device)) | key_set(getattr(key, f"Autocast{device}"))
        ordinary = inference | key_set(getattr(key, f"Autograd{device}")) | key_set(key.ADInplaceOrView)
        found += [inference.raw_repr(), ordinary.raw_repr()]
    return frozenset(found)


def saved_tensor_hooks_possible() -> bool:
    """Whether hooks, such as a checkpoint's, may pack what autograd saves. Autograd then misses changes."""
    return not TESTED or torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


def saved_tensor_hooks() -> object:
    """A value that stays equal only while the same hooks pack what autograd saves. None if there are none."""
    if TESTED:
        return torch._C._autograd._top_saved_tensors_default_hooks(False)
    try:
        with torch.autograd.graph.disable_saved_tensors_hooks("hooks are in force"):
            return None
    except RuntimeError:
        return object()


def current_stream(device: int) -> int:
    """The driver's handle of a GPU's current stream. The public way takes longer than a launch."""
    if TESTED:
        return torch._C._cuda_getCurrentRawStream(device)
    return torch.cuda.current_stream(device).cuda_stream


def tree_leaves(tree: Any) -> list[Any]:
    """The values inside nested tuples, lists and dicts, and inside the containers that torch was told of."""
    if TESTED:
        return torch.utils._pytree.tree_leaves(tree)
    if not isinstance(tree, (tuple, list, dict)):
        return [tree]
    branches = tree.values() if isinstance(tree, dict) else tree
    return [leaf for branch in branches for leaf in tree_leaves(branch)]


def assert_on_device(condition: Tensor, message: str) -> None:
    """Fail unless a scalar is True, without waiting for its device.

    The public way waits, and cannot be recorded in a graph. So it serves only once the private name is gone.
    """
    if hasattr(torch, "_assert_async"):
        torch._assert_async(condition, message)
    elif not condition:
        raise RuntimeError(message)


# The rest is for callers that have checked TESTED.


def forward_mode_active() -> bool:
    return forward_ad._current_level >= 0


def needs_autograd(tensors: tuple[Tensor | None, ...]) -> bool:
    """Whether autograd has to record a call on these tensors."""
    return (torch.is_grad_enabled() and torch._C._any_requires_grad(*tensors)) or forward_mode_active()


def is_any_autocast_enabled() -> bool:
    return torch._C._is_any_autocast_enabled()


def likeness_check(tensors: tuple[Tensor, ...]) -> Callable[..., bool] | None:
    """A quick test of whether other tensors are like these in all but their values, if torch has one.

    It compares the class, dtype, device, sizes, strides, `requires_grad` and the active dispatch keys.
    It keeps no reference to the tensors.
    """
    guards: Any = getattr(torch._C._dynamo.guards, "TensorGuards", None)
    return guards and guards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check


def fast_apply(function: Any) -> Callable[..., Any]:
    """An autograd Function's `apply` without its Python half, which only serves `torch.func`."""
    return super(torch.autograd.Function, function).apply


def below_autograd(op: Callable[..., Any], *arguments: Any) -> Any:
    """Call an op from its own autograd kernel."""
    with torch._C._AutoDispatchBelowAutograd():
        return op(*arguments)


@contextmanager
def forward_mode_enabled() -> Iterator[None]:
    """Torch turns forward mode off inside a jvp, which would silently zero a jvp of a jvp."""
    with forward_ad._set_fwd_grad_enabled(True):
        yield


def transformed_call(op: Callable[..., Any], apply: Callable[..., Any], *arguments: Any) -> Any:
    """Call an op under the innermost `torch.func` transform, by way of its autograd Function's `apply`.

    A Function cannot be functionalized. Since the op mutates nothing, it passes through that transform.
    """
    from torch._functorch import pyfunctorch
    from torch._subclasses.functional_tensor import FunctorchFunctionalizeAPI

    transform = pyfunctorch.retrieve_current_functorch_interpreter()
    if not isinstance(transform, pyfunctorch.FunctionalizeInterpreter):
        return apply(*arguments)
    layer = FunctorchFunctionalizeAPI(transform)
    unwrapped: Any = layer.unwrap_tensors(arguments)
    with layer.redispatch_to_next():
        return layer.wrap_tensors(op(*unwrapped))


def has_dispatch_mode() -> bool:
    """Whether a mode sees each op, as those of `make_fx` and fake tensors do."""
    return torch._C._len_torch_dispatch_stack() > 0


def has_aliases(tensor: Tensor) -> bool:
    """Whether another tensor, or a numpy array, shares this tensor's storage."""
    if tensor._use_count() > 1:  # an array made by DLPack holds the tensor itself  # type: ignore[attr-defined]
        return True
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) > 2  # the tensor and `storage` are two


_marks: WeakKeyDictionary[torch.UntypedStorage, object] = WeakKeyDictionary()


def current_mark(tensor: Tensor) -> object:
    """What `renewed_mark` last gave for this storage, or None if something may have written to it since."""
    is_marked = torch._C._is_cow_tensor(tensor)  # type: ignore[attr-defined]
    return _marks.get(tensor.untyped_storage()) if is_marked else None


def renewed_mark(tensor: Tensor) -> object:
    """A token that stays the same until the next write to the tensor's storage, through any alias.

    It marks the storage as copy-on-write, which the first write undoes. The clone that sets the mark is
    dropped at once, so nothing is ever copied and the tensor keeps its address. Memory that torch did not
    allocate cannot be marked, and gives None.
    """
    if current_mark(tensor) is None:
        try:
            torch._lazy_clone(tensor.detach())
        except RuntimeError:
            return None
        _marks[tensor.untyped_storage()] = object()
    return current_mark(tensor)


def remove_mark(tensor: Tensor) -> None:
    """Undo `renewed_mark`. Torch refuses to write to a storage that was resized while it was marked."""
    if current_mark(tensor) is not None:
        tensor.data_ptr()  # taking the address counts as a write
