"""Torch's own convolution samples, through our kernels."""

from unittest import mock

import pytest
import torch
from layers import with_gradients

import fsconv

with mock.patch("torch.backends.disable_global_flags"):  # or the import would freeze them for other tests
    from torch.testing._internal.common_methods_invocations import op_db

NAMES = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("density", [1, 0.5])
def test_samples(name, density):
    (op,) = (op for op in op_db if op.name == f"nn.functional.{name}")
    samples = list(op.sample_inputs("cpu", torch.float32))
    assert samples
    for sample in samples:
        dense, bias = sample.args
        mask = torch.rand(dense.shape[2:]) < density
        mask.view(-1)[-1] = True
        shape = fsconv.Shape.from_mask(mask)
        operands = [None if t is None else t.round() for t in (sample.input, shape.from_dense(dense), bias)]

        def ours(x, weight, bias, shape=shape, options=sample.kwargs):
            return getattr(fsconv, name)(x, weight, shape, bias, **options)

        def stock(x, weight, bias, shape=shape, options=sample.kwargs):
            return op(x, shape.to_dense(weight), bias, **options)

        got, expected = (with_gradients(f, operands, lambda out: out.detach().sign()) for f in (ours, stock))
        torch.testing.assert_close(got, expected, rtol=0, atol=0)
