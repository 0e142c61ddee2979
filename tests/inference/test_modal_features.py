"""The features of functions in a basis, which are solved mode by mode, against the exact twin."""

import pytest
import torch

import zoo
from zoo import models
from zoo.data import batches
from zoo.inference.features.expansion import FeatureExpansion, ModalExpansion
from zoo.kernels.backends.features.by_mode import OutputBasis

CENTRES, UNEVEN = (torch.arange(8).double() + 0.5) / 8, torch.linspace(0, 1, 8).double() ** 1.3


def pairs(count, queries=CENTRES, points=CENTRES):
    """Smooth functions, and two channels that depend on them, one of them not linearly."""
    a = torch.randn(count, 3, dtype=torch.float64)
    values, t = a @ torch.stack([points**0, points, points**2]), queries
    y = torch.stack([5 + (a[:, :1] + t * a[:, 1:2]).tanh(), a[:, 2:] * (3 * t).cos()], 1)
    return {"values": values[:, None], "points": (points,), "queries": (queries,)}, y


def twin(out_mixing, depth=0, **options):
    options = {"modes": 4, "degree": 3, "decoder": False, "b_std": 0.5} | options
    model = models.OperatorNetwork(1, 2, depth=depth, out_mixing=out_mixing, **options)
    return zoo.infinite_width(model, assume_wide=True)


def both(kernel, kind="nngp", ridge=1e-3, **options):
    options = {"calibrate": False} | options
    solvers = "features", "cholesky"
    return (zoo.KernelRegressor(kernel, kind, ridge, solver=s, **options) for s in solvers)


@pytest.mark.parametrize("fit_intercept", [True, False])
@pytest.mark.parametrize(
    ("mixing", "queries", "options"),
    [
        ("diagonal", CENTRES, {"basis": "sine", "smoothness": 1}),
        ("dense", UNEVEN, {}),
        ("dense", UNEVEN[::3], {"basis": "legendre"}),  # fewer points than modes
    ],
)
def test_exact_features_give_the_exact_posterior_at_other_points(
    mixing, queries, options, fit_intercept
):
    (x, y), (new, _) = pairs(12, queries), pairs(3, UNEVEN[1:6], UNEVEN)
    ours, exact = both(twin(mixing, **options), fit_intercept=fit_intercept)
    found, wanted = (gp.fit(x, y).predict(new, return_std=True) for gp in (ours, exact))
    assert type(ours.expansion_) is ModalExpansion
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-7)
    found, wanted = (gp.predict(new, return_cov=True)[1] for gp in (ours, exact))
    torch.testing.assert_close(found, wanted, rtol=1e-5, atol=1e-9)


@pytest.mark.parametrize(
    ("kind", "queries", "gap"),
    [("nngp", CENTRES, 0.01), ("ntk", CENTRES, 0.04), ("nngp", UNEVEN, 0.05)],
)
def test_a_deep_twin_predicts_as_the_exact_one(kind, queries, gap):
    (x, y), (new, _) = pairs(40, queries), pairs(8, queries)
    regressors = both(twin("diagonal", depth=1), kind, n_components=512)
    found, wanted = (gp.fit(x, y).predict(new) for gp in regressors)
    assert (found - wanted).norm() < gap * (wanted - wanted.mean(0)).norm()


@pytest.mark.parametrize("fault", ["missing targets", "fewer points than modes"])
def test_modes_that_do_not_separate_are_solved_together(fault):
    x, y = pairs(12, CENTRES if fault == "missing targets" else CENTRES[::3])
    if fault == "missing targets":
        y[::2, :, 1] = torch.nan
    ours, exact = both(twin("diagonal"))
    torch.testing.assert_close(ours.fit(x, y).predict(x), exact.fit(x, y).predict(x))
    assert type(ours.expansion_) is FeatureExpansion


@pytest.mark.parametrize("has_validation", [True, False])
def test_it_chooses_a_ridge_calibrates_and_is_saved(has_validation, tmp_path):
    def noisy(count):
        x, y = pairs(count)
        return x, y + 0.2 * torch.randn_like(y)

    kernel, (new, truth) = twin("diagonal", depth=1, modes=6), noisy(100)
    gp = zoo.KernelRegressor(kernel, "nngp", solver="features", n_components=256)
    gp.fit(*(train := noisy(100)), validation=[noisy(30)] if has_validation else None)
    mean, std = gp.predict(new, return_std=True)
    exact = zoo.KernelRegressor(kernel, "nngp").fit(*train).predict(new)
    assert (mean - truth).norm() < 1.05 * (exact - truth).norm()
    assert 0.9 < ((mean - truth).abs() < 2 * std).double().mean() < 0.99

    zoo.save(gp, tmp_path / "twin.safetensors")
    loaded = zoo.load(tmp_path / "twin.safetensors")
    torch.testing.assert_close(loaded.predict(new, return_std=True), (mean, std), rtol=1e-4, atol=0)
    own = new | {"queries": CENTRES.expand(100, -1)[..., None]}
    torch.testing.assert_close(loaded.predict(own), mean)


def test_batches_on_other_grids_are_refused():
    gp = zoo.KernelRegressor(twin("diagonal"), ridge=1e-3, solver="features")
    with pytest.raises(ValueError, match="share other queries"):
        gp.fit([pairs(4), pairs(4, UNEVEN)])
    with pytest.raises(ValueError, match="share other points"):
        batches.join([pairs(4)[0], pairs(4, points=UNEVEN)[0]])


def test_no_step_takes_the_square_of_the_points(tmp_path):
    axes = (torch.arange(256) / 256,) * 2  # whose pairs of points would take 34 GB
    x = {"values": torch.randn(2, 1, 256, 256).double(), "points": axes, "queries": axes}
    kernel = twin("diagonal", depth=1, width=2, domain=((0, 1), (0, 1)), modes=2)
    gp = zoo.KernelRegressor(kernel, "nngp", 1e-3, solver="features", n_components=8)
    zoo.save(gp.fit(x, x["values"].expand(-1, 2, -1, -1)), tmp_path / "twin.safetensors")
    torch.testing.assert_close(zoo.load(tmp_path / "twin.safetensors").predict(x), gp.predict(x))


def test_a_mean_on_another_grid_needs_no_matrix_of_the_basis(monkeypatch):
    gp = zoo.KernelRegressor(twin("diagonal"), "nngp", 1e-3, solver="features").fit(*pairs(12))
    new, _ = pairs(3, UNEVEN)
    expected, _ = gp.predict(new, return_std=True)
    monkeypatch.delattr(OutputBasis, "matrix")
    torch.testing.assert_close(gp.predict(new), expected)


def test_float32_inputs_keep_the_faint_curvature_of_a_nearly_linear_network():
    """In float32 the error is 1e-6, which is as large as the terms that such a twin learns by."""
    x = batches.map_tensors(torch.Tensor.float, pairs(40)[0])
    kernel = twin("diagonal", decoder=True, modes=3, w_std=0.3, b_std=0.01)
    exact = kernel(x, dtype=torch.float64).nngp.dense()
    assert (
        kernel.features(["nngp"], 128).fit(x).gram(x)["nngp"] - exact
    ).norm() < 1e-9 * exact.norm()


@pytest.mark.parametrize("change", [{"out_basis": "legendre"}, {"out_domain": ((0, 2),)}])
def test_a_store_keeps_the_sums_of_each_output_basis_apart(change, tmp_path):
    x, y = pairs(12)
    for options in {}, change:
        gp, _ = both(twin("dense", **options))
        expected = gp.fit(x, y).predict(x)
        torch.testing.assert_close(gp.set_params(store=tmp_path).fit(x, y).predict(x), expected)


def test_stored_sums_give_the_same_twin_again(tmp_path):
    (x, y), kernel = pairs(20), twin("diagonal")
    stores = [zoo.GramStore(tmp_path) for _ in range(2)]
    fits = (zoo.KernelRegressor(kernel, solver="features", store=s).fit(x, y) for s in stores)
    torch.testing.assert_close(*(gp.predict(x) for gp in fits))
    assert [store.reused for store in stores] == [0, 1]
