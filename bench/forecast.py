"""A day's forecast of a transformer's load from three causal layers of 9 taps, by how the taps are chosen.

The data is ETTh1.csv (Zhou et al., Informer, AAAI 2021), with its usual split by time. Shapes are chosen on
the training part, and every network then gets the same training from fresh weights.
"""

import argparse
import itertools
import time
from collections.abc import Callable, Iterator
from functools import partial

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


def read_series(path: str) -> Tensor:
    """(7, 1, hours): each column is a series of its own, standardised by its training part."""
    table = np.loadtxt(path, delimiter=",", skiprows=1, usecols=range(1, 8), max_rows=TEST_END)
    training = table[:TRAINING_END]
    standardised = (table - training.mean(0)) / training.std(0)
    return torch.tensor(standardised.T[:, None], dtype=torch.float32)


def forecaster(dilations: tuple[int, ...] = (1, 1, 1)) -> nn.Sequential:
    model = nn.Sequential()
    for channels, dilation in zip((1, WIDTH, WIDTH), dilations, strict=True):
        model.append(nn.ConstantPad1d(((TAPS - 1) * dilation, 0), 0.0))
        model.append(nn.Conv1d(channels, WIDTH, TAPS, dilation=dilation))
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


def dilated(dilations: tuple[int, ...], training: Tensor, seed: int) -> nn.Module:
    return forecaster(dilations)


def designed(training: Tensor, seed: int, radius: int | None = None) -> nn.Module:
    model = forecaster()
    fsconv.shape_filters(model, training, radius=radius)
    return model


def refined(training: Tensor, seed: int) -> nn.Module:
    model = forecaster()
    fsconv.refine_shapes(model, stretches(training, seed), forecast_error, steps=STEPS)
    for layer in model:
        if hasattr(layer, "reset_parameters"):
            layer.reset_parameters()
    return model


METHODS: dict[str, Callable[[Tensor, int], nn.Module]] = {
    "boxes": partial(dilated, (1, 1, 1)),
    "dilations": partial(dilated, (1, 4, 16)),
    "shape_filters": designed,
    "shape_filters-200": partial(designed, radius=200),
    "refine_shapes": refined,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv", help="the path of ETTh1.csv")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=list(METHODS))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--test", action="store_true", help="score the test part too; not for making choices")
    args = parser.parse_args()
    torch.set_num_threads(1)
    series = read_series(args.csv)
    training = series[..., :TRAINING_END]
    parts = {"validation": series[..., TRAINING_END - WARM_UP : VALIDATION_END]}
    if args.test:
        parts["test"] = series[..., VALIDATION_END - WARM_UP :]

    for method, seed in itertools.product(args.methods, range(args.seeds)):
        torch.manual_seed(seed)
        start = time.process_time()
        model = METHODS[method](training, seed)
        chosen = time.process_time()
        train(model, stretches(training, seed))
        cost = (chosen - start) / (time.process_time() - chosen)
        with torch.no_grad():
            errors = ", ".join(f"{name} {forecast_error(model, part):.4f}" for name, part in parts.items())
        print(f"{method}, seed {seed}: {errors}; choosing the taps cost {cost:.2f} trainings", flush=True)


if __name__ == "__main__":
    main()
