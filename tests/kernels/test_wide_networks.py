"""Each twin is the mean kernel of wide random copies of its module."""

from functools import partial

import pytest
import torch
from torch import nn

import zoo
from tests.reference.networks import Concat, Sum
from tests.reference.wide import Net, error, measured
from zoo.kernels.program import duals
from zoo.kernels.rules import activations
from zoo.models import MLP, ContinuousMLP, ConvNet

WIDTH, CHANNELS, TOLERANCE = 192, 48, 0.06
VECTOR, IMAGE, SEQUENCE = (5,), (2, 3, 4), (3, 5)
NTK, STANDARD, OWN = ("ntk", 1.4, 0.4), ("standard", 1.2, 0.3), ()


def mlp(outputs, *middle):
    middle = middle or [nn.ReLU(), nn.Linear(WIDTH, WIDTH), nn.ReLU()]
    return nn.Sequential(nn.Linear(5, WIDTH), *middle, nn.Linear(WIDTH, outputs))


def frozen(outputs):
    model = mlp(outputs)
    for weight in (model[0].bias, model[2].weight, model[4].bias):
        weight.requires_grad_(False)
    return model


def residual(outputs):
    branch = nn.Sequential(nn.ReLU(), nn.Linear(WIDTH, WIDTH))
    return mlp(outputs, Sum(branch, nn.Identity()), nn.Tanh())


def difference(outputs):
    return Net(
        lambda m, x: m.head(torch.sub((h := m.first(x)).relu() / 2, m.second(h).tanh(), alpha=2)),
        first=nn.Linear(5, WIDTH),
        second=nn.Linear(WIDTH, WIDTH),
        head=nn.Linear(WIDTH, outputs),
    )


def concatenation(outputs):
    left = nn.Sequential(nn.Linear(5, WIDTH), nn.ReLU())
    right = nn.Sequential(nn.Linear(5, 3 * WIDTH), nn.Tanh())
    return nn.Sequential(Concat(left, right), nn.Linear(4 * WIDTH, outputs))


def strided(outputs):
    return nn.Sequential(
        nn.Conv2d(2, CHANNELS, (2, 3), stride=(1, 2), padding=(0, 1)),
        nn.Tanh(),
        nn.Conv2d(CHANNELS, CHANNELS, (2, 1), dilation=2, padding=1),
        nn.ReLU(),
        nn.Flatten(),
        nn.Linear(CHANNELS * 8, outputs),
    )


def on_images(function, features):
    return lambda outputs: Net(
        function,
        conv=nn.Conv2d(2, WIDTH, 3, padding=1),
        vector=nn.Linear(24, features),
        head=nn.Linear(features, outputs),
    )


def sequence(outputs):
    return Net(lambda m, x: m.tokens(x).mean(1), tokens=mlp(outputs, nn.GELU()))


def layer_norm(outputs):
    return mlp(outputs, nn.LayerNorm(WIDTH, eps=0.5, elementwise_affine=False), nn.ReLU())


mean_of_rows = on_images(lambda m, x: m.head(m.conv(x).mean(2).relu().flatten(1)), 4 * WIDTH)
vector_and_image = on_images(
    lambda m, x: m.head(m.vector(x.flatten(1)) / 2 + m.conv(x).relu().sum(3).flatten(1)), 3 * WIDTH
)
continuous = partial(ContinuousMLP, 5, width=WIDTH)
convnet = partial(ConvNet, IMAGE, width=CHANNELS, depth=2)

CASES = {
    "stock, no options": (mlp, VECTOR, OWN),
    "stock, standard": (mlp, VECTOR, STANDARD),
    "stock, ntk": (mlp, VECTOR, NTK),
    "frozen, ntk": (frozen, VECTOR, NTK),
    "frozen, no options": (frozen, VECTOR, OWN),
    "sum": (residual, VECTOR, NTK),
    "difference": (difference, VECTOR, STANDARD),
    "concatenation": (concatenation, VECTOR, STANDARD),
    "LayerNorm": (layer_norm, VECTOR, NTK),
    "GELU on a sequence": (sequence, SEQUENCE, STANDARD),
    "stride and dilation": (strided, IMAGE, OWN),
    "mean of rows": (mean_of_rows, IMAGE, NTK),
    "vector and image": (vector_and_image, IMAGE, NTK),
    "MLP": (partial(MLP, 5, width=WIDTH, activation="tanh"), VECTOR, OWN),
    "affine tanh": (partial(continuous, depth=2), VECTOR, OWN),
    "affine relu": (partial(continuous, activation="relu"), VECTOR, NTK),
    "constant": (partial(continuous, weight="constant", parameterization="ntk"), VECTOR, OWN),
    "affine silu": (partial(continuous, activation="silu"), VECTOR, NTK),
    "spline gelu": (partial(continuous, depth=2, weight="spline", activation="gelu"), VECTOR, OWN),
    "pooled": (partial(convnet, width=WIDTH * 2, depth=1), IMAGE, OWN),
    "flattened": (partial(convnet, readout="flatten", bias=False), IMAGE, NTK),
}


def samples(shape):
    return torch.randn(3, *shape) + 0.5 * torch.randn(shape)


def errors(build, shape, options):
    x = samples(shape)
    k = zoo.infinite_width(build(1), *options)(x.double())
    nngp, ntk = measured(build, x, 40, lambda model: zoo.parameterize(model, *options))
    return error(nngp, k.nngp), error(ntk, k.ntk)


@pytest.mark.parametrize("name", CASES)
def test_wide_copies_have_the_twins_kernels(name):
    assert max(errors(*CASES[name])) < TOLERANCE


@pytest.mark.parametrize(("value", "slope"), [(1.1, 1), (1, 1.1)])
def test_a_dual_that_is_wrong_by_a_tenth_is_caught(monkeypatch, value, slope):
    def wrong(*covariances, right=duals.relu):
        values, slopes = right(*covariances)
        return value * values, slope * slopes

    monkeypatch.setitem(activations._CLOSED_FORMS, nn.ReLU, wrong)
    assert max(errors(*CASES["stock, ntk"])) > TOLERANCE


def test_affine_pieces_do_not_have_the_twin_of_constant_ones():
    x = samples(VECTOR)
    nngp, ntk = measured(continuous, x, 10)
    k = zoo.infinite_width(continuous(1, weight="constant"))(x)
    assert min(error(nngp, k.nngp), error(ntk, k.ntk)) > 2 * TOLERANCE


def test_no_options_describe_the_weights_that_pytorch_draws():
    def build(outputs):
        return nn.Sequential(nn.Linear(32, WIDTH), nn.ReLU(), nn.Linear(WIDTH, outputs))

    x = samples((32,))
    k = zoo.infinite_width(build(1))(x)
    nngp, ntk = measured(build, x, 40, lambda model: build(model[-1].out_features))
    assert max(error(nngp, k.nngp), error(ntk, k.ntk)) < TOLERANCE


@pytest.mark.parametrize("parameterization", ["standard", "ntk"])
def test_one_networks_error_falls_as_it_widens(parameterization):
    x = samples(VECTOR)

    def mean_error(width):
        models = [continuous(1, width=width, parameterization=parameterization) for _ in range(8)]
        ntk = zoo.infinite_width(models[0])(x).ntk
        return sum(error(zoo.empirical_ntk(model, x), ntk) for model in models)

    assert mean_error(4096) < mean_error(16) / 6  # 1 / 16 in theory


def test_the_empirical_ntk_is_a_product_of_jacobians():
    model, x1, x2 = MLP(5, 3, width=7).double(), *torch.randn(2, 4, 5, dtype=torch.float64)
    jacobian = torch.func.jacrev(lambda weights, x: torch.func.functional_call(model, weights, x))
    left, right = (
        torch.cat([j.flatten(1) for j in jacobian(dict(model.named_parameters()), x).values()], 1)
        for x in (x1, x2)
    )
    torch.testing.assert_close(zoo.empirical_ntk(model, x1, x2), left @ right.T / 3)
    with torch.no_grad():
        torch.testing.assert_close(zoo.empirical_ntk(model, x1.numpy()), left @ left.T / 3)


def test_a_parameterized_copy_has_the_twin_that_was_asked_for():
    model, x = frozen(1), samples(VECTOR)
    copy = zoo.parameterize(model, *NTK)
    torch.testing.assert_close(zoo.infinite_width(copy)(x), zoo.infinite_width(model, *NTK)(x))
    with pytest.raises(ValueError, match="PReLU"):
        zoo.parameterize(mlp(1, nn.PReLU()))
