import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.decomposition import PCA

from fsconv.models.wide import Kernels, pretrain
from fsconv.models.wide.pretrain import Patches, reconstruction_loss, whitening
from fsconv.shape import Shape


def noise_images(channels=3):
    random = np.random.default_rng(0)
    return [random.integers(256, size=(channels, 20 + i, 30 - i), dtype=np.uint8) for i in range(6)]


def test_patches_cover_every_position_and_repeat_between_passes():
    image = np.arange(20.0).reshape(1, 4, 5)
    patches = Patches([image], Shape.parse("#.\n.#"), 500)
    first, second = (torch.cat(list(patches.batches(64))) for _ in range(2))
    assert len(first) == 500
    assert set(first[:, 0].tolist()) == set(image[0, :3, :4].flat)
    assert (first[:, 1] - first[:, 0] == 6).all()
    assert not first.equal(second)
    assert first.sort(0).values.equal(second.sort(0).values)


def test_streamed_whitening_matches_scikit_learn():
    random = np.random.default_rng(0)
    rows = random.normal(size=(2000, 8)) @ random.normal(size=(8, 8)) + 200
    mean, whiten = whitening(iter(torch.tensor(rows).float().split(300)), 5)
    ours = (rows - mean.numpy()) @ whiten.numpy().T
    np.testing.assert_allclose(abs(ours), abs(PCA(5, whiten=True).fit_transform(rows)), atol=2e-3)


def test_a_unit_passes_its_input_only_above_one():
    units, rows = torch.eye(3), torch.tensor([[2.0, 0.9, -3.0]])
    assert reconstruction_loss(units, rows).item() == pytest.approx((0.9**2 + 3**2) / 3)


def test_recovers_the_sparse_sources_of_mixed_data():
    random = np.random.default_rng(0)
    mixing = random.normal(size=(9, 9)) + 2 * np.eye(9)
    sources = random.laplace(size=(4000, 9)) ** 3
    images = list((sources @ mixing).reshape(-1, 1, 3, 3))
    kernels = pretrain(images, 3, 36, patches=4000, dimensions=9, epochs=10, batch_size=100)
    responses = (sources @ mixing) @ kernels.weight.flatten(1).numpy().T
    assert abs(np.corrcoef(sources.T, responses.T)[:9, 9:]).max(1).min() > 0.9


@pytest.mark.parametrize("kernel_size", [4, Shape.parse(".#.\n###\n.#.")])
@pytest.mark.parametrize("grey", [False, True])
def test_kernels_give_standard_responses_on_raw_pixels(kernel_size, grey):
    images = [image.repeat(3, 0) for image in noise_images(1)] if grey else noise_images()
    kernels = pretrain(images, kernel_size, 6, patches=5000, epochs=1)
    dense = kernels.shape.to_dense(kernels.weight)
    responses = torch.cat(
        [F.conv2d(torch.tensor(i).float(), dense, kernels.bias).flatten(1) for i in images], 1
    )
    assert responses.mean(1).abs().max() < 0.1
    assert (responses.std(1) - 1).abs().max() < 0.1


def test_seeds_repeat():
    first, again, other = (
        pretrain(noise_images(), 3, 4, patches=200, seed=seed).weight for seed in (1, 1, 2)
    )
    assert first.equal(again)
    assert not first.equal(other)


def test_sets_and_picture():
    kernels = Kernels(torch.tensor([1.0, -2.0]).repeat(6, 3, 1), torch.arange(6.0), Shape.parse("#.\n.#"))
    assert [part.bias.tolist() for part in kernels.split(3)] == [[0, 1, 2], [3, 4, 5]]
    with pytest.raises(ValueError, match="do not divide"):
        kernels.split(4)
    picture = np.asarray(kernels.picture())[::100, ::100]
    assert picture.shape == (5, 8, 3)
    assert picture[3:, 6:, 0].tolist() == [[191, 128], [128, 0]]


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "at least one image"),
        ([np.zeros((3, 9, 9)), np.zeros((3, 9, 2))], "image 1"),
        ([np.full((3, 9, 9), 7)], "all patches are the same"),
        ([np.full((3, 9, 9), np.nan)], "NaN"),
    ],
)
def test_unusable_images_are_named(images, message):
    with pytest.raises(ValueError, match=message):
        pretrain(images, 3, 4, patches=50)


def test_kernels_for_standardized_pixels_respond_alike():
    kernels = Kernels(torch.randn(4, 3, 1).double(), torch.randn(4).double(), Shape([(0, 0)]))
    pixels, mean, std = np.array([9.0, 80, 200]), np.array([100.0, 110, 120]), np.array([50.0, 60, 70])
    moved = kernels.for_standardized(mean, std)
    np.testing.assert_allclose(
        moved.weight[..., 0].numpy() @ ((pixels - mean) / std) + moved.bias.numpy(),
        kernels.weight[..., 0].numpy() @ pixels + kernels.bias.numpy(),
    )


def test_a_patch_too_large_to_whiten_is_refused():
    with pytest.raises(ValueError, match="49,152 values"):
        pretrain([np.zeros((3, 128, 128))], 128, 4, patches=50)


def test_a_picture_needs_grey_or_rgb():
    with pytest.raises(ValueError, match="1 or 3 channels, not 4"):
        Kernels(torch.randn(2, 4, 1), torch.zeros(2), Shape([(0, 0)])).picture()
