"""The objects whose stored forms lie in the folder `0.2.0`. All weights and inputs are synthetic.

The pickles name this module and its classes, so they keep their names. To add the files of another release,
run `python stored_examples.py FOLDER` with that release installed. Never write an existing folder again.
"""

import json
import sys
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from scipy import ndimage
from torch import nn
from torch.nn.utils import prune

import fsconv
from fsconv import Shape, models

CROSS = fsconv.shapes.cross(3)
SHAPES = {
    "lags": Shape([0, -1, -4000]),
    "corner": Shape([(0, 0), (0, 1), (-3, 0)]),
    "even mask": Shape.parse("#.\n.#"),
    "stencil": fsconv.shapes.cross(3, ndim=3),
}


class MaskedInConvForward(nn.Conv2d):
    def __init__(self):
        super().__init__(2, 2, 3, padding=1)
        self.register_buffer("mask", torch.tensor(CROSS.mask).float())

    def forward(self, x):
        return self._conv_forward(x, self.weight * self.mask, self.bias)


class MaskedInFunction(MaskedInConvForward):
    def forward(self, x):
        return F.conv2d(x, self.weight * self.mask, self.bias, padding=1)


class MaskedWithoutTensor(MaskedInConvForward):
    def forward(self, x):
        return self._conv_forward(x, self.weight.triu(), self.bias)


def pruned(kind=nn.Conv2d, rank=2, by_channel=False):
    layer = kind(2, 2, 3, padding=1)
    mask = torch.tensor(fsconv.shapes.blind_spot(3, rank).mask).expand_as(layer.weight).clone()
    if by_channel:
        mask[0, 0] = False
    with torch.no_grad():
        return prune.custom_from_mask(layer, "weight", mask)


def converted():
    """One layer for each kind of `Route`; the last has lost its mask and runs densely."""
    zeroed = nn.Conv2d(2, 2, 3, padding=1)
    zeroed.weight.data *= torch.tensor(CROSS.mask)
    model = nn.Sequential(
        pruned(),
        pruned(nn.ConvTranspose2d),
        MaskedInConvForward(),
        MaskedInFunction(),
        MaskedWithoutTensor(),
        zeroed,
        pruned(),
    )
    fsconv.convert(model, shapes={"5": CROSS})
    prune.remove(model[6], "weight")
    return model


def packed(rank):
    kinds = getattr(nn, f"Conv{rank}d"), getattr(nn, f"ConvTranspose{rank}d")
    layers = [pruned(kind, rank, by_channel) for kind in kinds for by_channel in (False, True)]
    return fsconv.convert(nn.Sequential(*layers), compact=True)


def layers(rank):
    shape = fsconv.shapes.causal(3, rank)
    return nn.Sequential(
        getattr(fsconv, f"Conv{rank}d")(2, 4, shape, padding="same", padding_mode="reflect"),
        getattr(fsconv, f"ConvTranspose{rank}d")(4, 4, shape, stride=2, output_padding=1, groups=2),
        getattr(fsconv, f"ConvReluPool{rank}d")(4, 2, shape, dilation=2, bias=False),
    )


def birdsong(width=0.03, **options):
    return models.birdsong_net([CROSS] * 8, 3, size=(40, 9), width=width, **options)


def gene():
    return models.gene_net([Shape([-2, 0, 2])] * 3, size=330, width=0.03, bins=2, norm=True)


# For each name: how to build the model, and the size of one input.
MODELS = {
    "converted": (converted, (2, 6, 5)),
    "packed-1d": (lambda: packed(1), (2, 6)),
    "packed-2d": (lambda: packed(2), (2, 6, 5)),
    "packed-3d": (lambda: packed(3), (2, 3, 4, 3)),
    "layers-1d": (lambda: layers(1), (2, 6)),
    "layers-2d": (lambda: layers(2), (2, 6, 5)),
    "layers-3d": (lambda: layers(3), (2, 3, 4, 3)),
    "birdsong": (birdsong, (1, 40, 9)),
    "birdsong-bands": (lambda: birdsong(bands=3, width=0.06, norm=True), (1, 40, 9)),
    "wingbeat": (lambda: models.wingbeat_net([CROSS] * 8, 3, 8, width=0.01, fused=False), (1, 8, 8)),
    "gene": (gene, (4, 330)),
    "twin": (lambda: models.masked_twin(birdsong()), (1, 40, 9)),
    "wide": (lambda: models.wide_net(2, CROSS.dilate(6), 22, 2, hidden=4, second_conv=2), (3, 22, 22)),
}


def output_and_gradient(model, x):
    x = x.clone().requires_grad_()
    output = model.eval()(x)
    (gradient,) = torch.autograd.grad(output.square().sum(), x)
    return output.detach().contiguous(), gradient.contiguous()


def write(folder):
    folder.mkdir()
    torch.manual_seed(0)
    torch.save(SHAPES, folder / "Shape.pt")
    (folder / "Shape.json").write_text(json.dumps({name: s.to_dict() for name, s in SHAPES.items()}) + "\n")

    noise = np.random.default_rng(0).normal(size=(64, 64))
    correlation = fsconv.correlation([ndimage.gaussian_filter(noise, (3, 0.8))], radius=8)
    design = fsconv.design_shapes(correlation, blocks=(1, 1))
    design.save(folder / "shapes.json")
    (folder / "shapes.txt").write_text(f"{design}\n")

    results, state_dicts = {}, {}
    for name, (build, size) in MODELS.items():
        model, x = build(), torch.randn(1, *size)
        results[f"{name}.input"] = x
        results[f"{name}.output"], results[f"{name}.gradient"] = output_and_gradient(model, x)
        state_dicts[name] = model.state_dict()
        torch.save(model, folder / f"{name}.pt")
    torch.save(state_dicts, folder / "state_dicts.pt")
    safetensors.torch.save_file(results, folder / "results.safetensors")


if __name__ == "__main__":
    import stored_examples  # so that the pickles name this module, and not __main__

    stored_examples.write(Path(sys.argv[1]))
