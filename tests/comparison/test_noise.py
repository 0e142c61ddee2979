"""Splits, paired differences, uncertainty, and the words that a report opens with."""

import json
import math
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from torch import nn

import zoo
from datamodules import Tensors
from zoo.cli import main
from zoo.comparison.baselines.constant import Constant
from zoo.comparison.uncertainty import uncertainty
from zoo.report.answer import answer
from zoo.report.figures import measured
from zoo.report.noise import Run, difference, differences
from zoo.report.results import Outcome, Row, Section

pytestmark = pytest.mark.usefixtures("in_scratch")


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def run_of(scores):
    scores = torch.as_tensor(scores).double()
    shares = ((scores - scores.mean()) / len(scores)).numpy()
    return Run(scores.mean().item(), shares, len(scores), 100)


def test_one_splits_difference_is_the_paired_t_test():
    first, second = torch.randn(2, 15).double()
    found = difference([[run_of(first)]], [[run_of(second)]], False).columns()
    expected = stats.ttest_rel(first, second)
    assert found["p_value"] == pytest.approx(expected.pvalue)
    assert (found["low"], found["high"]) == pytest.approx(expected.confidence_interval())


def test_overlapping_splits_seldom_call_a_chance_gap_real_and_find_a_true_one():
    rng, estimates = np.random.default_rng(0), []
    for gaps in rng.normal(size=(600, 100)):
        means = [gaps[rng.permutation(100)[:20]].mean() for _ in range(10)]
        sides = ([[Run(side * mean, None, 20, 80)] for mean in means] for side in (1, 0))
        estimates.append(difference(*sides, False))
    gap = 4 * np.std([estimate.value for estimate in estimates])
    alarms, found = (
        np.mean([e._replace(value=e.value + shift).columns()["beyond_noise"] for e in estimates])
        for shift in (0, gap)
    )
    assert 0.03 < alarms < 0.07
    assert found > 0.8


def test_splits_that_happen_to_agree_are_no_surer_than_their_test_samples():
    gaps = torch.tensor([-1.0, 1.0] * 10) + 0.1
    found = difference([[run_of(gaps)]] * 2, [[run_of(0 * gaps)]] * 2, False).columns()
    assert found["high"] - 0.1 == pytest.approx(1.96 * stats.sem(gaps) / 2**0.5, rel=1e-3)
    assert found["p_value"] > 0.5


@pytest.mark.parametrize("splits", [1, 2])
def test_no_interval_on_a_tiny_test_set_has_no_width(splits):
    y = torch.arange(20) % 2
    data = torch.randn(20, 2) * 0.01 + y[:, None], y
    rows = zoo.compare(zoo.models.MLP(2, 2), data, predictors="ntk,nngp", splits=splits)
    assert list(rows["test"]) == [1, 1]
    assert min(rows["test_stderr"]) > 0.1
    (found,) = rows.attrs["differences"]
    assert -1 <= found["low"] < -0.2 < 0.2 < found["high"] <= 1


def test_folds_test_each_row_once_and_a_stopped_study_goes_on(with_baselines, monkeypatch):
    with_baselines[:] = [Constant]
    x = np.random.default_rng(0).normal(size=(45, 2))
    np.savetxt("t.csv", np.c_[x, x[:, 0]], delimiter=",")
    words = "compare table/continuous-mlp --data.path t.csv --predictors nngp,baseline --folds 3"
    fits, fit = [], Constant.fit

    def counted(self):
        fits.append(self.setup.data.test_fold)
        if fits == [0, 1, 2]:
            raise MemoryError("for once")
        fit(self)

    monkeypatch.setattr(Constant, "fit", counted)
    assert main([*words.split(), "--out", "a"]) == 1
    assert [row["label"] for row in results("a")["rows"]] == ["NNGP"]
    assert "left out: constant, split 3." in results("a")["answers"][0]["answer"]
    assert main([*words.split(), "--out", "a"]) == 0
    assert fits == [0, 1, 2, 2]

    files = [np.load(file) for file in sorted(Path("a").rglob("nngp.npz"))]
    assert sorted(np.concatenate([file["source_row"] for file in files])) == list(range(45))
    errors = [np.sqrt(np.mean((file["predictions"] - file["targets"]) ** 2)) for file in files]
    found = results("a")
    (twin, constant), (gap,) = found["rows"], found["differences"]
    assert twin["test_by_split"] == pytest.approx(errors, rel=1e-4)
    gaps = np.subtract(errors, constant["test_by_split"])
    assert gap["stderr"] ** 2 == pytest.approx((1 / 3 + 15 / 30) * gaps.var(ddof=1), rel=1e-3)
    assert found["answers"][0]["answer"].startswith("The NNGP wins. t.csv (3.4 kB): 45 samples")
    again = zoo.results("a").set_index("label")  # which averages the folds itself
    for row in found["rows"]:
        scores = again.loc[row["label"], ["test", "test_stderr"]]
        assert list(scores) == pytest.approx([row["test"], row["test_stderr"]])
    page = Path("a/report.html").read_text()
    assert page.index("The NNGP wins.") < page.index("<table") < page.index("Scores are the")
    assert main([*words.replace("folds", "splits").split(), "--out", "a"]) != 0


def test_rows_of_one_group_count_as_one_sample(with_baselines):
    with_baselines[:] = [Constant]
    rng, who = np.random.default_rng(0), np.arange(400) // 20
    np.savetxt(
        "t.csv", np.c_[who, rng.normal(size=400), rng.normal(size=20)[who] ** 3], delimiter=","
    )
    data = {"path": "t.csv", "group": "column 1"}
    rows = zoo.compare("table/continuous-mlp", data, predictors="baseline", out="a")
    file = np.load("a/table-continuous-mlp/predictions/baseline-constant.npz")
    squares = np.unique((file["predictions"] - file["targets"]) ** 2)
    assert len(squares) == 4
    assert rows.test_stderr[0] == pytest.approx(stats.sem(squares) / 2 / rows.test[0], rel=1e-4)


def test_a_cap_on_training_does_not_make_the_splits_overlap_more(with_baselines):
    with_baselines[:] = [Constant]
    data = Tensors((torch.randn(500, 2), torch.randn(500)), max_train_samples=2)
    (row,) = zoo.compare(nn.Linear(2, 1), data, predictors="baseline", splits=4).itertuples()
    expected = row.test_spread * math.sqrt(1 / 4 + 100 / 400)
    assert expected <= row.test_stderr * 1.001 < max(expected, 0.06) * 1.01


@pytest.mark.filterwarnings("ignore")
def test_imputed_cells_are_in_the_answer_even_where_warnings_are_off(with_baselines):
    with_baselines[:] = [Constant]
    lines = (f"{'' if row == 3 else row % 7 / 3},{row % 5 / 3},{row / 7}" for row in range(20))
    Path("t.csv").write_text("\n".join(["Avg. <b>Size,age,y", *lines]))
    zoo.compare("table/continuous-mlp", {"path": "t.csv"}, predictors="baseline", out="a")
    assert "Empty cells in “Avg. &lt;b&gt;Size” are imputed" in Path("a/report.html").read_text()


@pytest.mark.parametrize("recipe", ["clouds/pccn", "scans/pccn-segmentation"])
def test_a_folder_of_clouds_is_split_anew(recipe, with_baselines):
    with_baselines[:] = [Constant]
    for index, points in enumerate(np.random.default_rng(0).random((10, 40, 3))):
        folder = Path("in", "ab"[index % 2] if recipe == "clouds/pccn" else "")
        folder.mkdir(parents=True, exist_ok=True)
        rows = np.c_[points, points[:, 2] > index / 10][:, : 3 if recipe == "clouds/pccn" else 4]
        header = " ".join(["x", "y", "z", "label"][: rows.shape[1]])
        np.savetxt(folder / f"{index}.txt", rows, "%g", header=header, comments="")
    data = {"root": "in", "cache_dir": "cache", "max_points": 32}
    rows = zoo.compare(recipe, data, predictors="baseline", splits=2)
    assert list(rows["splits"]) == [2]
    assert recipe == "clouds/pccn" or rows["test_spread"].item() > 0
    with pytest.raises(ValueError, match="no folds"):
        zoo.compare(recipe, data, predictors="baseline", folds=2)


def test_data_with_a_test_set_of_its_own_has_no_splits():
    x = torch.randn(20, 2)
    with pytest.raises(ValueError, match="has one of its own"):
        zoo.compare(nn.Linear(2, 1), ((x, x[:, 0]), (-x, x[:, 0])), splits=3)


def outcome(task, data, predict, kind="network", **fields):
    val, test = (
        [predict(x) for x, _ in data.loader(part)]
        for part in (data.splits.val, data.splits.tests["test"])
    )
    row = Row.from_columns(
        dict.fromkeys(
            ("recipe", "model", "train_samples", "test_samples", "metric", "seed", "matched")
        )
        | {"predictor": kind, "label": kind}
    )
    return Outcome(row, task, data, test, None, validation=val, **fields)


def test_an_ensembles_intervals_follow_the_noise_and_a_twins_are_scored_as_they_are():
    x = torch.rand(4000, 1) + 0.1
    data = Tensors(
        (x, x * torch.randn(4000, 1)), batch_size=4000, test_fraction=0.5, val_fraction=0.5
    )
    task, (rows, y) = zoo.tasks.Regression(nn.Identity()), next(iter(data.test_dataloader()))
    members = [outcome(task, data, lambda x, side=side: side * x / 10) for side in (1, -1)]
    twin = outcome(task, data, torch.zeros_like, "ntk", deviations=[rows / 2])
    single, ensemble, narrow = uncertainty(members, [twin])
    best = stats.norm(0, rows).logpdf(y).mean()
    assert (
        single["log_likelihood"] + 0.1 < ensemble["log_likelihood"] == pytest.approx(best, abs=0.02)
    )
    assert ensemble["cover"] == pytest.approx(0.95, abs=0.015)
    assert narrow["log_likelihood"] == pytest.approx(stats.norm(0, rows / 2).logpdf(y).mean())
    assert narrow["cover"] == pytest.approx(
        (y.abs() < 0.98 * rows).double().mean().item(), abs=1e-3
    )


def test_networks_that_are_too_sure_are_calibrated():
    x = torch.randn(4000, 3) * 2
    y = torch.multinomial(x.softmax(1), 1)[:, 0]
    data = Tensors((x, y), batch_size=4000, test_fraction=0.5, val_fraction=0.5)
    task, (rows, y) = zoo.tasks.Classification(nn.Identity(), 3), next(iter(data.test_dataloader()))
    _, ensemble = uncertainty([outcome(task, data, lambda x: 3 * x)] * 2, [])
    best = -nn.functional.cross_entropy(rows, y).item()
    assert ensemble["log_likelihood"] == pytest.approx(best, abs=0.015)
    assert ensemble["calibration_error"] < 0.04


@pytest.mark.parametrize(
    ("value", "error", "metric", "text"),
    [
        (0.98889, 0.00552, "accuracy", "98.9% ± 0.6"),
        (0.66, 0.067, "accuracy", "66% ± 7"),
        (0.70739, 0.19741, "rmse", "0.71 ± 0.20"),
        (45327.0, 812.0, "rmse", "45300 ± 800"),
        (6.802e-8, 1.55e-9, "rmse", "6.80e-08 ± 1.6e-09"),
        (0.000681, 3.1e-5, "rmse", "0.00068 ± 0.00003"),
        (0.99996, 0.003, "rmse", "1.000 ± 0.003"),
        (1234.5678, None, "rmse", "1230"),
        (0.0, 0.0, "rmse", "0"),
    ],
)
def test_a_figure_has_the_digits_that_its_error_supports(value, error, metric, text):
    assert measured(value, error, metric) == text


@pytest.mark.parametrize(
    ("metric", "reach", "verdict"),
    [
        ("rmse", 0.1, "The network wins."),
        ("accuracy", 0.1, "The NTK wins."),
        ("rmse", 0.3, "No clear winner: the network is within noise of the NTK."),
        ("rmse", math.nan, "The network scores best."),
        ("odd", 0.1, "No winner is named."),
    ],
)
def test_the_verdict_follows_the_metric_and_the_interval(metric, reach, verdict):
    shared = {"metric": metric, "model": "M", "train_samples": 80, "test_samples": 20}
    rows = [
        shared | {"predictor": "network", "label": "network", "test": 0.5},
        shared | {"predictor": "ntk", "label": "NTK (features)", "test": 0.7},
    ]
    rows[1] |= {"approximate": True, "method": "features", "n_components": 64}
    gap = {"first": "network", "second": "NTK (features)", "metric": metric, "difference": -0.2}
    gap |= {
        "stderr": reach / 2,
        "low": -0.2 - reach,
        "high": reach - 0.2,
        "beyond_noise": reach < 0.2,
    }
    said = answer(Section("r", "", rows, differences=[gap] * (reach > 0)))
    assert said.verdict == verdict
    assert said.caveats == ["The twin is approximate (features, at rank 64)."]


def verdict_of(errors):
    """`errors` has each row's for each test sample."""
    runs = {label: [[run_of(each)]] for label, each in errors.items()}
    kinds = {"network": "network", "NTK": "ntk", "NNGP": "nngp"}
    shared = {"metric": "rmse", "model": "M", "train_samples": 80, "test_samples": 20}
    rows = [
        shared | {"predictor": kinds.get(label, "baseline"), "label": label, "test": run.score}
        for label, [[run]] in runs.items()
    ]
    return answer(Section("r", "", rows, differences=differences(runs, "rmse"))).verdict


def test_a_row_wins_only_if_it_leads_every_other():
    sure, noisy = torch.zeros(20), torch.tensor([-9.0, 9.0] * 10)
    rows = {"network": sure + 2, "NTK": sure + 1, "NNGP": sure + 1.5}
    assert verdict_of(rows) == "The NTK wins."
    said = verdict_of(rows | {"NNGP": noisy + 1.5})
    assert said == "The twin wins: the NTK is within noise of the NNGP."
    said = verdict_of(rows | {"linear": sure + 2, "RBF kernel": noisy + 2.1})
    assert said == "No clear winner: the NTK is within noise of the RBF kernel baseline."


def test_the_best_of_many_equal_rows_is_seldom_named_the_winner():
    labels = "network", "a", "b", "c", "d", "e"
    verdicts = [verdict_of(dict(zip(labels, e, strict=True))) for e in torch.randn(150, 6, 20)]
    assert sum(verdict.endswith(" wins.") for verdict in verdicts) <= 3


def test_a_score_over_points_has_no_step_of_one_scan():
    gaps = torch.tensor([0.04, 0.05, 0.06, 0.05])
    runs = {"first": [[run_of(gaps)]], "second": [[run_of(0 * gaps)]]}
    (found,) = differences(runs, "miou")
    truth = stats.ttest_1samp(gaps.double(), 0).confidence_interval()
    assert (found["low"], found["high"]) == pytest.approx(tuple(truth), rel=1e-4)
    assert not differences(runs, "accuracy")[0]["beyond_noise"]
