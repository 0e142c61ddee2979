"""A model is scored on other data as it was trained: with its statistics, columns and classes."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch.utils.data import TensorDataset

from datamodules import CloudFolder, DataError, Digits, FunctionPairs, LabelledScans, Table, Tensors
from tests.stored.examples import score_in
from tests.training.mishaps import QUIET, zoo
from zoo import load
from zoo.data.points.ranges import on_one_scale
from zoo.recipes import load_recipe
from zoo.serving.tuning import with_source
from zoo.tasks import Regression
from zoo.tasks.hooks import idle_trainer
from zoo.tasks.scored import describe_data

TABLE = f"table/continuous-mlp --model.width 4 --model.depth 1 --trainer.max_epochs 2 {QUIET}"


def table(path, seed=0, shift=0.0, kinds="pqr", classes=None):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({"a": rng.normal(shift, 1, 60), "kind": rng.choice(list(kinds), 60)})
    frame["y"] = rng.choice(list(classes), 60) if classes else 3 * frame.a + (frame.kind == "r")
    frame[["kind", "a", "y"] if shift else ["a", "kind", "y"]].to_csv(path, index=False)
    return frame


def like(trained, other):
    return other.as_trained(describe_data(trained))


def test_another_table_scores_what_its_predictions_do():
    table("t.csv")
    other = table("other.csv", seed=1, shift=4, kinds="qr")
    assert zoo(f"fit {TABLE} --data.path t.csv --out run") == 0
    rows = other.iloc[Table("other.csv").source.test.numpy()]
    errors = load("run").predict(rows)["predicted_y"].to_numpy() - rows.y.to_numpy()
    expected = pytest.approx(np.sqrt(np.mean(errors**2)), rel=1e-4)

    assert zoo("test run --data.path other.csv --out scored") == 0
    assert score_in("scored") == expected
    task = Regression.load_from_checkpoint("run/final.ckpt")
    assert idle_trainer().test(task, Table("other.csv"), verbose=False)[0]["test_rmse"] == expected

    other = table("other.csv", seed=1)
    other.assign(a=other.a + 4, y=other.y + 12).to_csv("other.csv", index=False)
    assert zoo("test run --data.path other.csv --out first") == 0
    assert zoo(f"test {TABLE} --data.path other.csv --pretrained run --out second") == 0
    assert score_in("second") == pytest.approx(score_in("first"))


def test_a_pretrained_source_is_not_scored_on_its_training_samples(capsys):
    table("t.csv")
    assert zoo(f"fit {TABLE} --data.path t.csv --data.seed 1 --out run") == 0
    load("run").save("model.safetensors")
    test = f"test {TABLE} --data.path t.csv --pretrained"
    assert zoo(f"{test} run --data.seed 1 --out same") == 0
    for source in "run", "run --data.seed 2", "model.safetensors --data.seed 2":
        assert zoo(f"{test} {source}") == 1
        assert "--other_data" in capsys.readouterr().err
    assert zoo(f"{test} model.safetensors --data.seed 1 --other_data --out meant") == 0
    assert score_in("meant") == score_in("same")


def test_a_source_of_format_1_is_scored_on_the_split_of_its_time():
    recipe = load_recipe("cifar10/convnet").overridden({"pretrained": "cifar10/convnet"})
    assert with_source(recipe, is_scored=True).config["data"]["split"] == "random"
    assert "split" not in with_source(recipe).config["data"]


def test_a_table_keeps_the_models_classes_and_refuses_what_it_has_not_seen():
    table("t.csv", classes="abc")
    other = table("other.csv", seed=1, classes="bc")
    data = like(Table("t.csv"), Table("other.csv"))
    assert [data.description.class_names[y] for y in data.source.y] == other.y.tolist()
    assert data.description.sizes["out_features"] == 3
    for changes, message in (
        ({"classes": "ad"}, "not on 'd'"),
        ({"classes": "ab", "kinds": "ps"}, "holds 's'"),
        ({}, "trained for classification"),
    ):
        table("other.csv", **changes)
        with pytest.raises(DataError, match=message):
            _ = like(Table("t.csv"), Table("other.csv")).splits


def test_images_and_tensors_take_the_models_statistics_and_classes():
    few = like(full := Digits(), Digits(max_train_samples=5))
    assert torch.equal(few.splits.tests["test"][0][0], full.splits.tests["test"][0][0])

    def named(offset, classes):
        x = torch.arange(40.0, dtype=torch.float64).sin()[:, None] + offset
        samples = TensorDataset(x, torch.arange(40) % len(classes))
        samples.classes = classes
        return Tensors(samples)

    data = like(named(1e9, ["a", "b", "c"]), named(1e9 + 50, ["a", "c"]))
    x, y = data.splits.train.__getitems__(list(range(20)))
    assert x.mean() == pytest.approx(50, abs=1)
    assert set(y.tolist()) == {0, 2}


def write_cloud(path, seed, level, labels):
    rng = np.random.default_rng(seed)
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = rng.random((40, 3)), level + rng.random(40) / 100, np.resize(labels, 40)
    np.savetxt(path, np.column_stack(columns), header="x y z warmth label", comments="")


def test_clouds_take_the_models_features_and_classes():
    for root, classes, level in ("one", [1, 2, 3], 0), ("two", [1, 3], 1):
        for seed in range(12):
            name = classes[seed % len(classes)]
            write_cloud(Path(root, f"c{name}", f"{seed}.txt"), seed, level, classes)
    options = {"features": ["warmth"], "cache_dir": "cache"}
    for kind in CloudFolder, LabelledScans:
        trained = kind(root="one", **options)
        samples = like(trained, kind(root="two", **options)).splits.train
        assert samples[0].x.mean() == pytest.approx(1 / trained.feature_std[0], rel=0.02)
        assert set(torch.cat([samples[i].y for i in range(len(samples))]).tolist()) == {0, 2}


def test_functions_keep_the_models_domain_and_modes_or_are_refused():
    def pairs(name, count, **options):
        values = np.random.default_rng(count).normal(size=(20, count))
        np.savez(name, f=values, u=values.cumsum(1))
        return FunctionPairs(name, inputs="f", targets="u", **options)

    placed = pairs("a.npz", 8, spacing="closed")
    assert like(placed, pairs("b.npz", 32, spacing="closed")).resolutions == [[8], [8]]
    for trained, options, message in (
        (pairs("a.npz", 8), {}, "trained without coordinates"),
        (placed, {}, "has no coordinates"),
        (placed, {"spacing": "closed", "domain": [[0, 0.5]]}, "lies on"),
    ):
        with pytest.raises(DataError, match=message):
            _ = like(trained, pairs("b.npz", 32, **options)).splits


def test_other_data_is_refused_where_the_checkpoint_holds_no_preparation(capsys):
    table("t.csv")
    table("other.csv", seed=1)
    assert zoo(f"fit {TABLE} --data.path t.csv --data.transform torch.tanh --out run") == 0
    assert zoo("test run") == 0
    assert zoo("test run --data.path other.csv") == 1
    assert "how its own were prepared" in capsys.readouterr().err


def test_colours_are_brought_to_the_models_scale():
    def factor(own):
        trained = {"colour": [255, 250]}
        return on_one_scale([Path("a")], np.array([[own]]), ["red"], None, trained)[0].item()

    assert factor([65535, 60000]) == pytest.approx(1 / 257)
    assert factor([0, 200]) == 1
    with pytest.raises(DataError, match="trained on values of colour"):
        factor([0, 4000])
