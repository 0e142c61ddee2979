"""An epoch's loss and score are counted late, and must not show what a subclass did meanwhile."""

from functools import partial

import pytest
import torch
from pytorch_lightning import Trainer
from torch import nn
from torch.utils.data import DataLoader

from zoo.tasks import OperatorRegression, Regression

pytestmark = pytest.mark.filterwarnings("ignore")


def logged(kind, model, batches):
    task = kind(model, optimizer=partial(torch.optim.SGD, lr=0.0))
    off = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
    trainer = Trainer(accelerator="cpu", max_epochs=1, enable_model_summary=False, **off)
    trainer.fit(task, DataLoader(batches, batch_size=None))
    return {name: float(value) for name, value in trainer.callback_metrics.items()}


def test_a_penalty_that_is_added_in_place_stays_out_of_the_logged_loss():
    class Penalised(Regression):
        def training_step(self, batch, batch_idx):
            loss = super().training_step(batch, batch_idx)
            loss += 100
            return loss

    model, x = nn.Linear(3, 1), torch.randn(2, 4, 3)
    scores = logged(Penalised, model, [(part, torch.zeros(4, 1)) for part in x])
    assert scores["train_loss"] == pytest.approx(model(x).square().mean().item())


def test_a_further_call_of_the_loss_is_not_taken_for_the_score():
    class WithMeans(OperatorRegression):
        def loss_of(self, prediction, batch):
            y, weights = self.weighted_targets(batch)
            whole = super().loss_of(prediction, batch)
            return whole + self.loss(prediction.mean(0, True), y.mean(0, True), weights)

    model, (x, y), t = nn.Conv1d(1, 1, 1), torch.randn(2, 4, 1, 8), torch.arange(8) / 8
    batch = {"values": x, "points": (t,), "queries": (t,)}, y, torch.full((1, 1, 8), 1 / 8)
    expected = ((model(x) - y).norm(dim=2) / y.norm(dim=2)).mean().item()
    assert logged(WithMeans, model, [batch])["train_relative_l2"] == pytest.approx(expected, 1e-5)
