"""`zoo.results` and `zoo report`, on folders that are written here as runs write them."""

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import zoo
from zoo.cli import main
from zoo.metric_specs import metric_spec
from zoo.report.laws import curves_of, overtaking, power_law
from zoo.report.studies import Report

RELEASED = Path(__file__).parents[1] / "stored/3e19fbe/runs"
WIDTH, RATE, TESTED = "model.width", "task.optimizer.lr", 400


def write_run(folder, scores, keys=None, seed=0, size=100, targets=0, inputs=0):
    """`scores` has each label's validation and test score, or for that its right answers."""
    rows = []
    (folder / "r/predictions").mkdir(parents=True)
    for label, (val, test) in scores.items():
        if isinstance(test, np.ndarray):
            shares, test = (test - test.mean()) / TESTED, test.mean()
            np.savez(folder / f"r/predictions/{label.lower()}.npz", shares=shares)
        row = {"recipe": "r", "predictor": label.lower(), "label": label, "metric": "accuracy"}
        row |= {"train_samples": size, "test_samples": TESTED, "seed": seed, "matched": True}
        rows.append(row | {"val": val, "test": test, "test_stderr": 0.01})
    own = {"seed_everything": seed, "data.class_path": "Digits", "data.seed": 0, **(keys or {})}
    own = {f"r: {key}".replace(".lr", ".init_args.lr"): value for key, value in own.items()}
    sums = {"[0]": [1.0, inputs, 1e-4], "[1]": [2.0, targets, 1e-9]}
    splits = {name: {"samples": TESTED, "sums": sums} for name in ("train", "val", "test")}
    data = {"r": {"network": {"files": "", "classes": [], "splits": splits}}}
    record = {"version": 2, "id": "0", "finished": True, "data": data}
    (folder / "run.json").write_text(json.dumps(record | {"settings": {"recipes": ["r"], **own}}))
    (folder / "results.json").write_text(json.dumps({"version": 2, "rows": rows}))
    return folder


def verdict(*paths):
    return Report(paths).parts[0].answer.verdict


def test_seeds_are_averaged_a_shared_twin_counts_once_and_only_validation_chooses(tmp_path):
    scores = {
        (8, 0.1): (0.7, 0.6),
        (8, 0.2): (0.8, 0.7),
        (16, 0.1): (0.6, 0.9),
        (16, 0.2): (0.5, 0.5),
    }
    for (width, rate), (val, test) in scores.items():
        for seed in range(3):
            own = {"network": (val, test + seed / 100), "NTK": (0.9, 0.85)}
            write_run(tmp_path / f"{width} {rate} {seed}", own, {WIDTH: width, RATE: rate}, seed)
    frame = zoo.results(tmp_path)
    networks, (twin,) = frame[:4], frame[4:].to_dict("records")
    assert list(frame.columns[:5]) == ["data", "recipe", WIDTH, RATE, "predictor"]
    assert list(zip(networks[WIDTH], networks[RATE], strict=True)) == list(scores)
    assert list(networks.test) == pytest.approx([0.61, 0.71, 0.91, 0.51])
    assert list(networks.test_stderr) == pytest.approx([0.01 * (1 + 1 / 3) ** 0.5] * 4)
    assert list(networks.chosen) == [False, True, False, False]
    assert (twin["seeds"], len(twin["runs"]), twin[WIDTH], twin["test_stderr"]) == (
        1,
        12,
        None,
        0.01,
    )
    assert verdict(tmp_path) == (
        "Validation chose width=8, lr=0.2 for the network, and the test set does not confirm it."
    )
    backwards = zoo.results(sorted(tmp_path.iterdir(), reverse=True))
    assert backwards.drop(columns="runs").equals(frame.drop(columns="runs"))


def test_a_twin_keeps_the_settings_that_change_it(tmp_path):
    for depth, rate in (1, 0.1), (2, 0.2):
        own = {"network": (0.5, 0.5), "NTK": (0.3 * depth, 0.8)}
        write_run(tmp_path / str(depth), own, {"model.depth": depth, RATE: rate})
    twins = zoo.results(tmp_path).query("label == 'NTK'")
    assert (list(twins["model.depth"]), list(twins.chosen)) == ([1, 2], [False, True])
    assert twins[RATE].isna().all()
    for std in 1, 2:  # equal scores are no proof of one kernel
        write_run(tmp_path / f"same/{std}", {"NTK": (1, 0.9)}, {"model.w_std": std})
    assert list(zoo.results(tmp_path / "same")["model.w_std"]) == [1, 2]


@pytest.mark.parametrize(("more", "words"), [(2, "is within noise"), (12, "wins beyond noise")])
def test_the_winners_lead_is_paired_by_test_sample(more, words, tmp_path):
    right = [(np.arange(TESTED) < 300 + extra).astype(float) for extra in (more, 0)]
    for index, own in enumerate(right):
        write_run(tmp_path / str(index), {"network": (1 - index / 2, own)}, {WIDTH: index})
    paired = stats.ttest_rel(*right).confidence_interval()
    row = zoo.results(tmp_path).iloc[1]
    assert [row.behind_low, row.behind_high] == pytest.approx(list(paired), abs=0.002)
    assert words in verdict(tmp_path)


@pytest.mark.parametrize(
    ("other", "is_ranked"),
    [
        ({"keys": {"data.seed": 1}, "targets": 5, "inputs": 5}, False),
        ({"keys": {"data.noise": 0.1}, "inputs": 5}, False),
        ({"keys": {WIDTH: 2}, "targets": 5, "inputs": 5}, False),  # the data's code has changed
        ({"keys": {WIDTH: 2}, "size": 50}, False),
        ({"keys": {"data.zca": 0.1}, "inputs": 5}, True),
        ({"keys": {"data.unknown": 1}}, True),
    ],
)
def test_only_runs_on_the_same_samples_are_ranked_or_averaged(other, is_ranked, tmp_path):
    write_run(tmp_path / "a", {"network": (0.5, 0.5)})
    write_run(tmp_path / "b", {"network": (0.6, 0.6)}, seed=1, **other)
    frame = zoo.results(tmp_path)
    assert (list(frame.seeds), frame.chosen.sum()) == ([1, 1], 1 if is_ranked else 2)


@pytest.mark.parametrize(("data", "chosen"), [("GeneratedShapes", 1), ("mine.Moons", 2)])
def test_a_users_key_makes_other_data_though_ours_of_that_name_does_not(data, chosen, tmp_path):
    for jitter in 1, 2:
        keys = {"data.class_path": data, "data.jitter": jitter}
        write_run(tmp_path / str(jitter), {"network": (0.5, 0.5)}, keys, inputs=jitter)
    assert zoo.results(tmp_path).chosen.sum() == chosen


def test_a_seed_that_has_two_scores_is_not_two_seeds(tmp_path):
    for name, test in {"a": 0.5, "copy": 0.5, "other": 0.7}.items():
        write_run(tmp_path / name, {"network": (0.5, test)})
    frame = zoo.results(tmp_path)
    assert frame[["repeat", "seeds", "test"]].to_numpy().tolist() == [[1, 1, 0.5], [2, 1, 0.7]]


def test_a_learning_curve_has_its_laws_and_its_crossing(tmp_path):
    for size in 100, 400, 1600:
        errors = {"network": 8 * size**-0.5, "NTK": 8 * 900**-0.25 * size**-0.25}
        own = {label: (0.5, 1 - error) for label, error in errors.items()}
        write_run(tmp_path / str(size), own, {"data.train_subset": size}, size=size, inputs=size)
    laws = zoo.results(tmp_path).attrs["power_laws"]
    assert [law["exponent"] for law in laws] == pytest.approx([0.5, 0.25])
    assert verdict(tmp_path).startswith("The network overtakes the NTK at about 900 training")
    keys = {"data.train_subset": 1600, WIDTH: 8}
    write_run(tmp_path / "other", {"network": (0.6, 0.9)}, keys, size=1600)
    assert verdict(tmp_path).startswith("On 1,600 samples: Validation chose width=8")


@settings(derandomize=True, max_examples=20)
@given(st.lists(st.floats(0.01, 100), min_size=3, max_size=6))
def test_a_power_law_is_the_regression_of_logarithms(errors):
    sizes = [10 * 3**power for power in range(len(errors))]
    curve = [{"train_samples": n, "test": error} for n, error in zip(sizes, errors, strict=True)]
    law, line = power_law(curve, metric_spec("rmse")), np.polyfit(np.log(sizes), np.log(errors), 1)
    assert [-law.exponent, np.log(law.scale)] == pytest.approx(line, abs=1e-9)


def test_a_crossing_beyond_the_data_is_called_that():
    rows = [
        {"label": label, "predictor": "", "train_samples": n, "test": scale * n**-exponent}
        for label, scale, exponent in [("network", 100, 1), ("NTK", 1, 0.5)]
        for n in (100, 200, 400)
    ]
    found = overtaking(curves_of(rows), metric_spec("rmse"))
    assert found.samples is None
    assert found.remarks.endswith("If the power laws hold on, they cross at 10,000 samples.")
    for row in rows:
        row["test_stderr"] = 1
    assert "is within noise of" in overtaking(curves_of(rows), metric_spec("rmse")).text


def test_every_run_that_is_not_whole_is_listed(tmp_path):
    def change(name, file, text):
        path = write_run(tmp_path / name, {"network": (0.5, 0.5)}) / file
        path.unlink() if text is None else path.write_text(text(path.read_text()))

    failures = '{"failures": [{"recipe": "r", "error": "Out of memory"}], '
    change("whole", "run.json", str)
    change("damaged cut", "results.json", lambda text: text[:50])
    change("damaged lost", "results.json", None)
    change("damaged unknown", "run.json", None)
    change("damaged newer", "run.json", lambda text: text.replace('"version": 2', '"version": 9'))
    change("damaged text", "results.json", lambda text: text.replace('"test": 0.5', '"test": "x"'))
    change("damaged nan", "results.json", lambda text: text.replace('"val": 0.5', '"val": NaN'))
    change("damaged error", "results.json", lambda text: text.replace("0.01", '"x"'))
    change("unfinished one", "run.json", lambda text: text.replace("true", "false"))
    change("failed one", "results.json", lambda text: failures + text[1:])
    planned = [{"folder": "whole"}, {"folder": "not started yet"}]
    (tmp_path / "study.json").write_text(json.dumps({"version": 1, "runs": planned}))
    with pytest.warns(UserWarning, match="7 damaged, 1 failed, 1 unfinished, 1 not started"):
        frame = zoo.results(tmp_path)
    for problem in frame.attrs["problems"]:
        assert Path(problem["run"]).name.startswith(problem["state"])
    assert list(frame.test) == [0.5]
    with pytest.raises(ValueError, match="no run in"):
        zoo.results(tmp_path / "whole/r")


def test_the_releases_runs_are_read_without_torch():
    code = "import sys, zoo; print(zoo.results(sys.argv[1]).to_json())"
    code += "; assert 'torch' not in sys.modules"
    done = subprocess.run([sys.executable, "-c", code, RELEASED], capture_output=True, check=True)
    rows = json.loads((RELEASED / "finished/results.json").read_text())["rows"]
    assert list(json.loads(done.stdout)["test"].values()) == pytest.approx(
        [r["test"] for r in rows]
    )
    assert b"5 unfinished" in done.stderr


@pytest.mark.parametrize(
    ("callback", "val"),
    [
        (None, 0.5),
        ({"class_path": "zoo.KeepBest"}, 0.75),
        ({"class_path": "ModelCheckpoint", "init_args": {"monitor": "val_accuracy"}}, 0.25),
        ({"class_path": "StochasticWeightAveraging"}, np.nan),
    ],
)
def test_a_fit_has_the_validation_of_its_final_weights(callback, val, tmp_path):
    run = Path(shutil.copytree(RELEASED / "table", tmp_path / "run"))
    record = json.loads((run / "run.json").read_text()) | {"finished": True}
    record["settings"]["trainer.callbacks"] = callback and [callback]
    (run / "run.json").write_text(json.dumps(record))
    with (run / "metrics.csv").open("a") as log:
        log.write("7,0.75,0.2,1,,,\n11,0.5,0.2,2,,,\n")
    np.testing.assert_equal(list(zoo.results(run).val), [val])


def test_values_stay_text_and_only_a_reports_own_files_are_replaced(tmp_path, capsys):
    values = ["=1+1", "<script>[red]\x1b", r"\input{x} 50% $a_b^$ & #|~", "é µ 数"]
    for index, value in enumerate(values):
        write_run(tmp_path / f"runs/{index}", {"network": (index / 9, 0.5)}, {"model.name": value})
    (paper := tmp_path / "paper").mkdir()
    (paper / "results.tex").write_text("mine")
    command = ["report", str(tmp_path / "runs"), "--out", str(tmp_path)]
    assert main(command) == 1
    assert (paper / "results.tex").rename(paper / "own.tex").read_text() == "mine"
    assert main(command) == 0

    assert "<script>[red]\\x1b" in capsys.readouterr().out
    assert "<script" not in (tmp_path / "report.html").read_text()
    assert r"\<script\>\[red\]" in (paper / "results.md").read_text()
    with (paper / "results.csv").open(encoding="utf-8") as table:
        assert {row["model.name"] for row in csv.DictReader(table)} == {"'=1+1", *values[1:]}
    assert r"\textbackslash{}input\{x\} 50\% \$a\_b" in (paper / "results.tex").read_text()
    if shutil.which("pdflatex"):
        body = r"\input{results}\includegraphics{against-model-name}"
        head = r"\documentclass{article}\usepackage{booktabs,graphicx}"
        (paper / "own.tex").write_text(rf"{head}\begin{{document}}{body}\end{{document}}")
        subprocess.run(["pdflatex", "-halt-on-error", "own"], cwd=paper, check=True, input=b"")

    assert main(["report", str(tmp_path / "runs/0"), "--out", str(tmp_path)]) == 0
    assert not (paper / "against-model-name.pdf").exists()
    assert (paper / "own.tex").exists()
