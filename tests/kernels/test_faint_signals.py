"""Kernels that are a constant plus a signal which float32 cannot hold."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F

import zoo
from tests.kernels.fused_back_end import DEVICE, FUSED
from tests.reference.wide import Net
from zoo.kernels.backends.polynomials import FLOAT64
from zoo.models import ConvNet


def stock(depth, side=8, pooled=False, activation=nn.ReLU):
    layers = []
    for channels in [3] + [32] * (depth - 1):
        layers += [nn.Conv2d(channels, 32, 3, padding=1), activation()]
    layers += [nn.AdaptiveAvgPool2d(1)] * pooled
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(32 * (1 if pooled else side**2), 10))


def digits(count):
    x, y = load_digits(return_X_y=True)
    images = torch.tensor(x[:count] / 16).float().view(-1, 1, 8, 8).repeat(1, 3, 1, 1)
    return images, torch.tensor(y[:count])


def centred(k):
    k = k - k.mean(0)
    return k - k.mean(1, keepdim=True)


def assert_holds_the_signal(ours, exact, tolerance=1e-4):
    """The constant counts too: matrices of two back ends must fit together."""
    for k, expected in zip(ours, exact, strict=True):
        assert (k - expected).abs().max() < tolerance * centred(expected).abs().max()


FAINT = {
    "deep": lambda x: (stock(12, 4), x),
    "deep and pooled": lambda x: (stock(10, 4, pooled=True), x),
    "small inputs": lambda x: (stock(2, 4), 1e-4 * x),
    "a large offset": lambda x: (stock(2, 4), 1e4 + x),
    "pooling between": lambda x: (
        nn.Sequential(
            *stock(1)[:2],
            nn.AvgPool2d(2),
            nn.Conv2d(32, 3, 1),
            nn.Conv2d(3, 32, 1),
            *stock(2, 2)[1:],
        ),
        1e-3 * x,
    ),
}


@pytest.mark.parametrize("name", FAINT)
def test_the_compiled_loops_change_to_float64(name):
    model, x = FAINT[name](torch.randn(5, 3, 4, 4, device=DEVICE))
    kernel = zoo.infinite_width(model, backend="fused", assume_wide=True)
    exact = zoo.infinite_width(model, backend="plain", assume_wide=True)(x.double())
    assert kernel.backend(x) == FUSED
    assert_holds_the_signal(kernel(x), exact)


@pytest.mark.parametrize(
    "function", [torch.erf, torch.tanh, torch.sin, torch.abs, F.gelu, F.leaky_relu]
)
def test_each_dual_is_as_accurate_as_float64(function):
    """Large biases take the duals through all their branches, between the borders' pixels."""
    model = stock(2, 3, True, lambda: Net(lambda _, h: function(h)))
    x = 1e-3 * torch.randn(2, 3, 3, 3, device=DEVICE)
    kernel, plain = (
        zoo.infinite_width(model, "ntk", 2.0, 0.6, backend=b) for b in ("fused", "plain")
    )
    for k, expected in zip(kernel(x), plain(x.double()), strict=True):
        torch.testing.assert_close(k, expected, rtol=1e-10, atol=0)


@given(st.floats(0.01, 1))
def test_the_polynomials_are_as_accurate_as_float64(u):
    angle = 2 * np.arcsin(np.sqrt(u / 2))
    ours = (
        np.pi * u**0.5 * np.polyval(FLOAT64.angle, u),
        np.pi * u**1.5 * np.polyval(FLOAT64.excess, u),
    )
    assert ours == pytest.approx((angle, np.sin(angle) - angle * (1 - u)), rel=0, abs=2e-15)
    assert np.pi * u * np.polyval(FLOAT64.arctangent, u**2) == pytest.approx(
        np.arctan(u), rel=1e-15, abs=0
    )
    assert u / 2 * np.polyval(FLOAT64.sinh, u**2 / 4) == pytest.approx(
        np.sinh(u / 2), rel=1e-15, abs=0
    )


def test_the_columns_decide_so_that_all_matrices_fit_together():
    kernel, x = zoo.infinite_width(stock(2, 4)), 1e-4 * torch.randn(20, 3, 4, 4)
    new = torch.cat([x[:1], torch.randn(4, 3, 4, 4)])  # which alone would take float32
    assert kernel(new).ntk.dtype == torch.float32
    assert torch.equal(kernel(new, x).ntk[0], kernel(x).ntk[0])
    assert kernel(new, against=x).ntk[0, 0] == kernel(x).ntk[0, 0]
    assert kernel.diagonal(new, against=x).ntk[0] == kernel(x).ntk[0, 0]
    assert kernel(x[:1]).ntk.item() == kernel(x[[0, 0]]).ntk[0, 1] == kernel(x).ntk[0, 0]


def test_ordinary_kernels_stay_in_float32():
    x = digits(50)[0]
    for model in ConvNet((3, 8, 8), 1), ConvNet((3, 8, 8), 1, depth=20, bias=False), stock(3):
        kernel = zoo.infinite_width(model)
        for images in x, torch.randn_like(x), x[:1], x[[0, 0, 0, 1]], 0 * x:
            assert kernel.job(images, None).tiling.dtype == torch.float32
        assert kernel.job(x, None).dtype == kernel(x[:4]).nngp.dtype == torch.float32


def test_a_plain_kernel_comes_in_float64_where_float32_cannot_hold_it():
    hidden = [layer for _ in range(12) for layer in (nn.Linear(32, 32), nn.ReLU())]
    kernel, x = zoo.infinite_width(nn.Sequential(*hidden, nn.Linear(32, 1))), torch.randn(6, 32)
    assert_holds_the_signal(kernel(x), kernel(x.double()))
    assert_holds_the_signal(kernel(x[:3], x), kernel(x[:3].double(), x.double()))
    assert kernel.diagonal(x).nngp.dtype == torch.float64
    assert kernel(x, dtype=torch.float32).nngp.dtype == torch.float32


@pytest.mark.parametrize(("depth", "pooled"), [(12, False), (4, True)])
def test_a_store_keeps_the_signal(depth, pooled, tmp_path):
    """Pooling leaves a signal that the loops hold in float32, and a tile does not."""
    kernel, x = zoo.infinite_width(stock(depth, pooled=pooled)), digits(20)[0]
    stored = zoo.GramStore(tmp_path, block=16).compute(kernel, x)
    assert kernel.job(x, None).tiling.dtype == (torch.float32 if pooled else torch.float64)
    assert_holds_the_signal([k.dense() for k in stored], kernel(x, dtype=torch.float64), 1e-9)


@pytest.mark.parametrize(
    ("kind", "depth", "scale"), [("nngp", 12, 1), ("ntk", 16, 1), ("ntk", 3, 1e-4)]
)
def test_a_stock_convnets_twin_classifies_float32_images(kind, depth, scale):
    kernel, (x, y) = zoo.infinite_width(stock(depth)), digits(300)
    x, targets = scale * x, torch.eye(10)[y] - 0.1
    gp = zoo.KernelRegressor(kernel, kind).fit(x[:200], targets[:200])
    assert (gp.predict(x[200:]).argmax(1) == y[200:]).float().mean() > 0.9


def test_both_back_ends_lose_the_same_angles_at_the_end_of_float64():
    x = digits(8)[0]
    assert zoo.infinite_width(stock(16)).resolves_angles(x)
    kernel = zoo.infinite_width(stock(22))
    assert not kernel.resolves_angles(x)
    assert_holds_the_signal([kernel(x).ntk], [kernel(x.double()).ntk], 0.05)
