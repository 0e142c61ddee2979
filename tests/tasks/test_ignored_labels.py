"""A label that the loss ignores counts in no score and no twin."""

from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch_geometric.data import Data

import zoo
from datamodules import Tensors
from zoo.tasks import Classification, Segmentation

LOSSES = [
    lambda index: nn.CrossEntropyLoss(ignore_index=index),
    lambda index: partial(F.cross_entropy, ignore_index=index),
    lambda index: lambda logits, y: F.cross_entropy(logits, y, ignore_index=index),
]


def scores(task, logits, batch):
    with torch.inference_mode():
        task.update_metric(metric := task.new_metric(), logits, batch)
    return {name: float(value) for name, value in metric.compute().items()}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("index", [2, -100, 255])
def test_scores_and_the_twins_targets_leave_them_out(loss, index):
    y, logits = torch.tensor([0, 1, index, 1, index]), torch.eye(3)[[0, 1, 0, 0, 1]]
    classifier = Classification(nn.Linear(1, 3), 3, loss=loss(index))
    assert scores(classifier, logits, (None, y))["accuracy"] == pytest.approx(2 / 3)
    segmenter = Segmentation(nn.Linear(1, 3), 3, mean_over="all", loss=loss(index))
    cloud = Data(pos=torch.zeros(5, 3), y=y)
    found = scores(segmenter, logits, cloud)
    assert found["accuracy"] == pytest.approx(2 / 3)
    assert found["miou"] == pytest.approx((1 / 2 + 1 / 2) / (2 if index == 2 else 3))
    for task, batch in (classifier, (None, y)), (segmenter, cloud):
        assert task.twin_example(batch)[1].isnan().all(1).tolist() == (y == index).tolist()


def test_a_label_that_is_neither_a_class_nor_ignored_is_still_refused():
    task = Segmentation(nn.Linear(1, 3), 3, loss=LOSSES[2](255))
    with pytest.raises(ValueError, match="has the label 7"):
        task.twin_example(Data(pos=torch.zeros(2, 3), y=torch.tensor([255, 7])))


def test_the_twin_is_the_one_of_the_other_samples(in_scratch, monkeypatch):
    monkeypatch.setattr("zoo.comparison.experiment.draw", lambda *_: [])
    x, y = torch.randn(60, 4), torch.arange(60) % 3
    task = Classification(zoo.models.MLP(4, 3), loss=nn.CrossEntropyLoss(ignore_index=0))
    data = Tensors((x[:40], y[:40]), (x[40:], y[40:]), val_fraction=0)
    rows = zoo.compare(task, data, predictors=["ntk"], twin={"ridge": 0.01}, out="out")
    train, test = (torch.arange(60)[part][y[part] != 0] for part in (slice(40), slice(40, 60)))
    twin = zoo.KernelRegressor(zoo.infinite_width(task.model), ridge=0.01)
    expected = twin.fit(x[train], F.one_hot(y[train], 3) - 1 / 3).predict(x[test])
    found = zoo.load("out/MLP/ntk.safetensors")(x[test])
    torch.testing.assert_close(found.double(), expected.double(), atol=1e-4, rtol=0)
    assert rows["test"][0] == pytest.approx((expected.argmax(1) == y[test]).double().mean())


def test_a_loaded_task_still_ignores_them(tmp_path):
    task = Classification(zoo.models.MLP(4, 3), 3, loss=nn.CrossEntropyLoss(ignore_index=0))
    zoo.save(task, tmp_path / "model.safetensors")
    loaded = zoo.load(tmp_path / "model.safetensors").task
    assert scores(loaded, torch.eye(3)[[1, 1]], (None, torch.tensor([0, 1])))["accuracy"] == 1
