"""The finite NTK and Monte Carlo, on models whose layers do not simply see the batch."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence

import zoo
from tests.reference.wide import Net
from zoo.data import batches


def one_by_one(model, x):
    """The whole block, from a backward pass for each sample and output."""
    model, rows = copy.deepcopy(model), []
    for sample in batches.split(x, 1):
        for y in batches.call(model, sample).flatten():
            parts = torch.autograd.grad(
                y, list(model.parameters()), retain_graph=True, materialize_grads=True
            )
            rows.append(torch.cat([g.to_dense().flatten().to(torch.cdouble) for g in parts]))
    jacobian = torch.stack(rows).unflatten(0, (batches.count(x), -1))
    return torch.einsum("akw,blw->abkl", jacobian, jacobian.conj()).real


def net(function, **parts):
    return Net(function, a=nn.Linear(3, 3), b=nn.Linear(3, 3), head=nn.Linear(3, 2), **parts)


def sorted_inside(m, x):
    order = x[:, 0].argsort(stable=True)
    return m.head(m.a(x[order]).tanh()[order.argsort()])


def experts(m, x):
    h = torch.zeros_like(x)
    for expert, chosen in ((m.a, x[:, 0] > 0), (m.b, x[:, 0] <= 0)):
        if chosen.any():
            h[chosen] = expert(x[chosen])
    return m.head(h.tanh())


def tied_for_one_output(m, x):
    h = m.a(x).tanh()
    return torch.cat([m.head(h), h @ m.a.weight], 1)


class Spectral(nn.Module):
    def __init__(self):
        super().__init__()
        self.modes = nn.Parameter(torch.randn(2, dtype=torch.cdouble))

    def forward(self, x):
        return torch.fft.irfft(torch.fft.rfft(x) * self.modes, 3)


class Sorted(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.RNN(1, 2)

    def forward(self, x, lengths):
        return self.rnn(pack_padded_sequence(x, lengths, batch_first=True))[1][0]


def tokens(layer):
    return net(lambda m, x: m.head(m.layer(x).reshape(len(x), -1, 3).sum(1)), layer=layer), TOKENS


X = torch.tensor([[1, 2, -1], [2, 0.5, 1], [-1, 1, 3], [-3, 0, 1]]).double()
TOKENS = torch.tensor([[0, 1], [2, 2], [1, 2]])
CASES = {
    "sorted inside": lambda: (net(sorted_inside), X),
    "experts": lambda: (net(experts), X),
    "tied for one output": lambda: (net(tied_for_one_output), X),
    "complex weights": lambda: (nn.Sequential(Spectral(), nn.Linear(3, 1)), X),
    "sorted by length": lambda: (
        Sorted(),
        {"x": X[..., None], "lengths": torch.tensor([3, 2, 2, 1])},
    ),
    "sparse gradients": lambda: tokens(nn.Embedding(3, 3, sparse=True)),
    "max_norm": lambda: tokens(nn.Embedding(3, 3, max_norm=0.1)),
    "bag": lambda: tokens(nn.EmbeddingBag(3, 3)),
    "one-hot": lambda: (net(lambda m, x: m.head(F.one_hot(x[:, 0], 3).double())), TOKENS),
}


@pytest.mark.parametrize("name", CASES)
def test_the_finite_ntk_is_that_of_each_sample_alone(name):
    model, x = CASES[name]()
    before = copy.deepcopy(model.double().state_dict())
    expected = one_by_one(model, x)
    torch.testing.assert_close(zoo.empirical_ntk(model, x, block=True), expected)
    first, rest = batches.take(x, slice(2)), batches.take(x, slice(2, None))
    torch.testing.assert_close(zoo.empirical_ntk(model, first, rest, block=True), expected[:2, 2:])
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*(torch.jit|grad attribute)")
def test_the_finite_ntk_of_a_scripted_model():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    scripted = zoo.empirical_ntk(torch.jit.script(model), X, block=True)
    torch.testing.assert_close(scripted, one_by_one(model, X))


def test_the_finite_ntk_refuses_inputs_whose_samples_are_not_first():
    time_first = net(lambda m, x: m.head(m.rnn(x)[0][-1]), rnn=nn.RNN(3, 3))
    with pytest.raises(ValueError, match="Axis 0 of its input"):
        zoo.empirical_ntk(time_first, torch.randn(4, 5, 3))


def estimated(build):
    return zoo.infinite_width(build, method="monte_carlo", samples=2)


def drawn_by(draw):
    def build():
        layer = nn.Linear(3, 1)
        layer.weight.data = torch.tensor([[draw() for _ in range(3)]])
        return layer

    return build


@pytest.mark.parametrize("draw", [random.random, np.random.randn])
def test_monte_carlo_repeats_networks_that_are_not_drawn_by_torch(draw):
    kernel, state = estimated(drawn_by(draw)), random.getstate()
    assert torch.equal(kernel(X).nngp, kernel(X).nngp)
    assert random.getstate() == state


def test_monte_carlo_refuses_networks_that_it_cannot_repeat():
    kernel = estimated(drawn_by(np.random.default_rng(0).normal))
    with pytest.raises(ValueError, match="another network from the same seed"):
        kernel(X)


def test_monte_carlo_refuses_outputs_whose_samples_are_not_first():
    with pytest.raises(ValueError, match="along axis 0"):
        estimated(lambda: net(lambda m, x: m.head(x).T))(X)


def test_parameterize_scales_a_layer_under_each_of_its_names():
    shared = nn.Conv1d(64, 64, 1)
    model = zoo.parameterize(nn.Sequential(shared, shared), "ntk", 1.0, 0.0)
    assert 0.7 < model(torch.randn(8, 64, 8)).std() < 1.4


def test_parameterize_refuses_a_weight_that_is_computed():
    with pytest.raises(ValueError, match="cannot be given a prior"):
        zoo.parameterize(nn.utils.spectral_norm(nn.Linear(3, 3)), "ntk")
