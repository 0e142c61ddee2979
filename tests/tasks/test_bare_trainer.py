"""Tasks, datamodules and twins under a user's own Trainer."""

from functools import partial

import pytest
import torch
from pytorch_lightning import LightningModule, Trainer
from pytorch_lightning.callbacks import EMAWeightAveraging, LambdaCallback
from torch.utils.data import DataLoader, TensorDataset

import zoo
from datamodules import Digits, Tensors
from zoo.tasks import Classification, KernelBaseline, Regression


def trainer(**options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    return Trainer(**quiet, enable_model_summary=False, accelerator="cpu", **options)


def test_the_logged_accuracy_is_that_of_a_plain_loop():
    task, data = zoo.from_recipe("digits/continuous-mlp", model={"width": 32})
    trainer(max_epochs=3).fit(task, data)
    (scores,) = trainer().test(task, data, verbose=False)
    right = torch.cat([task(x).argmax(1) == y for x, y in data.test_dataloader()])
    assert scores["test_accuracy"] == pytest.approx(right.float().mean().item())
    assert scores["test_accuracy"] > 0.7


def test_the_twin_goes_through_the_same_trainer_and_stops_by_itself():
    task, data = zoo.from_recipe("digits/continuous-mlp", data={"max_train_samples": 200})
    twin, solver = KernelBaseline(task, "nngp"), trainer(max_epochs=50)
    solver.fit(twin, data)
    assert solver.current_epoch == 1
    assert solver.callback_metrics["val_accuracy"] > 0.8
    assert solver.test(twin, data, verbose=False)[0]["test_accuracy"] > 0.85


def test_a_twin_predicts_the_same_under_mixed_precision():
    task, data = zoo.from_recipe("digits/continuous-mlp", data={"max_train_samples": 60})
    predictions = []
    for precision in ("32-true", "bf16-mixed"):
        twin, solver = KernelBaseline(task), trainer(max_epochs=1, precision=precision)
        solver.fit(twin, data)
        predictions.append(torch.cat(solver.predict(twin, data)))
    assert predictions[0].shape == (360, 10)
    assert torch.equal(*predictions)


def test_from_recipe_refuses_keys_that_it_would_ignore():
    with pytest.raises(ValueError, match="'trainer' would have no effect"):
        zoo.from_recipe("digits/convnet", trainer={"max_epochs": 1})


def test_the_twin_takes_plain_loaders():
    x = torch.randn(20, 3)
    loader = DataLoader(TensorDataset(x, x.sum(1)), 6, shuffle=True)
    twin = KernelBaseline(Regression(zoo.models.MLP(3, 1)), ridge=0)
    trainer(max_epochs=1).fit(twin, loader)
    assert trainer().test(twin, loader, verbose=False)[0]["test_rmse"] < 1e-4


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"warmup": 0.5}, [0.5, 1, 1, 0.5]),
        ({"schedule": "constant", "warmup": 0}, [1, 1, 1, 1]),
        (
            {"schedule": partial(torch.optim.lr_scheduler.ExponentialLR, gamma=0.1)},
            [1, 1, 0.1, 0.1],
        ),
    ],
)
def test_the_schedule_sets_each_steps_learning_rate(options, expected):
    rates = []
    record = LambdaCallback(
        on_train_batch_start=lambda t, *_: rates.append(t.optimizers[0].param_groups[0]["lr"])
    )
    optimizer = partial(torch.optim.SGD, lr=0.01)
    task = Classification(zoo.models.MLP(64, 10, 4), optimizer=optimizer, **options)
    data = Digits(view="vector", max_train_samples=8, batch_size=4)
    trainer(max_epochs=2, callbacks=record).fit(task, data)
    assert rates == pytest.approx([0.01 * rate for rate in expected])


def offset_data(offset):
    x = torch.randn(40, 3)
    return Tensors((x, offset + 100 * x[:, 0]))


def test_a_task_takes_the_statistics_that_it_was_not_given_and_keeps_them_once_trained():
    data, task = offset_data(5e4), Regression(zoo.models.MLP(3, 1, 8), target_std=7.0)
    trainer(max_epochs=1, callbacks=EMAWeightAveraging()).fit(task, data)
    mean = data.description.task_arguments["target_mean"]
    assert (task.target_mean.tolist(), task.target_std.item()) == (pytest.approx(mean), 7)

    loaded = Regression(zoo.models.MLP(3, 1, 8))
    loaded.load_state_dict(dict(task.state_dict()))
    for trained in task, loaded:
        trainer(max_epochs=1).fit(trained, offset_data(0))
        assert trained.target_mean.tolist() == pytest.approx(mean)


def test_weights_that_were_trained_on_plain_loaders_stay_in_raw_units():
    data, task = offset_data(5e4), Regression(zoo.models.MLP(3, 1, 8))
    trainer(max_epochs=1).fit(task, DataLoader(list(data.splits.train), 8))
    trainer().test(task, data, verbose=False)
    assert (task.target_mean.item(), task.target_std.item()) == (0, 1)


@pytest.mark.parametrize(
    ("recipe", "options"),
    [
        ("digits/continuous-mlp", {"model.width": 8}),
        ("antiderivative/operator", {}),
    ],
)
def test_the_twin_of_a_task_built_by_hand_is_that_of_its_recipe(recipe, options):
    task, data = zoo.from_recipe(recipe, data={"max_train_samples": 30}, **options)
    batch, predictions = next(iter(data.val_dataloader())), []
    for twin in KernelBaseline(task), KernelBaseline(type(task)(task.model)):
        trainer(max_epochs=1).fit(twin, data)
        predictions.append(twin.predict(batch))
    torch.testing.assert_close(*predictions)


def test_a_regression_checkpoint_predicts_in_the_datas_units():
    trained = Regression(zoo.models.MLP(3, 2), [1e6, -4.0], [10.0, 0.1])
    fresh = Regression(zoo.models.MLP(3, 2))
    fresh.load_state_dict(trained.state_dict())
    x = torch.randn(5, 3)
    expected = trained.model(x).double() * torch.tensor([10.0, 0.1]) + torch.tensor([1e6, -4.0])
    torch.testing.assert_close(fresh(x), expected)


def test_a_checkpoint_of_a_newer_format_is_refused():
    with pytest.raises(ValueError, match="format 99"):
        Regression(zoo.models.MLP(3, 1)).on_load_checkpoint({"zoo_version": 99})


def test_our_datamodules_training_loader_gives_its_statistics_and_no_other_loader_does():
    x = torch.randn(30, 3)
    data = Tensors((x, 100 + x.sum(1)))
    for loader, mean in (data.train_dataloader(), 100), (data.test_dataloader(), 0):
        trainer(max_epochs=1).fit(task := Regression(torch.nn.Linear(3, 1)), loader)
        assert task.target_mean.item() == pytest.approx(mean, abs=2)
        assert bool(task.trained_on.preparation) == bool(mean)


def test_a_modules_own_loss_may_not_broadcast_its_targets(in_scratch):
    class Own(LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 1)

        def forward(self, x):
            return self.layer(x).squeeze(1)

        def training_step(self, batch):
            return torch.nn.functional.mse_loss(self(batch[0]), batch[1])

    x = torch.randn(30, 3)
    with pytest.raises(ValueError, match="compares each output with every target"):
        zoo.compare(Own(), Tensors((x, x[:, :1])), predictors=["network"])
