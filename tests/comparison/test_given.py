"""`zoo.compare` uses a module's own training, a given task, and a datamodule's hooks."""

import copy
from functools import partial

import pytest
import pytorch_lightning as pl
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, IterableDataset, TensorDataset

import zoo
from datamodules import DataError, Tensors
from zoo.tasks import KernelBaseline, Regression
from zoo.tasks.metrics import SampleMean
from zoo.training.given import as_datamodule

X = torch.randn(60, 12, generator=torch.Generator().manual_seed(0))
Y = 5 + 2 * X[:, 0]
PARTS = (X[:40], Y[:40]), (X[40:], Y[40:])
NETWORK = {"predictors": ["network"], "trainer": {"max_epochs": 3}}
QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


@pytest.fixture(autouse=True)
def _without_pictures(monkeypatch, in_scratch):
    monkeypatch.setattr("zoo.comparison.experiment.draw", lambda *_: [])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(12, 32), nn.ReLU(), nn.Linear(32, 1))


def rmse(predicted, y=Y[40:]):
    return (predicted.flatten() - y).square().mean().sqrt().item()


class Own(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        loss = (self(batch[0]).squeeze(1) - batch[1]).abs().mean()  # it needs y as [n]
        self.log("own_loss", loss, on_step=False, on_epoch=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("own_error", F.l1_loss(self(batch[0]).squeeze(1), batch[1]))

    def on_before_optimizer_step(self, optimizer):
        self.net[0].bias.grad.zero_()

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), 0.1)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]


class Manual(Own):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.optimizers().zero_grad()
        self.manual_backward(super().training_step(batch))
        self.optimizers().step()

    def on_train_epoch_end(self):
        self.lr_schedulers().step()


class Loaders(pl.LightningDataModule):
    def __init__(self, x=X, y=Y):
        super().__init__()
        self.sets = [TensorDataset(x[s], y[s]) for s in (slice(30), slice(30, 40), slice(40, 60))]

    def train_dataloader(self):
        return DataLoader(self.sets[0], 30)

    def val_dataloader(self):
        return DataLoader(self.sets[1], 30)

    def test_dataloader(self):
        return DataLoader(self.sets[2], 30)


@pytest.mark.parametrize("cls", [Own, Manual])
def test_a_lightning_module_ends_as_under_a_trainer_of_its_own(cls, tmp_path):
    pl.Trainer(max_epochs=3, **QUIET).fit(expected := cls(), Loaders())
    rows = zoo.compare(cls(), Loaders(), out="out", **NETWORK)
    assert rows.test[0] == pytest.approx(rmse(expected(X[40:])), rel=1e-4)
    assert rmse(zoo.load("out", model=cls())(X[40:])) == pytest.approx(rows.test[0], rel=1e-4)
    header = next(tmp_path.glob("out/*/network/metrics.csv")).read_text().splitlines()[0]
    assert {"own_loss", "own_error", "val_rmse"} <= set(header.split(","))


def test_a_modules_own_loss_gets_targets_in_the_shape_and_type_that_were_given():
    class Checked(Own):
        def training_step(self, batch):
            assert (batch[1].ndim, batch[1].dtype) == (1, torch.float32)
            return super().training_step(batch)

    assert zoo.compare(Checked(), (X.numpy(), Y.double().numpy()), **NETWORK).steps[0] == 3


def test_the_twin_of_a_lightning_module_is_that_of_its_network():
    own, plain = (zoo.compare(model, PARTS, predictors=["ntk"]) for model in (Own(), network()))
    assert own.test[0] == pytest.approx(plain.test[0], rel=1e-4)


class HitRate(Regression):
    metric = "hit_rate"

    def update_metric(self, metric, prediction, batch):
        metric.update((prediction - batch[1]).abs().flatten() < 1)

    def new_metric(self):
        return SampleMean(self.metric)


def test_a_task_keeps_its_loss_optimiser_and_metric():
    task = HitRate(network(), loss=nn.L1Loss(), optimizer=partial(torch.optim.SGD, lr=0.5))
    data, expected = Tensors(*PARTS), copy.deepcopy(task)
    pl.Trainer(max_epochs=3, **QUIET).fit(expected, data)
    rows = zoo.compare(task, data, trainer={"max_epochs": 3}, out="out")
    assert set(rows.metric) == {"hit_rate"}
    torch.testing.assert_close(zoo.load("out", model=network())(X), expected(X))
    assert rows.test[0] == ((expected(X[40:]).flatten() - Y[40:]).abs() < 1).double().mean()
    with pytest.raises(ValueError, match="does not apply to your own task"):
        zoo.compare(task, data, task={"warmup": 0.5})


class Unscaling:
    """Each of Lightning's three hooks undoes a part of what spoils the samples."""

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return batch[0] - 7, batch[1]

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return (batch[0] / 4).to(device), batch[1].to(device)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0], batch[1] / 100


class HookedLoaders(Unscaling, Loaders):
    pass


class HookedTensors(Unscaling, Tensors):
    pass


class HookedTask(Unscaling, Regression):
    pass


def as_tensors(cls, x, y):
    return cls(*(samples.tensors for samples in Loaders(x, y).sets[::2]), Loaders(x, y).sets[1])


def test_hooks_on_batches_serve_the_network_the_twin_and_the_scores():
    options, spoilt = (
        {"trainer": {"max_epochs": 2}, "predictors": ["network", "ntk"]},
        (4 * X + 7, 100 * Y),
    )
    expected = zoo.compare(network(), Loaders(), **options).test.tolist()
    for subject, data in (
        (network(), HookedLoaders(*spoilt)),
        (network(), as_tensors(HookedTensors, *spoilt)),
        (HookedTask(network()), as_tensors(Tensors, *spoilt)),
    ):
        assert zoo.compare(subject, data, **options).test.tolist() == pytest.approx(expected, 1e-3)

    twin, trainer = KernelBaseline(Regression(network())), pl.Trainer(max_epochs=1, **QUIET)
    trainer.fit(twin, data := as_tensors(HookedTensors, *spoilt))
    assert trainer.test(twin, data, verbose=False)[0]["test_rmse"] == pytest.approx(
        expected[1], 1e-3
    )
    assert zoo.TrainedModel.of(twin).preparation is None


class Jittered(Dataset):
    def __len__(self):
        return 30

    def __getitem__(self, index):
        return X[index] + 0.01 * torch.randn(12), Y[index]


class JitteringHook(Loaders):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] + 0.01 * torch.randn_like(batch[0]) * self.trainer.training, batch[1]


def with_jittered_samples():
    data = Loaders()
    data.sets[0] = Jittered()
    return data


@pytest.mark.parametrize("given", [Jittered, JitteringHook, with_jittered_samples])
def test_augmentation_is_drawn_anew_for_each_epoch_of_the_training_samples(given):
    data = as_datamodule(given())
    epochs = [next(iter(data.train_dataloader())) for _ in range(2)]
    first, second = (x[y[:, 0].argsort()] for x, y in epochs)
    assert 0 < (first - second).abs().mean() < 0.02
    rows = data.splits.train.rows
    torch.testing.assert_close(first, X[rows][Y[rows].argsort()], atol=0.1, rtol=0)
    if given is JitteringHook:
        assert torch.equal(next(iter(data.loader(data.splits.train)))[0], X[rows])


def test_a_stream_that_cannot_be_drawn_anew_is_refused():
    class Stream(IterableDataset):
        def __iter__(self):
            return ((x + torch.randn(12), y) for x, y in zip(X, Y, strict=True))

    data = Loaders()
    data.sets[0] = Stream()
    with pytest.raises(DataError, match="other samples on each pass"):
        as_datamodule(data)


def test_a_test_loader_that_lacks_a_class_keeps_the_training_labels():
    data = Loaders(X, torch.arange(60) % 3)
    data.sets[2] = TensorDataset(X[40:42], torch.tensor([0, 1]))
    data.sets[0].classes, data.sets[2].classes = ["a", "b", "c"], ["b", "c"]
    assert next(iter(as_datamodule(data).test_dataloader()))[1].tolist() == [1, 2]


def test_float64_targets_on_a_large_offset_keep_their_digits():
    near, far = (
        zoo.compare(network(), (X, offset + Y.double()), trainer={"max_epochs": 2}, out=name)
        for name, offset in {"near": 0, "far": 1.7e9}.items()
    )
    assert far.test.tolist() == pytest.approx(near.test.tolist(), rel=1e-3)
    for file in "", "/Sequential/ntk.safetensors":
        near, far = (zoo.load(n + file, model=network()).predict(X) for n in ("near", "far"))
        assert (far.predicted_target - 1.7e9).tolist() == pytest.approx(
            near.predicted_target, abs=1e-3
        )
    by_hand = Regression(network(), 1.7e9, 2.0)
    torch.testing.assert_close((by_hand(X) - 1.7e9).float(), 2 * by_hand.model(X))
