"""The twins of continuous layers whose weight function is smooth."""

import pytest
import torch

import zoo
from tests.reference.wide import error
from zoo.kernels.gram.store.matrix import TiledMatrix
from zoo.layers import ContinuousHidden, Prior
from zoo.layers.activations import activation_named
from zoo.models import ContinuousMLP


@pytest.mark.parametrize(("length", "activation"), [(0.1, "relu"), (0.5, "erf"), (0.2, "sine")])
def test_a_correlated_layers_twin_is_the_mean_over_its_prior(length, activation):
    """Given the knots, the readout's part is exact. The kernels are means over 3,000 such draws."""
    prior, x = Prior("ntk", 1.3, 0.4), torch.randn(3, 4)
    layer = ContinuousHidden(4, 1, 50, "constant", activation, 4, prior, correlation_length=length)
    bumps = layer.basis((torch.arange(50) + 0.5) / 50)
    k = 1.3**2 * x @ x.T / 4 + 0.4**2
    u = torch.linalg.cholesky(k) @ torch.randn(3000, 3, bumps.shape[1]) @ bumps.T
    g, pull_back = torch.func.vjp(activation_named(activation).function, u)
    density = bumps * layer.basis.gain / 50 * 1.3 / bumps.shape[1] ** 0.5
    slopes, shared = pull_back(torch.ones_like(g))[0], density @ density.T
    nngp = (g @ shared @ g.mT).mean(0) + 0.4**2
    ntk = nngp + k * (slopes @ (shared * (bumps @ bumps.T)) @ slopes.mT).mean(0)
    twin = zoo.infinite_width(layer)(x)
    assert max(error(twin.nngp, nngp), error(twin.ntk, ntk)) < 0.04


@pytest.mark.parametrize(
    ("options", "method"),
    [
        ({"correlation_length": 0.1}, "exact"),
        ({"correlation_length": 0.1, "depth": 2}, "monte_carlo"),
        ({"weight": "spline", "depth": 2, "roughness": 0.1, "min_nodes": 2}, "exact"),
        ({"weight": "mlp", "depth": 2, "min_nodes": 2}, "monte_carlo"),
    ],
)
def test_each_kind_has_a_twin_that_training_leaves_as_it_was(options, method):
    model, x = ContinuousMLP(4, 1, 32, activation="relu", **options), torch.randn(5, 4)
    before = zoo.infinite_width(model, method="auto", samples=2)
    optimizer = torch.optim.Adam(model.parameters(), 0.01)
    for _ in range(3):
        model(x).square().sum().backward()
        optimizer.step()
    after = zoo.infinite_width(model, method="auto", samples=2)
    torch.testing.assert_close(after(x).ntk, before(x).ntk)
    assert after.method == method


def test_a_twins_cost_counts_the_nodes_along_its_pieces():
    x, kinds = torch.randn(5, 4), ("constant", "affine", "spline")
    twins = [zoo.infinite_width(ContinuousMLP(4, 1, weight=weight)) for weight in kinds]
    features = [twin.features(["ntk"], 64) for twin in twins]
    for each in twins, features:
        constant, affine, spline = (own.cost(x).work for own in each)
        assert 50 * constant < affine < spline


def test_a_costly_dual_counts_in_the_cost_but_moves_no_stored_tile(tmp_path):
    x, works, blocks = torch.randn(3000, 4), [], []
    for activation in torch.nn.ReLU(), torch.nn.Tanh(), torch.nn.SiLU():
        model = torch.nn.Sequential(torch.nn.Linear(4, 32), activation, torch.nn.Linear(32, 1))
        kernel = zoo.infinite_width(model, "standard")
        works.append(kernel.cost(x[:3]).work)
        job = kernel.job(x, None, probes=False)
        blocks.append(TiledMatrix(tmp_path, job, None).index.heights)
    assert 3 * works[0] < works[1] < works[2] / 30
    assert blocks[0] == blocks[1] == blocks[2]
