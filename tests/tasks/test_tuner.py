"""A task's learning rate, Lightning's Tuner, and the hyperparameters that a logger gets."""

from functools import partial

import pytest
import torch
import yaml
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import LambdaCallback, LearningRateFinder
from pytorch_lightning.loggers import CSVLogger
from pytorch_lightning.tuner import Tuner

import zoo
from datamodules import Tensors
from zoo.tasks import Regression

pytestmark = pytest.mark.usefixtures("in_scratch")
X = torch.randn(100, 3, generator=torch.Generator().manual_seed(0))
SGD = partial(torch.optim.SGD, lr=0.01, momentum=0.5)


def data():
    return Tensors((X, X.sum(1)), batch_size=24)  # 72 training samples


def task(**options):
    return Regression(zoo.models.MLP(3, 1, width=8, depth=1), **{"optimizer": SGD} | options)


def trainer(*callbacks, **options):
    """It notes the rate of each step in `rates`."""
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    note = LambdaCallback(
        on_train_batch_start=lambda t, *_: t.rates.append(t.optimizers[0].param_groups[0]["lr"])
    )
    options = quiet | {"enable_model_summary": False, "max_epochs": 2} | options
    built = Trainer(accelerator="cpu", callbacks=[*callbacks, note], **options)
    built.rates = []
    return built


def rates(module, *callbacks, ckpt_path=None, **options):
    (run := trainer(*callbacks, **options)).fit(module, data(), ckpt_path=ckpt_path)
    return torch.tensor(run.rates, dtype=torch.float64)


@pytest.mark.parametrize(
    "schedule", ["cosine", partial(torch.optim.lr_scheduler.StepLR, step_size=1)]
)
def test_a_rate_that_is_set_by_hand_scales_the_whole_schedule(schedule):
    usual, faster = task(schedule=schedule), task(schedule=schedule)
    assert faster.lr == 0.01
    faster.lr *= 3
    torch.testing.assert_close(rates(faster), 3 * rates(usual))


def test_it_replaces_a_recipes_rate_and_is_saved():
    module, _ = zoo.from_recipe("digits/continuous-mlp", model={"width": 4})
    module.lr = 0.125
    module.trainer, module.schedule = (
        trainer(),
        partial(torch.optim.lr_scheduler.StepLR, step_size=1),
    )
    assert module.configure_optimizers()["optimizer"].param_groups[0]["lr"] == 0.125
    module.trainer = None
    zoo.save(module, "model.safetensors")
    assert zoo.load("model.safetensors").task.lr == 0.125


def test_it_wins_over_the_checkpoint_that_training_continues_from():
    saving = LambdaCallback(
        on_train_epoch_end=lambda t, _: t.save_checkpoint(f"{t.current_epoch}.ckpt")
    )
    whole = rates(task(), saving)
    module = task()
    module.lr = 0.05
    torch.testing.assert_close(rates(module, ckpt_path="0.ckpt"), 5 * whole[3:])


def test_a_schedule_with_rates_of_its_own_refuses_it():
    module = task(schedule=partial(torch.optim.lr_scheduler.OneCycleLR, max_lr=1, total_steps=6))
    module.lr = 0.1
    with pytest.raises(ValueError, match="OneCycleLR sets the rates"):
        rates(module)


def test_the_found_rate_is_trained_with_although_the_search_diverges():
    module, run = task(), trainer(max_epochs=10)
    before = [weight.clone() for weight in module.parameters()]
    search = {"min_lr": 1e-4, "max_lr": 1e4, "num_training": 30, "early_stop_threshold": None}
    found = Tuner(run).lr_find(module, datamodule=data(), **search)
    assert not torch.tensor(found.results["loss"]).isfinite().all()
    assert module.lr == found.suggestion()
    assert all(map(torch.equal, before, module.parameters()))
    module.lr = 0.02
    run.fit(module, data())
    assert run.rates == pytest.approx((2 * rates(task(), max_epochs=10)).tolist())


def test_the_finder_as_a_callback_sets_the_rate_of_the_same_fit():
    module = task()
    found = rates(module, LearningRateFinder(1e-4, 0.1, 14), max_epochs=5)
    assert module.lr != 0.01
    torch.testing.assert_close(found, module.lr / 0.01 * rates(task(), max_epochs=5))


def test_a_subclass_with_its_own_optimiser_keeps_its_own_name_for_the_rate():
    class Own(Regression):
        learning_rate = 1.0

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), self.learning_rate)

    module = Own(torch.nn.Linear(3, 1))
    tuner = Tuner(trainer(max_epochs=5))
    found = tuner.lr_find(module, datamodule=data(), max_lr=0.1, num_training=14)
    assert module.learning_rate == found.suggestion()


def test_the_batch_size_grows_until_it_holds_all_samples(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: None)  # which would take most of the time
    module, samples, run = task(), data(), trainer()
    assert Tuner(run).scale_batch_size(module, datamodule=samples, init_val=20) == 80
    run.fit(module, samples)
    assert (samples.batch_size, len(run.rates)) == (80, 2)


def test_a_logger_gets_hyperparameters_that_no_checkpoint_holds():
    module = task(warmup=0.25)
    module.lr = 0.02
    run = trainer(logger=CSVLogger(".", "logs"), max_epochs=1)
    run.fit(module, data())
    with open("logs/version_0/hparams.yaml") as file:  # noqa: PTH123
        logged = yaml.safe_load(file)
    expected = {"task": "Regression", "model": "MLP", "model_width": 8, "loss": "MSELoss"}
    expected |= {"optimizer": "SGD", "optimizer_momentum": 0.5, "lr": 0.02, "warmup": 0.25}
    assert expected.items() <= logged.items()
    run.save_checkpoint("last.ckpt")
    assert "hyper_parameters" not in torch.load("last.ckpt", weights_only=True)
    assert Regression.load_from_checkpoint("last.ckpt", warmup=0.5).warmup == 0.5
