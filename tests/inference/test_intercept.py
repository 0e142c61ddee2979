"""The intercept, the ridge's unit, and kernels or targets on a large constant."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.datasets import load_digits
from torch import nn

import zoo
from tests.inference.problems import (
    error_covariance,
    operator_twin,
    problem,
    weights_with_intercept,
)
from tests.kernels.test_function_twins import on_a_line
from zoo.kernels.gram import structured


def deep_twin(depth):
    layers = [layer for _ in range(depth - 1) for layer in (nn.Linear(64, 64), nn.ReLU())]
    return zoo.infinite_width(nn.Sequential(*layers, nn.Linear(64, 10)))


def digits(count):
    x, labels = (torch.tensor(part[:count]) for part in load_digits(return_X_y=True))
    return x / 16, labels, torch.eye(10)[labels].double() - 0.1


def test_every_solver_gives_the_bordered_systems_mean_at_a_centred_ridge(kernel, solver_options):
    x, y = problem(25)
    k = kernel(x).ntk
    penalty = 1e-2 * (k[:20, :20].diagonal().mean() - k[:20, :20].mean())
    expected = weights_with_intercept(k[:20, :20], k[20:, :20], penalty) @ (y[:20] + 1000)
    gp = zoo.KernelRegressor(kernel, ridge=1e-2, **solver_options).fit(x[:20], y[:20] + 1000)
    torch.testing.assert_close(gp.predict(x[20:]), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize("kind", ["ntk", "nngp"])
@pytest.mark.parametrize("mixing", ["dense", "diagonal"])
def test_functions_have_the_bordered_systems_mean_and_deviation(kind, mixing):
    x, kernel, y = on_a_line(7, queries=9), operator_twin(mixing), 5 + torch.randn(5, 1, 9).double()
    both = kernel(x)
    k = getattr(both, kind).dense()
    weights = weights_with_intercept(k[:45, :45], k[45:, :45], 0.01)
    variances = error_covariance(weights, both.nngp.dense(), 0.01 * (kind == "nngp")).diagonal()
    gp = zoo.KernelRegressor(kernel, kind, noise=0.01).fit(zoo.data.batches.take(x, slice(5)), y)
    mean, std = gp.predict(zoo.data.batches.take(x, slice(5, 7)), return_std=True)
    assert gp.solver_ == "modes"
    torch.testing.assert_close(mean.flatten(), weights @ y.flatten())
    torch.testing.assert_close(std.flatten(), variances.sqrt())


@given(st.floats(-1e6, 1e6), st.floats(1e-2, 1e3), st.floats(0, 1e6))
def test_units_of_the_targets_and_a_constant_of_the_kernel_change_nothing(offset, unit, constant):
    torch.manual_seed(0)
    x, y = problem(25)
    k = (-torch.cdist(x, x)).exp()

    def predicted(k, y):
        gp = zoo.KernelRegressor("precomputed", "nngp").fit(k[:20, :20], y[:20])
        return gp.predict(k[20:, :20], return_std=True, prior=k[20:, 20:])

    mean, std = predicted(k + constant, offset + unit * y)
    found = (mean - offset) / unit, std / unit
    torch.testing.assert_close(found, predicted(k, y), rtol=0, atol=1e-5)


def test_the_ridge_is_the_best_by_leave_one_out_with_the_intercept_fitted_anew(kernel):
    x, y = problem(20, noise=0.5)
    gram = kernel(x).nngp
    unit = gram.diagonal().mean() - gram.mean()

    def left_out_error(ridge):
        total = 0
        for i, rest in enumerate(~torch.eye(20, dtype=torch.bool)):
            weights = weights_with_intercept(gram[rest][:, rest], gram[i, None, rest], ridge * unit)
            total += (weights @ y[rest] - y[i]).square().sum()
        return total

    best = min(np.logspace(-6, 1.5, 16), key=left_out_error)
    assert zoo.KernelRegressor(kernel, "nngp").fit(x, y).ridge_ == pytest.approx(best)


def test_one_sample_a_class_scores_as_without_a_ridge():
    centres, labels = torch.randn(10, 30) + 2, torch.arange(10).repeat(30)
    x, new = centres + torch.randn(10, 30), centres[labels] + torch.randn(300, 30)
    kernel = zoo.infinite_width(zoo.models.MLP(30, 1, depth=3))

    def accuracy(**options):
        scores = zoo.KernelRegressor(kernel, **options).fit(x, torch.eye(10) - 0.1).predict(new)
        return (scores.argmax(1) == labels).float().mean()

    assert accuracy() > accuracy(ridge=0, fit_intercept=False) - 0.03 > 0.7


def deep_accuracy(depth, **options):
    x, labels, y = digits(200)
    gp = zoo.KernelRegressor(deep_twin(depth), "nngp", **options).fit(x[:100], y[:100])
    return (gp.predict(x[100:]).argmax(1) == labels[100:]).float().mean()


def test_no_solver_drowns_a_deep_kernel(solver_options):
    assert deep_accuracy(16, **solver_options) > 0.8


def test_nor_does_plain_regression():
    assert deep_accuracy(16, fit_intercept=False) > 0.8


@pytest.mark.parametrize("solver", ["cholesky", "nystrom"])
def test_a_kernel_that_is_constant_but_for_rounding_is_refused(solver):
    with pytest.raises(ValueError, match=r"NNGP cannot tell these samples apart.*float64"):
        deep_accuracy(22, solver=solver)


def test_an_ntk_whose_deepest_layers_are_lost_says_so():
    x, _, y = digits(20)
    with pytest.warns(UserWarning, match="only what the earlier layers give it"):
        zoo.KernelRegressor(deep_twin(22)).fit(x, y)


def test_a_precomputed_kernel_is_judged_by_its_own_precision():
    x, _, y = digits(30)
    gram, gp = deep_twin(12)(x).nngp, zoo.KernelRegressor("precomputed", "nngp")
    assert torch.equal(gp.fit(gram, y).predict(gram).argmax(1), y.argmax(1))
    with pytest.raises(ValueError, match="float32's rounding"):
        gp.fit(gram.float(), y)


def test_equal_samples_give_their_mean_target_and_its_spread(kernel):
    x, y = torch.ones(30, 3), torch.randn(30)
    mean, std = zoo.KernelRegressor(kernel).fit(x, y).predict(x[:1], return_std=True)
    assert (mean.item(), std.item()) == pytest.approx((y.mean().item(), y.std().item()), abs=0.03)


@pytest.mark.parametrize("dtype", [torch.float64, torch.int64])
def test_targets_on_a_large_offset_keep_their_digits(kernel, dtype):
    x = torch.randn(30, 3)
    small = (10 * x[:, 0]).round()
    y = 1_700_000_000 + small.to(dtype)
    expected = zoo.KernelRegressor(kernel).fit(x, small).predict(x + 0.1).double()
    found = zoo.KernelRegressor(kernel).fit(x, y).predict(x + 0.1)
    torch.testing.assert_close(found - 1.7e9, expected, rtol=0, atol=1e-4)
    ended = zoo.TrainingDynamics(kernel).fit(x, y).predict(x, math.inf, 1e-3)
    assert (ended - y).abs().max() < 10  # float32 has steps of 128 there


def test_inputs_on_a_large_offset_keep_their_digits_or_are_refused():
    kernel, steps = zoo.infinite_width(zoo.models.MLP(1, 1)), np.arange(30.0)[:, None]
    gp = zoo.KernelRegressor(kernel).fit(1e6 + steps, steps[:, 0])
    assert gp.predict(1e6 + steps + 0.02) == pytest.approx(steps[:, 0] + 0.02, abs=0.01)
    with pytest.raises(ValueError, match="Centre and scale the inputs"):
        gp.fit(1.7e9 + steps, steps[:, 0])


def test_no_eigendecomposition_beyond_the_limit_goes_to_torch(kernel, monkeypatch):
    most = structured._MOST_ROWS
    assert 2 * most**2 + 6 * most + 1 < 2**31 <= 2 * (most + 1) ** 2 + 6 * (most + 1) + 1
    (x, y), functions, values = problem(12), on_a_line(5, queries=9), torch.randn(5, 9)

    def results():
        yield zoo.KernelRegressor(kernel).fit(x, y).predict(x + 1)
        yield zoo.KernelRegressor(kernel, solver="nystrom").fit(x, y).predict(x + 1)
        yield zoo.TrainingDynamics(kernel).fit(x, y).predict(x + 1, 10, 0.01)
        yield zoo.KernelRegressor(operator_twin()).fit(functions, values).predict(functions)

    expected = list(results())
    monkeypatch.setattr(structured, "_MOST_ROWS", 0)
    monkeypatch.delattr(torch.linalg, "eigh")
    torch.testing.assert_close(list(results()), expected)


@pytest.mark.parametrize(
    "options", [{}, {"fit_intercept": False}, {"solver": "nystrom", "landmarks": 50}]
)
def test_copies_of_noisy_samples_do_not_lower_the_ridge(kernel, options):
    x = torch.randn(60, 3)
    y = x[:, 0] + torch.randn(60)
    once, twice = (
        zoo.KernelRegressor(kernel, "nngp", **options).fit(a, b).ridge_
        for a, b in ((x, y), (x.repeat(2, 1), y.repeat(2)))
    )
    assert once > 0.03
    assert once <= twice <= 10 * once  # twice the data take twice the penalty, on a coarse grid
