"""A fitted predictor is whole: it takes the columns and the settings of its fit, or refuses."""

import pandas as pd
import pytest
import torch

import zoo
from tests.inference.problems import problem, twin


def regressor(kernel, x, y):
    fitted = zoo.KernelRegressor(kernel).fit(x, y)
    return fitted, lambda new: fitted.predict(new, return_std=True)


def dynamics(kernel, x, y):
    fitted = zoo.TrainingDynamics(kernel).fit(x, y)
    return fitted, lambda new: fitted.predict(new, 5, 0.01, return_cov=True)


each_predictor = pytest.mark.parametrize("fit", [regressor, dynamics])


def frame(x):
    return pd.DataFrame(x.numpy(), columns=["a", "b", "c"])


@each_predictor
def test_a_frame_must_have_the_columns_of_the_fit(kernel, fit):
    x, y = problem(9)
    predict = fit(kernel, frame(x), y)[1]
    torch.testing.assert_close(predict(frame(x)), predict(x.numpy()))
    torch.testing.assert_close(predict(pd.DataFrame(x.numpy())), predict(x.numpy()))
    with pytest.raises(ValueError, match=r"another order.*\['a', 'b', 'c'\]"):
        predict(frame(x)[["c", "b", "a"]])
    with pytest.raises(ValueError, match="names are"):
        predict(frame(x).rename(columns={"a": "z"}))


def test_a_file_keeps_the_columns_and_the_targets_precision(kernel, tmp_path):
    x, y = problem(9)
    zoo.save(zoo.KernelRegressor(kernel).fit(frame(x.float()), y), tmp_path / "gp.safetensors")
    loaded = zoo.load(tmp_path / "gp.safetensors")
    assert list(loaded.feature_names_in_) == ["a", "b", "c"]
    assert loaded.predict(x.float()).dtype == torch.float64
    with pytest.raises(ValueError, match="another order"):
        loaded.predict(frame(x)[["c", "b", "a"]])
    assert not hasattr(loaded.fit(x, y), "feature_names_in_")


@pytest.mark.parametrize(
    "change", [{"kind": "nngp"}, {"ridge": 1.0}, {"noise": 1.0}, {"fit_intercept": False}]
)
def test_a_changed_option_needs_another_fit(kernel, change, tmp_path):
    x, y = problem(9)
    gp = zoo.KernelRegressor(kernel).fit(x, y).set_params(**change)
    for use in lambda: gp.predict(x), gp.calibration, lambda: zoo.save(gp, tmp_path / "gp"):
        with pytest.raises(ValueError, match=f"{next(iter(change))} has changed.*fit again"):
            use()
    fresh = zoo.KernelRegressor(kernel, **change).fit(x, y)
    torch.testing.assert_close(gp.fit(x, y).predict(x, True), fresh.predict(x, True))


@each_predictor
@torch.no_grad()
def test_a_kernel_that_was_set_or_stepped_needs_another_fit(fit):
    (x, y), w_std = problem(9), torch.tensor(1.0, requires_grad=True)
    for kernel, change in (
        (twin(), lambda fitted: setattr(fitted, "kernel", twin(w_std=2))),
        (twin(w_std=w_std), lambda _: w_std.data.add_(0.1)),
        (zoo.SignKernel(10), lambda fitted: setattr(fitted.kernel, "delta", 20)),
    ):
        fitted, predict = fit(kernel, x, y)
        change(fitted)
        with pytest.raises(ValueError, match=r"kernel.* has changed.*fit again"):
            predict(x)


@each_predictor
def test_later_changes_to_the_data_and_a_failed_fit_leave_it_whole(kernel, fit):
    (x, y), new = problem(9), problem(2)[0]
    expected = fit(kernel, x, y)[1](new)
    fitted, predict = fit(kernel, x, y)
    x.zero_(), y.zero_()
    with pytest.raises(ValueError, match="y must have the shape"):
        fitted.fit(x, y[:5, 0])
    torch.testing.assert_close(predict(new), expected)


def test_nor_do_changes_to_a_precomputed_kernel_reach_it(kernel):
    (x, y), new = problem(9), problem(2)[0]
    gp = zoo.KernelRegressor("precomputed").fit(grams := kernel(x), y)
    grams.nngp.zero_(), grams.ntk.zero_()
    found = gp.predict(kernel(new, x), return_std=True, prior=kernel(new).nngp)
    torch.testing.assert_close(found, regressor(kernel, x, y)[1](new))
