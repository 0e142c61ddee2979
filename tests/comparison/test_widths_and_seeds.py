"""`--widths`, `--seeds`, the files for a paper, and what is refused before any training."""

import csv
import io
import json
import logging
import re
import signal
import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from matplotlib.figure import Figure
from torch import nn

import zoo
from datamodules import Tensors
from tests.training.mishaps import PLAN, PLANNED, sends
from tests.training.mishaps import zoo as command
from zoo.cli.compare import _without_widths
from zoo.comparison import experiment
from zoo.comparison.predictors.network import Network
from zoo.comparison.predictors.twin import Twin
from zoo.models import MLP
from zoo.report.paper import as_csv, as_latex
from zoo.report.pictures import files
from zoo.report.pictures.narrow import fit_to_phone
from zoo.report.table import Sheet

pytestmark = pytest.mark.usefixtures("in_scratch")

FEW = "--data.max_train_samples 30 --data.max_test_samples 20 --trainer.max_epochs 1"
NO_TWIN = """{model: PCCN, twin: {method: exact},
    data: {class_path: GeneratedShapes, train_samples: 30, max_points: 16}}"""


def results(folder):
    return json.loads(Path(folder, "results.json").read_text())


def counted(monkeypatch, predictor, name):
    calls, function = [], getattr(predictor, name)
    monkeypatch.setattr(predictor, name, lambda *args: calls.append(args) or function(*args))
    return calls


@pytest.mark.parametrize(("parameterization", "solves"), [("ntk", 1), ("standard", 2)])
def test_a_function_is_built_at_each_width(parameterization, solves, monkeypatch):
    monkeypatch.setattr(experiment, "draw", lambda *_: [])
    x, solved = torch.randn(60, 5), counted(monkeypatch, Twin, "fit")
    data = Tensors((x, x[:, 0].sin()), batch_size=5)

    def build(width):
        return MLP(5, 1, width, depth=1, parameterization=parameterization)

    options = {"trainer": {"max_epochs": 1}, "predictors": ["network", "ntk"], "out": "a"}
    table = zoo.compare(build, data, widths=np.array([4096, 4]), **options)
    narrow, wide = table.attrs["widths"]
    assert len(solved) == solves
    assert (narrow["ntk"] == wide["ntk"]) == (solves == 1)
    assert (narrow["parameters"], [wide["test"], wide["ntk"]]) == (29, table["test"].tolist())
    assert wide["kernel_distance"] < 0.05 < narrow["kernel_distance"]

    ours, twins = (np.load(f"a/build/predictions/{name}.npz") for name in ("network", "ntk"))
    gap = np.sqrt(np.square(ours["predictions"] - twins["predictions"]).mean())
    assert wide["prediction_distance"] == pytest.approx(gap)
    assert ours["sample"].tolist() == list(range(12))
    np.testing.assert_allclose(ours["targets"][:, 0], x[ours["source_row"], 0].sin())


def test_an_operators_kernel_nears_its_twin_at_the_same_points():
    model = {"class_path": "BasisAfterFunctional", "modes": 4, "parameterization": "ntk"}
    data = {"train_samples": 12, "test_samples": 4, "resolution": 32}
    options = {"model": model | {"width": 2048}, "trainer": {"max_epochs": 1}}
    table = zoo.compare("antiderivative/operator", data, widths=[2, 2048], **options)
    narrow, wide = (row["kernel_distance"] for row in table.attrs["widths"])
    assert wide < 0.06 < narrow


def test_under_mup_the_kernel_keeps_moving(monkeypatch):
    monkeypatch.setattr(experiment, "draw", lambda *_: [])
    x, optimizer = torch.randn(60, 5), {"class_path": "torch.optim.SGD", "lr": 0.1}
    options = {"trainer": {"max_epochs": 3}, "predictors": ["network", "ntk"]}

    def drifts(parameterization):
        def build(width):
            return MLP(5, 1, width, depth=1, parameterization=parameterization)

        data, task = Tensors((x, x[:, 0].abs()), batch_size=5), {"optimizer": optimizer}
        table = zoo.compare(
            build, data, widths=[256, 4096], task=task, out=parameterization, **options
        )
        return [row["kernel_drift"] for row in table.attrs["widths"]]

    (narrow, wide), lazy = drifts("mup"), drifts("ntk")
    assert wide > narrow / 2
    assert lazy[1] < min(lazy[0], wide) / 3
    assert "no kernel limit" in str(results("mup")["notes"])
    assert "no kernel limit" not in str(results("ntk")["notes"])


def test_a_study_continues_and_writes_its_files(monkeypatch, capsys):
    words = f"compare digits/continuous-mlp --model.width 16 {FEW} --data.batch_size 10 {PLANNED}"
    words += " --explain --iterations 4 --seeds 2 --widths 8 16 --predictors [network,ntk] --out a"
    scored, solve = counted(monkeypatch, Network, "details"), Twin.fit

    def solve_twin(twin):
        if twin.variant:
            PLAN[1] = sends(signal.SIGTERM)
        return solve(twin)

    monkeypatch.setattr(Twin, "fit", solve_twin)
    assert command(words) == 143
    before = results("a")
    monkeypatch.setattr("zoo.comparison.explaining.steps.descend", None)
    assert command(words) == 0
    found = results("a")
    assert len(scored) == 8  # for each seed, two widths and two parts of the recipe
    assert (found["rows"], found["steps"]) == (before["rows"], before["steps"])

    network = found["rows"][0]
    stored = [
        np.load(f"a/digits-continuous-mlp/predictions/network{name}.npz")
        for name in ("", "-seed-1", "-width-8-seed-0", "-width-8-seed-1")
    ]
    scores = [(file["predictions"].argmax(1) == file["targets"]).mean() for file in stored]
    assert all((file["source_row"] == stored[0]["source_row"]).all() for file in stored)
    assert not np.allclose(stored[0]["predictions"], stored[1]["predictions"])
    assert network["test_by_seed"] == pytest.approx(scores[:2])
    assert network["test"] == pytest.approx(np.mean(scores[:2]))
    assert network["test_spread"] == pytest.approx(np.std(scores[:2], ddof=1))
    for row, each in ((network, np.array(scores[:2])), (found["widths"][0], np.array(scores[2:]))):
        squared = (each * (1 - each)).mean() / 20 + each.var(ddof=1) / 2
        assert row["test_stderr"] == pytest.approx(squared**0.5)
    assert found["widths"][0]["test_by_seed"] == pytest.approx(scores[2:])
    assert "mean of 2 seeds" in " ".join(capsys.readouterr().out.split())

    for name, key in (("results", "rows"), ("steps", "steps"), ("widths", "widths")):
        tests = [row["test"] for row in found[key]]
        assert pd.read_csv(f"a/paper/{name}.csv")["test"].tolist() == pytest.approx(tests)
        latex = Path(f"a/paper/digits-continuous-mlp-{name}.tex").read_text()
        shown = re.findall(r"^[^&]*& ([\d.]+)\\% \$\\pm", latex, re.MULTILINE)
        assert list(map(float, shown)) == pytest.approx([100 * test for test in tests], abs=0.501)
        assert name == "results" or "for ContinuousMLP on 30 training samples" in latex
    page, figures = Path("a/report.html").read_text(), list(Path("a/paper").glob("*.pdf"))
    assert len(figures) == page.count("<img") == 9
    assert page.count("<source") == 8  # the score against the resampled width is narrow as it is
    assert all(file.read_bytes().startswith(b"%PDF") for file in figures)
    assert set(re.findall(r'(?:src|srcset|href)="(\w*)', page)) == {"data"}
    assert command(words.replace("--seeds 2", "--seeds 3")) == 1
    assert "seeds was 2 and is 3" in capsys.readouterr().err


@pytest.mark.parametrize("own_seed", [False, True])
def test_seeds_read_the_data_once_and_are_doubted_if_they_share_weights(own_seed, monkeypatch):
    loads, load = [], Tensors.load
    monkeypatch.setattr(Tensors, "load", lambda data: loads.append(data) or load(data))
    data = torch.randn(20, 5), torch.randn(20)

    def build(width):
        if own_seed:
            torch.manual_seed(0)
        return MLP(5, 1, width)

    def stop(*_):
        raise InterruptedError

    monkeypatch.setattr(Network, "fit", stop)
    with warnings.catch_warnings(record=True, action="always") as told:  # noqa: SIM117
        with pytest.raises(InterruptedError):
            zoo.compare(build, data, seeds=3, widths=[8, 16])
    assert any("same initial weights" in str(one.message) for one in told) == own_seed
    assert len(loads) == 1


def test_an_approximate_twin_is_named_at_each_width(monkeypatch):
    monkeypatch.setattr(experiment, "draw", lambda *_: [])
    words = f"compare digits/continuous-mlp {FEW} --model.width 16 --widths 8 --out a"
    assert command(f"{words} --twin.solver nystrom --twin.landmarks 10") == 0
    assert "At width 8: The twin is approximate" in json.dumps(results("a")["notes"])
    assert "twin is approximate" in Path("a/paper/digits-continuous-mlp-widths.tex").read_text()


@pytest.mark.parametrize("words", ["8 16 r", "8,16 r", "[8, 16] r", "8, 16 r", "8 r --widths=16"])
def test_widths_are_spelt_in_any_way(words):
    assert _without_widths(["--widths", *words.split()]) == (["r"], [8, 16])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("no-twin.yaml --explain", "no-twin: --explain starts from a twin"),
        ("linear.yaml --widths 8", "Linear has no argument `width`"),
        ("cifar10/cntk-2k --seeds 2", "needs the predictor 'network'"),
        ("--explain --predictors [network,nngp]", "needs the predictor 'ntk'"),
        ("--explain --data.val_fraction 0", "--data.val_fraction"),
        ("--widths 8 0", "A width is a whole number"),
        ("--widths 8.5", "not '8.5'"),
        ("--widths", "needs numbers"),
        ("--seeds 0,1", "the number of seeds"),
        ("--iterations 5", "fits of --explain"),
        ("--explain=true", "takes no value"),
        ("--explian", "Did you mean --explain?"),
        ("--task.optimizer.weight_decy 0", "Did you mean 'task.optimizer.weight_decay'"),
        ("--config typo.yaml", "Did you mean 'model.width'"),
        ("--config absent.yaml", "no file 'absent.yaml'"),
    ],
)
def test_what_does_not_apply_is_refused_before_any_training(words, message, monkeypatch, capsys):
    Path("no-twin.yaml").write_text(NO_TWIN)
    Path("linear.yaml").write_text("{model: torch.nn.Linear, data: Digits}")
    Path("typo.yaml").write_text("model: {widht: 3}")
    trained = counted(monkeypatch, Network, "fit")
    assert command(f"compare digits/continuous-mlp {words} {FEW}") == 1
    assert message in capsys.readouterr().err
    assert not trained


@pytest.mark.parametrize(
    ("subject", "options", "message"),
    [
        (nn.Linear(5, 1), {"seeds": 2}, "give a function"),
        (lambda width: MLP(5, 1, width), {}, "no argument"),
        (lambda width: MLP(5, 1), {"widths": [8, 16]}, "at each of the widths"),
        (lambda width: MLP(5, 1, width - 8), {"widths": [8, 32]}, "At width 8"),
        (lambda: MLP(5, 1), {"seeds": 2, "seed_everything": 2**32 - 1}, "At seed 4294967296"),
        (lambda: MLP(5, 1), {"explain": "no"}, "True or False"),
    ],
)
def test_a_function_that_does_not_fit_its_options_is_refused(subject, options, message):
    with pytest.raises(ValueError, match=message):
        zoo.compare(subject, (torch.randn(20, 5), torch.randn(20)), **options)


def test_the_last_recipes_lack_of_a_twin_is_told_before_the_first_trains(monkeypatch, caplog):
    Path("no-twin.yaml").write_text(NO_TWIN)
    monkeypatch.setattr(Network, "fit", lambda *_: signal.raise_signal(signal.SIGTERM))
    with caplog.at_level(logging.WARNING):
        assert command(f"compare digits/continuous-mlp no-twin.yaml {FEW}") == 143
    assert "no-twin has no twin" in caplog.text


def test_users_text_stays_text():
    texts = ["=1+1", " @SUM(A1)", "-2+3", 'a,"b"\nc']
    lines = csv.reader(io.StringIO(as_csv([{"recipe": text, "x": -0.5} for text in texts])))
    assert list(lines)[1:] == [[t, "-0.5"] for t in ("'=1+1", "' @SUM(A1)", "'-2+3", texts[3])]
    latex = as_latex(Sheet("", "a\n\\bye", [["a_b", "%"], ["[x] & \\input{y}", "-1 ± 2"]]))
    assert latex.splitlines()[0] == r"% a \bye"
    assert r"a\_b & \% \\" in latex
    assert r"{[}x{]} \& \textbackslash{}input\{y\} & $-$1 $\pm$ 2 \\" in latex


def test_a_wide_table_stays_on_the_page():
    latex = as_latex(Sheet("", "", [["width", "prediction distance"], ["8", "0.5"]]))
    assert r"width & \shortstack[r]{prediction\\distance} \\" in latex
    assert r"\resizebox{\ifdim\width>\linewidth" in latex
    assert latex.count("{") == latex.count("}")


def test_on_a_phone_panels_are_stacked_and_each_has_its_labels():
    figure = Figure(figsize=(10, 3), layout="constrained")
    axes = figure.subplots(1, 3, sharey=True)
    axes[0].set_ylabel("error")
    assert fit_to_phone(figure)
    files._saved(figure, "png")
    assert figure.get_figwidth() < 4.5
    assert [ax.get_ylabel() for ax in axes] == ["error"] * 3
    assert all(ax.get_yticklabels() for ax in axes)
    assert axes[0].get_position().y0 > axes[1].get_position().y1
