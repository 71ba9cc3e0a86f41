"""The order of steps, their arguments, and what they cost."""

import pytest
import torch
from causal_models import GatedPixelCNN, Masked, WaveNet, pixelcnn, raster
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close
from torch.utils.flop_counter import FlopCounterMode

import fsconv


@pytest.fixture
def x():
    return torch.randn(2, 2, 5, 6)


def wavefronts(x, slope):
    rows, columns = torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing="ij")
    times = slope * rows + columns
    return [(rows[times == time], columns[times == time]) for time in times.unique()]


def test_a_wavefront(x):
    model = pixelcnn()
    step = fsconv.Stepper(model, x)
    so_far = torch.full_like(x, torch.nan)
    for rows, columns in wavefronts(x, slope=3):
        assert_close(step(so_far, (rows, columns)), model(x)[:, :, rows, columns])
        so_far[:, :, rows, columns] = x[:, :, rows, columns]


def test_a_wavefront_whose_positions_depend_on_one_another_is_refused(x):
    step = fsconv.Stepper(pixelcnn(), x)
    so_far = torch.zeros_like(x)
    with pytest.raises(ValueError, match=r"changed at position \(0, 2\) after the step at \(1, 0\)"):
        for rows, columns in wavefronts(x, slope=2):
            step(so_far, (rows, columns))
            so_far[:, :, rows, columns] = x[:, :, rows, columns]


@pytest.mark.parametrize(
    "index",
    [
        (-1, -2),
        (2, slice(None)),
        (slice(0, 2), slice(1, 4)),
        ([3, 0, 3], [1, 5, 1]),
        (torch.tensor([2]), torch.tensor([4])),
        (torch.tensor(2), torch.tensor(4)),
        ([], []),
        (torch.arange(30).view(5, 6) % 4 == 0,),
    ],
)
def test_positions_are_given_as_for_indexing(x, index):
    model = pixelcnn()
    step = fsconv.Stepper(model, x)
    assert_close(step(x, (slice(None), slice(None))), model(x))
    assert_close(step(x, index), model(x)[(..., *index)])


def test_a_prompt_is_stepped_in_one_call():
    model, tokens = WaveNet(), torch.randint(7, (3, 700))  # more rows than are computed at once
    step = fsconv.Stepper(model, tokens)
    expected = model(tokens)
    assert_close(step(tokens, range(690)), expected[..., :690])
    assert_close(step(tokens, 690), expected[..., 690])


def test_colours_are_sampled_one_after_another(x):
    first = Masked(2, 4, centre=False)
    first.mask[2:, 0, 1, 1] = 1  # half of the features see the first channel of their own pixel
    model = nn.Sequential(first, nn.Tanh(), Masked(4, 2))
    step = fsconv.Stepper(model, x)
    so_far = torch.zeros_like(x)
    for row, column in raster(x):
        for channel in range(2):
            assert_close(step(so_far, (row, column)), model(so_far)[:, :, row, column])
            so_far[:, channel, row, column] = x[:, channel, row, column]


def test_a_skipped_position_is_refused_and_nothing_is_lost(x):
    model = pixelcnn()
    step = fsconv.Stepper(model, x)
    step(x, (0, 0))
    for _ in range(2):
        with pytest.raises(ValueError, match=r"out of causal order: it depends on position \(0, 1\)"):
            step(x, (0, 2))
    for column in 1, 2:
        assert_close(step(x, (0, column)), model(x)[:, :, 0, column])


@pytest.mark.parametrize("next_position", [(0, 0), (3, 0)])
def test_another_sample_is_refused(x, next_position):
    step = fsconv.Stepper(pixelcnn(), x)
    step(x, (slice(0, 3), slice(None)))
    with pytest.raises(ValueError, match="needs a new Stepper"):
        step(torch.zeros_like(x), next_position)


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.sampled_from(["next", "next", "step", "write"]), st.integers(0, 11)), min_size=20)
)
def test_any_sequence_of_steps_and_writes_gives_the_right_value_or_an_error(actions):
    model = nn.Sequential(GatedPixelCNN(), Masked(2, 2))
    model.register_forward_hook(lambda _, inputs, output: output + inputs[0])
    x = torch.randn(1, 2, 3, 4)
    step = fsconv.Stepper(model, x)
    frontier = 0
    for action, number in actions:
        position = divmod(frontier % 12 if action == "next" else number, 4)
        if action == "write":
            x[(..., *position)] += 1
            continue
        try:
            result = step(x, position)
        except ValueError as error:
            assert "out of causal order" in str(error)
        else:
            assert_close(result, model(x)[(..., *position)])
            frontier += action == "next"


CHANGES = {
    "0.bias has changed": lambda model: nn.init.ones_(model[0].bias),
    "1.running_mean has changed": lambda model: model[1].running_mean.add_(1),
    "5.bias has changed": lambda model: setattr(model[5], "bias", nn.Parameter(torch.ones(3))),
    "eval.. was called": lambda model: model.train(),
}


@pytest.mark.parametrize("message", CHANGES)
def test_a_model_that_has_changed_is_refused(x, message):
    model = pixelcnn()
    step = fsconv.Stepper(model, x)
    step(x, (0, 0))
    CHANGES[message](model)
    with pytest.raises(RuntimeError, match=message):
        step(x, (0, 1))


def test_the_first_step_also_sees_writes_that_torch_does_not_count(x):
    model = pixelcnn()
    step = fsconv.Stepper(model, x)
    model[0].weight.data += 1
    with pytest.raises(RuntimeError, match="weight has changed"):
        step(x, (0, 0))


def test_a_condition_that_has_changed_is_refused():
    tokens, speaker = torch.zeros(1, 8, dtype=torch.long), torch.zeros(1, 8, 1)
    step = fsconv.Stepper(WaveNet(), (tokens, speaker))
    step(tokens, 0)
    speaker += 1
    with pytest.raises(RuntimeError, match=r"example_input\[1\] has changed"):
        step(tokens, 1)


def test_a_result_is_the_callers_own(x):
    model = pixelcnn()
    step = fsconv.Stepper(model, x)
    step(x, (0, 0)).zero_()
    assert_close(step(x, (0, 0)), model(x)[:, :, 0, 0])


def test_building_draws_no_random_numbers(x):
    model = pixelcnn()
    before = torch.get_rng_state()
    fsconv.Stepper(model, x)
    assert torch.equal(torch.get_rng_state(), before)


def test_bad_arguments(x):
    step = fsconv.Stepper(pixelcnn(), x)
    for other in x[:1], x.double(), x.numpy():
        with pytest.raises(ValueError, match="like the example"):
            step(other, (0, 0))
    for position in 0, [0, 0], (0, 0, 0), [(0, 0), (0, 1)]:
        with pytest.raises(ValueError, match="an index for each axis"):
            step(x, position)
    with pytest.raises(IndexError, match="out of bounds"):
        step(x, (0, 6))
    with torch.autocast("cpu"), pytest.raises(RuntimeError, match="autocast"):
        step(x, (0, 0))
    with pytest.raises(ValueError, match="not empty"):
        fsconv.Stepper(pixelcnn(), x[:0])
    with pytest.raises(TypeError, match="must be a tensor"):
        fsconv.Stepper(pixelcnn(), x.shape)


def test_all_steps_together_multiply_no_more_than_one_whole_pass(x):
    model = fsconv.convert(pixelcnn(), compact=True)
    step = fsconv.Stepper(model, x)
    with FlopCounterMode(display=False) as whole:
        model(x)
    with FlopCounterMode(display=False) as steps:
        for position in raster(x):
            step(x, position)
    assert steps.get_total_flops() == whole.get_total_flops()
