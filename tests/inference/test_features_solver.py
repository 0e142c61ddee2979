"""`solver="features"` as a user meets it: with twins, loaders, files, kills and ranks."""

import math
import os

import pandas as pd
import pytest
import torch
from torch import distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import zoo
from tests.inference.problems import problem, twin
from tests.inference.test_feature_equations import force
from tests.kernels.store.test_ranks import launch
from zoo.inference.features import equations, expansion, job, journal
from zoo.inference.solvers import Problem, auto
from zoo.kernels import feature_error
from zoo.kernels.gram.tiling import Tiling
from zoo.runtime import memory
from zoo.serving.twin import Twin


def regressor(kernel=None, kind="nngp", **options):
    options = {"solver": "features", "n_components": 32} | options
    return zoo.KernelRegressor(kernel or twin(), kind, **options)


def fixed_problem():
    torch.manual_seed(0)
    return *problem(300), problem(5)[0]


@pytest.mark.parametrize("kind", ["nngp", "ntk"])
def test_it_approaches_the_exact_twin_and_says_how_far_it_is(kernel, kind):
    (x, y), new = problem(400), problem(100)[0]
    exact = zoo.KernelRegressor(kernel, kind, 0.1).fit(x, y).predict(new)
    low, high = (regressor(kernel, kind, ridge=0.1, n_components=n).fit(x, y) for n in (16, 256))
    errors = [(gp.predict(new) - exact).norm() / exact.norm() for gp in (low, high)]
    assert errors[1] < min(errors[0] / 2, 0.05)
    assert 0 < high.details_["centred_error"] < low.details_["centred_error"] / 2
    assert (high.solver_, high.approximate_) == ("features", True)
    assert "approximate: features" in repr(high)


@pytest.mark.parametrize("has_validation", [False, True])
def test_intervals_cover_new_targets_in_any_units(has_validation):
    (x, y), (new, wanted), (x_val, y_val) = (problem(count, 0.3) for count in (400, 1000, 300))
    units = torch.tensor([1e-4, 1e4])
    validation = (x_val, y_val * units + 50) if has_validation else None
    gp = regressor().fit(x, y * units + 50, validation=validation)
    mean, std = gp.predict(new, return_std=True)
    cover = ((wanted * units + 50 - mean).abs() < 1.96 * std).double().mean(0)
    assert cover.tolist() == pytest.approx([0.95, 0.95], abs=0.04)


def test_points_without_labels_are_left_out_and_whole_samples_are_held_out():
    model = torch.nn.Sequential(
        torch.nn.Conv1d(3, 32, 1), torch.nn.ReLU(), torch.nn.Conv1d(32, 1, 1)
    )
    kernel = zoo.infinite_width(model)
    # Each sample's points are nearly alike, so any of them tells the noise of the others.
    x = (torch.randn(30, 3, 1) + 1e-3 * torch.randn(30, 3, 20)).double()
    y = torch.randn(30, 1, 1).double().repeat(1, 1, 20)
    y[:, :, ::3], y[4] = torch.nan, torch.nan
    gp = regressor(kernel, n_components=64).fit(x, y)
    assert gp.details_["held_out_r2"] < 0.5
    mean, std = gp.predict(x, return_std=True)
    assert mean.shape == std.shape == y.shape
    # All labelled rows take part in the end, so their residuals' mean is zero.
    assert (mean - y).nanmean().abs() < 1e-9


def test_a_loader_gives_what_its_tensors_give_and_may_shuffle(tmp_path):
    x, y, new = fixed_problem()
    expected, loader = regressor().fit(x, y), DataLoader(TensorDataset(x, y), 7)
    torch.testing.assert_close(regressor().fit(loader).predict(new), expected.predict(new))
    shuffled = DataLoader(TensorDataset(x, y), 7, shuffle=True)
    assert regressor().fit(shuffled).score(x, y) == pytest.approx(expected.score(x, y), abs=0.03)
    with pytest.raises(ValueError, match="Switch shuffling off"):
        regressor(store=tmp_path).fit(shuffled)


class Jittered(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + 1e-6 * torch.randn(3), y


@pytest.mark.parametrize("copies", [0, 1])
def test_a_loader_that_augments_anew_holds_the_same_samples_out(copies):
    x, y = problem(100, noise=0.5)
    loader = DataLoader(Jittered(x, y), 32)
    expected = regressor().fit(x, y, copies=[x] * copies)
    found = regressor().fit(loader, copies=[loader] * copies)
    assert found.ridge_ == expected.ridge_
    assert found.details_ == pytest.approx(expected.details_, rel=1e-3)


def test_copies_that_shuffle_cannot_be_held_out_with_their_samples():
    x, y = problem(40)
    ordered, shuffled = (DataLoader(TensorDataset(x, y), 32, shuffle) for shuffle in (False, True))
    with pytest.raises(ValueError, match="held out with its copies"):
        regressor().fit(ordered, copies=[shuffled])
    assert regressor().fit(ordered, copies=[shuffled], validation=problem(9)).score(x, y) > 0.8


def test_the_error_is_measured_on_all_of_a_sorted_validation_split():
    kernel, x = zoo.infinite_width(zoo.models.MLP(1, 1)), torch.randn(500, 1)
    gp = regressor(kernel, "ntk", n_components=16)
    errors = [
        gp.fit(x[:100], x[:100], validation=(rest, rest)).details_["centred_error"]
        for rest in (x[100:], x[100:].sort(0).values)
    ]
    assert errors[1] < 4 * errors[0]  # on the first 32 it is about 20 times as large


def test_the_estimate_counts_a_tiny_ridge_and_the_samples_that_are_summed_apart():
    x, y = problem(2)

    def held(rank, samples, **settings):
        workload = Problem(twin(), ["nngp"], [(x, y)], **settings).workload(x, samples, 2)
        return regressor(n_components=rank).chosen_solver().estimate(workload).disk

    given = {"validation": [(x, y)]}
    assert held(40_000, 10_000, ridge=1e-8, **given) == 4 * held(40_000, 10_000, **given)
    assert held(2000, 10**6) == 2 * held(2000, 10**6, **given)


def test_a_file_needs_no_samples_and_may_hold_only_means(tmp_path, monkeypatch):
    x, y, new = fixed_problem()
    gp, files = regressor(n_components=64).fit(x, y), [tmp_path / name for name in "abc"]
    expected = gp.predict(new, return_std=True)
    zoo.save(gp, files[0])
    loaded = zoo.load(files[0])
    torch.testing.assert_close(loaded.predict(new, return_std=True), expected, rtol=1e-4, atol=0)
    assert (len(loaded.x_), loaded.solver_, loaded.details_) == (2, "features", gp.details_)
    with monkeypatch.context() as patch:
        patch.setattr(expansion, "SAVED_ENTRIES", 1000)
        zoo.save(gp, files[1])
    zoo.save(gp.drop_std(), files[2])
    for file in files[1:]:
        assert file.stat().st_size < files[0].stat().st_size - 4 * 60**2
        torch.testing.assert_close(zoo.load(file).predict(new), expected[0])
        with pytest.raises(ValueError, match="only its means"):
            zoo.load(file).predict(new, return_std=True)


def test_large_images_need_no_exact_entry_from_the_choice_to_the_file(tmp_path, monkeypatch):
    def network(activation):
        first = nn.Conv2d(3, 32, 3, padding=1), activation, nn.AvgPool2d(2)
        second = nn.Conv2d(32, 32, 3, padding=1), nn.ReLU(), nn.AvgPool2d(8)
        return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(32 * 4, 1))

    # At a side of 224 one entry takes 19 GB. Smaller images stand in, under lower limits.
    monkeypatch.setattr("zoo.kernels.exact._PROBED_WORK", 0)
    monkeypatch.setattr(expansion, "_PROBED_WORK", 0)
    monkeypatch.setattr(feature_error, "_LEAST_WORK", 1)
    monkeypatch.setattr(feature_error, "_SHARE", 0)
    for name in "matrices", "diagonals":
        monkeypatch.setattr(Tiling, name, lambda *_, **__: pytest.fail("An exact entry"))
    x, kernel = torch.randn(3, 3, 32, 32), zoo.infinite_width(network(nn.ReLU()), "standard")
    gp = regressor(kernel, n_components=4, store=tmp_path).fit(x, torch.randn(3))
    assert math.isnan(gp.details_["centred_error"])
    zoo.save(gp, file := tmp_path / "twin")
    torch.testing.assert_close(zoo.load(file, network(nn.ReLU())).predict(x[:1]), gp.predict(x[:1]))
    with pytest.raises(ValueError, match="another kernel"):
        zoo.load(file, network(nn.LeakyReLU(0.5))).predict(x[:1])

    monkeypatch.undo()
    monkeypatch.setattr("zoo.kernels.backends.numba.stack._LARGE_SCRATCH", 0)
    monkeypatch.setattr(memory, "free_bytes", lambda _: 10**6)
    with pytest.raises(MemoryError, match="such large images"):
        kernel(x)


def test_auto_takes_features_only_where_the_exact_twin_costs_too_much(tmp_path, monkeypatch):
    x, y, new = fixed_problem()
    gp = regressor(solver="auto", n_components=8)
    assert (gp.fit(x, y).solver_, gp.approximate_) == ("cholesky", False)
    assert gp.fit(x, y, class_weights=[1, 2]).solver_ == "features"
    monkeypatch.setattr(auto, "AFFORDABLE", 0)
    assert (gp.fit(x, y).solver_, gp.approximate_) == ("features", True)
    zoo.save(gp, tmp_path / "twin")
    assert Twin(zoo.load(tmp_path / "twin"), torch.nn.Identity()).method == "features"
    torch.testing.assert_close(zoo.load(tmp_path / "twin").predict(new), gp.predict(new))
    assert gp.fit(x, y.clone().requires_grad_()).solver_ == "cholesky"
    assert gp.set_params(store=tmp_path).fit(x, y).solver_ == "cholesky"


@pytest.mark.parametrize("count", [1, 2, 9])
@pytest.mark.parametrize("are_alike", [False, True])
def test_few_or_equal_samples_give_finite_predictions(count, are_alike):
    x, y = problem(count)
    x = 0 * x if are_alike else x
    mean, std = regressor().fit(x, y).predict(x, return_std=True)
    assert std.isfinite().all()
    torch.testing.assert_close(mean.mean(0), y.mean(0))


def test_bad_input_is_refused(monkeypatch):
    x, y = problem(20)
    frame = pd.DataFrame(x.numpy(), columns=["a", "b", "c"])
    monkeypatch.setattr(job.Job, "run", lambda *_: pytest.fail("Work began"))
    for error, words, gp, given, options in [
        (
            MemoryError,
            r"rank 10,000,000 needs [\d,.]+ GB",
            regressor(n_components=10**7),
            (x, y),
            {},
        ),
        (ValueError, "n_components", regressor(n_components=0), (x, y), {}),
        (ValueError, "Give the targets", regressor(), (x,), {}),
        (ValueError, "no batches", regressor(), ([],), {}),
        (TypeError, "more than once", regressor(), (iter([(x, y)]),), {}),
        (ValueError, "Gradients", regressor(), (x, y.clone().requires_grad_()), {}),
        (ValueError, "each class", regressor(), (x, y), {"class_weights": [1]}),
        (ValueError, "not negative", regressor(), (x, y), {"class_weights": [1, -1]}),
        (ValueError, "have 1 outputs", regressor(), (x, y), {"validation": (x, y[:, 0])}),
        (
            ValueError,
            "another order",
            regressor(),
            (frame, y),
            {"copies": [frame[["c", "b", "a"]]]},
        ),
        (ValueError, "all training", regressor(), ([(x, y)],), {"copies": [[(x[:5], y[:5])]]}),
        (ValueError, "solver='features'", regressor(solver="cg"), (x, y), {"copies": [x]}),
    ]:
        with pytest.raises(error, match=words):
            gp.fit(*given, **options)


def counting(monkeypatch, owner, name, fatal=None):
    """Count the calls of a method, and die in one of them."""
    method, calls = getattr(owner, name), []

    def counted(*arguments):
        calls.append(method(*arguments))
        if len(calls) == fatal:
            raise SystemExit
        return calls[-1]

    monkeypatch.setattr(owner, name, counted)
    return calls


@pytest.mark.parametrize("form", ["decomposed sums", "float16 rows"])
def test_a_killed_fit_continues_and_repeats_only_what_is_damaged(form, tmp_path, monkeypatch):
    force(monkeypatch, form)
    monkeypatch.setattr(journal, "PERIOD", -1e9)
    monkeypatch.setattr(journal, "_WRITING", 0)
    x, y, new = fixed_problem()
    expected, gp = regressor().fit(x, y).predict(new, return_std=True), regressor(store=tmp_path)

    def run(owner=job.Job, name="_add", fatal=None):
        with monkeypatch.context() as patch:
            calls = counting(patch, owner, name, fatal)
            torch.testing.assert_close(gp.fit(x, y).predict(new, return_std=True), expected)
        return len(calls)

    with pytest.raises(SystemExit):
        run(fatal=3)
    assert run() == 3  # of five pieces, since the third was not recorded
    assert run() == run(equations.Equations, "iterate") == 0
    share = next(tmp_path.glob("features/*/share-*"))
    share.write_bytes(share.read_bytes()[:-1] + b"x")
    assert run() in (2, 3)
    calls = counting(monkeypatch, job.Job, "_add")
    gp.set_params(ridge=0.1).fit(x, y)
    assert not calls
    gp.fit(x, y + 1), gp.set_params(kernel=twin(w_std=3)).fit(x, y)
    assert len(calls) == 10


def rank_of(rank, ranks, folder, form):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{folder}/ranks", rank=rank, world_size=ranks)
    x, y, new = fixed_problem()
    found = []
    for name in form.split(","):
        with pytest.MonkeyPatch.context() as patch:
            force(patch, name)
            calls = counting(patch, job.Job, "_add")
            gp = regressor(store=zoo.GramStore(folder / name, distributed=True)).fit(x, y)
            found.append((len(calls), gp.predict(new, return_std=True)))
    torch.save(found, folder / f"{rank}.pt")


def test_two_ranks_share_the_pieces_and_predict_as_one(tmp_path, monkeypatch):
    forms = "float32 sums", "float16 rows"
    launch(2, tmp_path, ",".join(forms), __name__)
    x, y, new = fixed_problem()
    for form, *found in zip(
        forms, *(torch.load(tmp_path / f"{r}.pt") for r in (0, 1)), strict=True
    ):
        force(monkeypatch, form)
        expected = regressor().fit(x, y).predict(new, return_std=True)
        assert [count for count, _ in found] == [3, 2]
        for _, predictions in found:
            torch.testing.assert_close(predictions, expected)
