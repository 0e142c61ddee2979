"""Twins of function machines, against wide random copies and dense algebra."""

import pickle

import pytest
import torch

import zoo
from tests.kernels.wide_copies import assert_wide_copies_converge, dense
from zoo import models
from zoo.data import batches

LINE, SQUARE = ((0, 1),), ((0, 1), (-1, 1))


def on_a_line(samples=2, points=6, queries=3):
    return {
        "values": torch.randn(samples, 2, points, dtype=torch.float64),
        "points": (torch.linspace(0, 1, points, dtype=torch.float64) ** 1.5,),
        "queries": (torch.linspace(0.1, 0.9, queries, dtype=torch.float64),),
    }


def on_a_square():
    points = torch.arange(4).double() / 4, torch.linspace(-1, 1, 3).double()
    queries = torch.tensor([[0.2, -0.5], [0.7, 0.4]]).double()
    return {"values": torch.randn(2, 2, 4, 3).double(), "points": points, "queries": queries}


def on_meshes(samples=2):
    weights = torch.rand(samples, 5).double() / 3
    weights[0, -1] = 0
    return {
        "values": torch.randn(samples, 2, 5).double(),
        "points": torch.rand(samples, 5, 1).double(),
        "queries": torch.rand(samples, 2, 1).double(),
        "weights": weights,
    }


def network(domain=LINE, **options):
    options = {"depth": 1, "modes": 3, "decoder": False, **options}
    return lambda width: models.OperatorNetwork(
        2, 1, domain, width=width, kernel_width=width, **options
    )


def shallow(cls, outputs=1, **options):
    return lambda width: cls(2, outputs, width=width, modes=3, kernel_width=width, **options)


def vectors():
    return torch.randn(3, 2).double()


CASES = {
    "affine": (network(depth=0, out_basis="legendre", smoothness=0.5), on_a_line),
    "diagonal": (network(mixing="diagonal"), on_a_line),
    "axial, with a decoder": (network(SQUARE, decoder=True), on_a_square),
    "symmetric": (network(SQUARE, mixing="symmetric", modes=2), on_a_square),
    "convolution": (network(basis="fourier", mixing="convolution"), on_a_line),
    "meshes": (network(mixing="dense"), on_meshes),
    "operator after operator": (shallow(models.OperatorAfterOperator), on_a_line),
    "basis after functional": (shallow(models.BasisAfterFunctional), on_meshes),
    "functional after operator": (shallow(models.FunctionalAfterOperator), on_a_line),
    "functional after basis": (shallow(models.FunctionalAfterBasis), vectors),
    "MLP operators": (shallow(models.OperatorAfterOperator, basis="mlp", nodes=3), on_meshes),
    "MLP functional and basis": (shallow(models.BasisAfterFunctional, basis="mlp"), on_a_line),
    "radial, at nodes": (network(SQUARE, basis="fourier", mixing="radial", nodes=3), on_a_square),
    "gated": (network(gated=True), on_a_line),
}


@pytest.mark.parametrize("name", CASES)
def test_wide_copies_converge_to_the_twin(name):
    build, inputs = CASES[name]
    parameterization = ("ntk", "standard")[list(CASES).index(name) % 2]
    width, copies = (32, 60) if name == "MLP operators" else (96, 30)
    options = {"parameterization": parameterization, "w_std": 1.2, "b_std": 0.5}
    assert_wide_copies_converge(build(width), inputs(), options, copies)


@pytest.mark.parametrize("mixing", ["dense", "diagonal", "axial"])
@pytest.mark.parametrize("queries", [2, 7])
def test_a_structured_gram_matrix_multiplies_and_solves_as_its_dense_form(mixing, queries):
    x, other = on_a_line(5, queries=queries), on_a_line(3, points=9, queries=4)
    kernel = zoo.infinite_width(network(mixing=mixing)(8))
    gram, cross = kernel(x).ntk, kernel(other, x).ntk
    y = torch.randn(5 * queries, 2).double()

    assert cross.shape == cross.dense().shape == (12, 5 * queries)
    torch.testing.assert_close(cross @ y, cross.dense() @ y)
    torch.testing.assert_close(cross.dense(), kernel(x, other).ntk.dense().T)
    torch.testing.assert_close(gram.diagonal(), gram.dense().diagonal())
    torch.testing.assert_close(kernel.diagonal(x).ntk, gram.dense().diagonal())
    shifted = gram.dense() + 1e-3 * torch.eye(len(y))
    torch.testing.assert_close(
        gram.solve(y, 1e-3), torch.linalg.solve(shifted, y), rtol=1e-5, atol=1e-6
    )


@pytest.mark.parametrize("mixing", ["dense", "diagonal"])
def test_shared_queries_give_the_kernel_of_the_same_queries_for_each_sample(mixing):
    x = on_a_line(3)
    own = x | {"queries": x["queries"][0].expand(3, -1)[..., None]}
    kernel = zoo.infinite_width(network(mixing=mixing)(8))
    for shared, separate in zip(kernel(x), kernel(own), strict=True):
        assert type(shared) is not type(separate)
        torch.testing.assert_close(shared.dense(), separate.dense())


def test_tiles_do_not_change_the_kernel():
    x = on_meshes(3)
    kernel = zoo.infinite_width(network(decoder=True)(8))
    samples = [batches.take(x, slice(i, i + 1)) for i in range(3)]
    blocks = [torch.cat([dense(kernel(a, b).ntk) for b in samples], 1) for a in samples]
    torch.testing.assert_close(kernel(x).ntk.dense(), torch.cat(blocks))


def test_many_output_points_form_no_large_matrix():
    # Dense, it would have 300,000 rows, and need 720 GB.
    x = on_a_line(300, points=64, queries=1000)
    y = x["values"].sum((1, 2))[:, None, None] * x["queries"][0].mul(torch.pi).cos()
    model = network(depth=0, modes=16)(8)
    gp = zoo.KernelRegressor(zoo.infinite_width(model)).fit(x, y)
    assert gp.predict(batches.take(x, slice(2))).shape == (2, 1, 1000)


def test_the_twin_learns_an_operator_and_answers_at_another_resolution():
    coefficients = torch.randn(60, 3).double()

    def sampled(points):
        t = torch.linspace(0, 1, points).double()
        powers = torch.stack([t**0, t, t**2])
        x = {"values": (coefficients @ powers)[:, None], "points": (t,), "queries": (t,)}
        return x, (coefficients / torch.tensor([1, 2, 3])) @ powers * t

    (x, y), (fine, truth) = sampled(24), sampled(50)
    model = models.OperatorNetwork(
        1, 1, depth=0, decoder=False, basis="legendre", modes=4, degree=3
    )
    gp = zoo.KernelRegressor(zoo.infinite_width(model)).fit(batches.take(x, slice(50)), y[:50])
    gp = pickle.loads(pickle.dumps(gp))
    torch.testing.assert_close(
        gp.predict(batches.take(fine, slice(50, 60))), truth[50:], rtol=0, atol=1e-4
    )


@pytest.mark.parametrize("inputs", [on_a_line, on_meshes])
def test_the_posterior_leaves_out_positions_without_a_target(inputs):
    x, new = inputs(4), inputs(2)
    kernel = zoo.infinite_width(network(mixing="diagonal")(8))
    gram, cross = kernel(x).nngp.dense(), kernel(new, x).nngp.dense()
    y = torch.randn(len(gram)).double()
    y[1] = torch.nan
    gp = zoo.KernelRegressor(kernel, "nngp", 1e-2, fit_intercept=False, calibrate=False)
    mean, std = gp.fit(x, y.view(4, 1, -1)).predict(new, return_std=True)

    kept = ~y.isnan()
    gram, cross = gram[kept][:, kept], cross[:, kept]
    weights = cross @ torch.linalg.inv(gram + 1e-2 * gram.diagonal().mean() * torch.eye(len(gram)))
    torch.testing.assert_close(mean.flatten(), weights @ y[kept])
    variance = (kernel(new).nngp.dense() - weights @ cross.T).diagonal()
    torch.testing.assert_close(std.flatten(), variance.sqrt())


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
@pytest.mark.parametrize("mixing", ["dense", "diagonal"])
def test_the_deviation_by_modes_is_that_of_the_whole_covariance(kind, mixing):
    x, new = on_a_line(5, queries=7), on_a_line(3, queries=20)
    model = models.OperatorNetwork(2, 1, depth=0, decoder=False, modes=4, out_mixing=mixing)
    kernel = zoo.infinite_width(model)
    assert kernel(new, x).ntk.left.shape == (20, 4)
    gp = zoo.KernelRegressor(kernel, kind, 1e-2).fit(x, torch.randn(5, 1, 7).double())
    std, covariance = gp.predict(new, return_std=True)[1], gp.predict(new, return_cov=True)[1]
    torch.testing.assert_close(std.flatten(), covariance.diagonal().sqrt())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])  # compiled loops, and plain
def test_features_are_the_same_when_a_mixings_terms_go_one_by_one(monkeypatch, dtype):
    build = network(SQUARE, basis="fourier", mixing="radial", modes=5, decoder=True)
    kernel, x = zoo.infinite_width(build(4)), {"values": torch.randn(4, 2, 5, 5, dtype=dtype)}
    grams = []
    for few in 64, 0:
        monkeypatch.setattr("zoo.kernels.backends.features.functions._FEW_MODES", few)
        z = zoo.KernelFeatures(kernel, n_components=16).fit_transform(x)
        grams.append(z @ z.T)
    torch.testing.assert_close(*grams, rtol=1e-3, atol=1e-4)
