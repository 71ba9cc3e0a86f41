"""Speed and memory of the wide network, on synthetic images: `python bench/wide.py layer|batch|patches`."""

import argparse
import resource
import sys
import time
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from fsconv.models.wide import WideConv2d, pretrain, wide_net


def stock(layer: WideConv2d, layout: torch.memory_format, input: Tensor) -> Tensor:
    weight = layer.weight.unflatten(2, layer.kernel_size)
    response = F.conv2d(input.contiguous(memory_format=layout), weight)
    return F.max_pool2d(response.add_(layer.bias).relu_(), layer.pool)


def seconds(run: Callable[[Tensor], Tensor], input: Tensor, training: bool) -> float:
    start = time.perf_counter()
    with torch.set_grad_enabled(training):
        output = run(input)
    if training:
        output.square().sum().backward()
    return time.perf_counter() - start


def layer_speed(args: argparse.Namespace) -> None:
    """The layer beside the faster layout of conv2d + bias + ReLU + pool, interleaved; the best round of each."""
    layer = WideConv2d(3, args.kernels, args.kernel_size, args.size, args.pool)
    input = torch.randn(args.batch, 3, args.size, args.size)
    runs = [layer, *(partial(stock, layer, way) for way in (torch.contiguous_format, torch.channels_last))]
    print(layer, f"batch {args.batch}")
    for name, training in (("forward", False), ("training step", True)):
        rounds = [[seconds(run, input, training) for run in runs] for _ in range(args.rounds)]
        ours, *peers = (1000 * min(times) / args.batch for times in zip(*rounds, strict=True))
        print(f"{name}: {ours:.1f} ms an image, stock {min(peers):.1f} ms, {min(peers) / ours:.1f}x")


def batch_memory(args: argparse.Namespace) -> None:
    """Two SGD steps of the paper's network, kernels included. The second also holds the momentum."""
    net = wide_net()
    optimizer = torch.optim.SGD(net.parameters(), 1e-3, momentum=0.9, weight_decay=1e-3)
    for images in (args.micro_batch, args.batch):
        optimizer.zero_grad()
        for part in torch.randint(2, (images,)).split(args.micro_batch):
            logits = net(torch.randn(len(part), 3, 192, 192))
            (F.cross_entropy(logits, part, reduction="sum") / images).backward()
        optimizer.step()


def patch_memory(args: argparse.Namespace) -> None:
    """One epoch of pre-training on 32x32 patches of 2,000 images."""
    images = list(np.random.default_rng(0).integers(256, size=(2000, 3, 200, 260), dtype=np.uint8))
    pretrain(images, 32, args.units, patches=args.patches, dimensions=args.components, epochs=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    for name, run, defaults in (
        (
            "layer",
            layer_speed,
            {"size": 192, "kernels": 512, "kernel-size": 32, "pool": 8, "batch": 4, "rounds": 2},
        ),
        ("batch", batch_memory, {"batch": 1000, "micro-batch": 50}),
        ("patches", patch_memory, {"patches": 1_000_000, "components": 2000, "units": 4096}),
    ):
        command = commands.add_parser(name, help=run.__doc__)
        command.set_defaults(run=run)
        for option, default in defaults.items():
            command.add_argument(f"--{option}", type=int, default=default)
    args, start = parser.parse_args(), time.perf_counter()
    args.run(args)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(f"{time.perf_counter() - start:.0f} s, peak resident memory {peak / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
