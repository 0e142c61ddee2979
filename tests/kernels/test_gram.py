"""Gram matrices on awkward and on bad input."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from tests.reference.wide import error
from zoo.kernels.gram import tiling
from zoo.models import MLP, ContinuousMLP, ConvNet

MODELS = [
    lambda **options: MLP(3, 1, 8, **options),
    lambda **options: MLP(3, 1, 8, activation="tanh", **options),
    lambda **options: ContinuousMLP(3, 1, 8, activation="relu", **options),
]


@pytest.fixture
def kernel():
    return zoo.infinite_width(MLP(3, 1, 8))


@settings(max_examples=12)
@given(st.sampled_from(MODELS), st.integers(-8, 8), st.sampled_from([0.0, 0.3]), st.integers(0, 99))
def test_symmetric_and_positive_at_any_scale(build, power, b_std, seed):
    x = torch.randn(6, 3, generator=torch.Generator().manual_seed(seed)).double() * 10.0**power
    x[0], x[1], x[2] = 0, x[5], -x[5]
    kernel = zoo.infinite_width(build(depth=2, b_std=b_std))
    for k, diagonal in zip(kernel(x), kernel.diagonal(x), strict=True):
        assert torch.equal(k, k.T)
        assert torch.linalg.eigvalsh(k)[0] > -1e-7 * k.max()
        assert error(k[1], k[5]) < 1e-7
        assert error(diagonal, k.diagonal()) < 1e-7


@pytest.mark.parametrize("build", MODELS)
def test_tiles_join_up(build, monkeypatch):
    kernel, x = zoo.infinite_width(build()), torch.randn(7, 3, dtype=torch.float64)
    whole = torch.stack(kernel(x))
    monkeypatch.setattr(tiling, "_TILE_ENTRIES", 9)
    torch.testing.assert_close(torch.stack(kernel(x)), whole)
    torch.testing.assert_close(torch.stack(kernel(x[:4], x.clone())), whole[:, :4])
    torch.testing.assert_close(torch.stack(kernel(x[6:])), whole[:, 6:, 6:])


def test_fifty_relu_layers_in_float32_keep_their_diagonal():
    """With w^2 = 2 and no bias, K(x, x) stays as it is, and every layer adds it to the NTK."""
    x = torch.randn(4, 3)
    k = zoo.infinite_width(MLP(3, 1, 4, 50, parameterization="ntk", b_std=0.0))(x, x.clone())
    torch.testing.assert_close(k.nngp.diagonal(), 2 * x.square().mean(1))
    torch.testing.assert_close(k.ntk.diagonal(), 51 * 2 * x.square().mean(1))


@pytest.mark.parametrize("activation", ["relu", "tanh"])
def test_plain_kernels_are_differentiable(activation):
    kernel = zoo.infinite_width(MLP(3, 1, 8, 1, activation))
    x1, x2 = torch.randn(2, 2, 3, dtype=torch.float64)
    assert torch.autograd.gradcheck(lambda x: kernel(x, x2), x1.requires_grad_(), fast_mode=True)


FORMS = {
    "array": lambda x: x,
    "list": lambda x: x.tolist(),
    "frame": pd.DataFrame,
    "integers": lambda x: torch.tensor(x).to(torch.uint8),
    "half": lambda x: torch.tensor(x).half(),
    "reversed view": lambda x: x[::-1].copy()[::-1],
    "frame with flags": lambda x: pd.DataFrame(x).astype({0: bool}),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms_of_input(kernel, form):
    x = np.array([[0.0, 2, 3], [1, 0, 5]])
    assert error(kernel(FORMS[form](x)).ntk, kernel(torch.tensor(x)).ntk) < 1e-3


@pytest.mark.parametrize(
    ("x1", "x2", "cause"),
    [
        (torch.tensor([[0, 0, 0], [0, math.nan, 0]]), None, "x1 has NaN.*sample 1"),
        (torch.ones(2, 3), torch.full((1, 3), math.inf), "x2 has NaN or infinity"),
        (torch.ones(3), None, "must be a batch"),
        (torch.ones(0, 3), None, "must be a batch"),
        (torch.ones(2, 4), None, "takes 3 features.*given 4"),
        (torch.ones(2, 3), torch.ones(2, 4), "takes 3 features.*given 4"),
    ],
)
def test_bad_input(kernel, x1, x2, cause):
    with pytest.raises(ValueError, match=cause):
        kernel(x1, x2)


@pytest.mark.parametrize("shape", [(2, 3, 4, 4), (2, 1, 4, 5), (2, 4, 4), (2, 16)])
def test_images_of_the_wrong_shape(shape):
    with pytest.raises(ValueError, match="does not fit"):
        zoo.infinite_width(ConvNet((1, 4, 4), 1, readout="flatten"))(torch.ones(shape))


@pytest.mark.parametrize(
    "options", [{"parameterization": "mup"}, {"w_std": 0}, {"b_std": -1}, {"backend": "gpu"}]
)
def test_bad_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        zoo.infinite_width(MLP(3, 1), **options)


def test_what_cannot_fit_in_memory_is_refused_with_its_size(kernel):
    x = torch.ones(1, 3).expand(2_000_000, 3)
    with pytest.raises(MemoryError, match=r"2,000,000 by 2,000,000.*32,000\.0 GB"):
        kernel(x)
    with pytest.raises(MemoryError, match="GB"):
        zoo.empirical_ntk(MLP(3, 1), x)
    with pytest.raises(MemoryError, match="GB"):
        zoo.KernelRegressor(kernel, solver="cholesky").fit(x, x[:, 0])
