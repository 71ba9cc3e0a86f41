"""Peak memory of the wide network at the paper's size, on synthetic images."""

import argparse
import resource
import sys
import time

import numpy as np
import torch
import torch.nn.functional as F

from fsconv.models.wide import pretrain, wide_net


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
