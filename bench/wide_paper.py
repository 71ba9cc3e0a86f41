"""The wide-network paper's comparisons, on a folder with cat/ and dog/, through `fsconv evaluate`."""

import argparse

from fsconv.training import evaluate

# Ten folds of 25,000 photographs, and a ninth of the rest, give the paper's 20,000 / 2,500 / 2,500.
PAPER = {
    "batch": 1000,
    "epochs": 200,
    "patches": 1_000_000,
    "folds": 10,
    "only_folds": 1,
    "validation": 1 / 9,
}
# Every length is a quarter of the paper's.
SMALL = {
    **{"resize": 50, "kernels": 32, "kernel_size": 8, "pool_size": 2, "hidden": 128},
    **{"batch": 25, "lr": 0.002, "epochs": 25, "patience": 5, "folds": 3},
}


def comparisons(small: bool) -> list[str]:
    """Pre-trained frozen kernels first, since the paired differences are from the first entry."""
    changes = ["init=random+freeze=false", "init=random", "freeze=false", "dropout=0.5"]
    if small:
        changes += ["finetune=5", "ensemble=4", "kernel_size=4", "kernel_size=6"]
        changes += [f"second_conv=16+pool_size={pool}" for pool in (1, 2, 4, 8)]
        return ["default", *(f"default+{change}" for change in changes)]
    changes += [
        "finetune=20",
        "ensemble=8",
        "kernel_size=16+components=500",
        "kernel_size=24+components=1250",
    ]
    changes += [f"second_conv=256+pool_size={pool}" for pool in (2, 4, 8, 16, 32)]
    return ["default", *(f"default+{change}" for change in changes)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--out", required=True)
    parser.add_argument("--small", action="store_true", help="a size for one CPU core")
    args = parser.parse_args()
    settings = SMALL if args.small else PAPER | {"components": 2000}
    print(evaluate(args.data, "image", args.out, comparisons(args.small), score_every=0, **settings))


if __name__ == "__main__":
    main()
