"""A network with one output for labels 0 and 1, and the targets that a module's own step gets."""

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

import zoo
from datamodules import Tensors
from tests.comparison.test_given import NETWORK, QUIET, Own, X, network
from zoo.tasks import Classification, Regression
from zoo.training.outputs import settle_task

LABELS = (X[:, 0] + X[:, 1] > 0).float()
BCE = F.binary_cross_entropy_with_logits


@pytest.fixture(autouse=True)
def _without_pictures(monkeypatch, in_scratch):
    monkeypatch.setattr("zoo.comparison.experiment.draw", lambda *_: [])


class Stepped(pl.LightningModule):
    def __init__(self, loss=BCE, end=torch.clone, outputs=1):
        super().__init__()
        self.net, self.loss, self.end = network(), loss, end
        self.net[2] = nn.Linear(32, outputs)

    def forward(self, x):
        return self.end(self.net(x))

    def training_step(self, batch):
        return self.loss(self.net(batch[0]).squeeze(1), batch[1].float())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


class ManuallyStepped(Stepped):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()


def parts(y):
    return Tensors((X[:40], y[:40]), (X[40:], y[40:]), val_fraction=0)


def accuracy(logits):
    return ((logits.flatten() > 0) == LABELS[40:]).double().mean().item()


def test_a_logit_that_is_trained_by_cross_entropy_is_scored_by_accuracy():
    loader = DataLoader(TensorDataset(X[:40], LABELS[:40]), 40)
    pl.Trainer(max_epochs=3, **QUIET).fit(expected := Stepped(), loader)
    rows = zoo.compare(Stepped(), parts(LABELS), trainer={"max_epochs": 3}, out="out")
    assert set(rows.metric) == {"accuracy"}
    assert rows.test[0] == pytest.approx(accuracy(expected(X[40:])))
    predicted = zoo.load("out", model=Stepped()).predict(X).probability_1
    assert predicted.tolist() == pytest.approx(expected(X).sigmoid().flatten().tolist(), abs=1e-4)

    two = Stepped(outputs=2).net
    twins = zoo.compare(two, parts(LABELS.long()), predictors=["ntk", "nngp"], out="two")
    assert rows.test[1:].tolist() == twins.test.tolist()
    ours, theirs = (
        zoo.load(f"{folder}/ntk.safetensors", model=model).predict(X).drop(columns="label")
        for folder, model in (("out/Stepped", Stepped()), ("two/Sequential", two))
    )
    assert ours.to_numpy() == pytest.approx(theirs.to_numpy(), abs=1e-4)


def test_a_plain_module_trains_its_logit_on_the_labels_themselves():
    task = {"loss": nn.BCEWithLogitsLoss(), "schedule": "constant", "warmup": 0}
    rows = zoo.compare(network(), parts(LABELS), task=task, out="out", **NETWORK)
    optimizer = torch.optim.AdamW((expected := network()).parameters())
    for _ in range(3):
        optimizer.zero_grad()
        BCE(expected(X[:40])[:, 0], LABELS[:40]).backward()
        optimizer.step()
    torch.testing.assert_close(zoo.load("out", model=network()).model(X), expected(X))
    assert rows.test[0] == pytest.approx(accuracy(expected(X[40:])))


@pytest.mark.parametrize("labels", [LABELS, LABELS.long()])
@pytest.mark.parametrize(
    ("model", "loss", "output"),
    [
        (ManuallyStepped(), None, "logit"),
        (Stepped(lambda z, y: (F.softplus(z) - y * z).mean()), None, "logit"),
        (Stepped(lambda z, y: (1 - (2 * y - 1) * z).relu().mean()), None, "logit"),
        (Stepped(lambda z, y: BCE(z, 0.1 + 0.8 * y)), None, "logit"),
        (Stepped(end=torch.sigmoid), None, "probability"),
        (Stepped(F.mse_loss), None, None),
        (Stepped(lambda z, y: F.l1_loss(z / 2 + 0.5, y), lambda z: z / 2 + 0.5), None, None),
        (nn.Sequential(network(), nn.Sigmoid()), nn.BCELoss(), "probability"),
        (network(), BCE, "logit"),
        (network(), nn.HuberLoss(), None),
    ],
)
def test_the_loss_tells_what_the_output_is(model, loss, output, labels):
    data, found = settle_task(model, loss, parts(labels))
    assert (found, data.description.task) == (output, "classification" if output else "regression")


def test_an_output_that_cannot_be_told_is_refused_until_it_is_stated():
    with pytest.raises(ValueError, match="Nothing tells"):
        zoo.compare(Stepped(end=torch.tanh), parts(LABELS), **NETWORK)
    task = {"class_path": "Classification", "single_output": "logit"}
    rows = zoo.compare(Stepped(end=torch.tanh), parts(LABELS.long()), task=task, **NETWORK)
    assert rows.metric[0] == "accuracy"


def test_a_probability_is_cut_at_one_half():
    task = Classification(nn.Identity(), 2, single_output="probability")
    p, y = torch.tensor([0.2, 0.6, 0.4]), torch.tensor([0, 1, 1])
    torch.testing.assert_close(task(p).softmax(1)[:, 1], p)
    torch.testing.assert_close(task.loss_of(task(p), (p, y)), F.binary_cross_entropy(p, y.float()))


def test_logits_are_never_scored_as_if_they_were_the_targets():
    several = torch.stack([LABELS, 1 - LABELS], 1)
    for model, data in (
        (Stepped(), parts(X[:, 0].sigmoid())),
        (Stepped(outputs=2), parts(several)),
        (Stepped(F.cross_entropy, outputs=2), parts(several)),
        (Stepped(), Tensors((X, LABELS), task="regression")),
    ):
        with pytest.raises(ValueError, match="trained to give a logit"):
            settle_task(model, None, data)
    with pytest.raises(ValueError, match="single_output='logit'"):
        zoo.compare(Regression(network(), loss=nn.BCEWithLogitsLoss()), parts(LABELS))


@pytest.mark.parametrize(
    "y",
    [
        X[:, 0],
        X[:, :1],
        X[:, 0].double(),
        LABELS[:, None],
        LABELS.bool(),
        LABELS.int()[:, None],
        (9 * X[:, 0].abs()).long(),
    ],
)
def test_a_modules_steps_get_the_targets_as_they_were_given(y):
    class Checked(Stepped):
        def validation_step(self, batch):
            rows = (batch[0][:, None] == X).all(2).byte().argmax(1)
            torch.testing.assert_close(batch[1], y[rows])

        def training_step(self, batch):
            self.validation_step(batch)
            loss = BCE if y.max() == 1 else F.l1_loss
            return loss(self(batch[0]).flatten(), batch[1].flatten().float())

    rows = zoo.compare(Checked(), Tensors((X, y)), predictors=["network"], trainer={"max_steps": 1})
    assert rows.metric[0] == ("accuracy" if y.max() == 1 else "rmse")


def test_a_modules_hook_gets_them_so_and_has_the_last_word():
    class Unsqueezing(Own):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch[0], batch[1].unsqueeze(1)

        def training_step(self, batch, batch_idx=0):
            assert batch[1].shape[1:] == (1,)
            return F.mse_loss(self(batch[0]), batch[1])

        validation_step = training_step

    assert zoo.compare(Unsqueezing(), (X, X[:, 0]), **NETWORK).steps[0] == 3
