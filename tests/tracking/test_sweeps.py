"""The sweep files, with the arguments that wandb's agent makes of them."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from wandb.sdk.launch.sweeps.utils import create_sweep_command_args

from tests.tracking.offline import logged
from zoo.cli import main
from zoo.recipes import dotted

SWEEPS = sorted(Path(__file__).parents[2].glob("scripts/sweeps/*.yaml"))
BRIEFLY = {"trainer.max_epochs": 1, "data.max_train_samples": 24, "data.max_test_samples": None}


def corner(sweep, end):
    """Every parameter at its first or at its last value."""
    return {
        key: (space.get("values") or [space.get("value", space.get(("min", "max")[end]))])[end]
        for key, space in sweep["parameters"].items()
    }


@pytest.mark.parametrize("end", [0, -1])
@pytest.mark.parametrize("file", SWEEPS, ids=lambda file: file.stem)
def test_a_trial_takes_its_parameters_and_logs_the_sweeps_metric(file, end, tmp_path):
    sweep = yaml.safe_load(file.read_text())
    trial = corner(sweep, end) | BRIEFLY
    args = create_sweep_command_args({"args": {k: {"value": v} for k, v in trial.items()}})["args"]
    assert main([*sweep["command"][2:-1], *args]) == 0

    (run,) = logged(tmp_path)
    config = dict(dotted(run.config))
    assert {key: config[key] for key in trial} == trial
    assert sweep["metric"]["name"].startswith("val_")
    assert list(run.curve(sweep["metric"]["name"])) == [1]


def test_the_agent_runs_a_sweep_file(server, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    server.trials = [corner(yaml.safe_load(SWEEPS[0].read_text()), 0) | BRIEFLY]
    for words in (["sweep", SWEEPS[0]], ["agent", "--count=1", "lab/continuum-zoo/sweep"]):
        subprocess.run([sys.executable, "-m", "wandb", *words], check=True, timeout=300)

    assert list(server.history) == ["trial"]
    assert any("val_accuracy" in row for row in server.history["trial"].values())
    assert server.asked["UpsertBucket"][0]["sweep"] == "sweep"
