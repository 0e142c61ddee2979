"""Gradients pass through a fit and its predictions, or are refused."""

import pytest
import torch
from torch.autograd import gradcheck, gradgradcheck

import zoo
from tests.inference.problems import operator_twin, problem, twin
from tests.kernels.test_function_twins import on_a_line


def leaves(*values):
    return [torch.as_tensor(value, dtype=torch.float64).requires_grad_() for value in values]


@pytest.mark.parametrize(("kind", "ridge"), [("ntk", 1e-2), ("nngp", None)])
def test_the_mean_and_the_deviation_follow_inputs_targets_and_priors(kind, ridge):
    def predicted(x, y, new, w_std):
        gp = zoo.KernelRegressor(twin(w_std=w_std), kind, ridge)
        return gp.fit(x, y).predict(new, return_std=True)

    assert gradcheck(predicted, leaves(*problem(8), problem(2)[0], 1.3), fast_mode=True)


def test_second_derivatives_in_a_precomputed_kernel_and_its_noise():
    def predicted(features, y, noise):
        k, gp = features @ features.T, zoo.KernelRegressor("precomputed", "nngp", noise=noise)
        return gp.fit(k[:5, :5], y[:5]).predict(k[5:, :5], return_cov=True, prior=k[5:, 5:])

    assert gradcheck(predicted, arguments := leaves(*problem(7), 0.1), fast_mode=True)
    assert gradgradcheck(predicted, arguments, fast_mode=True)


@pytest.mark.parametrize("wanted", ["values", "targets"])
def test_gradients_pass_through_functions(wanted):
    x, new, kernel = on_a_line(4, queries=5), on_a_line(2, queries=7), operator_twin()

    def predicted(values, y):
        gp = zoo.KernelRegressor(kernel, ridge=0.1).fit(x | {"values": values}, y)
        return gp.predict(new, return_std=True)

    y = torch.randn(4, 5).double().requires_grad_(wanted == "targets")
    assert gradcheck(predicted, (x["values"].requires_grad_(wanted == "values"), y), fast_mode=True)


def test_every_solver_passes_those_of_targets_and_new_samples(kernel, solver_options):
    (x, y), new = problem(12), problem(2)[0]
    has_std = solver_options.get("solver") != "nystrom"

    def gradients(**options):
        wanted = leaves(y.clone(), new.clone())
        gp = zoo.KernelRegressor(kernel, ridge=0.1, **options).fit(x, wanted[0])
        return torch.autograd.grad(sum(gp.predict(wanted[1], has_std)).square().sum(), wanted)

    torch.testing.assert_close(gradients(**solver_options), gradients(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("options", [{"solver": "cg"}, {"solver": "nystrom"}, {"store": "grams"}])
def test_other_solvers_refuse_those_of_the_gram_matrix(kernel, options, in_scratch):
    x, y = problem(6)
    with pytest.raises(ValueError, match=r"Gradients cannot pass.*solver='cholesky'"):
        zoo.KernelRegressor(twin(w_std=leaves(1.0)[0]), **options).fit(x, y)
    gp = zoo.KernelRegressor(kernel, **options)
    with pytest.raises(ValueError, match="Gradients cannot pass"):
        gp.fit(x.requires_grad_(), y)
    with torch.no_grad():
        gp.fit(x, y)
    assert not gp.predict(x.detach()).requires_grad


def test_a_monte_carlo_kernel_refuses_them():
    x, y = problem(4)
    kernel = zoo.infinite_width(
        lambda: zoo.models.MLP(3, 1, 16).double(), method="monte_carlo", samples=2
    )
    gp = zoo.KernelRegressor(kernel).fit(x, y)
    with pytest.raises(ValueError, match="cannot pass through this kernel"):
        gp.predict(x.requires_grad_())
    with pytest.raises(ValueError, match="cannot pass through this kernel"):
        gp.fit(x, y)


def test_priors_never_get_a_part_of_their_gradient():
    x, y = problem(6)
    with torch.no_grad():
        gp = zoo.KernelRegressor(twin(w_std=leaves(1.0)[0])).fit(x, y)
    assert not gp.predict(x).requires_grad
    with pytest.raises(ValueError, match="found without them"):
        gp.predict(x.requires_grad_())


def test_a_deviation_that_was_first_asked_for_without_gradients_still_has_them(kernel, tmp_path):
    x, y = problem(8)
    first, second = (zoo.KernelRegressor(kernel).fit(x, y.requires_grad_()) for _ in range(2))
    with torch.inference_mode():
        expected = first.predict(x + 1, return_std=True)
    stds = [gp.predict(x + 1, return_std=True)[1].sum() for gp in (first, second)]
    torch.testing.assert_close(*(torch.autograd.grad(std, y) for std in stds))
    zoo.save(first, tmp_path / "gp.safetensors")
    torch.testing.assert_close(zoo.load(tmp_path / "gp.safetensors").predict(x + 1, True), expected)


def test_dynamics_pass_those_of_targets_and_new_samples_and_refuse_the_rest(kernel):
    x, y = problem(6)

    def predicted(y, new):
        return zoo.TrainingDynamics(kernel).fit(x, y).predict(new, 5, 0.01, return_cov=True)

    assert gradcheck(predicted, leaves(y, problem(2)[0]), fast_mode=True)
    with pytest.raises(ValueError, match="cannot pass through training dynamics"):
        zoo.TrainingDynamics(kernel).fit(x.requires_grad_(), y)
