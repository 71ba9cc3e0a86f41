"""Watches one call of a model, and records as a graph all that depends on its input.

It watches the ops that reach torch's dispatcher, so it does not matter how the model's code is written. What
does not depend on the input, such as masking a weight, just runs, and the graph keeps its result.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakTensorKeyDictionary

from fsconv.stepping import rules
from fsconv.stepping.call import Call
from fsconv.stepping.graph import Graph, Input, Node
from fsconv.stepping.layout import CannotStep, Layout
from fsconv.surgery.sandbox import python_modules

_USE_ONLY_SIZES = {
    *("empty_like", "full_like", "ones_like", "zeros_like"),
    *("new_empty", "new_empty_strided", "new_full", "new_ones", "new_zeros"),
}
_SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_LEAVE_TORCH = {
    *(Tensor.item, Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__),
    *(Tensor.__bool__, Tensor.__int__, Tensor.__float__, Tensor.__index__),
}


def refusal(layer: str, reason: object) -> ValueError:
    return ValueError(f"{layer} cannot be stepped: it {reason}")


def as_tensors(output: Any) -> Sequence[Tensor]:
    """A model's output, which is a tensor or a tuple or list of them."""
    tensors = output if isinstance(output, (tuple, list)) else [output]
    if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
        raise refusal("the model", f"returns a {type(output).__name__}, and not a tensor or a tuple of them")
    return tensors


def trace(model: nn.Module, x: Tensor, conditions: Sequence[Any], rank: int) -> Graph:
    """The graph of `model(x, *conditions)`. The last `rank` dimensions of `x` are its positions.

    Raises:
        ValueError: The model cannot be stepped.
    """
    tracer = _Tracer()
    input = Input(layer="the input", layout=Layout.trailing(x.shape, rank), dtype=x.dtype)
    tracer.bind(x, input)
    with tracer.naming_layers(model), _FunctionWatcher(tracer), _OpWatcher(tracer):
        output = model(x, *conditions)
    with tracer.refusing():
        outputs = tracer.resolve(as_tensors(output))
    if not all(isinstance(node, Node) for node in outputs):
        raise refusal("the model", "has an output that is not computed from its first argument by torch ops")

    graph = Graph.between(input, outputs)
    for node in outputs:
        if node.layout.grid != input.layout.grid:
            grids = f"{node.layout.grid} positions for an input of {input.layout.grid}"
            raise refusal(_last_resizing(graph, node).layer, f"gives {grids}; pad it to keep the size")
        if not node.layout.is_separate:
            raise refusal(node.layer, "leaves the positions merged with another dimension")
    if ahead := graph.look_ahead():
        offset, layer = ahead
        raise refusal(layer, f"is not causal, so that the output reads the input at the offset {offset}")
    return graph


def _last_resizing(graph: Graph, node: Node) -> Node:
    """The node from which on the maps that lead to `node` differ in size from the input."""
    while resized := [
        source for source in node.sources if source.sources and source.layout.grid != graph.input.layout.grid
    ]:
        node = resized[0]
    return node


class _Tracer:
    """Knows the node of each tensor that depends on the input. It keeps no tensor alive."""

    def __init__(self) -> None:
        self.layers = ["the model"]  # the modules that are running, the innermost last
        self.is_paused = False
        # An op that writes in place changes all views of a storage. Only the one that it was given gets a new
        # node, and the others are known to be out of date by the number of writes that they have seen.
        self.writes: WeakKeyDictionary[torch.UntypedStorage, int] = WeakKeyDictionary()
        self.nodes = WeakTensorKeyDictionary()

    def bind(self, tensor: Tensor, node: Node | None) -> None:
        self.nodes[tensor] = node, self.writes.setdefault(tensor.untyped_storage(), 0)

    def resolve(self, value: Any) -> Any:
        """An argument, with a node in the place of each tensor that depends on the input."""
        if isinstance(value, (list, tuple)):
            return [self.resolve(item) for item in value]
        if not self.depends_on_input(value):
            return value
        node, writes = self.nodes.get(value, (None, None))
        if writes != self.writes[value.untyped_storage()]:
            raise CannotStep(
                "uses a tensor that was written through another view of it; use torch.cat or F.pad"
            )
        if node is None:
            raise CannotStep("uses a by-product of an op, such as the statistics of a normalisation")
        return node

    def depends_on_input(self, value: Any) -> bool:
        if isinstance(value, (list, tuple)):
            return any(map(self.depends_on_input, value))
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return False
        return value.untyped_storage() in self.writes

    def record(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """Runs an op, and gives its outputs their nodes if they depend on the input."""
        name = op.overloadpacket.__name__
        if torch.Tag.nondeterministic_seeded in op.tags and "attention" not in name:
            raise CannotStep("draws random numbers; dropout needs model.eval()")
        if self.depends_on_input(list(kwargs.values())):
            raise CannotStep(f"passes a map to {name} by a keyword, such as out=")
        if name in _USE_ONLY_SIZES or not self.depends_on_input(args):
            return op(*args, **kwargs)
        if "out" in kwargs:
            raise CannotStep(f"calls {name} with out=")
        if torch.Tag.inplace_view in op.tags or name.endswith("_"):
            return self._record_in_place(op, args, kwargs)

        rule = rules.rule_for(op)
        operands = self.resolve(args)
        result = op(*args, **kwargs)
        is_single = isinstance(result, Tensor)
        for index, output in enumerate([result] if is_single else result):
            call = Call.of(op, self.layers[-1], output, None if is_single else index)
            self.bind(output, rule(call, *operands, **kwargs))
        return result

    def _record_in_place(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
        name, _, overload = op.__name__.partition(".")
        out_of_place = getattr(getattr(torch.ops.aten, name.removesuffix("_"), None), overload, None)
        if out_of_place is None:
            raise CannotStep(f"calls {name}, which has no form that leaves its operand as it is")
        rule = rules.rule_for(out_of_place)
        target = args[0]
        operands = self.resolve(args)
        if operands[0] is target:
            operands[0] = target.clone()
        op(*args, **kwargs)

        call = Call.of(out_of_place, self.layers[-1], target)
        node = rule(call, *operands, **kwargs)
        assert node is not None
        if any(isinstance(each, Tensor) and each.dtype != target.dtype for each in args):
            node = call.cast(node)  # only the op in place keeps its target's dtype
        storage = target.untyped_storage()
        self.writes[storage] = self.writes.get(storage, 0) + 1
        self.bind(target, node)
        return target

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Turns `CannotStep` into an error that names the layer that is running."""
        try:
            yield
        except CannotStep as reason:
            raise refusal(self.layers[-1], reason) from None

    @contextmanager
    def paused(self) -> Iterator[None]:
        self.is_paused = True
        try:
            yield
        finally:
            self.is_paused = False

    @contextmanager
    def naming_layers(self, model: nn.Module) -> Iterator[None]:
        def enter(name: str, *_: Any) -> None:
            self.layers.append(name)

        def leave(*_: Any) -> None:
            self.layers.pop()

        names = {module: name for name, module in model.named_modules()}
        with ExitStack() as stack:
            for module in python_modules(model):
                place = f"layer {names[module]!r}" if names[module] else "the model"
                name = f"{place} ({type(module).__name__})"
                stack.enter_context(module.register_forward_pre_hook(partial(enter, name), prepend=True))
                stack.enter_context(module.register_forward_hook(leave))
            yield


class _OpWatcher(TorchDispatchMode):
    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Nothing is compiled while tracing. By default torch would import its compiler, for seconds."""
        return False

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.tracer.is_paused:
            return op(*args, **(kwargs or {}))
        with self.tracer.refusing(), self.tracer.paused():
            return self.tracer.record(op, args, kwargs or {})


class _FunctionWatcher(TorchFunctionMode):
    """Sees the calls that the dispatcher does not show as what they are."""

    def __init__(self, tracer: _Tracer) -> None:
        super().__init__()
        self.tracer = tracer

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        tracer = self.tracer
        kwargs = kwargs or {}
        is_special = func in (F.one_hot, _SET_DATA) or func in _LEAVE_TORCH
        if tracer.is_paused or not is_special or not tracer.depends_on_input(args):
            return func(*args, **kwargs)
        with tracer.refusing(), tracer.paused():
            if func in _LEAVE_TORCH:
                raise CannotStep("reads values that depend on the input into Python")
            if func is F.one_hot:
                output = func(*args, **kwargs)  # its ops check the range of all positions
                call = Call.of(func, tracer.layers[-1], output)
                tracer.bind(output, rules.one_hot(call, *tracer.resolve(args), **kwargs))
                return output
            target, value = args
            func(target, value)
            if tracer.depends_on_input(value):
                tracer.bind(target, tracer.resolve(value))
            return None
