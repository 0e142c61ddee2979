"""Training dynamics, the marginal likelihood, and the regressor's further forms."""

import math

import pytest
import torch
from torch import nn

import zoo


def problem(width=8):
    model = zoo.models.MLP(3, 1, width, 1, "tanh", "ntk", 1.2, 0.3).double()
    x = torch.randn(9, 3).double()
    return model, x[:6], x[:6, :1].sin(), x[6:]


def descend(model, x, y, x_new, rate, steps):
    optimizer, curve = torch.optim.SGD(model.parameters(), rate), []
    for _ in range(steps + 1):
        curve.append(model(x_new).detach())
        optimizer.zero_grad()
        nn.MSELoss()(model(x), y).backward()
        optimizer.step()
    return torch.stack(curve)


def test_a_wide_network_follows_the_predicted_curve():
    model, x, y, x_new = problem(20_000)
    kernel = zoo.infinite_width(model)
    # One network starts from its own function, and learns what that leaves.
    dynamics = zoo.TrainingDynamics(kernel, loss="mean").fit(x, y - model(x).detach())
    rate = 0.7 * dynamics.max_learning_rate
    predicted = model(x_new).detach() + dynamics.predict(x_new, range(31), rate)
    curve = descend(model, x, y, x_new, rate, 30)
    assert (curve - predicted).abs().max() < 0.03 * (curve - curve[0]).abs().max()


@pytest.mark.parametrize("flow", [False, True])
def test_the_moments_are_those_of_a_plain_loop_over_steps(flow):
    model, x, y, x_new = problem()
    nngp, ntk = zoo.infinite_width(model)(torch.cat([x, x_new]))
    dynamics = zoo.TrainingDynamics(zoo.infinite_width(model)).fit(x, y)
    rate, parts = 0.8 * dynamics.max_learning_rate, 4000 if flow else 1
    update = torch.eye(9).double()
    update[:, :6] -= rate / parts * ntk[:, :6]
    whole = torch.linalg.matrix_power(update, 5 * parts)  # acts on the outputs minus the targets
    mean, covariance = dynamics.predict(x_new, 5, rate, flow=flow, return_cov=True)
    torch.testing.assert_close(mean, -whole[6:, :6] @ y, rtol=0, atol=1e-4)
    torch.testing.assert_close(covariance, (whole @ nngp @ whole.T)[6:, 6:], rtol=0, atol=1e-4)


def test_endless_training_is_the_regressors_ensemble():
    model, x, y, x_new = problem()
    kernel = zoo.infinite_width(model)
    x, y = torch.cat([x, x[:1]]), torch.cat([y, y[:1]])  # a duplicate
    ended = zoo.TrainingDynamics(kernel).fit(x, y).predict(x_new, math.inf, 0.01, return_cov=True)
    plain = zoo.KernelRegressor(kernel, ridge=0, fit_intercept=False, calibrate=False)
    solved = plain.fit(x, y).predict(x_new, return_cov=True)
    torch.testing.assert_close(ended, solved, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize(("factor", "diverges"), [(0.9, False), (1.1, True)])
def test_a_linearised_network_diverges_above_the_largest_rate(factor, diverges):
    model, x, y, _ = problem(20_000)
    rate = zoo.TrainingDynamics(zoo.infinite_width(model), "mean").fit(x, y).max_learning_rate
    curve = descend(zoo.linearize(model), x, y, x, factor * rate, 50)
    assert ((curve[-1] - y).norm() > (curve[0] - y).norm()) == diverges


def test_a_linearised_copy_keeps_the_first_ntk():
    model, x, y, _ = problem()
    linear, ntk, start = zoo.linearize(model), zoo.empirical_ntk(model, x), model(x).detach()
    curve = descend(linear, x, y, x, 0.5, 3)
    shrink = torch.linalg.matrix_power(torch.eye(6) - 0.5 * 2 / 6 * ntk, 3)
    torch.testing.assert_close(curve[3], y + shrink @ (start - y))
    torch.testing.assert_close(zoo.empirical_ntk(linear, x), ntk)
    torch.testing.assert_close(model(x), start)


def test_the_marginal_likelihood_is_a_gaussians_density_and_tunes_a_prior():
    model, x, y, _ = problem()
    w_std, y = torch.tensor(1.2, requires_grad=True), torch.cat([y, 2 * y], 1)
    gram = zoo.infinite_width(model, w_std=w_std)(x).nngp
    gaussian = torch.distributions.MultivariateNormal(0 * y[:, 0], gram + 0.25 * torch.eye(6))
    ours, theirs = zoo.log_marginal_likelihood(gram, y, 0.25), gaussian.log_prob(y.T).sum()
    torch.testing.assert_close(ours, theirs)
    assert torch.autograd.grad(ours, w_std)[0].abs() > 0


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_an_absolute_noise_and_the_full_covariance(fit_intercept):
    model, x, y, x_new = problem()
    kernel = zoo.infinite_width(model)
    k = kernel(torch.cat([x, x_new])).nngp + 1e7 * fit_intercept  # a constant of a vague prior
    weights = torch.linalg.solve(k[:6, :6] + 0.25 * torch.eye(6), k[:6, 6:]).T
    gp = zoo.KernelRegressor(kernel, "nngp", noise=0.25, fit_intercept=fit_intercept).fit(x, y + 3)
    expected = weights @ (y + 3), k[6:, 6:] - weights @ k[:6, 6:]
    if not fit_intercept:
        torch.testing.assert_close(gp.predict(x_new, return_cov=True), expected)
    mean, std = gp.predict(x_new, return_std=True)
    torch.testing.assert_close(mean, expected[0], rtol=0, atol=1e-4)
    torch.testing.assert_close(std[:, 0], expected[1].diagonal().sqrt(), rtol=0, atol=1e-4)


@pytest.mark.parametrize("kind", ["ntk", "nngp"])
def test_precomputed_kernels_give_the_same_predictions(kind):
    model, x, y, x_new = problem()
    kernel = zoo.infinite_width(model)
    mean, std = zoo.KernelRegressor(kernel, kind).fit(x, y).predict(x_new, return_std=True)
    both = zoo.KernelRegressor("precomputed", kind).fit(kernel(x), y)
    spread = both.predict(kernel(x_new, x), return_std=True, prior=kernel(x_new).nngp)
    torch.testing.assert_close(spread, (mean, std))

    one = zoo.KernelRegressor("precomputed", kind).fit(getattr(kernel(x), kind).numpy(), y)
    assert one.predict(getattr(kernel(x_new, x), kind).numpy()) == pytest.approx(mean.numpy())
    with pytest.raises(ValueError, match="prior"):
        one.predict(kernel(x_new, x).ntk, return_std=True)
    with pytest.raises(ValueError, match="a column for each"):
        one.predict(kernel(x, x_new).ntk)
