"""Whole networks on the CPU, against the stock network at its best."""

import copy

import onnxruntime
import pytest
import torch
import torch.nn.functional as F
from workloads import WORKLOADS

from fsconv import models

NETWORKS = ["birdsong", "wingbeat", "gene"]


def build(name, shapes=None):
    shapes = shapes or [layer.shape for layer in WORKLOADS[name]]
    return models.gene_net(shapes) if name == "gene" else getattr(models, f"{name}_net")(shapes, 14)


def stock_forms(net):
    """The masked network in each layout, and compiled in the one that suits the compiler."""
    forms = {"contiguous": models.masked_twin(net)}
    if len(net.input_size) > 2:  # torch has no channels-last 1D convolution
        forms["channels-last"] = copy.deepcopy(forms["contiguous"]).to(memory_format=torch.channels_last)
    torch.compiler.reset()
    return forms | {"compiled": torch.compile(copy.deepcopy([*forms.values()][-1]))}


def training_step(net, x):
    # The rate is tiny so that the share of active units, on which our speed depends, stays as initialised.
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-9, fused=True)
    targets = torch.rand(len(x), net.head[-1].out_features)

    def step():
        optimizer.zero_grad()
        F.binary_cross_entropy_with_logits(net(x), targets).backward()
        optimizer.step()

    return step


def saved_bytes(net, x):
    """What a forward pass keeps for the backward pass, apart from the network's own tensors."""
    own = {tensor.data_ptr() for tensor in (*net.parameters(), *net.buffers())}
    saved = {}

    def note(tensor):
        storage = tensor.untyped_storage()
        saved[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        net(x).sum()
    return sum(size for address, size in saved.items() if address not in own)


@pytest.mark.parametrize(("name", "peer"), [*((name, "masked") for name in NETWORKS), ("birdsong", "3x3")])
def test_training_step(race, name, peer):
    net = build(name)
    x = torch.randn(20, *net.input_size)
    forms = stock_forms(net if peer == "masked" else build(name, [3] * 8))
    saved = {form: saved_bytes(stock, x) / 1e6 for form, stock in ({"ours": net} | forms).items()}
    note = "saved for backward, MB: " + ", ".join(f"{form} {size:.1f}" for form, size in saved.items())
    steps = {form: training_step(stock, x) for form, stock in forms.items()}
    steps["compiled"]()
    race(training_step(net, x), steps, f"training step at batch 20, against {peer}", name=name, note=note)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", NETWORKS)
@pytest.mark.parametrize("batch", [1, 64])
def test_inference(race, name, batch, tmp_path):
    net = build(name).eval()
    x = torch.randn(batch, *net.input_size)
    forms = stock_forms(net)
    torch.onnx.export(forms["contiguous"], (x,), tmp_path / "net.onnx", input_names=["x"], verbose=False)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    options.add_session_config_entry(
        "session.force_spinning_stop", "1"
    )  # or its idle threads slow the next in turn
    session = onnxruntime.InferenceSession(tmp_path / "net.onnx", options)
    with torch.no_grad():
        peers = {form: lambda stock=stock: stock(x) for form, stock in forms.items()}
        peers["compiled"]()
        peers["onnxruntime"] = lambda: session.run(None, {"x": x.numpy()})
        seconds = race(lambda: net(x), peers)
    in_torch = {form: time for form, time in seconds.items() if form != "onnxruntime"}
    race.report("inference, against torch", in_torch, name=name, step=f"batch {batch}")
    in_runtime = {form: seconds[form] for form in ("ours", "onnxruntime")}
    race.report("inference, against ONNX Runtime", in_runtime, name=name, step=f"batch {batch}")
