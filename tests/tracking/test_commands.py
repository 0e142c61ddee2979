"""What `--wandb` writes, read back and held against the run's own files."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from pytorch_lightning import Callback

import zoo
from tests.tracking.offline import client_process, logged
from zoo.cli import main
from zoo.training.tracking.previews import Previews

FEW = ["--data.max_train_samples=96", "--data.max_test_samples=20", "--data.batch_size=32"]
DIGITS = ["digits/continuous-mlp", "--model.width=32", "--trainer.max_epochs=4", *FEW]
STOPPED = [*DIGITS, '--trainer.callbacks=[{"class_path": "tests.tracking.test_commands.Stop"}]']


class Stop(Callback):
    def on_train_batch_end(self, trainer, *_):
        if str(trainer.global_step) == os.environ.get("STOP_AT"):
            if os.environ.get("STOP_ALL"):  # as a scheduler signals every process of a job
                client_process().terminate()
            signal.raise_signal(signal.SIGTERM)


def weights(file):
    return torch.load(file, weights_only=True)["state_dict"]


def local_curve(folder, key):
    rows = pd.read_csv(Path(folder, "metrics.csv")).dropna(subset=key)
    return pytest.approx(dict(zip(rows["epoch"] + 1, rows[key], strict=True)))


def table(run, key):
    (file,) = run.files(next(row[key] for row in run.history if key in row))
    content = json.loads(file.read_text())
    return [dict(zip(content["columns"], row, strict=True)) for row in content["data"]]


def test_a_comparison_is_a_group_with_the_twins_level_across_the_network(tmp_path, caplog):
    assert main(["compare", "--wandb", *DIGITS, "--out=out"]) == 0
    rows = json.loads(Path("out/results.json").read_text())["rows"]
    network, *twins, report = runs = logged(tmp_path)

    assert len({run.run.run_group for run in runs}) == 1
    assert [run.exit_code for run in runs] == [0] * 4
    assert "wandb could not" not in caplog.text
    for run, row in zip([network, *twins], rows, strict=True):
        assert run.config["predictor"] == row["predictor"]
        assert (run.summary["test_accuracy"], run.summary["approximate"]) == (row["test"], False)
        (images,) = run.curve("test_images").values()
        assert [file.exists() for file in run.files(images)] == [True] * 8
    for key in ("train_loss", "train_accuracy", "val_accuracy"):
        assert network.curve(key) == local_curve("out/digits-continuous-mlp/network", key)
    assert list(network.curve("val_images")) == [1, 2, 4]
    assert list(network.curve("samples_per_second")) == [1, 2, 3, 4]
    for twin, row in zip(twins, rows[1:], strict=True):
        assert twin.curve("val_accuracy") == dict.fromkeys(range(5), row["val"])
    for shown, row in zip(table(report, "comparison"), rows, strict=True):
        assert {key: shown[key] for key in row} == row
    assert "Learning curves" in report.history[-1]["pictures"]["captions"][0]


def test_an_approximate_twin_stays_marked(tmp_path):
    options = {"twin": {"solver": "nystrom", "landmarks": 16}, "data": {"max_train_samples": 40}}
    zoo.compare("digits/continuous-mlp", wandb=True, predictors=["ntk"], **options)
    twin, report = logged(tmp_path)
    assert "(nystrom)" in twin.run.display_name
    assert {"approximate", twin.summary["method"]} == {"approximate", "nystrom"} <= {*twin.run.tags}
    assert twin.summary["approximate"] is table(report, "comparison")[0]["approximate"] is True
    assert "Nystrom" in table(report, "notes")[0]["note"]


def test_best_and_latest_name_the_right_weights(tmp_path):
    unsteady = ["--task.optimizer.lr=0.3", "--task.schedule=constant", "--trainer.max_epochs=6"]
    assert main(["fit", "antiderivative/operator", *FEW, *unsteady, "--wandb", "--out=out"]) == 0
    (run,) = logged(tmp_path)
    curve = run.curve("val_relative_l2")
    assert min(curve.values()) < curve[6]
    assert all(file.exists() for file in run.files(run.curve("val_functions")[6]))

    for alias, score in (("best", min(curve.values())), ("latest", curve[6])):
        files = run.alias(alias)
        checkpoint = f"--ckpt_path={files['model.ckpt']}"
        assert main(["validate", str(files["config.yaml"]), checkpoint, "--wandb"]) == 0
        assert logged(tmp_path)[-1].summary["val_relative_l2"] == pytest.approx(score)


@pytest.mark.parametrize("command", ["fit", "compare"])
def test_a_resumed_run_continues_its_wandb_run(command, tmp_path, monkeypatch):
    argv = [command, *STOPPED, "--wandb", "--predictors=[network]"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setenv("STOP_AT", "7")
        main(argv)
    assert main(argv) == 0
    first, second, *_ = logged(tmp_path)
    (final,) = tmp_path.glob("runs/**/final.ckpt")

    assert first.run.run_id == second.run.run_id == torch.load(final)["run_id"]
    assert (bool(first.of("preempting")), second.exit_code) == (True, 0)
    assert torch.load(first.alias("latest")["model.ckpt"])["global_step"] == 7
    for key in ("train_loss", "val_accuracy"):
        assert [*first.curve(key), *second.curve(key)] == [1, 2, 3, 4]
        assert first.curve(key) | second.curve(key) == local_curve(final.parent, key)


def test_the_epochs_that_die_with_wandbs_process_are_logged_on_resuming(tmp_path, monkeypatch):
    argv = ["fit", *STOPPED, "--wandb", "--out=out"]
    with monkeypatch.context() as patch, pytest.raises(SystemExit):  # noqa: PT012
        patch.setenv("STOP_AT", "7")
        patch.setenv("STOP_ALL", "1")
        main(argv)
    assert main(argv) == 0
    (resumed,) = logged(tmp_path, "latest-run")
    for key in ("train_loss", "val_accuracy"):
        assert resumed.curve(key) == local_curve("out", key)


def test_an_interrupted_runs_best_is_the_one_that_its_recipe_chose(monkeypatch):
    monkeypatch.setenv("STOP_AT", "7")
    earliest = {"class_path": "ModelCheckpoint", "init_args": {"monitor": "step", "mode": "min"}}
    callbacks = json.dumps([{"class_path": "tests.tracking.test_commands.Stop"}, earliest])
    with pytest.raises(SystemExit):
        main(["fit", *DIGITS, "--wandb", f"--trainer.callbacks={callbacks}"])
    (run,) = logged(".")
    files = [run.alias(name)["model.ckpt"] for name in ("best", "latest")]
    assert [torch.load(file)["global_step"] for file in files] == [3, 7]


def test_a_finished_comparison_adds_no_predictor_twice(tmp_path):
    for _ in range(2):
        assert main(["compare", *DIGITS, "--predictors=[nngp]", "--wandb", "--out=out"]) == 0
    twin, report, again = logged(tmp_path)
    assert (twin.run.job_type, again.run.run_id) == ("twin", report.run.run_id)


def test_training_is_the_same_without_wandb_with_it_and_when_it_fails(server, monkeypatch, caplog):
    recipe = ["fit", "shapes/pccn", *FEW, "--model.dropout=0.3", "--trainer.max_epochs=3"]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "wandb", None)  # an import fails
        assert main([*recipe, "--out=plain"]) == 0
    assert "warning" not in caplog.text

    server.status = 401
    assert main([*recipe, "--out=offline", "--wandb"]) == 0
    assert "Cannot use wandb" in caplog.text
    (run,) = logged(".")
    assert run.curve("val_clouds")[3]["_type"] == "object3D"

    monkeypatch.setattr(Previews, "_media", lambda *_: 1 / 0)
    assert main([*recipe, "--out=failing", "--wandb"]) == 0
    assert caplog.text.count("wandb could not draw the predictions") == 1
    for out in ("offline", "failing"):
        ours, plain = weights(f"{out}/final.ckpt"), weights("plain/final.ckpt")
        torch.testing.assert_close(ours, plain, rtol=0, atol=0)


def test_wandbs_time_is_not_the_networks(monkeypatch):
    clock, lost = time.perf_counter, []
    monkeypatch.setattr(time, "perf_counter", lambda: clock() + sum(lost))
    monkeypatch.setattr(Previews, "_media", lambda *_: lost.append(1e6) or {})
    assert main(["fit", *DIGITS, "--wandb", "--out=out"]) == 0
    assert lost
    assert 0 < torch.load("out/final.ckpt")["trained"]["seconds"] < 1e6
    assert min(logged(".")[0].curve("samples_per_second").values()) > 96 / 1e6


@pytest.mark.usefixtures("with_baselines")  # as the other rank's process has them
def test_only_the_first_of_two_ranks_logs(tmp_path):
    ranks = ["--trainer.devices=2", "--trainer.accelerator=cpu"]
    assert main(["compare", *DIGITS, *ranks, "--wandb", "--out=out"]) == 0
    network, *_ = runs = logged(tmp_path)
    assert [run.run.job_type for run in runs] == ["network", "twin", "twin", "report"]
    folder = "out/digits-continuous-mlp/network"
    assert network.curve("val_accuracy") == local_curve(folder, "val_accuracy")


def test_the_flag_takes_no_value(capsys):
    assert main(["fit", *DIGITS, "--wandb=mine"]) == 1
    assert "WANDB_PROJECT" in capsys.readouterr().err


def test_a_study_has_a_run_for_each_network_and_its_tables(tmp_path, caplog):
    study = ["--explain", "--iterations=2", "--seeds=2", "--predictors=[network,ntk]"]
    assert main(["compare", "--wandb", *DIGITS, *study, "--trainer.max_epochs=1", "--out=out"]) == 0
    *runs, report = logged(tmp_path)
    assert "wandb could not" not in caplog.text
    assert [run.config["seed_everything"] for run in runs] == [0, 1, 0, 0, 0, 1, 1]
    steps = json.loads(Path("out/results.json").read_text())["steps"]
    assert [row["test_by_seed"] for row in table(report, "steps")] == [
        row["test_by_seed"] for row in steps
    ]


def test_a_study_is_one_group_with_one_table_and_its_plots(tmp_path):
    keys = "--predictors=nngp", "--data.max_train_samples=24", "--vary=model.depth=1,2"
    assert main(["fit", "digits/continuous-mlp", *keys, "--out=study", "--wandb"]) == 0
    *twins, study = runs = logged(tmp_path)
    assert len({run.run.run_group for run in runs}) == 1
    assert [run.run.display_name.partition(", ")[2] for run in twins] == ["depth=1", "depth=2"]
    rows = table(study, "comparison")
    assert [row["model.depth"] for row in rows] == [1, 2]
    assert [row["val"] for row in rows] == [run.curve("val_accuracy")[1] for run in twins]
    assert [row["pictures"]["count"] for row in study.history if "pictures" in row] == [1]
