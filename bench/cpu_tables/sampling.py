"""`Stepper` beside sampling by whole passes."""

import copy
import itertools
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from peers import check_same
from report import Row, milliseconds, speed_up
from timing import Call, time_in_turns
from torch import Tensor, nn

import fsconv
from cpu_tables import Run
from fsconv import shapes

KERNEL_SIZE = 7  # of the PixelCNN
STEPS_IN_A_CALL = 50  # of the WaveNet
SPARE_POSITIONS = 1000  # more than the rounds of `time_in_turns` step through


def sampling(run: Run) -> Iterator[Row]:
    cases = {"PixelCNN": pixelcnn_rows, "WaveNet": wavenet_rows}
    for name, make_rows in cases.items():
        if run.only in name:
            with torch.no_grad():
                rows = list(make_rows(run))
            yield from rows


def pixelcnn(depth: int, channels: int = 64) -> nn.Module:
    model = nn.Sequential()
    for index in range(depth):
        shape = shapes.causal(KERNEL_SIZE, centre=index > 0)
        model.append(fsconv.Conv2d(channels if index else 1, channels, shape, padding="same", bias=False))
        model.extend([nn.BatchNorm2d(channels), nn.ReLU(inplace=True)])
    return model.append(nn.Conv2d(channels, 256, 1)).eval()


def draw(logits: Tensor) -> Tensor:
    """Grey values between 0 and 1, of (N, 1, ...), from logits of (N, 256, ...)."""
    below = logits.softmax(1).cumsum(1) < torch.rand_like(logits[:, :1])
    return below.sum(1, keepdim=True) / 255


def sample(model: nn.Module, x: Tensor, positions: list[Any]) -> Tensor:
    """Fills in `x`, and returns the logits of the last step."""
    step = fsconv.Stepper(model, x)
    for rows, columns in positions:
        logits = step(x, (rows, columns))
        x[:, :, rows, columns] = draw(logits)
    return logits


def pixelcnn_rows(run: Run) -> Iterator[Row]:
    side = run.size(28, smoke=4)
    shaped = pixelcnn(run.size(8, smoke=2))
    masked = fsconv.to_dense(copy.deepcopy(shaped), masked=False)
    models = {"masked": masked, "shaped": shaped}
    rows, columns = np.indices((side, side))
    turn = (KERNEL_SIZE // 2 + 1) * rows + columns
    orders = {
        "pixel by pixel": list(itertools.product(range(side), repeat=2)),
        "by wavefronts": [np.nonzero(turn == number) for number in np.unique(turn)],
    }
    for batch in run.size((1, 16), smoke=(1,)):
        x = torch.zeros(batch, 1, side, side)
        check_same("PixelCNN", sample(masked, x, orders["pixel by pixel"]), masked(x)[:, :, -1, -1])
        calls: dict[str, Call] = {name: partial(sample, masked, x, order) for name, order in orders.items()}
        for name, model in models.items():
            calls[name] = partial(model, x)
            calls[f"{name}, channels-last"] = partial(
                copy.deepcopy(model).to(memory_format=torch.channels_last), x
            )
        seconds = time_in_turns(calls, run.seconds)
        for name, order in orders.items():
            step_seconds = seconds[name] / len(order)
            row = {"Model": f"PixelCNN, batch {batch}, {name}", "Steps": f"{len(order):,}"}
            row["ms a step"] = milliseconds(step_seconds)
            for peer in models:
                whole_pass = min(seconds[peer], seconds[f"{peer}, channels-last"])
                row[f"x {peer} passes"] = speed_up(whole_pass / step_seconds)
            yield row


class WaveNet(nn.Module):
    def __init__(self, dilations: list[int], channels: int = 32) -> None:
        super().__init__()
        self.receptive_field = 1 + sum(dilations)
        self.embedding = nn.Embedding(256, channels)
        self.dilated = nn.ModuleList(nn.Conv1d(channels, 2 * channels, 2, dilation=d) for d in dilations)
        self.mixing = nn.ModuleList(nn.Conv1d(channels, 2 * channels, 1) for _ in dilations)
        self.head = nn.Conv1d(channels, 256, 1)

    def forward(self, tokens: Tensor) -> Tensor:
        x = self.embedding(tokens).transpose(1, 2)
        skips = torch.zeros_like(x)
        for dilated, mixing in zip(self.dilated, self.mixing, strict=True):
            value, gate = dilated(F.pad(x, (dilated.dilation[0], 0))).chunk(2, dim=1)
            residual, skip = mixing(value.tanh() * gate.sigmoid()).chunk(2, dim=1)
            x = x + residual
            skips = skips + skip
        return self.head(skips.relu())


def steps_after(model: WaveNet, past: int, count: int) -> Call:
    """A call that takes the next `count` steps of a sequence, starting after a prompt of `past` tokens."""
    tokens = torch.randint(256, (1, past + SPARE_POSITIONS))
    step = fsconv.Stepper(model, tokens)
    check_same("WaveNet", step(tokens, slice(past))[..., -1], model(tokens[:, :past])[..., -1])
    positions = itertools.count(past)

    def call() -> None:
        for position in itertools.islice(positions, count):
            tokens[:, position + 1] = step(tokens, position).argmax(1)

    return call


def wavenet_rows(run: Run) -> Iterator[Row]:
    model = WaveNet(run.size([2**power for power in range(10)] * 2, smoke=[1, 2])).eval()
    pasts = run.size((16, 4096, 32768), smoke=(16,))
    calls = {str(past): steps_after(model, past, STEPS_IN_A_CALL) for past in pasts}
    for past in pasts:
        window = torch.randint(256, (1, min(past, model.receptive_field)))
        calls[f"whole {past}"] = partial(model, window)
    seconds = time_in_turns(calls, seconds=0)
    for past in pasts:
        step_seconds = seconds[str(past)] / STEPS_IN_A_CALL
        yield {
            "Model": f"WaveNet, batch 1, after {past:,} samples",
            "Steps": str(STEPS_IN_A_CALL),
            "ms a step": milliseconds(step_seconds),
            "x masked passes": speed_up(seconds[f"whole {past}"] / step_seconds),
        }
