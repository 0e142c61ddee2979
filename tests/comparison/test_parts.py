"""The recipe's parts in `--explain`, against recipes that lack them."""

import json
from functools import partial

import pytest
import torch
from pytorch_lightning import LightningModule
from torch import nn

import zoo
from datamodules import Tensors
from zoo.report.pictures import files

X = torch.randn(90, 4, generator=torch.Generator().manual_seed(0))
LABELS, VALUES = X[:, :3].argmax(1), X[:, :1].sin()
OPTIONS = {"trainer": {"max_epochs": 2}, "predictors": ["network", "ntk"]}


@pytest.fixture(autouse=True)
def _no_pictures(monkeypatch):
    monkeypatch.setattr(files, "_saved", lambda *_, **__: b"")


def network(outputs, dropout=0.0):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Dropout(dropout), nn.Linear(32, outputs))


def data(y, **options):
    return Tensors((X[:50], y[:50]), (X[70:], y[70:]), (X[50:70], y[50:70]), **options)


def jitter(x):
    return x + torch.randn_like(x)


def explained(model, samples, **options):
    steps = zoo.compare(model, samples, explain=True, iterations=2, **OPTIONS, **options)
    return [step["label"].removeprefix("recipe's ") for step in steps.attrs["steps"][4:]]


def test_each_step_is_the_recipe_that_lacks_the_later_parts(tmp_path):
    def recipe(loss, decay=0.0, dropout=0.0, transform=None):
        optimizer = partial(torch.optim.AdamW, lr=0.02, weight_decay=decay)
        task = zoo.tasks.Classification(network(3, dropout), loss=loss, optimizer=optimizer)
        return task, data(LABELS, batch_size=10, train_transform=transform)

    smoothed = nn.CrossEntropyLoss(label_smoothing=0.3)
    labels = explained(*recipe(smoothed, 2.0, 0.5, jitter), out=tmp_path / "all")
    assert labels == ["optimiser", "loss", "regularisers", "augmentation"]
    assert smoothed.label_smoothing == 0.3
    for lacking, plain in {
        "loss-regularisers-augmentation": recipe(nn.MSELoss()),
        "regularisers-augmentation": recipe(nn.CrossEntropyLoss()),
        "augmentation": recipe(smoothed, 2.0, 0.5),
    }.items():
        zoo.compare(*plain, **OPTIONS | {"predictors": ["network"]}, out=tmp_path / lacking)
        files = f"all/*/network-without-{lacking}-seed-0", f"{lacking}/*/network"
        ours, theirs = (torch.load(next(tmp_path.glob(f"{f}/final.ckpt"))) for f in files)
        torch.testing.assert_close(ours["state_dict"], theirs["state_dict"])


class OwnStep(LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = network(1)

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return (self(batch[0]) - batch[1]).abs().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, weight_decay=0.1)


def test_a_part_that_is_absent_or_cannot_be_taken_out_trains_nothing(tmp_path):
    task = zoo.tasks.Regression(network(1), optimizer=torch.optim.Adam)
    assert explained(task, data(VALUES), out=tmp_path) == ["optimiser"]
    assert not list(tmp_path.glob("*/network-without*"))
    assert explained(OwnStep(), data(VALUES)) == ["optimiser and loss", "regularisers"]


def test_a_step_that_diverges_goes_with_the_next(tmp_path):
    """This rate suits a loss whose gradient is bounded."""
    optimizer = partial(torch.optim.SGD, lr=100.0)
    task = zoo.tasks.Regression(network(1), loss=_bounded, optimizer=optimizer)
    assert explained(task, data(VALUES, batch_size=5), out=tmp_path) == ["optimiser and loss"]
    notes = json.loads((tmp_path / "results.json").read_text())["notes"]
    assert "without loss, seed 0, diverges" in str(notes)


def _bounded(output, target):
    return (output - target).square().tanh().mean()
