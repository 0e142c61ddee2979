"""A network that ends with a softmax or a sigmoid, beside the twin of its logits."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

import zoo
from datamodules import Tensors
from tests.comparison.test_given import X


@pytest.fixture(autouse=True)
def _without_pictures(monkeypatch, in_scratch):
    monkeypatch.setattr("zoo.comparison.experiment.draw", lambda *_: [])


def network(outputs, *link):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(X.shape[1], 32), nn.ReLU(), nn.Linear(32, outputs), *link)


def compared(model, y, out, **options):
    data = Tensors((X[:40], y[:40]), (X[40:], y[40:]), val_fraction=0.2)
    options = {"predictors": ["network", "ntk"], "trainer": {"max_epochs": 2}} | options
    rows = zoo.compare(model, data, out=out, **options)
    return rows, json.loads(Path(out, "results.json").read_text())


def test_a_softmax_is_trained_scored_and_explained_as_its_logits_are():
    labels, options = X[:, :3].argmax(1), {"explain": True, "iterations": 2}
    rows, results = compared(network(3, nn.Softmax(1)), labels, "linked", **options)
    plain, expected = compared(network(3), labels, "plain", **options)
    assert rows.test.tolist() == plain.test.tolist()
    assert any("ends with a softmax" in note["note"] for note in results["notes"])
    for key, part in (("test", "steps"), ("alignment", "drift")):
        ours, theirs = ([row[key] for row in found[part]] for found in (results, expected))
        assert ours == pytest.approx(theirs, abs=1e-4)
    linked = zoo.load("linked", model=network(3, nn.Softmax(1)))
    with torch.no_grad():
        probabilities = linked.model(X[:5]).amax(1).tolist()
    assert linked.predict(X[:5]).probability.tolist() == pytest.approx(probabilities)


def test_a_regression_that_ends_with_a_sigmoid_keeps_the_targets_units():
    y = X[:, 0].sigmoid()
    rows, _ = compared(network(1, nn.Sigmoid()), y, "linked")
    trained = zoo.load("linked", model=network(1, nn.Sigmoid()))
    with torch.no_grad():
        rmse = (trained.model(X[40:]).flatten() - y[40:]).square().mean().sqrt()
    assert rows.test[0] == pytest.approx(rmse.item(), rel=1e-4)
    plain, _ = compared(network(1), y, "plain", predictors=["ntk"])
    assert rows.test[1] == pytest.approx(plain.test[0], rel=1e-4)


def test_a_batch_norm_that_is_trained_on_batches_has_no_exact_twin():
    model = nn.Sequential(nn.Linear(12, 32), nn.BatchNorm1d(32), nn.ReLU(), nn.Linear(32, 1)).eval()
    assert zoo.infinite_width(model).method == "exact"
    with pytest.raises(zoo.NoTwinError, match="depends on its batch"):
        zoo.tasks.KernelBaseline(zoo.tasks.Regression(model))
