"""Builds the models of twelve public code bases, from a folder that holds their unchanged sources.

docs/performance.md lists the folder's contents. Nothing is fetched or built here. Packages that those
sources import for other purposes, such as data loading and logging, are replaced by stand-ins.
"""

import importlib
import importlib.abc
import importlib.machinery
import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import Tensor, nn

UNRELATED_PACKAGES = (
    "cv2",
    "huggingface_hub",
    "pandas",
    "pytorch_msssim",
    "requests",
    "skimage",
    "tensorboardX",
    "torch_geometric",
    "torchvision",
    "yaml",
)


class Subject(NamedTuple):
    model: nn.Module
    inputs: tuple[Any, ...]
    loss: Callable[[Any], Tensor]  # from the model's output
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.Adam


class _StandIns(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    """Imports each of UNRELATED_PACKAGES as a module in which every name exists."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        if name.partition(".")[0] not in UNRELATED_PACKAGES:
            return None
        return importlib.machinery.ModuleSpec(name, self, is_package=True)

    def exec_module(self, module: ModuleType) -> None:
        def stand_in(name: str) -> Any:
            if name.startswith("__"):
                raise AttributeError(name)
            is_class = name[0].isupper() and not name.endswith("Mode")  # an enum needs its members
            return type(name, (), {}) if is_class else mock.MagicMock()

        vars(module)["__getattr__"] = stand_in


@contextmanager
def _importing_from(*folders: Path) -> Iterator[None]:
    """Afterwards the stand-ins are forgotten, and so are `utils` and `model`, whose names clash."""
    finder = _StandIns()
    with (
        mock.patch.object(sys, "path", [*map(str, folders), *sys.path]),
        mock.patch.object(sys, "meta_path", [finder, *sys.meta_path]),
    ):
        try:
            yield
        finally:
            for name, module in list(sys.modules.items()):
                if name in ("utils", "model") or getattr(module, "__loader__", None) is finder:
                    del sys.modules[name]


def _import(name: str, *folders: Path) -> Any:
    with _importing_from(*folders):
        return importlib.import_module(name)


def _sgd(parameters: Any, lr: float) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr, momentum=0.9)


def _classifier(model: nn.Module, batch: int, optimizer: Any) -> Subject:
    labels = torch.randint(1000, (batch,))
    return Subject(
        model, (torch.randn(batch, 3, 224, 224),), lambda out: F.cross_entropy(out, labels), optimizer
    )


# Masked


def van(folder: Path) -> Subject:
    """The network of the repository's script for the 16 x 16 Ising model."""
    settings = SimpleNamespace(default_dtype_torch=torch.float32)  # its `utils` parses the command line
    sys.modules["utils"] = settings  # type: ignore[assignment]
    model = _import("pixelcnn", folder / "stat-mech-van" / "src_ising").PixelCNN(
        L=16,
        net_depth=3,
        net_width=64,
        half_kernel_size=6,
        bias=True,
        z2=True,
        res_block=False,
        x_hat_clip=0,
        final_conv=False,
        epsilon=1e-7,
        device="cpu",
    )
    up = torch.randint(2, (64, 1, 16, 16)).float()
    return Subject(model, (2 * up - 1,), lambda out: F.binary_cross_entropy(out, up))


def pixelcnn(folder: Path) -> Subject:
    """The script is Python 2 and trains on import, so only the lines that build its network are run."""
    source = (folder / "pixelcnn-pytorch" / "main.py").read_text(encoding="utf-8")
    names: dict[str, Any] = {"__name__": "pixelcnn_main"}
    with _importing_from():
        exec(source[: source.index("\nprint ")], names)
    pixels = torch.randint(256, (16, 1, 28, 28))
    return Subject(names["net"], (pixels / 255,), lambda out: F.cross_entropy(out, pixels[:, 0]))


def gated_pixelcnn(folder: Path) -> Subject:
    """Only the notebook's cells that define a class are run."""

    class LightningModule(nn.Module):
        def save_hyperparameters(self) -> None:
            pass

    path = folder / "uvadlc_notebooks/docs/tutorial_notebooks/tutorial12/Autoregressive_Image_Modeling.ipynb"
    pixels = torch.randint(256, (16, 1, 28, 28))
    names: dict[str, Any] = {"__name__": "tutorial12", "torch": torch, "nn": nn, "F": F, "np": np}
    names |= {"pl": SimpleNamespace(LightningModule=LightningModule), "train_set": [pixels]}
    for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
        source = "".join(cell["source"])
        if cell["cell_type"] == "code" and source.startswith("class "):
            exec(source, names)
    return Subject(
        names["PixelCNN"](c_in=1, c_hidden=64), (pixels,), lambda out: F.cross_entropy(out, pixels)
    )


def compressai(folder: Path) -> Subject:
    model = _import("compressai.models", folder / "packages").JointAutoregressiveHierarchicalPriors(192, 192)
    images = torch.rand(2, 3, 256, 256)

    def rate_and_distortion(out: dict[str, Any]) -> Tensor:
        bits = -sum(likelihood.log2().sum() for likelihood in out["likelihoods"].values())
        return bits / images[:, 0].numel() + 650 * F.mse_loss(out["x_hat"], images)

    return Subject(model, (images,), rate_and_distortion)


def ap_bsn(folder: Path) -> Subject:
    model = _import("src.model.DBSNl", folder / "AP-BSN").DBSNl()
    images = torch.rand(1, 3, 80, 80)
    return Subject(model, (images,), lambda out: F.l1_loss(out, images))


def nvae(folder: Path) -> Subject:
    """One autoregressive flow, the part of NVAE that is made of ARConv2d layers, at its CIFAR-10 size."""
    source = _import("model", folder / "NVAE")
    with mock.patch.object(Tensor, "cuda", lambda tensor: tensor):  # it puts its masks on a GPU
        model = source.PairedCellAR(num_z=20, num_ftr=256, num_c=160)
    return Subject(model, (torch.randn(32, 20, 16, 16), None), lambda out: out[0].square().mean())


# Plain


def resnet(folder: Path) -> Subject:
    model = _import("timm", folder / "packages").create_model("resnet18")
    model.load_state_dict(safetensors.torch.load_file(folder / "resnet18.a1_in1k" / "model.safetensors"))
    return _classifier(model, 8, _sgd)


def vgg(folder: Path) -> Subject:
    return _classifier(_import("timm", folder / "packages").create_model("vgg16"), 4, _sgd)


def convmixer(folder: Path) -> Subject:
    model = _import("timm", folder / "packages").create_model("convmixer_1024_20_ks9_p14")
    return _classifier(model, 2, torch.optim.AdamW)


def unireplknet(folder: Path) -> Subject:
    source = _import("unireplknet", folder / "UniRepLKNet", folder / "packages")
    with redirect_stdout(None):  # it prints its settings
        model = source.unireplknet_a(attempt_use_lk_impl=False)
    return _classifier(model, 8, torch.optim.AdamW)


def unet(folder: Path) -> Subject:
    model = _import("unet", folder / "Pytorch-UNet").UNet(n_channels=3, n_classes=2)
    labels = torch.randint(2, (2, 128, 128))
    images = torch.rand(2, 3, 128, 128)
    return Subject(model, (images,), lambda out: F.cross_entropy(out, labels), torch.optim.RMSprop)


def tcn(folder: Path) -> Subject:
    model = _import("pytorch_tcn", folder / "packages").TCN(num_inputs=16, num_channels=[64] * 6)
    target = torch.randn(16, 64, 1024)
    return Subject(model, (torch.randn(16, 16, 1024),), lambda out: F.mse_loss(out, target))


GROUPS: dict[str, dict[str, Callable[[Path], Subject]]] = {
    "masked": {
        "stat-mech-van": van,
        "PixelCNN": pixelcnn,
        "Gated PixelCNN": gated_pixelcnn,
        "CompressAI mbt2018": compressai,
        "AP-BSN": ap_bsn,
        "NVAE flow": nvae,
    },
    "plain": {
        "ResNet-18": resnet,
        "VGG-16": vgg,
        "ConvMixer-1024/20": convmixer,
        "UniRepLKNet-A": unireplknet,
        "U-Net": unet,
        "TCN": tcn,
    },
}
