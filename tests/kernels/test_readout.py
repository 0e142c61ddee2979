"""The Monte Carlo NNGP, as the exact mean over a network's last weights where it has such."""

import pytest
import torch
from torch import nn

import zoo
from tests.reference.wide import Net

X = torch.linspace(-2, 3, 60).view(20, 3).mul(7).sin().double()


def sampled(build, samples=4):
    """The NNGP, and the networks that it is the mean of."""
    networks = []
    kernel = zoo.infinite_width(
        lambda: networks.append(build().double()) or networks[-1],
        method="monte_carlo",
        samples=samples,
    )
    return kernel(X).nngp, networks[-samples:]


def net(end, draw=lambda weight: weight, **parts):
    model = Net(
        lambda m, x: end(m, m.first(x).tanh()),
        first=nn.Linear(3, 32),
        last=nn.Linear(32, 1),
        **parts,
    )
    with torch.no_grad():
        draw(model.last.weight)
    return model


AFFINE = {
    "a last layer": (lambda: net(lambda m, h: m.last(h)), 1),
    "scaled and squeezed": (lambda: net(lambda m, h: 3 * m.last(h).squeeze(1)), 3),
    "by hand": (lambda: net(lambda m, h: h @ m.last.weight.T + m.last.bias), 1),
    "frozen": (lambda: net(lambda m, h: m.last(h), lambda w: w.requires_grad_(False)), 1),
    "orthogonal": (lambda: net(lambda m, h: m.last(h), nn.init.orthogonal_), 1),
}


@pytest.mark.parametrize("name", AFFINE)
def test_it_comes_from_the_last_layers_inputs(name):
    build, scale = AFFINE[name]
    ours, networks = sampled(build)

    def expected(m):
        h = m.first(X).tanh()
        return scale**2 * (m.last.weight.square().mean() * h @ h.T + m.last.bias.square())

    torch.testing.assert_close(ours, sum(map(expected, networks)) / len(networks))


def seeded(weight):
    nn.init.normal_(weight, generator=torch.Generator().manual_seed(0))


OTHERS = {
    "a last activation": lambda: net(lambda m, h: m.last(h).tanh()),
    "a distant clamp": lambda: net(lambda m, h: m.last(h).clamp(-20, 20)),
    "zeros": lambda: net(lambda m, h: m.last(h), nn.init.zeros_),
    "a mean": lambda: net(lambda m, h: m.last(h), nn.init.uniform_),
    "fixed weights": lambda: net(lambda m, h: m.last(h), seeded),
    "centred weights": lambda: net(lambda m, h: m.last(h), lambda w: w.sub_(w.mean())),
    "pairs that cancel": lambda: net(
        lambda m, h: m.last(h[:, :16].repeat(1, 2)), lambda w: w[:, 16:].copy_(-w[:, :16])
    ),
    "unequal variances": lambda: net(lambda m, h: m.last(h), lambda w: w[:, 16:].mul_(0.01)),
    "tied weights": lambda: net(lambda m, h: m.last(h * m.last.weight)),
}


@pytest.mark.parametrize("name", OTHERS)
def test_otherwise_it_is_the_outputs_second_moment(name):
    ours, networks = sampled(OTHERS[name], 16 if name == "unequal variances" else 4)
    torch.testing.assert_close(ours, sum(m(X) @ m(X).T for m in networks) / len(networks))


def test_a_convolutional_readout_has_full_rank_and_nears_the_exact_twin():
    def build():
        return nn.Sequential(
            *(nn.Unflatten(1, (1, 3)), nn.Conv1d(1, 512, 2), nn.ReLU(), nn.Conv1d(512, 1, 1)),
            *(nn.AdaptiveAvgPool1d(1), nn.Flatten()),
        )

    options = "ntk", 1.5, 0.1
    ours = zoo.infinite_width(build, *options, method="monte_carlo", samples=8)(X).nngp
    exact = zoo.infinite_width(build(), *options)(X).nngp
    assert torch.linalg.matrix_rank(ours, rtol=1e-9) == len(X)
    assert (ours - exact).norm() < 0.1 * exact.norm()
