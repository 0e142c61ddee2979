"""What each release stored still opens, predicts the same, and resumes. `write.py` made it."""

import hashlib
import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import yaml

import zoo
from tests.stored import examples
from tests.training.mishaps import zoo as command

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True, params=examples.RELEASES, ids=lambda folder: folder.name)
def expected(request, in_scratch):
    shutil.copytree(request.param, ".", dirs_exist_ok=True)
    with np.load("expected.npz") as arrays:
        return dict(arrays)


def assert_close(found, expected, tolerance=1e-4):
    np.testing.assert_allclose(found, expected, rtol=tolerance, atol=tolerance)


def rows(folder):
    return json.loads(Path(folder, "results.json").read_text())["rows"]


@pytest.mark.parametrize("file", examples.RAW_INPUTS)
def test_a_model_predicts_as_it_did_and_so_does_its_copy(file, expected):
    zoo.load(file).save("copy.safetensors")
    for source in (file, "copy.safetensors"):
        prediction = zoo.load(source).predict(examples.RAW_INPUTS[file])
        assert_close(examples.numbers_of(prediction), expected[file])


@pytest.mark.parametrize("name", examples.REGRESSORS)
def test_a_regressor_predicts_as_it_did(name, expected):
    assert_close(examples.regressed(name), expected[f"regressor {name}"])


@pytest.mark.parametrize("name", examples.FITS)
def test_a_stopped_run_ends_and_scores_as_it_would_have(name, expected, caplog):
    caplog.set_level("INFO")
    assert command(f"fit runs/{name}/config.yaml --out runs/{name}") == 0
    assert "Continuing from" in caplog.text
    # Muon steps in bfloat16, whose rounding depends on the processor.
    tolerance = 0.05 if name == "scans" else 1e-3
    weights = examples.weights_of(f"runs/{name}/final.ckpt")
    assert_close(weights, expected[f"weights of {name}"], tolerance)
    assert command(f"test runs/{name} --out tested") == 0
    assert examples.score_in("tested") == pytest.approx(expected[f"score of {name}"], rel=tolerance)


def test_a_stopped_comparison_goes_on_with_its_network():
    (network,) = rows("runs/stopped")
    assert command(f"compare {examples.COMPARISON} --out runs/stopped") == 0
    found, whole = rows("runs/stopped"), rows("runs/finished")
    assert found[0].items() >= network.items()
    for key in ("label", "train_samples", "test_samples"):
        assert [row[key] for row in found] == [row[key] for row in whole]
    for predictor in ("ntk", "nngp"):
        ours, theirs = (
            np.load(f"runs/{run}/table-continuous-mlp/predictions/{predictor}.npz")
            for run in ("stopped", "finished")
        )
        assert set(ours) >= set(theirs)
        assert ours["source_row"].tolist() == theirs["source_row"].tolist()


def test_a_finished_comparison_keeps_its_results_and_pictures():
    before, pictures = rows("runs/finished"), Path("runs/finished/report.html").read_text()
    assert command(f"compare {examples.COMPARISON} --out runs/finished") == 0
    for row, old in zip(rows("runs/finished"), before, strict=True):
        assert row.items() >= old.items()
    assert Path("runs/finished/report.html").read_text().count("<img") == pictures.count("<img")
    assert command("test runs/finished/table-continuous-mlp/network --out tested") == 0
    assert examples.score_in("tested") == pytest.approx(before[0]["test"], rel=1e-4)


def test_a_recipe_builds_what_it_names():
    task, data = zoo.from_recipe("recipe.yaml")
    written = yaml.safe_load(Path("recipe.yaml").read_text())
    assert type(task.model).__name__ == written["model"]["class_path"]
    assert task.optimizer(task.parameters()).defaults["lr"] == 0.01
    assert data.description.target_name == "price"


@pytest.mark.parametrize("name", ["plain", "fused"])
def test_a_gram_store_opens_and_its_tiles_are_used_again(name, expected):
    store, tiles = zoo.GramStore(f"grams/{name}", block=16), set(Path("grams").rglob("*.npz"))
    for kernels in (*store.values(), store.compute(*examples.stored_kernels()[name])):
        np.testing.assert_array_equal(np.stack(kernels), expected[f"grams {name}"])
    assert set(Path("grams").rglob("*.npz")) == tiles


@pytest.mark.parametrize("name", ["clouds", "scans"])
def test_a_cache_gives_the_samples_of_its_files(name):
    for entry, key in json.loads(Path("cache/keys.json").read_text()).items():
        files = [Path(file).resolve() for file in key["files"]]
        stamps = [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
        digest = hashlib.sha256(json.dumps([stamps, key["settings"]]).encode()).hexdigest()
        Path("cache", entry).rename(f"cache/{entry.partition('-')[0]}-{digest[:32]}")
    stored, fresh = (
        zoo.from_recipe(f"runs/{name}/config.yaml", data={"cache_dir": folder})[1].splits.train
        for folder in ("cache", "empty")
    )
    for ours, theirs in zip(stored, fresh, strict=True):
        assert_close(ours.pos, theirs.pos)


def test_a_new_export_takes_the_place_of_an_old_one():
    zoo.load("models/table.safetensors").export("new.onnx")
    old, new = map(onnxruntime.InferenceSession, ("models/table.onnx", "new.onnx"))
    x = np.random.default_rng(0).uniform(0, 9, (5, old.get_inputs()[0].shape[1]))
    assert_close(new.run(None, {"x": x}), old.run(None, {"x": x}))
    before, now = (
        json.loads(session.get_modelmeta().custom_metadata_map["continuum-zoo"])
        for session in (old, new)
    )
    assert set(now) >= set(before)


def test_new_predictions_hold_what_old_ones_did():
    assert command("predict models/pairs.safetensors data/pairs.npz --out new") == 0
    old, new = np.load("predictions/pairs.npz"), np.load("new/pairs.npz")
    assert set(new) >= set(old)
    assert_close(new["prediction"], old["prediction"])
