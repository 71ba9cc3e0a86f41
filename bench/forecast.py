"""A day's forecast of a transformer's load from causal layers of 9 taps: one of the tasks of study.py.

The data is ETTh1.csv (Zhou et al., Informer, AAAI 2021), with its usual split by time.
"""

import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fsconv

TRAINING_END, VALIDATION_END, TEST_END = 8640, 11520, 14400  # in hours
HORIZON = 24
STRETCH = 1400  # hours in a batch
WARM_UP = 400  # hours at the start of a batch that are not scored, since they lack a past
STEPS = 300
TAPS = 9
WIDTH = 32


def read_series(path: Path) -> Tensor:
    """(7, 1, hours): each column is a series of its own, standardised by its training part."""
    table = np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(1, 8), max_rows=TEST_END)
    training = table[:TRAINING_END]
    standardised = (table - training.mean(0)) / training.std(0)
    return torch.tensor(standardised.T[:, None], dtype=torch.float32)


def forecaster(dilations: Sequence[int]) -> nn.Sequential:
    """A causal layer for each dilation, and then a forecast for each hour of the day ahead."""
    model = nn.Sequential()
    for number, dilation in enumerate(dilations):
        model.append(nn.ConstantPad1d(((TAPS - 1) * dilation, 0), 0.0))
        model.append(fsconv.Conv1d(WIDTH if number else 1, WIDTH, TAPS, dilation=dilation))
        model.append(nn.ReLU())
    return model.append(nn.Conv1d(WIDTH, HORIZON, 1))


def forecast_error(model: nn.Module, stretch: Tensor) -> Tensor:
    """The mean squared error of the forecasts whose whole day lies in the stretch, after the warm-up."""
    days_ahead = stretch[:, 0, WARM_UP + 1 :].unfold(1, HORIZON, 1).mT
    return F.mse_loss(model(stretch[..., :-HORIZON])[..., WARM_UP:], days_ahead)


def stretches(training: Tensor, seed: int) -> Iterator[Tensor]:
    rng = np.random.default_rng(seed)
    while True:
        start = rng.integers(training.shape[-1] - STRETCH - HORIZON)
        yield training[..., start : start + STRETCH + HORIZON]


def train(model: nn.Module, batches: Iterator[Tensor]) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.05)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 3e-3, total_steps=STEPS)
    for batch in itertools.islice(batches, STEPS):
        optimizer.zero_grad()
        forecast_error(model, batch).backward()
        optimizer.step()
        schedule.step()


def trained_forecaster(training: Tensor, filter: str, dilations: Sequence[int], seed: int) -> nn.Module:
    """Choose the taps on the training part, as `filter` says, and then train from fresh weights."""
    torch.manual_seed(seed)
    model = forecaster(dilations)
    if filter == "shaped":
        fsconv.shape_filters(model, training)
    elif filter == "refined":
        fsconv.refine_shapes(model, stretches(training, seed), forecast_error, steps=STEPS)
        for layer in model:
            if hasattr(layer, "reset_parameters"):
                layer.reset_parameters()
    train(model, stretches(training, seed))
    return model


def held_out(series: Tensor, fold: int, folds: int) -> tuple[Tensor, Tensor]:
    """The validation part, and the stretch of the test part with that number. Each has its warm-up."""
    hours = (TEST_END - VALIDATION_END) // folds
    start = VALIDATION_END + fold * hours
    validation = series[..., TRAINING_END - WARM_UP : VALIDATION_END]
    return validation, series[..., start - WARM_UP : start + hours + HORIZON]
