"""The host's microseconds for one call of a tiny layer on the GPU path, against a driver that does nothing.

That leaves out the real driver's few microseconds a launch. `--profile` shows where the time goes.
"""

import argparse
import cProfile
import timeit

import fake_gpu
import torch

import fsconv
from fsconv.kernels import launcher


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--profile", action="store_true")
    options = parser.parse_args()
    torch.set_num_threads(1)
    layer = fsconv.Conv2d(32, 32, fsconv.shapes.cross(5), padding=2, dtype=torch.bfloat16)
    x = torch.zeros(1, 32, 32, 8, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    leaves, grad = (x.requires_grad_(), *layer.parameters()), torch.zeros_like(x)
    calls = {
        "forward": (False, lambda: layer(x)),
        "forward and backward": (True, lambda: torch.autograd.grad(layer(x), leaves, grad)),
    }
    with fake_gpu.launching(), launcher.inside_context(0), fsconv.backends.use("triton"):
        for name, (recorded, call) in calls.items():
            with torch.set_grad_enabled(recorded):
                call()
                print(f"{name}: {min(timeit.repeat(call, number=200, repeat=50)) / 200 * 1e6:.1f} us")
                if options.profile:
                    cProfile.runctx("for _ in range(5000): call()", {}, {"call": call}, sort="tottime")


if __name__ == "__main__":
    main()
