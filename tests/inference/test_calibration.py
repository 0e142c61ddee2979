"""Standard deviations are those of new targets."""

import numpy as np
import pytest
import torch
from torch import nn

import zoo
from tests.inference.problems import (
    error_covariance,
    operator_twin,
    problem,
    weights_with_intercept,
)
from tests.kernels.test_function_twins import on_a_line
from zoo.data import batches
from zoo.inference import calibration

KINDS = ["ntk", "nngp"]


def cover(gp, x, y):
    mean, std = gp.predict(x, return_std=True)
    return float((abs(mean - y) < 1.96 * std).sum() / np.prod(y.shape))


@pytest.mark.parametrize("kind", KINDS)
def test_intervals_cover_new_targets_of_concrete(kind, data_root):
    table = np.loadtxt(data_root / "uci-regression/concrete/data/data.txt")
    table = np.random.default_rng(0).permutation(table)
    x, y = (table[:, :-1] - table[:500, :-1].mean(0)) / table[:500, :-1].std(0), table[:, -1]
    gp = zoo.KernelRegressor(zoo.infinite_width(zoo.models.MLP(8, 1, depth=3)), kind)
    assert 0.9 < cover(gp.fit(x[:500], y[:500]), x[500:], y[500:]) < 0.98


def test_each_output_gets_the_amplitude_and_the_noise_that_it_was_drawn_with(kernel):
    x, amplitudes, noises = problem(400)[0], torch.tensor([1e4, 0.25]), torch.tensor([20, 1e-3])
    functions = torch.linalg.cholesky(kernel(x).nngp) @ torch.randn(400, 2).double()
    y = 7 + functions * amplitudes.sqrt() + torch.randn(400, 2) * noises.sqrt()
    found = zoo.KernelRegressor(kernel, "nngp").fit(x, y).calibration()
    torch.testing.assert_close(found.amplitude.float(), amplitudes, rtol=0.6, atol=0)
    torch.testing.assert_close(found.noise.float(), noises, rtol=0.4, atol=0)


@pytest.mark.parametrize("kind", KINDS)
def test_it_is_fitted_to_what_a_loop_of_leaving_out_finds(kernel, kind):
    x, y = problem(12)
    gp, both = zoo.KernelRegressor(kernel, kind, 0.1).fit(x, y), kernel(x)
    residuals, variances = [], []
    for i in range(12):
        order = [*range(i), *range(i + 1, 12), i]
        k, nngp = (matrix[order][:, order] for matrix in (getattr(both, kind), both.nngp))
        weights = weights_with_intercept(k[:11, :11], k[11:, :11], gp.penalty_)
        residuals.append(y[i] - weights @ y[order[:11]])
        variances.append(error_covariance(weights, nngp, gp.penalty_ * (kind == "nngp"))[0])
    expected = calibration.expected(torch.cat(residuals), torch.cat(variances))
    torch.testing.assert_close(gp.calibration(), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("are_measured_again", [False, True])
def test_copies_of_the_samples_do_not_narrow_the_intervals(kernel, kind, are_measured_again):
    x, y = (part.repeat(3, 1) for part in problem(100, noise=0 if are_measured_again else 0.3))
    y += 0.3 * are_measured_again * torch.randn_like(y)
    assert 0.9 < cover(zoo.KernelRegressor(kernel, kind).fit(x, y), *problem(400, 0.3)) < 0.99


@pytest.mark.parametrize("kind", KINDS)
def test_intervals_cover_new_functions(kind):
    """The error is constant along each function, so its other points would give it away."""
    x = on_a_line(300, queries=5)
    y = 30 * x["values"][:, :1, :1] + 5 * torch.randn(300, 1, 1) + torch.zeros(5)
    gp = zoo.KernelRegressor(operator_twin(), kind).fit(batches.take(x, slice(200)), y[:200])
    assert 0.88 < cover(gp, batches.take(x, slice(200, 300)), y[200:]) < 0.995


def test_batch_statistics_come_from_the_training_samples_alone():
    def build():
        return nn.Sequential(
            nn.Linear(3, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 1)
        ).double()

    kernel, new = zoo.infinite_width(build, method="monte_carlo", samples=2), problem(3)[0] + 2
    gp = zoo.KernelRegressor(kernel, ridge=0.1, calibrate=False).fit(*problem(6))
    std, covariance = gp.predict(new, return_std=True)[1], gp.predict(new, return_cov=True)[1]
    torch.testing.assert_close(gp.predict(new[:1], return_std=True)[1], std[:1])
    torch.testing.assert_close(covariance.diagonal().sqrt(), std[:, 0])


def test_the_covariance_has_each_outputs_variances_on_its_diagonal(kernel):
    (x, y), new = problem(20), problem(4)[0]
    gp = zoo.KernelRegressor(kernel).fit(x, y * torch.tensor([1, 100]))
    covariance, std = gp.predict(new, return_cov=True)[1], gp.predict(new, return_std=True)[1]
    torch.testing.assert_close(covariance.diagonal().T, std**2)
    plain = gp.set_params(calibrate=False).predict(new, return_cov=True)[1]
    amplitude = gp.set_params(calibrate=True).calibration().amplitude
    torch.testing.assert_close(covariance[0, 1], plain[0, 1] * amplitude)
    assert gp.fit(x, y[:, 0]).predict(new, return_cov=True)[1].shape == (4, 4)


@pytest.mark.parametrize("bias", [0, 1])
def test_after_a_last_layer_of_zeros_the_deviation_is_that_of_the_errors(bias):
    model, x = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 1)), torch.randn(400, 4)
    model[2].weight.data *= 0
    model[2].bias.data *= bias
    y = x[:, 0] + 0.2 * torch.randn(400)
    regressor = zoo.KernelRegressor(zoo.infinite_width(model)).fit(x[:150], y[:150])
    mean, std = regressor.predict(x[150:], return_std=True)
    error = (mean - y[150:]).square().mean().sqrt()
    torch.testing.assert_close(std, error.expand(250), rtol=0.25, atol=0)
