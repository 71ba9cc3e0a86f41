"""`Stepper`: its arguments, its results, and its check against the whole pass."""

import math
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fsconv.stepping.graph import Graph
from fsconv.stepping.model_state import ModelState, named_tensors
from fsconv.stepping.progress import Progress
from fsconv.stepping.tracing import as_tensors, refusal, trace
from fsconv.surgery.layers import check_model
from fsconv.surgery.sandbox import copy_of, sandbox

_SINGLE_STEPS_CHECKED = 3


class Stepper:
    """Computes a causal model's output position by position, from each layer's cached input.

    `step(x, (i, j))` equals `model(x)[:, :, i, j]`, if it is called in causal order with `x` filled in so
    far. A Stepper serves one batch of samples, and has the weights that the model had when it was built.

    Args:
        model: Convolutions of stride 1 and operations on single positions, such that no output reads a later
            position of the input, in row-major order. It is left as it is.
        example_input: A tensor of (N, C, *positions) or (N, length), with the sizes, dtype and device of the
            `x` to come. Its values do not matter. Or a tuple of that tensor and the model's other arguments,
            such as class labels, which then hold for all steps.

    Raises:
        ValueError: The model cannot be stepped. The message names the layer.
    """

    def __init__(self, model: nn.Module, example_input: Tensor | tuple[Any, ...]) -> None:
        check_model(model)
        example, *conditions = example_input if isinstance(example_input, tuple) else (example_input,)
        _check_example(example)
        rank = max(1, example.ndim - 2)
        self._description = _describe(example)
        self._autocast = _autocast_dtype(example.device)
        self._numbers = np.arange(math.prod(example.shape[-rank:])).reshape(example.shape[-rank:])

        with sandbox(model), torch.no_grad():
            own_conditions = [copy_of(condition, {}) for condition in conditions]
            generator = torch.Generator().manual_seed(0)
            graph = trace(model, _random_like(example, generator), own_conditions, rank)
            # Another input than the traced one shows up whatever the trace has wrongly taken for a constant.
            probe = _random_like(example, generator)
            expected = model(probe.clone(), *own_conditions)
            after_call = named_tensors(model, own_conditions)
        self._graph = graph.merged()
        self._returns_tuple = not isinstance(expected, Tensor)
        self._check_against(probe, as_tensors(expected), _tolerance(graph, example.device))
        self._state = ModelState(model, conditions, after_call)
        self._start(example.device)

    def __call__(self, x: Tensor, position: Any) -> Any:
        """The model's output at a position, or at several.

        Args:
            x: The input. All earlier positions on which this step depends must have been stepped and filled
                in. What the later ones hold does not matter.
            position: What would index the output's last dimensions: `(i, j)`, or an int in 1D. For several
                positions, lists, tensors or slices in the place of the ints, or one boolean mask.

        Returns:
            (N, C_out), or (N, C_out, *sizes of the index) for several positions; it has no gradient. A tuple
            of these if the model returns several tensors.

        Raises:
            ValueError: The call is out of causal order, or `x` is not like the example.
            RuntimeError: The model has changed since the Stepper was built.
        """
        if not isinstance(x, Tensor) or _describe(x) != self._description:
            got = _describe(x) if isinstance(x, Tensor) else type(x).__name__
            raise ValueError(f"x must be like the example, {self._description}; got {got}")
        if _autocast_dtype(x.device) != self._autocast:
            raise RuntimeError("a Stepper must be called under the autocast setting that it was built under")
        self._state.check()
        outputs = self._step(x, self._select(position))
        return tuple(outputs) if self._returns_tuple else outputs[0]

    def _start(self, device: torch.device) -> None:
        with torch.inference_mode():
            self._progress = Progress(self._graph, device)

    def _select(self, position: Any) -> np.ndarray:
        """The row-major numbers of the positions, in the sizes that indexing gives them."""
        entries = position if isinstance(position, tuple) else (position,)
        index = tuple(entry.cpu().numpy() if isinstance(entry, Tensor) else entry for entry in entries)
        rank = self._numbers.ndim
        is_mask = len(index) == 1 and isinstance(index[0], np.ndarray) and index[0].dtype == bool
        if (index[0].ndim if is_mask else len(index)) != rank:
            grid = self._numbers.shape
            raise ValueError(f"a position is a tuple with an index for each axis of {grid}; got {position!r}")
        return np.asarray(self._numbers[index])

    def _step(self, x: Tensor, numbers: np.ndarray) -> list[Tensor]:
        wanted = numbers.ravel()
        order = None
        if len(wanted) > 1 and (np.diff(wanted) <= 0).any():
            wanted, order = np.unique(wanted, return_inverse=True)
        # The graph holds the casts that autocast made while it was traced.
        without_autocast = torch.autocast(x.device.type, enabled=False) if self._autocast else nullcontext()
        with torch.inference_mode(), without_autocast:
            if len(wanted):
                all_rows = self._progress.step(x, wanted)
            else:
                all_rows = [x.new_empty(0, dtype=node.dtype) for node in self._graph.outputs]

        outputs = []
        for node, rows in zip(self._graph.outputs, all_rows, strict=True):
            sizes = [size for dim, size in enumerate(node.layout.sizes) if dim not in node.layout.dims]
            ordered = rows if order is None else rows[order]
            values = ordered.movedim(0, -1).reshape((*sizes, *numbers.shape))
            outputs.append(
                values.clone(memory_format=torch.contiguous_format)
            )  # no longer an inference tensor
        return outputs

    def _check_against(self, x: Tensor, expected: Sequence[Tensor], tolerance: float) -> None:
        """Steps through all of `x`, at first singly, and compares with the whole pass."""
        self._start(x.device)
        numbers = self._numbers.ravel()
        parts = [self._step(x, part) for part in np.split(numbers, range(1, _SINGLE_STEPS_CHECKED + 1))]
        del self._progress
        for node, whole, *steps in zip(self._graph.outputs, expected, *parts, strict=True):
            stepped = torch.cat(steps, dim=-1)
            whole = node.layout.to_rows(whole).movedim(0, -1).reshape(stepped.shape)
            wide = torch.promote_types(whole.dtype, torch.float32)
            is_finite = whole.isfinite()  # a dense layer spreads a NaN through its holes, and a step does not
            if not is_finite.any():
                raise refusal(node.layer, "gives no finite output for random inputs between 0 and 1")
            whole, stepped = (each.to(wide).where(is_finite, 0) for each in (whole, stepped))
            error = (stepped - whole).abs().max().item()
            if not error <= tolerance * whole.abs().max().item():
                raise refusal(
                    "the model",
                    f"differs from its steps by {error:.3g} after {node.layer}. Does it keep a state between "
                    "calls, or compute outside torch?",
                )


def _check_example(example: Any) -> None:
    if not isinstance(example, Tensor):
        raise TypeError(
            f"example_input must be a tensor, or a tuple that starts with one; got {type(example)}"
        )
    if not 2 <= example.ndim <= 5 or not example.numel() or example.is_meta or example.is_complex():
        raise ValueError(
            "example_input must be a real tensor of (N, C, *positions) with 1 to 3 axes of positions, or of "
            f"(N, length), and not empty; got {_describe(example)}"
        )


def _describe(x: Tensor) -> str:
    return f"{tuple(x.shape)} of {x.dtype} on {x.device}"


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def _random_like(example: Tensor, generator: torch.Generator) -> Tensor:
    """Values that nearly any model takes: between 0 and 1, or these two for integers."""
    values = torch.rand(example.shape, generator=generator, device="cpu")
    return (values if example.is_floating_point() else values.round()).to(example.device, example.dtype)


def _tolerance(graph: Graph, device: torch.device) -> float:
    """The error that rounding may explain, as a share of the largest output: half of the digits."""
    dtypes = {node.dtype for node in graph.nodes if node.dtype.is_floating_point}
    if device.type == "cuda" and torch.float32 in dtypes:
        dtypes.add(torch.float16)  # convolutions there use TF32, which has as many digits
    return math.sqrt(max((torch.finfo(dtype).eps for dtype in dtypes), default=0))
