"""Each form of the normal equations, on features that are given, against least squares."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import zoo
from zoo.inference import panels
from zoo.inference.features import equations, forms, layout
from zoo.kernels.feature_map import FeatureCost, FeatureMap
from zoo.kernels.kernel import Kernel, Kernels


class Itself(FeatureMap):
    """The inputs, of which every other column is the half rank."""

    calls = 0

    def cost(self, x):
        return FeatureCost(x.shape[1], 64, 0, 0, 0)

    def fit(self, x, seed=0):
        return self

    def __call__(self, x):
        Itself.calls += len(x)
        return dict.fromkeys(self.kinds, x)

    def half(self, kind):
        return torch.arange(0, self.n_components, 2)

    def state(self, kind=None):
        return {}

    def load(self, state):
        return self


class Linear(Kernel):
    method = "exact"

    def __call__(self, x1, x2=None, *, dtype=None, against=None):
        return Kernels(*2 * [x1.double() @ (x1 if x2 is None else x2).double().T])

    def diagonal(self, x, *, dtype=None, against=None):
        return Kernels(*2 * [x.double().square().sum(1)])

    def approximation_error(self, x):
        return 0.0

    def features(self, kinds, n_components):
        return Itself(kinds, n_components)


def data(count, size, decades=2.0, noise=0.3):
    """Features on an offset, whose singular values fall by so many decades, and three outputs."""
    rotation = torch.linalg.qr(torch.randn(size, size).double()).Q
    latent = torch.randn(count, size).double()
    x = (latent * torch.logspace(0, -decades, size)) @ rotation + 3
    y = latent * torch.logspace(0, -1, size) @ torch.randn(size, 3).double()
    return x, y + noise * torch.randn(count, 3) + 7


def fitted(x, y, ridge=None, options=None, **arguments):
    options = {"solver": "features", "n_components": x.shape[1]} | (options or {})
    return zoo.KernelRegressor(Linear(), "nngp", ridge, **options).fit(x, y, **arguments)


def least_squares(x, y, penalty, new, weights=None, has_intercept=True):
    """By the singular values of the rows, with further rows for the penalty."""
    roots = torch.ones(len(x), 1).double() if weights is None else weights[:, None].sqrt()
    size, x, new = x.shape[1], x.double(), new.double()
    rows = torch.cat([x, torch.full_like(roots, has_intercept)], 1) * roots
    rows = torch.cat([rows, penalty**0.5 * torch.eye(size, size + 1).double()])
    targets = torch.cat([y * roots, y.new_zeros(size, y.shape[1])])
    found = torch.linalg.lstsq(rows, targets, driver="gelsd").solution
    return new @ found[:-1] + found[-1]


def require_close(found, expected, share):
    assert (found - expected).norm() < share * (expected - expected.mean(0)).norm()


FORMS = {
    "decomposed sums": (forms.Sums, torch.float64, 4096, 1e-9),
    "decomposed rows": (forms.Rows, torch.float64, 4096, 1e-9),
    "float32 sums": (forms.Sums, torch.float32, 4096, 1e-4),
    "iterated sums": (forms.Sums, torch.float64, 16, 1e-5),
    "float32 rows": (forms.Rows, torch.float32, 16, 2e-3),
    "float16 rows": (forms.Rows, torch.float16, 16, 3e-3),
}


def force(monkeypatch, name):
    form, dtype, decomposed, error = FORMS[name]
    monkeypatch.setattr(equations, "DECOMPOSED", decomposed)
    monkeypatch.setattr(equations, "PRECONDITIONER", 24)
    monkeypatch.setattr(forms, "PANEL", 13)
    monkeypatch.setattr(forms, "_DIRECTIONS", 8)
    monkeypatch.setattr(panels, "WIDTH", 17)
    monkeypatch.setattr(layout, "piece_rows", lambda size: 64)
    chosen = layout.Layout(form, dtype, decomposed > 16, layout.Estimate())
    monkeypatch.setattr(layout, "layout", lambda *_: chosen)
    return error


@pytest.mark.parametrize("has_intercept", [True, False])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_weighted_least_squares(form, has_intercept, monkeypatch):
    error = force(monkeypatch, form)
    x, y = data(170, 60)
    (x, new), y, classes = x.split(150), y[:150], torch.tensor([0.5, 1.0, 4.0]).double()
    copy, options = x + 0.01 * torch.randn_like(x), {"fit_intercept": has_intercept}
    gp = fitted(
        x, y, 1e-2 if has_intercept else 1e-4, options, class_weights=classes, copies=[copy]
    )
    weights = classes[y.argmax(1)].repeat(2)
    weights, x, y = weights / weights.mean() / 2, torch.cat([x, copy]), y.repeat(2, 1)
    require_close(
        gp.predict(new), least_squares(x, y, gp.penalty_, new, weights, has_intercept), error
    )
    centred = x - has_intercept * weights @ x / weights.sum()
    diagonal = weights @ centred.square().sum(1) / weights.sum()
    assert gp.penalty_ == pytest.approx(gp.ridge_ * diagonal.item(), 1e-3)


@pytest.mark.parametrize(
    ("form", "decades", "ridge", "error"),
    [
        ("decomposed sums", 6, 1e-8, 1e-5),
        ("decomposed rows", 6, 1e-8, 1e-5),
        ("iterated sums", 6, 1e-8, 1e-5),
        ("float32 sums", 4, 1e-6, 2e-3),
    ],
)
def test_ill_conditioned_features_at_a_small_ridge(form, decades, ridge, error, monkeypatch):
    force(monkeypatch, form)
    monkeypatch.setattr(forms, "_DIRECTIONS", 24)
    x, y = data(220, 60, decades)
    (x, new), y = x.split(200), y[:200]
    gp = fitted(x, y, ridge)
    require_close(gp.predict(new), least_squares(x, y, gp.penalty_, new), error)


@pytest.mark.parametrize("form", ["decomposed sums", "iterated sums", "float16 rows"])
def test_the_ridge_and_the_half_rank_are_scored_on_validation_rows(form, monkeypatch):
    force(monkeypatch, form)
    x, y = data(200, 40, noise=2)
    (x, new), (y, wanted) = x.split(100), y.split(100)
    Itself.calls = 0
    gp = fitted(x, y, validation=(new, wanted))
    assert Itself.calls <= 200 + 64 + 32  # each sample once, with the pilot and the error's

    def best(columns):
        unit = x[:, columns].var(0, correction=0).sum().item()
        penalties = [unit * 10 ** (power / 2) for power in range(-12, 3)]
        found = (least_squares(x[:, columns], y, p, new[:, columns]) for p in penalties)
        least = min((outputs - wanted).square().sum() for outputs in found)
        return 1 - (least / (wanted - wanted.mean(0)).square().sum()).item()

    assert gp.details_["held_out_r2"] == pytest.approx(best(slice(None)), abs=3e-3)
    assert gp.details_["half_rank_r2"] == pytest.approx(best(slice(0, None, 2)), abs=3e-3)


@pytest.mark.parametrize("count", [25, 70])
def test_without_validation_each_sample_is_left_out_with_its_duplicates(count):
    x, y = data(count, 40, noise=1)
    x, y, owners = x.repeat(2, 1), y.repeat(2, 1), torch.arange(count).repeat(2)
    gp = fitted(x, y)
    errors = [
        least_squares(x[owners != at], y[owners != at], gp.penalty_, x[[at]]) - y[at]
        for at in range(count)
    ]
    score = 1 - torch.cat(errors).square().sum() / (y[:count] - y.mean(0)).square().sum()
    assert gp.details_["held_out_r2"] == pytest.approx(score.item())
    assert gp.ridge_ == pytest.approx(zoo.KernelRegressor(Linear(), "nngp").fit(x, y).ridge_)


@pytest.mark.parametrize("count", [20, 90])
def test_the_variance_is_the_exact_posteriors(count):
    x, y = data(count + 5, 40)
    (x, new), y = x.split(count), y[:count]
    exact = zoo.KernelRegressor(Linear(), "nngp", noise=0.1).fit(x, y)
    gp = fitted(x, y, options={"noise": 0.1})
    for asked in {"return_std": True}, {"return_cov": True}:
        torch.testing.assert_close(gp.predict(new, **asked), exact.predict(new, **asked))


@settings(max_examples=15)
@given(
    st.integers(1, 40), st.integers(2, 12), st.integers(1, 9), st.sampled_from([1e-12, 1.0, 1e12])
)
def test_neither_batches_nor_units_matter(count, size, batch, unit):
    x, y = data(count + 3, size)
    (x, new), y = x.split([count, 3]), y[:count]
    whole = fitted(x, y, 0.1)
    gp = zoo.KernelRegressor(Linear(), "nngp", 0.1, solver="features", n_components=size)
    gp.fit(list(zip((unit * x).split(batch), (y / unit).split(batch), strict=True)))
    torch.testing.assert_close(gp.predict(unit * new) * unit, whole.predict(new))


def test_the_form_is_chosen_by_cost():
    def chosen(*arguments):
        found = layout.layout(*arguments)
        return found.form, found.dtype, found.cost.memory < 15e9

    assert chosen(1000, 4096, 1) == (forms.Rows, torch.float64, True)
    assert chosen(50_000, 4096, 10) == (forms.Sums, torch.float64, True)
    assert chosen(50_000, 100_000, 10) == (forms.Rows, torch.float16, True)
    assert chosen(10**7, 40_000, 10) == (forms.Sums, torch.float32, True)
    assert chosen(10_000, 40_000, 10, 1e-8) == (forms.Rows, torch.float64, True)
    assert chosen(50_000, 40_000, 10, 1e-8) == (forms.Sums, torch.float64, True)
    assert layout.layout(10**6, 2048, 20).cost.memory == layout.layout(10**8, 2048, 20).cost.memory
