"""What `convert(model, example_input=x)` gains on other people's models, and that it changes nothing else."""

import copy
import os
import statistics
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from code_bases import GROUPS, Subject
from report import Row, milliseconds, number, speed_up
from timing import time_call, time_in_turns
from torch import Tensor, nn

import fsconv
from cpu_tables import Run
from fsconv.surgery.layers import is_stock_conv
from fsconv.torch_internals import tree_leaves

FOLDER_VARIABLE = "FSCONV_CODE_BASES"
LEARNING_RATE = 1e-4
CHECKED_STEPS = 2
# Relative errors. A rounding error can flip a ReLU or a pool, and so change a gradient by much more.
MAX_OUTPUT_ERROR = 1e-3
MAX_GRADIENT_ERROR = 5e-2
MAX_LOSS_ERROR = 1e-2


def converted_models(run: Run) -> Iterator[Row]:
    if not os.environ.get(FOLDER_VARIABLE):
        raise ValueError(f"set {FOLDER_VARIABLE} to the folder that docs/performance.md describes")
    folder = Path(os.environ[FOLDER_VARIABLE])
    for group, builders in GROUPS.items():
        gains: dict[str, list[float]] = {"Training": [], "Inference": []}
        for name, build in run.cases(builders):
            torch.manual_seed(0)
            cells, ratios = compare(name, build(folder), run.seconds)
            for column, ratio in ratios.items():
                gains[column].append(ratio)
            yield {"Model": name, **{column: speed_up(ratio) for column, ratio in ratios.items()}, **cells}
        if len(gains["Training"]) == len(builders):
            means = {column: speed_up(statistics.geometric_mean(ratios)) for column, ratios in gains.items()}
            yield {"Model": f"Geometric mean, {group}", **means}


def compare(name: str, subject: Subject, seconds: float) -> tuple[Row, dict[str, float]]:
    """A row's other cells, and the speed-ups. Raises if the converted model computes or learns otherwise."""
    stock = subject.model
    converted = copy.deepcopy(stock)
    conversion = time_call(partial(fsconv.convert, converted, example_input=subject.inputs))
    models = {"stock": stock, "converted": converted}

    outputs = {form: _forward_and_backward(model, subject) for form, model in models.items()}
    output_error = _check(name, "outputs", outputs["converted"], outputs["stock"], MAX_OUTPUT_ERROR)
    gradient_error = _check(name, "gradients", _gradients(converted), _gradients(stock), MAX_GRADIENT_ERROR)

    steps = {form: training_step(model, subject) for form, model in models.items()}
    losses = {form: [step() for _ in range(CHECKED_STEPS)] for form, step in steps.items()}
    _check(name, "losses in training", losses["converted"], losses["stock"], MAX_LOSS_ERROR)
    training = time_in_turns(steps, seconds)

    predictions = {form: partial(_predict, model.eval(), subject) for form, model in models.items()}
    for source, target in ((converted, stock), (stock, converted)):
        target.load_state_dict(source.state_dict())
        _check(name, "checkpoints", predictions["converted"](), predictions["stock"](), MAX_OUTPUT_ERROR)
    inference = time_in_turns(predictions, seconds / 3)  # about as many rounds as in training

    convs = {path for path, module in stock.named_modules() if is_stock_conv(module)}
    statuses = fsconv.converted_layers(converted)
    in_training = sum(statuses[path].training for path in convs & statuses.keys())
    cells = {
        "Input": " x ".join(map(str, subject.inputs[0].shape)),
        "Stock step, ms": milliseconds(training["stock"]),
        "Layers taken": f"{in_training} of {len(convs)}",
        "`convert`, s": number(conversion),
        "Output error": f"{output_error:.0e}",
        "Gradient error": f"{gradient_error:.0e}",
    }
    times = {"Training": training, "Inference": inference}
    return cells, {column: pair["stock"] / pair["converted"] for column, pair in times.items()}


def training_step(model: nn.Module, subject: Subject) -> Callable[[], Tensor]:
    optimizer = subject.optimizer(model.parameters(), lr=LEARNING_RATE)

    def step() -> Tensor:
        torch.manual_seed(0)  # both models get the same dropout and noise
        optimizer.zero_grad()
        loss = subject.loss(model(*subject.inputs))
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def _forward_and_backward(model: nn.Module, subject: Subject) -> Any:
    torch.manual_seed(0)
    output = model(*subject.inputs)
    subject.loss(output).backward()
    return output


@torch.no_grad()
def _predict(model: nn.Module, subject: Subject) -> Any:
    return model(*subject.inputs)


def _gradients(model: nn.Module) -> list[Tensor]:
    return [parameter.grad for parameter in model.parameters() if parameter.grad is not None]


@torch.no_grad()
def _check(name: str, what: str, actual: Any, expected: Any, limit: float) -> float:
    """The norm of the difference over the norm of what was expected, over all tensors."""
    pairs = list(zip(tree_leaves(actual), tree_leaves(expected), strict=True))
    error = _norm(ours - theirs for ours, theirs in pairs) / _norm(theirs for _, theirs in pairs)
    if not error <= limit:
        raise AssertionError(f"{name}: the {what} differ by {error:.1e}, relative to the stock model's")
    return error


def _norm(tensors: Iterable[Tensor]) -> float:
    return float(torch.stack([tensor.norm() for tensor in tensors]).norm())
