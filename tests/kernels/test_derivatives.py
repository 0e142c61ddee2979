"""Higher derivatives of smooth kernels in their inputs, where those are equal or zero."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import zoo
from tests.reference.wide import Net


def derivative(y, *variables):
    for variable in variables:
        (y,) = torch.autograd.grad(y.sum(), variable, create_graph=True)
    return y


def network(function, bias=True):
    parts = {"first": nn.Linear(1, 32, bias), "head": nn.Linear(32, 1, bias=False)}
    return Net(lambda m, x: m.head(function(m.first(x))), **parts)


def assert_derivatives(kernel, function, w, b, masses, points, orders, tolerance):
    """Against a sum over one unit's weight and bias. The NTK here leaves out the head's term."""
    x, y = (torch.tensor([[p]], dtype=torch.float64, requires_grad=True) for p in points)
    u, v = w * x + b, w * y + b
    values = (masses * function(u) * function(v)).sum()
    slopes = (masses * derivative(function(u), u) * derivative(function(v), v)).sum()
    nngp, ntk = kernel(x, y)
    for order in orders:
        variables = [{"x": x, "y": y}[name] for name in order]
        for ours, expected in ((3 * nngp, values), (3 * (ntk - 96 * nngp), slopes * (x * y + 1))):
            ours, expected = (derivative(k, *variables).item() for k in (ours, expected))
            assert ours == pytest.approx(expected, rel=tolerance, abs=tolerance), order


@pytest.mark.parametrize(
    "function", [torch.tanh, torch.erf, F.gelu, torch.sigmoid, torch.sin, F.silu]
)
@pytest.mark.parametrize(("point", "b_std"), [(0.5, 0.7), (0.0, 0.0)])
def test_gaussian_weights(function, point, b_std):
    model = network(function)
    nn.init.zeros_(model.first.bias)
    z, masses = map(torch.tensor, np.polynomial.hermite_e.hermegauss(40))
    w, b = torch.cartesian_prod(z / 3**0.5, z * b_std).T
    masses = masses.outer(masses).flatten() / math.tau
    kernel = zoo.infinite_width(model, b_std=b_std)
    orders = ("xy", "xx", "xxy") if function is F.silu and point else ("xy", "xx")
    orders += () if function is F.silu else ("xxyy",)
    assert_derivatives(kernel, function, w, b, masses, (point, point), orders, 1e-3)


def test_a_function_whose_second_derivative_jumps():
    kernel = zoo.infinite_width(network(F.elu), "ntk", 1.0, 1.0)

    def mixed(a, b):
        x, y = (torch.tensor([[p]], dtype=torch.float64, requires_grad=True) for p in (a, b))
        return derivative(kernel(x, y).ntk, x, y).item()

    assert mixed(0.5, 0.5) == pytest.approx(mixed(0.5, 0.501), rel=1e-3)


def test_forward_mode_gives_the_right_derivative_or_refuses():
    kernel, z = (
        zoo.infinite_width(network(torch.atan), "ntk", 1.0, 0.5),
        torch.full((2, 1), 0.5).double(),
    )

    def entry(z):
        return kernel(z[:1], z[1:]).nngp.sum()

    expected = torch.autograd.functional.hessian(entry, z)
    torch.testing.assert_close(torch.func.hessian(entry)(z), expected)
    with pytest.raises(NotImplementedError, match="forward mode"):
        torch.func.jacfwd(torch.func.jacfwd(entry))(z)


@pytest.mark.parametrize("function", [torch.tanh, torch.sin])
@pytest.mark.parametrize(("points", "has_bias"), [((0.5, 0.5), True), ((0.0, 0.8), False)])
def test_uniform_weights(function, points, has_bias):
    model = network(function)
    model.first.bias.data *= has_bias
    z, masses = map(torch.tensor, np.polynomial.legendre.leggauss(24))
    w, b = torch.cartesian_prod(z, z * has_bias).T
    masses, kernel = masses.outer(masses).flatten() / 4, zoo.infinite_width(model)
    assert_derivatives(kernel, function, w, b, masses, points, ["xy", "xx"], 3e-3)
    assert_derivatives(kernel, function, w, b, masses, points, ["xxyy"], 3e-2)
