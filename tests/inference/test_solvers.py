"""Each solver against the dense formula, from memory and from a store."""

import math
import pickle

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.inference.problems import problem
from tests.kernels import test_point_twins as points
from zoo.inference import landmarks, panels
from zoo.inference.solvers import SolverOptions, auto, cholesky, conjugate_gradients
from zoo.kernels.gram.store import store


@pytest.fixture(autouse=True)
def _small_is_large(monkeypatch):
    monkeypatch.setattr(store, "SMALL", 0)
    monkeypatch.setattr(panels, "WIDTH", 7)
    monkeypatch.setattr(landmarks, "_ROWS", 25)


@pytest.fixture(params=["memory", "store"])
def held(request, tmp_path):
    return {"store": zoo.GramStore(tmp_path, block=32) if request.param == "store" else None}


@given(st.integers(1, 30), st.floats(1e-6, 1))
def test_panels_solve_as_a_dense_matrix_does(count, noise):
    class Read:
        shape = count, count

        def __getitem__(self, where):
            return gram[where].clone()

    factor, y = torch.randn(count, 40).double(), torch.randn(count, 2).double()
    gram = factor @ factor.T
    expected = torch.linalg.solve(gram + noise * torch.eye(count).double(), y)
    torch.testing.assert_close(panels.inverse_by_panels(Read(), noise)(y), expected)
    gram[-1, -1] = -2
    assert panels.inverse_by_panels(Read(), noise) is None


@pytest.mark.parametrize("kind", ["ntk", "nngp"])
@pytest.mark.parametrize("method", ["cholesky", "cg"])
def test_exact_solvers_agree_on_the_mean_and_the_deviation(kernel, kind, method, held):
    (x, y), new = problem(70), problem(40)[0]
    options = {"kind": kind, "ridge": 1e-3, "fit_intercept": True}
    gp = zoo.KernelRegressor(kernel, **options, **held, solver=method, tolerance=1e-10).fit(x, y)
    assert (gp.solver_, gp.approximate_, gp.residual_ < 1e-8) == (method, False, True)
    expected = zoo.KernelRegressor(kernel, **options).fit(x, y).predict(new, return_std=True)
    found = pickle.loads(pickle.dumps(gp)).predict(new, return_std=True)
    torch.testing.assert_close(found, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize("tolerance", [1e-2, 1e-6])
def test_the_residual_is_the_true_one(kernel, tolerance, held):
    x, y = problem(70)
    gp = zoo.KernelRegressor(kernel, noise=1e-4, solver="cg", tolerance=tolerance, **held).fit(x, y)
    left = kernel(x).ntk @ gp.dual_coef_ + 1e-4 * gp.dual_coef_ + gp.intercept_ - y
    y = y - y.mean(0)
    assert gp.residual_ == pytest.approx((left.norm(dim=0) / y.norm(dim=0)).max().item(), rel=1e-3)
    assert tolerance / 100 < gp.residual_ <= tolerance


def test_conjugate_gradients_take_a_kernel_of_low_rank():
    x, y = torch.randn(60, 3).double(), torch.randn(3, 1).double()
    found = zoo.KernelRegressor("precomputed", ridge=0, solver="cg").fit(x @ x.T, x @ y)
    torch.testing.assert_close(x.T @ found.dual_coef_, y, rtol=1e-5, atol=0)


def test_the_preconditioner_saves_steps_and_a_solve_says_if_they_run_out(kernel, monkeypatch):
    monkeypatch.setattr(conjugate_gradients, "STEPS", 150)
    gp, data = zoo.KernelRegressor(kernel, "nngp", 1e-4, solver="cg"), problem(400)
    assert gp.fit(*data).residual_ <= 1e-6
    with pytest.raises(ArithmeticError, match="not converged: the residual is"):
        gp.set_params(landmarks=1).fit(*data)


def test_auto_turns_to_conjugate_gradients_when_the_factor_does_not_fit(
    kernel, tmp_path, monkeypatch
):
    gp, data = zoo.KernelRegressor(kernel, ridge=1e-3, store=tmp_path), problem(30)
    assert gp.fit(*data).solver_ == "cholesky"
    monkeypatch.setattr(
        auto, "free_bytes", lambda _: cholesky.Cholesky(SolverOptions()).solve_bytes(30)
    )
    assert gp.fit(*data).solver_ == "cg"


def test_what_cannot_be_solved_is_not_computed(kernel, tmp_path):
    gp = zoo.KernelRegressor(kernel, store=tmp_path / "grams", solver="cholesky")
    with pytest.raises(MemoryError, match="1,000,000 rows by 'cholesky'"):
        gp.fit(*problem(10**6))
    assert not (tmp_path / "grams").exists()


@pytest.mark.parametrize("method", ["cholesky", "cg", "nystrom"])
def test_the_ridge_follows_the_noise(kernel, method, held):
    gp = zoo.KernelRegressor(kernel, solver=method, landmarks=60, **held)
    assert gp.fit(*problem(120, noise=0)).ridge_ < gp.fit(*problem(120, noise=2)).ridge_ / 5


@pytest.mark.parametrize("method", ["cholesky", "cg"])
def test_points_without_a_target_are_left_out_of_a_stored_matrix(method, tmp_path):
    kernel, x = zoo.infinite_width(points.segmenter()), points.clouds(6, 5, 7, 6)
    y = torch.randn(24, 2).double().index_fill(0, torch.tensor([0, 9, 10]), math.nan)
    gp = zoo.KernelRegressor(kernel, ridge=1e-2, tolerance=1e-10)
    expected = gp.fit(x, y).predict(x, return_std=True)
    gp.set_params(store=zoo.GramStore(tmp_path, block=2), solver=method)
    torch.testing.assert_close(gp.fit(x, y).predict(x, return_std=True), expected)


@pytest.mark.parametrize("fit_intercept", [False, True])
def test_nystrom_is_the_subset_of_regressors(kernel, held, fit_intercept):
    (x, y), new, options = problem(70), problem(5)[0], {"fit_intercept": fit_intercept}
    gp = zoo.KernelRegressor(kernel, noise=0.01, solver="nystrom", landmarks=20, **held, **options)
    assert (gp.fit(x, y + 3).approximate_, len(gp.x_)) == (True, 20)
    across, own, beyond = (kernel(side, gp.x_).ntk for side in (x, gp.x_, new))
    offset = 0
    if fit_intercept:  # weights that sum to zero, on columns less their means
        basis, offset = torch.eye(20).double()[:, 1:] - 1 / 20, (y + 3).mean(0)
        across, beyond = ((k - across.mean(0)) @ basis for k in (across, beyond))
        own = basis.T @ own @ basis
    weights = torch.linalg.solve(across.T @ across + 0.01 * own, across.T @ (y := y + 3))
    torch.testing.assert_close(gp.predict(new), beyond @ weights + offset, atol=1e-5, rtol=0)
    exact = zoo.KernelRegressor(kernel, noise=0.01, **options).fit(x, y).predict(new)
    whole = gp.set_params(landmarks=1000).fit(x, y).predict(new)
    torch.testing.assert_close(whole, exact, atol=1e-5, rtol=0)


def test_generalised_cross_validation_is_its_formula(kernel):
    (x, y), picked = problem(30), torch.arange(10)
    features = landmarks.Features(across := kernel(x, x[picked]).ntk, picked)
    hat = across @ torch.linalg.solve(across.T @ across + 0.1 * across[picked], across.T)
    expected = (y - hat @ y).square().sum() / (30 - hat.trace()) ** 2
    found = features.cross_validation(features.project(y), y)(0.1)
    assert found == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"solver": "lu"}, "solver must be"),
        ({"tolerance": 0}, "tolerance must be"),
        ({"landmarks": 0}, "landmarks"),
        ({"solver": "nystrom"}, "no deviation"),
    ],
)
def test_what_a_solver_cannot_do_is_refused(kernel, options, cause):
    x, y = problem(9)
    with pytest.raises(ValueError, match=cause):
        zoo.KernelRegressor(kernel, **options).fit(x, y).predict(x, return_std=True)
