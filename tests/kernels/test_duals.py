"""One hidden layer with unit weights has the kernels F and F + K Fdot. Here they are integrated."""

import itertools
import math

import numpy as np
import pytest
import torch
from scipy.special import ndtr
from torch import nn

import zoo
from zoo.kernels.program import duals
from zoo.layers import ContinuousHidden

ACTIVATIONS = {
    "relu": (nn.ReLU, lambda u: np.maximum(u, 0), lambda u: 1.0 * (u > 0)),
    "tanh": (nn.Tanh, np.tanh, lambda u: 1 - np.tanh(u) ** 2),
    "gelu": (
        nn.GELU,
        lambda u: u * ndtr(u),
        lambda u: ndtr(u) + u * np.exp(-u * u / 2) / math.sqrt(math.tau),
    ),
}
VARIANCES = [(1e-8, 1e-8), (1, 1), (0.3, 5), (1e-4, 1e3), (400, 400), (1e6, 1e4)]
ANGLES = [0, 1e-5, 1e-2, 1, math.pi / 2, 3, math.pi]


def gauss(edges, count):
    nodes, weights = np.polynomial.legendre.leggauss(count)
    half = np.diff(edges)[:, None] / 2
    return (np.array(edges)[:-1, None] + half * (nodes + 1)).ravel(), (half * weights).ravel()


def by_quadrature(name, left, right, angle):
    """In polar coordinates, with cells that shrink towards the lines u = 0 and v = 0."""
    steps = np.geomspace(1e-5, math.pi / 2, 12)
    kinks = np.array([0, math.pi, angle, angle + math.pi])[:, None]
    edges = np.unique(np.r_[(kinks + np.r_[-steps, 0, steps]).ravel() % math.tau, math.tau])
    turn, d_turn = gauss(edges, 6)
    radius, d_radius = gauss(np.r_[0, np.geomspace(1e-4, 1, 10), 2, 3, 4.5, 6, 8], 6)
    weights = np.outer(d_radius * radius * np.exp(-(radius**2) / 2), d_turn) / math.tau
    u = np.outer(radius, np.sin(turn)) * left**0.5
    v = np.outer(radius, np.sin(turn - angle)) * right**0.5
    return [(weights * g(u) * g(v)).sum() for g in ACTIVATIONS[name][1:]]


def inputs(left, right, angle):
    """Two samples with these variances, at this angle."""
    rows = [[left**0.5, 0], [right**0.5 * math.cos(angle), right**0.5 * math.sin(angle)]]
    return torch.tensor(rows, dtype=torch.float64) * 2**0.5


def twin(model):
    return zoo.infinite_width(model, "ntk", w_std=1.0, b_std=0.0)


def one_layer(name):
    return twin(nn.Sequential(nn.Linear(2, 4), ACTIVATIONS[name][0](), nn.Linear(4, 1)))


def scaled_error(kernel, entry):
    """Relative to the geometric mean of the two diagonal entries, which bounds the entry."""
    return abs(kernel[0, 1].item() - entry) / kernel.diagonal().prod().sqrt().item()


@pytest.mark.parametrize(("name", "tolerance"), [("relu", 1e-8), ("tanh", 5e-6), ("gelu", 1e-7)])
def test_duals(name, tolerance):
    kernel, errors = one_layer(name), []
    for (left, right), angle in itertools.product(VARIANCES, ANGLES):
        k = kernel(inputs(left, right, angle))
        value, slope = by_quadrature(name, left, right, angle)
        ntk = value + slope * (left * right) ** 0.5 * math.cos(angle)
        errors.append((scaled_error(k.nngp, value), scaled_error(k.ntk, ntk)))
    assert np.max(errors) < tolerance


@pytest.mark.parametrize(
    ("name", "variances", "tolerance"),
    [("relu", VARIANCES, 1e-7), ("tanh", VARIANCES[:4], 5e-5), ("tanh", VARIANCES[4:], 1e-3)],
)
def test_affine_pieces(name, variances, tolerance):
    """The double integral, along s and t themselves, of the duals that `test_duals` checks."""
    gap, d_gap = gauss(np.r_[0, np.geomspace(1e-5, 1, 9)], 6)
    along, d_along = gauss([0, 0.5, 1], 8)
    s = torch.tensor(np.outer(1 - gap, along))
    t = s + torch.tensor(gap)[:, None]
    s, t = torch.stack([s, t]), torch.stack([t, s])
    weights = torch.tensor(np.outer(d_gap * (1 - gap), d_along))

    def rho(s, t):
        return (1 - s) * (1 - t) + s * t

    kernel, errors = twin(ContinuousHidden(2, 1, activation=name)), []
    for (left, right), angle in itertools.product(variances, [0, 1e-2, 2]):
        k = kernel(inputs(left, right, angle))
        covariance = rho(s, t) * (left * right) ** 0.5 * math.cos(angle)
        value, slope = getattr(duals, name)(covariance, rho(s, s) * left, rho(t, t) * right)
        nngp, ntk = ((weights * f).sum().item() for f in (value, value + covariance * slope))
        errors.append((scaled_error(k.nngp, nngp), scaled_error(k.ntk, ntk)))
    assert np.max(errors) < tolerance
