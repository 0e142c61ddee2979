"""A twin by features in a comparison: its choice, its batches, and its name in every output."""

import json
import logging
import weakref
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

import datamodules
import zoo
from scripts.pretrained import with_earlier
from tests.training.mishaps import zoo as command
from zoo.comparison import experiment
from zoo.comparison.predictors import twin as twin_module
from zoo.inference.features import expansion
from zoo.inference.predictor import TwinPredictor
from zoo.inference.solvers import SolverOptions, auto
from zoo.tasks import Classification, KernelBaseline
from zoo.tasks.twin_examples import Examples, examples_of

pytestmark = pytest.mark.filterwarnings("ignore")

FEW = "digits/continuous-mlp --data.max_train_samples 100 --data.max_test_samples 20"
FEATURES = "--twin.solver features --twin.n_components 16"


@pytest.fixture(autouse=True)
def without_pictures(monkeypatch, tmp_path):
    monkeypatch.setattr(experiment, "draw", lambda *_: [])
    monkeypatch.chdir(tmp_path)


def results(folder="a"):
    return json.loads(Path(folder, "results.json").read_text())


def test_every_table_file_and_log_names_the_method(capsys, caplog):
    with caplog.at_level(logging.INFO, "zoo"):
        assert command(f"compare {FEW} {FEATURES} --predictors nngp --out a") == 0
    assert "approximate, by features of rank 16, in " in caplog.text
    (row,) = results()["rows"]
    assert (row["method"], row["approximate"], row["n_components"]) == ("features", True, 16)
    assert 0 < row["centred_error"] < 1
    assert 0 <= row["val_half_rank"] <= 1
    part, paper = Path("a/digits-continuous-mlp"), Path("a/paper")
    tables = [paper / "results.csv", *paper.glob("*.tex"), Path("a/report.html")]
    assert len(tables) == 5
    for text in capsys.readouterr().out, *map(Path.read_text, tables):
        assert "NNGP (features)" in text.replace(r"\\", " ")  # a long heading takes two lines
    assert np.load(part / "predictions/nngp.npz")["method"] == "features"
    assert zoo.load(part / "nngp.safetensors").model.method == "features"


def test_half_the_rank_is_scored_by_the_tasks_metric(monkeypatch):
    x, solved = torch.randn(200, 4), []
    monkeypatch.setattr(twin_module.Twin, "save", lambda twin: solved.append(twin))
    model = zoo.models.MLP(4, 1, width=32)
    twin = {"solver": "features", "n_components": 32}
    rows = zoo.compare(model, (x, x[:, 0].sin()), predictors="ntk,nngp", twin=twin)
    data = solved[0].setup.data
    batch = next(iter(data.loader(data.splits.val)))
    for variant, (_, row) in zip(solved[0].variants(), rows.iterrows(), strict=True):
        for column, is_half in ("val", False), ("val_half_rank", True):
            errors = variant.predict(batch, is_half).flatten() - batch[1].flatten()
            assert row[column] == pytest.approx(errors.square().mean().sqrt().item(), rel=1e-4)
        assert row["val"] != row["val_half_rank"]


def test_a_users_network_gets_its_own_twin_on_all_samples_and_no_matched_row(monkeypatch):
    x = torch.randn(300, 4)
    model = zoo.models.MLP(4, 1, width=32)
    options = {"trainer": {"max_epochs": 1}, "twin": {"n_components": 8}}
    monkeypatch.setattr(auto, "AFFORDABLE", 0)
    rows = zoo.compare(model, (x, x[:, 0]), **options)
    assert rows.label.tolist() == ["network", "NTK (features)", "NNGP (features)"]
    assert (rows.train_samples.tolist(), rows.matched.all()) == ([216] * 3, True)
    rows = zoo.compare(model, (x, x[:, 0]), predictors="ntk", **{"twin.exact": True})
    assert rows.method.tolist() == ["exact"]


@pytest.mark.parametrize(("first", "method"), [(0, "features"), (1e9, "exact")])
def test_a_run_keeps_its_method_after_a_failure(first, method, monkeypatch):
    words = f"compare {FEW} --predictors ntk --twin.n_components 8 --out a"
    with monkeypatch.context() as patch:
        patch.setattr(auto, "AFFORDABLE", first)
        patch.setattr(twin_module.Twin, "fit", lambda _: 1 / 0)
        assert command(words) == 1
    monkeypatch.setattr(auto, "AFFORDABLE", 1e9 - first)
    assert command(words) == 0
    assert results()["rows"][0]["method"] == method


def test_another_rank_solves_the_twin_again_and_keeps_the_network():
    words = f"compare {FEW} --model.width 8 --trainer.max_epochs 1 {FEATURES} --out a"
    assert command(words) == 0
    trained = (file := Path("a/digits-continuous-mlp/network/final.ckpt")).stat().st_mtime_ns
    assert command(f"{words} --twin.n_components 24") == 0
    assert [row.get("n_components") for row in results()["rows"]] == [None, 24, 24]
    assert file.stat().st_mtime_ns == trained


def test_a_long_twin_scores_some_of_its_training_samples(monkeypatch):
    monkeypatch.setattr(twin_module, "_SCORING_SECONDS", 0)
    assert command(f"compare {FEW} {FEATURES} --predictors ntk --out a") == 0
    assert results()["rows"][0]["train_scored"] == 5
    assert "train score is that of 5 samples" in json.dumps(results()["notes"])


def test_explain_and_widths_start_from_features():
    words = f"compare {FEW} {FEATURES} --model.width 8 --trainer.max_epochs 1 --out a"
    assert command(f"{words} --explain --iterations 3 --widths 8 12") == 0
    assert results()["steps"][0]["label"] == "infinite NTK (features)"
    assert [row["method"] for row in results()["widths"]] == ["features"] * 2
    assert "approximate (features)" in Path("a/report.html").read_text()


def test_class_weights_move_the_twin_to_the_rare_class_or_are_said_to_be_left_out():
    x = torch.randn(400, 2)
    y = (x[:, 0] + torch.randn(400) > 1.5).long()
    model = zoo.models.MLP(2, 2, width=32)
    task, rare = Classification(model, 2, class_weights=[1, 20]), {}
    for name, twin in {"a": {}, "b": {"exact": True}, "c": {"class_weights": False}}.items():
        zoo.compare(task, (x, y), out=name, predictors="nngp", twin=twin | {"n_components": 16})
        file = np.load(f"{name}/MLP/predictions/nngp.npz")
        rare[name] = file["predictions"].argmax(1).sum()
        assert ("class weights" in json.dumps(results(name)["notes"])) == (name == "b")
    assert rare["a"] > 2 * rare["b"] == 2 * rare["c"]


def test_a_weighted_model_without_features_keeps_its_exact_twin():
    class Recurrent(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cell, self.head = torch.nn.RNN(2, 64, batch_first=True), torch.nn.Linear(64, 2)

        def forward(self, x):
            return self.head(self.cell(x)[0][:, -1])

    x, task = torch.randn(30, 2, 2), Classification(Recurrent(), 2, class_weights=[1, 3])
    rows = zoo.compare(task, (x, (x[:, 1, 0] > 0).long()), out="a", predictors="ntk")
    assert rows.method.tolist() == ["exact"]
    assert "none of the loss's class weights" in json.dumps(results()["notes"])


def test_the_first_step_is_unweighted_as_those_that_it_is_compared_with():
    x = torch.randn(200, 2)
    data, model = (x, (x[:, 0] + torch.randn(200) > 1).long()), zoo.models.MLP(2, 2, width=32)
    task, options = Classification(model, 2, class_weights=[1, 20]), {"twin.n_components": 16}
    plain = zoo.compare(task, data, predictors="ntk", **{"twin.class_weights": False})
    options |= {"trainer.max_epochs": 1, "predictors": "network,ntk"}
    rows = zoo.compare(task, data, out="a", explain=True, iterations=2, **options)
    step = results()["steps"][0]
    assert (step["label"], step["test"]) == ("infinite NTK", pytest.approx(plain.test[0]))
    assert rows.test[1] < plain.test[0]


def test_a_batch_is_predicted_in_parts(monkeypatch):
    x, sizes = torch.randn(40, 3), []
    options = SolverOptions("features", n_components=8)
    twin = TwinPredictor(zoo.infinite_width(zoo.models.MLP(3, 1)), ["ntk"], 0.1, options)
    twin.fit([(x, x[:, :1])], [])
    expected, design = twin.regressor("ntk").predict(x), expansion.FeatureExpansion.design
    monkeypatch.setattr(expansion, "DESIGN_ENTRIES", 100)
    monkeypatch.setattr(
        expansion.FeatureExpansion, "design", lambda e, x: sizes.append(len(x)) or design(e, x)
    )
    torch.testing.assert_close(twin.predict("ntk", x), expected)
    assert max(sizes) <= 100 / 8


def test_copies_are_the_datas_own_augmentation_and_the_same_at_every_reading():
    x, y = torch.randn(50, 3), torch.randint(2, (50,))
    data = datamodules.Tensors((x, y), batch_size=8, train_transform=lambda x: x + torch.rand(()))
    task = Classification(zoo.models.MLP(3, 2, width=32), 2)
    splits = KernelBaseline(task, copies=2)._splits(data)
    own, first, second = (torch.cat([x for x, _ in s]) for s in (splits.train, *splits.copies))
    assert ((first > own) & (first < own + 1) & (first != second)).all()
    assert torch.equal(splits.copies[1][1::2][1][0], second[24:32])
    with pytest.raises(ValueError, match="draws none"):
        KernelBaseline(task, copies=1).plan(datamodules.Tensors((x, y)))
    with pytest.raises(ValueError, match="takes no copies"):
        KernelBaseline(task, copies=1, exact=True)


def test_a_fit_holds_few_batches_at_a_time(monkeypatch):
    x, alive, most = torch.randn(12_000, 3), weakref.WeakValueDictionary(), []
    task = zoo.tasks.Regression(zoo.models.MLP(3, 1, width=32))
    example = task.twin_example

    def counted(batch):
        alive[len(most)] = (found := example(batch))[0]
        most.append(len(alive))
        return found

    monkeypatch.setattr(task, "twin_example", counted)
    loader = DataLoader(TensorDataset(x, x[:, :1]), batch_size=300, shuffle=True)
    assert isinstance(examples_of(loader, counted), Examples)
    twin = KernelBaseline(task, solver="features", n_components=8)
    pl.Trainer(logger=False, enable_checkpointing=False, enable_progress_bar=False).fit(
        twin, loader
    )
    assert max(most) < 20 < 40 < len(most)


def test_a_card_keeps_the_rows_that_a_run_has_not_replaced():
    def card(*labels, **columns):
        rows = [
            {"label": name, "predictor": name.split()[-1].lower(), **columns} for name in labels
        ]
        return {"rows": rows, "notes": list(labels[-1:])}

    old = card("network", "matched network", "NTK", "NNGP")
    one = with_earlier(card("NNGP", new=1), old)
    both = with_earlier(card("NTK", new=2), one)
    assert [(row["label"], row.get("new")) for row in one["rows"]] == [
        ("network", None),
        ("NNGP", 1),
    ]
    assert pd.DataFrame(both["rows"]).new.tolist()[1:] == [2, 1]
    assert both["notes"] == ["NTK", "NNGP"]
