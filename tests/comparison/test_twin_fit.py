"""`zoo fit` of a recipe that has only a twin."""

import json

import numpy as np
import pytest

import zoo
from zoo.cli import main
from zoo.comparison.predictors.twin import Twin


def test_the_twin_is_fitted_and_validated_and_no_test_sample_is_seen(tmp_path, monkeypatch, capsys):
    x = np.random.default_rng(0).normal(size=(100, 2))
    np.savetxt(file := tmp_path / "t.csv", np.c_[x, np.sin(x[:, 0])], delimiter=",")
    keys = {"data.path": str(file), "predictors": "ntk,nngp", "twin.fit_prior": False}
    command = ["fit", "table/continuous-mlp", f"--out={(out := tmp_path / 'run')}"]
    command += [f"--{key}={value}" for key, value in keys.items()]
    splits, predictions = [], Twin.predictions
    monkeypatch.setattr(Twin, "predictions", lambda *a: splits.append(a[1]) or predictions(*a))
    assert main(command) == 0
    assert set(splits) == {"train", "val"}
    assert not list(out.rglob("*.ckpt"))
    assert zoo.load(out / "ntk.safetensors")

    splits.clear()
    assert main(command) == 0
    assert not splits
    assert main([*command, "--twin.ridge=1"]) == main(["test", str(out)]) == 1
    assert "twin.ridge was null" in capsys.readouterr().err

    rows = json.loads((out / "results.json").read_text())["rows"]
    compared = zoo.compare(out / "config.yaml")
    assert [row["val"] for row in rows] == pytest.approx(list(compared["val"]))
    assert all("test" not in row and row["val_stderr"] > 0 for row in rows)
