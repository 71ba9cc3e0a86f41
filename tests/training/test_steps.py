"""Steps from CUDA graphs, and in bfloat16. Without a GPU, a stand-in keeps a graph's rules about memory."""

import signal

import numpy as np
import pytest
import torch
from toy_preset import Toy, after, labels  # noqa: F401

import fsconv
from fsconv.training import load_model, steps, train

ON_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_GPU else "cpu")


class ImitatedGraphs:
    """A replay reads only the recorded inputs, and overwrites the outputs of the last one."""

    def warm_up(self, step, inputs):
        return step(*inputs)

    def record(self, step, inputs):
        outputs = []

        def replay():
            results = step(*inputs)
            outputs[:] = [old.copy_(new) for old, new in zip(outputs or results, results, strict=True)]

        return steps.Graph(replay, inputs, outputs)


@pytest.fixture
def recorded(monkeypatch):
    """Turns graphs on, and lists the batch size of each that is recorded."""
    sizes = []

    class Counting(steps.CudaGraphs if ON_GPU else ImitatedGraphs):
        def record(self, step, inputs):
            sizes.append(len(inputs[0]))
            return super().record(step, inputs)

    monkeypatch.setattr(steps, "graphs_for", lambda device: Counting(device) if ON_GPU else Counting())
    return sizes


@pytest.fixture
def fit(tmp_path, labels):  # noqa: F811
    return lambda name, **options: train(labels, "toy", tmp_path / name, quiet=True, **options)


def weights(model):
    return torch.cat([tensor.flatten().float() for net in model.nets for tensor in net.state_dict().values()])


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("options", [{}, {"batch": 20, "micro_batch": 5}, {"frozen": True, "finetune": 2}])
def test_graphs_change_no_bit_of_training(fit, recorded, monkeypatch, options, precision):
    replayed = fit("replayed", dropout=0.3, precision=precision, **options)
    assert recorded
    monkeypatch.setattr(steps, "graphs_for", lambda device: None)
    assert torch.equal(weights(fit("eager", dropout=0.3, precision=precision, **options)), weights(replayed))


def test_a_run_from_graphs_resumes_to_the_same_weights(fit, recorded):
    options = {"dropout": 0.3, "patience": 3, "precision": "bfloat16"}
    whole = fit("whole", **options)
    after(100, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fit("resumed", **options)
    assert torch.equal(weights(fit("resumed", **options)), weights(whole))


def test_scores_from_a_graph_follow_the_inputs_and_the_weights(fit, recorded, tmp_path):
    fit("model")
    model = load_model(tmp_path / "model")
    recorded.clear()
    rng = np.random.default_rng(0)
    scores, expected = [], []
    for _ in range(4):
        examples = list(rng.standard_normal((7, 32), np.float32))
        scores.append(model.scores(examples))
        with torch.no_grad(), steps.autocast(DEVICE, "auto"):
            expected.append(model.nets[0](model.inputs(examples)).float().softmax(1).cpu())
            model.nets[0][-1].weight.mul_(0.5)
    assert recorded == [7]
    np.testing.assert_array_equal(scores, expected)


def test_only_a_few_sizes_get_graphs(recorded):
    double = steps.Replayed(lambda x: [2 * x], steps.graphs_for(DEVICE))
    for size in [*range(1, 20)] * 3:
        x = torch.randn(size, device=DEVICE)
        assert torch.equal(double(x)[0], 2 * x)
    assert recorded == list(range(1, steps.MAX_GRAPHS + 1))


def test_bfloat16_learns_and_is_the_default_only_on_a_gpu(fit):
    models = {name: fit(name, precision=name, epochs=10) for name in ("auto", "float32", "bfloat16")}
    assert models["bfloat16"].training["held_out"]["accuracy"] == 1
    assert not torch.equal(weights(models["bfloat16"]), weights(models["float32"]))
    assert torch.equal(weights(models["auto"]), weights(models["bfloat16" if ON_GPU else "float32"]))


NETWORKS = {
    "birdsong": (lambda: fsconv.models.birdsong_net([3] * 8, 3, (32, 24), 0.25, 0.2, bands=2), (1, 32, 24)),
    "gene": (lambda: fsconv.models.gene_net([5] * 3, 1, 200, 0.25, bins=3), (4, 200)),
    "wide": (lambda: fsconv.models.wide_net(8, 16, 32, 4, hidden=16, dropout=0.2), (3, 32, 32)),
}


@pytest.mark.parametrize("name", NETWORKS)
def test_each_network_replays_in_bfloat16(name, recorded):
    build, size = NETWORKS[name]
    net = build().to(DEVICE)

    def step(x):
        with steps.autocast(DEVICE, "bfloat16"):
            loss = net(x).float().square().sum()
        return torch.autograd.grad(loss, list(net.parameters()))

    replayed = steps.Replayed(step, steps.graphs_for(DEVICE))
    for turn in range(4):
        x = torch.randn(8, *size, device=DEVICE)
        with torch.backends.cudnn.flags(enabled=True, deterministic=True):
            torch.manual_seed(turn)
            got = replayed(x)
            torch.manual_seed(turn)
            torch.testing.assert_close(got, step(x), rtol=0, atol=0)
    assert recorded == [8]
