import math
import pickle

import numpy as np
import pytest
import torch
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import zoo
from tests.inference.problems import problem
from tests.reference.wide import error
from zoo.inference import posterior
from zoo.models import MLP, ContinuousMLP, ConvNet

KINDS = ["ntk", "nngp"]
PLAIN = {"fit_intercept": False, "calibrate": False}


def shifted(gram, ridge):
    return gram + ridge * gram.diagonal().mean() * torch.eye(len(gram), dtype=gram.dtype)


@pytest.mark.parametrize("kind", KINDS)
def test_the_mean_is_the_dense_formula(kernel, kind, monkeypatch):
    monkeypatch.setattr(posterior, "DESIGN_ENTRIES", 45)  # several parts
    x, y = problem(27)
    k = getattr(kernel(x), kind)
    expected = k[20:, :20] @ shifted(k[:20, :20], 1e-3).inverse() @ y[:20]
    gp = zoo.KernelRegressor(kernel, kind, 1e-3, **PLAIN)
    torch.testing.assert_close(gp.fit(x[:20], y[:20]).predict(x[20:]), expected)
    torch.testing.assert_close(gp.fit(x[:20], y[:20, 0]).predict(x[20:]), expected[:, 0])


def test_the_nngp_deviation_is_the_posteriors(kernel):
    x, y = problem(25)
    k = kernel(x).nngp
    covariance = k[20:, 20:] - k[20:, :20] @ shifted(k[:20, :20], 1e-2).inverse() @ k[:20, 20:]
    _, std = (
        zoo.KernelRegressor(kernel, "nngp", 1e-2, **PLAIN).fit(x[:20], y[:20]).predict(x[20:], True)
    )
    torch.testing.assert_close(std, covariance.diagonal().sqrt()[:, None].expand(5, 2))


def test_the_ntk_deviation_is_that_of_trained_networks():
    """The outputs of one wide network start and train independently, so each is a member."""
    x, y = problem(8)
    x, y, members = x.float(), y[:4, :1].float(), 64
    models = [MLP(3, members, 2048, 1, parameterization="ntk", b_std=0.5) for _ in range(4)]
    kernel, outputs = zoo.infinite_width(models[0]), []
    rate = 1.5 / torch.linalg.eigvalsh(kernel(x[:4]).ntk)[-1].item()
    for model in models:
        optimizer = torch.optim.SGD(model.parameters(), rate, momentum=0.6)
        for _ in range(50):
            optimizer.zero_grad()
            (loss := (model(x[:4]) - y).square().sum() / 2).backward()
            optimizer.step()
        assert loss < 1e-3 * members
        outputs.append(model(x[4:]).detach())
    ensemble = torch.cat(outputs, 1)
    mean, std = (
        zoo.KernelRegressor(kernel, "ntk", 0, **PLAIN).fit(x[:4], y[:, 0]).predict(x[4:], True)
    )
    assert ((ensemble.mean(1) - mean).abs() < 0.25 * std).all()
    assert ((ensemble.std(1) / std - 1).abs() < 0.15).all()


def test_the_ntk_deviation_with_a_ridge_is_that_of_corrected_prior_draws(kernel):
    x, y = problem(15)
    k = kernel(x)
    starts = torch.linalg.cholesky(k.nngp) @ torch.randn(15, 40_000, dtype=torch.float64)
    gain = k.ntk[10:, :10] @ shifted(k.ntk[:10, :10], 0.1).inverse()
    ends = starts[10:] + gain @ (y[:10, :1] - starts[:10])
    _, std = (
        zoo.KernelRegressor(kernel, "ntk", 0.1, **PLAIN)
        .fit(x[:10], y[:10, 0])
        .predict(x[10:], True)
    )
    torch.testing.assert_close(std, ends.std(1), rtol=0.015, atol=0)


@pytest.mark.parametrize("noise", [0.1, 1.0])
def test_the_ridge_is_the_best_by_leave_one_out(kernel, noise):
    x, y = problem(30, noise)
    gram = kernel(x).nngp

    def left_out_error(ridge):
        k, total = shifted(gram, ridge), 0
        for i in range(30):
            rest = torch.arange(30) != i
            total += (k[i, rest] @ torch.linalg.solve(k[rest][:, rest], y[rest]) - y[i]).square()
        return total.sum()

    best = min(np.logspace(-9, 1.5, 22), key=left_out_error)
    assert zoo.KernelRegressor(kernel, "nngp", **PLAIN).fit(x, y).ridge_ == pytest.approx(best)


def test_scikit_learn_takes_it(kernel):
    x, y = (part.numpy() for part in problem(60))
    gp = zoo.KernelRegressor(kernel, "nngp", 1e-2)
    assert gp.get_params().items() >= {"kernel": kernel, "kind": "nngp", "ridge": 1e-2}.items()
    assert cross_val_score(make_pipeline(StandardScaler(), gp), x, y, cv=2).min() > 0.6
    assert GridSearchCV(gp, {"ridge": [1e3, 1e-2]}, cv=2).fit(x, y).best_params_["ridge"] == 1e-2
    expected = gp.fit(x, y).predict(x)
    assert isinstance(expected, np.ndarray)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(gp)).predict(x), expected)
    np.testing.assert_array_equal(clone(gp).fit(x, y).predict(x), expected)
    with pytest.raises(NotFittedError):
        clone(gp).predict(x)


AWKWARD = {
    "zeros": lambda: torch.zeros(5, 1),
    "duplicates": lambda: torch.randn(4, 1).repeat(3, 1),
    "close points": lambda: torch.linspace(1, 1.01, 100)[:, None],
    "one sample": lambda: torch.ones(1, 1),
    "unscaled": lambda: 1e4 + 1e3 * torch.randn(20, 1),
}


@pytest.mark.parametrize("ridge", [None, 0])
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_samples(name, kind, ridge):
    x = AWKWARD[name]()
    y = 1 + x[:, 0] / (x.abs().max() + 1)
    for model in MLP(1, 1, 16), ContinuousMLP(1, 1, 16, activation="relu"):
        gp = zoo.KernelRegressor(zoo.infinite_width(model), kind, ridge).fit(x, y)
        mean, std = gp.predict(x, return_std=True)
        assert error(mean, y) < (0.1 if name == "unscaled" else 1e-3)
        assert (std >= 0).all()
        assert std.isfinite().all()


@pytest.mark.filterwarnings("ignore:The Gram matrix is singular")
@pytest.mark.parametrize("ridge", [None, 0])
@pytest.mark.parametrize("kind", KINDS)
def test_duplicate_images_on_the_fused_path(kind, ridge):
    x, y, new = torch.randn(10, 1, 4, 4), torch.randn(10), torch.randn(5, 1, 4, 4)
    x[0] = 0
    x, y = x.repeat(2, 1, 1, 1), y.repeat(2)
    gp = zoo.KernelRegressor(zoo.infinite_width(ConvNet((1, 4, 4), 1)), kind, ridge)
    expected = gp.fit(x.double(), y).predict(new.double())
    assert error(gp.fit(x, y).predict(new), expected) < 1e-2


def test_duplicates_with_different_targets_give_their_mean(kernel):
    x, y = problem(6)
    gp = zoo.KernelRegressor(kernel, ridge=0).fit(x.repeat(2, 1), torch.cat([y - 1, y + 1]))
    assert error(gp.predict(x), y) < 1e-4


@pytest.mark.parametrize(
    ("options", "y", "cause"),
    [
        ({"kind": "gp"}, [1, 2], "kind"),
        ({"ridge": -1}, [1, 2], "ridge"),
        ({"ridge": math.nan}, [1, 2], "ridge"),
        ({}, [1, math.nan], "y has NaN.*sample 1"),
        ({}, [1, 2, 3], r"y must.*\[2"),
        ({}, ["cat", "dog"], "y "),
    ],
)
def test_bad_input(kernel, options, y, cause):
    with pytest.raises(ValueError, match=cause):
        zoo.KernelRegressor(kernel, **options).fit(torch.randn(2, 3), y)


def test_bad_new_samples(kernel):
    gp = zoo.KernelRegressor(kernel).fit(*problem(3))
    with pytest.raises(ValueError, match="NaN"):
        gp.predict(torch.full((1, 3), math.nan))
    with pytest.raises(ValueError, match=r"takes 3 features.*given 4"):
        gp.predict(torch.ones(1, 4))
