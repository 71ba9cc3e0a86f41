import copy
import csv

import numpy as np
import pysam
import pytest
import soundfile
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import ndimage, signal
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fsconv
from fsconv import categorical_correlation, correlation, design_shapes, shape_filters
from fsconv.shaping import Design
from fsconv.surgery.trained import looks_trained


def smooth(size, sigma):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=size), (0, 0, *sigma))
    return torch.tensor(noise / noise.std(), dtype=torch.float32)


def seasonal(count=16, length=200):
    """Series that repeat, with noise, every 12 steps."""
    return torch.randn(count, 1, 12).repeat(1, 1, 50)[..., :length] + torch.randn(count, 1, length)


def output_sizes(model, x):
    sizes = {}
    hooks = [
        module.register_forward_hook(lambda _, __, out, name=name: sizes.update({name: out.shape}))
        for name, module in model.named_modules()
    ]
    model(x)
    for hook in hooks:
        hook.remove()
    return sizes


class Block(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs)
        self.conv2, self.bn2 = nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False), nn.BatchNorm2d(outputs)
        self.skip = nn.Identity() if stride == 1 else nn.Conv2d(inputs, outputs, 1, stride)

    def forward(self, x):
        y = self.bn2(self.conv2(self.bn1(self.conv1(x)).relu_()))
        y += self.skip(x)
        return y.relu()


def resnet18(width=4):
    widths = [width * w for w in (1, 1, 1, 2, 2, 4, 4, 8, 8)]
    stem = nn.Conv2d(1, width, 7, 2, 3, bias=False), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 2)
    return nn.Sequential(*stem, *map(Block, widths, widths[1:]), *head)


def assert_learns(model, x, labels):
    optimizer, losses = torch.optim.Adam(model.parameters(), 0.01), []
    for _ in range(8):
        optimizer.zero_grad()
        losses.append(F.cross_entropy(model(x), labels))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2


def test_resnet18_over_synthetic_spectrograms():
    x = smooth((8, 1, 128, 46), (6, 0.7))
    model = resnet18()
    sizes = output_sizes(copy.deepcopy(model), x)
    design = shape_filters(model, DataLoader(TensorDataset(x, torch.arange(8)), batch_size=3))

    assert [layer.stride[0] for layer in design.layers] == [1] + [4] * 5 + [8] * 4 + [16] * 4 + [32] * 3
    assert [model.get_submodule(name).shape for name in design.names] == design.shapes
    assert design.shapes[0].kernel_size[0] >= 7 and design.shapes[-1].kernel_size[1] <= 3
    assert model.training and model[1].num_batches_tracked == 0 and type(model[6].skip) is nn.Conv2d
    assert output_sizes(model, x) == sizes
    assert_learns(model, x, torch.arange(8) % 2)
    assert Design.from_dict(design.to_dict()) == design


def shape_and_train(model, x):
    """The design, once the model has kept its sizes and learnt to tell the first samples from the last."""
    batch = x[[0, 1, 2, -3, -2, -1]]
    sizes = output_sizes(copy.deepcopy(model), batch)
    design = shape_filters(model, x, dfmax=9)
    assert output_sizes(model, batch) == sizes
    assert_learns(model, batch, torch.arange(6) // 3)
    return design


@pytest.fixture(scope="module")
def bird_song(data_dir):
    """(184, 1, 257, 173): a second of each phrase, in decibels."""
    folder, clips = data_dir / "birdsong-nips4b", []
    for row in csv.DictReader((folder / "labels.csv").read_text().splitlines()):
        sound, rate = soundfile.read(folder / row["path"], dtype="float32")
        clips.append(torch.from_numpy(sound[: int(float(row["start"]) * rate) + rate][-rate:]))
    clips = nn.utils.rnn.pad_sequence(clips, batch_first=True)
    spectra = torch.stft(clips, 512, 256, window=torch.hann_window(512), return_complex=True)
    return 20 * spectra.abs().clamp_min(1e-6).log10()[:, None]


def test_resnet18_over_bird_song(bird_song):
    x = (bird_song - bird_song.median(-1, keepdim=True).values - 3).relu()
    layers = shape_and_train(resnet18(), x).layers
    frames = [layer.kernel_size for layer in layers]
    assert all(len(layer.offsets) == 9 and not layer.degenerate for layer in layers)
    assert all(height > width for height, width in frames[:6])
    assert all(height < width for height, width in frames[6:14])
    assert np.max(frames) <= 9


def test_the_background_of_bird_song_flattens_the_middle_layers(bird_song):
    layers = shape_filters(resnet18(), bird_song, dfmax=9).layers
    assert [layer.kernel_size[0] for layer in layers[:7]] == [3, 3, 1, 1, 1, 1, 1]


def test_a_1d_network_over_enhancers(data_dir):
    folder = data_dir / "dna-vista-enhancers"
    records = (
        record for name in ("active", "random") for record in pysam.FastxFile(f"{folder}/{name}.fasta")
    )
    letters = np.array([np.frombuffer(record.sequence.upper().encode(), "S1") for record in records])
    x = torch.tensor(letters[:, None] == np.array([*"ACGT"], "S1")[:, None], dtype=torch.float32)
    blocks = [
        nn.Sequential(nn.Conv1d(channels, 8, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.MaxPool1d(4))
        for channels in (4, 8, 8)
    ]
    design = shape_and_train(nn.Sequential(*blocks, nn.Flatten(), nn.Linear(8 * 21, 2)), x)
    assert design.correlation.categorical
    first, second, third = ([k for (k,) in shape] for shape in design.shapes)
    assert first == [-6, -4, -2, -1, 0, 1, 2, 4, 6] and second == third == list(range(-4, 5))


def test_loud_ends_do_not_draw_taps_across_the_whole_map():
    x = smooth((40, 1, 60), (1.5,))
    x[0, 0, 5:10] = x[0, 0, -15:-10] = 10
    design = shape_filters(nn.Sequential(nn.Conv1d(1, 1, 3), nn.MaxPool1d(8), nn.Conv1d(1, 1, 3)), x, 9)
    assert design.shapes[0].offsets == fsconv.shapes.box(9, ndim=1).offsets


def test_layers_on_a_tiny_map_all_keep_their_taps():
    convs = (nn.Conv2d(1, 1, 3, padding=1) for _ in range(5))
    model = nn.Sequential(next(convs), nn.MaxPool2d(8), *convs)
    assert shape_filters(model, smooth((20, 1, 16, 16), (4, 4))).shapes[1:] == [fsconv.shapes.box(3)] * 4


def test_a_tone_does_not_draw_taps_to_the_radius():
    x = torch.sin(torch.pi / 4 * torch.arange(2000) + 6 * torch.rand(8, 1, 1)) + 0.05 * smooth(
        (8, 1, 2000), (20,)
    )
    model = nn.Sequential(nn.Conv1d(1, 1, 3), nn.MaxPool1d(16), nn.Conv1d(1, 1, 3))
    assert shape_filters(model, x, dfmax=3).shapes[1].offsets == ((-1,), (0,), (1,))


class Chain(nn.Module):
    """Adds its own channel axis, and pools by function."""

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleList(nn.Conv1d(c, 2, 5, padding="same") for c in (1, 2, 2, 2))

    def forward(self, x):
        a, b, c, d = self.convs
        return d(F.avg_pool1d(c(F.max_pool1d(b(a(x[:, None]).relu()), 3)), kernel_size=3))


def test_a_chain_gets_the_design_of_design_shapes():
    x = seasonal()[:, 0]
    expected = design_shapes(correlation(x, 60), (2, 1, 1), pool=3, dfmax=(5, 7), size=200)
    design = shape_filters(Chain(), x, dfmax=(5, 7), radius=60)
    assert design.shapes == expected.shapes
    assert all(offset % 12 == 0 for (offset,) in design.shapes[0])


def test_fused_layers_are_followed_and_kept():
    x = smooth((4, 1, 40, 24), (3, 1))
    model = fsconv.models.birdsong_net([3] * 8, 2, size=(40, 24), width=0.1)
    expected = design_shapes(correlation(x[:, 0], (32, 23)), size=(40, 24))
    sizes = output_sizes(model, x)
    assert shape_filters(model, x, radius=(32, 23)).shapes == expected.shapes
    assert output_sizes(model, x) == sizes


@pytest.mark.parametrize(
    "form",
    [
        lambda x: x.double().numpy(),
        lambda x: x[:, 0],
        list,
        lambda x: iter(x[:, 0].numpy()),
        lambda x: x.split(3),
        lambda x: ({"audio": sample, "label": 0} for sample in x),
        TensorDataset,
        lambda x: DataLoader(x, batch_size=1, shuffle=True),
    ],
)
def test_samples_come_in_many_forms(form):
    x = smooth((5, 1, 20, 20), (1, 3))
    design = shape_filters(nn.Sequential(nn.Conv2d(1, 2, 3)), form(x), radius=6)
    np.testing.assert_allclose(design.correlation, correlation(x[:, 0], 6), atol=1e-12)


def test_channels_count_alike_and_a_short_first_sample_limits_nothing():
    x = torch.cat([seasonal(), 1000 + 50 * seasonal()], 1)
    design = shape_filters(nn.Sequential(nn.Conv1d(2, 2, 3, padding=1)), [x[0, :, :8], *x], dfmax=5)
    assert design.shapes[0].offsets == ((-24,), (-12,), (0,), (12,), (24,))


def test_one_hot_channels_are_categories():
    codes = torch.randint(0, 4, (6, 90))
    codes[:, 3::3] = codes[:, :-3:3]
    x = F.one_hot(codes).mT.float()
    x[..., 7], codes[:, 7] = 0.25, -1
    design = shape_filters(nn.Sequential(nn.Conv1d(4, 2, 9)), x, radius=10)
    np.testing.assert_allclose(design.correlation, categorical_correlation(codes, 10))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@settings(max_examples=40)
@given(st.data())
def test_output_sizes_never_change(data):
    rank = data.draw(st.integers(1, 3))
    kernel, stride, padding, dilation = (
        data.draw(st.tuples(*[st.integers(*bounds)] * rank)) for bounds in ((3, 6), (1, 2), (0, 3), (1, 2))
    )
    if max(stride) == 1:
        padding = data.draw(st.sampled_from([padding, "same", "valid"]))
    mode = data.draw(st.sampled_from(["zeros", "reflect", "circular"]))
    conv = getattr(nn, f"Conv{rank}d")(2, 4, kernel, stride, padding, dilation, 2, padding_mode=mode).double()
    x = smooth((2, 2, *[14] * rank), data.draw(st.tuples(*[st.sampled_from([0.3, 1, 9])] * rank))).double()
    model = nn.Sequential(conv)
    dfmax = data.draw(st.sampled_from([None, 9]))
    design = shape_filters(model, x, dfmax, radius=6)
    assert Design.from_dict(design.to_dict()).shapes == [model[0].shape]
    assert dfmax or len(model[0].shape) == np.prod(kernel)
    for sample in (x, x[..., 1:]):
        assert model(sample).shape == conv(sample).shape
    assert (model[0].stride, model[0].dilation, model[0].groups) == (stride, dilation, 2)


class Chomp(nn.Module):
    def forward(self, x):
        return x[..., :-4]


def test_causal_layers_stay_causal():
    model = nn.Sequential(
        nn.ConstantPad1d((2, 0), 0), nn.Conv1d(1, 2, 3), nn.Conv1d(2, 1, 3, padding=4, dilation=2)
    )
    model.append(Chomp())
    x = seasonal().requires_grad_()
    shape_filters(model, x, dfmax=9)
    (slope,) = torch.autograd.grad(model(x)[..., 150].sum(), x)
    assert slope[..., 150].all() and slope[..., :138].any() and not slope[..., 151:].any()


def test_a_causal_layer_takes_the_lags_that_forecast_and_not_their_echoes():
    noise = np.random.default_rng(0).normal(size=(8, 1, 4000))
    x = signal.lfilter([1], [1, *[0] * 19, -0.9], noise)  # x[t] = 0.9 x[t - 20] + noise
    model = nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(1, 2, 5))
    # The next four steps follow from lags 19 to 16. The most correlated lags, 20 and 40, add nothing.
    assert [lag for (lag,) in shape_filters(model, x, radius=64).shapes[0]] == [-19, -18, -17, -16, 0]


def test_a_causal_layer_keeps_its_box_on_white_noise():
    model = nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(1, 2, 5))
    design = shape_filters(model, torch.randn(16, 1, 4000))
    assert design.shapes[0].offsets == ((-4,), (-3,), (-2,), (-1,), (0,))


def test_a_dilated_causal_layer_keeps_its_taps():
    model = nn.Sequential(nn.ConstantPad1d((4, 0), 0), nn.Conv1d(1, 2, 3, dilation=2))
    assert shape_filters(model, seasonal()).shapes[0].offsets == ((-2,), (-1,), (0,))


def test_an_unpadded_layer_reads_no_later_than_before():
    model = nn.Sequential(nn.Conv1d(1, 1, 5))
    x = seasonal().requires_grad_()
    assert shape_filters(model, x).shapes[0].offsets == ((-24,), (-12,), (0,), (12,), (24,))
    (slope,) = torch.autograd.grad(model(x)[0, 0, 100], x)
    assert slope[0, 0].nonzero().flatten().tolist() == [56, 68, 80, 92, 104]


@pytest.mark.parametrize("dfmax", [None, 5, 25])
@pytest.mark.parametrize("std", [0, 0.01, 2])
def test_an_untrained_layer_keeps_its_initial_scale(std, dfmax):
    model = nn.Sequential(nn.Conv1d(1, 512, 9, padding=4))
    nn.init.normal_(model[0].weight, std=std)
    nn.init.zeros_(model[0].bias)
    shape_filters(model, seasonal(), dfmax)
    assert not model[0].shape.is_box and not model[0].bias.any()
    assert model[0].weight.square().sum(2).mean().item() == pytest.approx(9 * std**2, rel=0.1)


@pytest.mark.parametrize("trained", [False, True])
def test_a_layer_whose_shape_stays_a_box_computes_what_it_did(trained):
    x = smooth((8, 2, 40, 40), (2, 2))
    model = nn.Sequential(nn.Conv2d(2, 4, 3, padding=1))
    before = copy.deepcopy(model)
    assert shape_filters(model, x, trained=trained).shapes == [fsconv.shapes.box(3)]
    assert torch.equal(model[0].weight, before[0].weight.flatten(2))
    torch.testing.assert_close(model(x), before(x))


@pytest.mark.parametrize(
    "options", [{}, {"groups": 2, "stride": 2}, {"bias": False, "padding_mode": "reflect"}]
)
def test_new_taps_of_a_trained_layer_are_the_least_squares_fit(options):
    x = smooth((4, 2, 40, 40), (3, 1)) + 1
    old = nn.Conv2d(2, 2, 3, padding=1, **options)
    model = nn.Sequential(old)
    (shape,) = shape_filters(model, x, trained=True, tolerance=1).shapes
    new = model[0]
    shared = torch.tensor([max(map(abs, tap)) <= 1 for tap in shape])
    assert not shared.all()
    for index in shared.nonzero().flatten():
        row, column = shape.offsets[index]
        assert torch.equal(new.weight[..., index], old.weight[..., row + 1, column + 1])

    def error():
        return F.mse_loss(new(x), old(x).detach())

    def step():
        new.zero_grad()
        (value := error()).backward()
        new.weight.grad[..., shared] = 0
        return value

    fitted = error().item()
    torch.optim.LBFGS(new.parameters(), max_iter=50, line_search_fn="strong_wolfe").step(step)
    assert fitted < 1.05 * error().item()


def test_a_trained_layer_keeps_its_box_if_the_shape_cannot_stand_in():
    x = seasonal()
    model = nn.Sequential(nn.Conv1d(1, 4, 5, padding=2))
    expected = model(x)
    expected.sum().backward()
    with pytest.warns(UserWarning, match=r"\('0' \d+%\), so these keep their boxes"):
        design = shape_filters(model, x)
    assert design.shapes == [model[0].shape] == [fsconv.Shape.box(5)]
    torch.testing.assert_close(model(x), expected)
    with pytest.warns(UserWarning, match="exceed dfmax; fine-tune"):
        assert len(shape_filters(model, x, dfmax=3, trained=True).shapes[0]) == 3


def test_fewer_taps_take_over_the_work_of_the_lost_ones():
    x = smooth((8, 1, 300), (6,))
    model = nn.Sequential(nn.Conv1d(1, 4, 9, padding=4))
    expected = model(x)
    assert len(shape_filters(model, x, dfmax=5, trained=True).shapes[0]) == 5
    assert F.mse_loss(model(x), expected) < 0.01 * expected.var()


@pytest.mark.parametrize(
    "initialise",
    [
        lambda weight: weight,
        nn.init.kaiming_normal_,
        nn.init.xavier_uniform_,
        nn.init.orthogonal_,
        lambda weight: nn.init.trunc_normal_(weight, std=0.02, a=-0.04, b=0.04),
    ],
)
def test_trained_weights_are_told_from_initial_ones(initialise):
    model = nn.Sequential(
        nn.Conv1d(1, 32, 9), nn.ReLU(), nn.Conv1d(32, 32, 9), nn.ReLU(), nn.Conv1d(32, 1, 1)
    )
    for layer in model[::2]:
        initialise(layer.weight)
    assert not looks_trained(model) and not looks_trained(resnet18())
    x = seasonal(4, 100)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(30):
        F.mse_loss(model(x[..., :-1]), x[..., 17:]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert looks_trained(model)


class UNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.top, self.left, self.right, self.low, self.out = (
            nn.Conv1d(1, 1, 3, padding=1) for _ in range(5)
        )

    def forward(self, x):
        top = self.top(x)
        top = top * top.mean(2, keepdim=True)
        low = self.low(F.adaptive_max_pool1d(self.left(top) + self.right(top), 50))
        return self.out(F.interpolate(low, scale_factor=4) + top)


def test_branches_and_upsampling_are_followed():
    design = shape_filters(UNet(), smooth((8, 1, 200), (3,)))
    assert [layer.stride for layer in design.layers] == [(1,), (1,), (1,), (4,), (1,)]
    assert design.layers[1].penalty == design.layers[2].penalty != design.layers[0].penalty


def test_layers_that_a_shape_would_harm_are_left_and_named():
    patches, flat, collapsing = (
        nn.Conv2d(1, 2, 4, 4),
        nn.Conv2d(2, 2, (1, 5), padding=(0, 2)),
        nn.Conv2d(2, 2, (8, 3)),
    )
    model = nn.Sequential(patches, flat, collapsing)
    with pytest.warns(UserWarning, match="'0' cuts its input into patches.*'2' spans a whole axis"):
        design = shape_filters(model, smooth((4, 1, 32, 64), (9, 2)))
    assert design.names == ["1"] and design.layers[0].stride == (4, 4) and model[1].kernel_size[0] == 1
    assert model[0] is patches and model[2] is collapsing


def test_frozen_and_shared_weights_are_left_and_named():
    blur, first, second, last = (nn.Conv1d(1, 1, 3) for _ in range(4))
    second.weight = first.weight
    model = nn.Sequential(blur.requires_grad_(False), first, second, last)
    with pytest.warns(UserWarning, match="'0' is frozen.*'1' shares its weight.*'2' shares its weight"):
        assert shape_filters(model, seasonal()).names == ["3"]
    assert list(model)[:3] == [blur, first, second]


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        ([], {}, "no samples"),
        ("folder", {}, "got str"),
        (["a.wav"], {}, "no tensor or array"),
        (torch.ones(2, 3, 40), {}, r"does not run on samples of size \(2, 3, 40\)"),
        (torch.ones(2, 1, 40), {}, "constant"),
        (torch.full((2, 1, 40), torch.nan), {}, "NaN"),
        (torch.arange(80.0).view(2, 1, 40), {"radius": 2}, "larger radius"),
        (torch.ones(2, 1, 40), {"dfmax": 0}, "dfmax"),
        (torch.ones(2, 1, 40), {"tolerance": -1}, "tolerance"),
    ],
)
def test_bad_input_is_named_and_changes_nothing(samples, options, message):
    model = nn.Sequential(nn.Conv1d(1, 1, 3), nn.MaxPool1d(4), nn.Conv1d(1, 1, 3))
    before = list(model)
    with pytest.raises((ValueError, TypeError), match=message):
        shape_filters(model, samples, **options)
    assert list(model) == before and model.training and not model[0]._forward_pre_hooks
