"""The learning rate of each step."""

import math
from functools import partial

import pytest
import torch
from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import GradientAccumulationScheduler, LambdaCallback
from pytorch_lightning.cli import ReduceLROnPlateau
from torch.optim import lr_scheduler

from datamodules import Tensors
from tests.training.mishaps import QUIET, final, zoo
from zoo.tasks import Classification


def run(task_options, *callbacks, **options):
    """The rates of four batches an epoch, and the scheduler."""
    rates, x = [], torch.randn(24, 2)
    data = Tensors((x[:20], x[:20, 0] > 0), (x[20:], x[20:, 0] > 0), batch_size=4, val_fraction=0.2)
    record = LambdaCallback(
        on_before_optimizer_step=lambda t, _, optimizer: rates.append(
            optimizer.param_groups[0]["lr"]
        )
    )
    sgd = partial(torch.optim.SGD, lr=1.0)
    trainer = Trainer(callbacks=[record, *callbacks], **QUIETLY, **options)
    trainer.fit(Classification(torch.nn.Linear(2, 2), optimizer=sgd, **task_options), data)
    return rates, trainer.lr_scheduler_configs[0].scheduler


QUIETLY = dict.fromkeys(
    ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
)


def cosine(shares):
    return pytest.approx([(1 + math.cos(math.pi * share)) / 2 for share in shares])


@pytest.mark.parametrize(
    "callback",
    [
        GradientAccumulationScheduler({1: 2}),
        LambdaCallback(on_train_epoch_end=lambda t, _: setattr(t, "accumulate_grad_batches", 2)),
    ],
)
def test_the_cosine_follows_the_run_when_a_callback_sets_the_accumulation(callback):
    rates, _ = run({"warmup": 0}, callback, max_epochs=2)
    assert rates == cosine([0, 1 / 8, 2 / 8, 3 / 8, 4 / 8, 6 / 8])


def test_the_cosine_ends_at_the_limit_that_comes_first():
    for limits in {"max_steps": 6, "max_epochs": 5}, {"max_steps": 6}:
        assert run({"warmup": 0}, **limits)[0] == cosine([step / 6 for step in range(6)])
    assert run({"warmup": 0}, max_steps=9, max_epochs=1)[0] == cosine([0, 1 / 4, 2 / 4, 3 / 4])


@pytest.mark.parametrize(
    "schedule",
    [
        partial(lr_scheduler.OneCycleLR, max_lr=1.0, total_steps=8),
        partial(lr_scheduler.CyclicLR, base_lr=0.1, max_lr=1.0, step_size_up=3),
    ],
)
def test_cyclic_schedules_step_with_each_batch(schedule):
    optimizer, expected = torch.optim.SGD([torch.zeros(1)], lr=1.0), []
    scheduler = schedule(optimizer)
    for _ in range(8):
        expected += scheduler.get_last_lr()
        optimizer.step()
        scheduler.step()
    assert run({"schedule": schedule}, max_epochs=2)[0] == pytest.approx(expected)


@pytest.mark.parametrize(
    "schedule",
    [
        partial(ReduceLROnPlateau, monitor="val_accuracy"),
        partial(lr_scheduler.ReduceLROnPlateau, mode="max"),
    ],
)
def test_a_plateau_schedule_seeks_the_highest_accuracy(schedule):
    seen = []
    record = LambdaCallback(on_validation_end=lambda _, t: seen.append(t.scores["val"]["accuracy"]))
    _, scheduler = run({"schedule": schedule}, record, max_epochs=3, num_sanity_val_steps=0)
    assert (scheduler.mode, scheduler.best) == ("max", max(seen))


def test_a_cycle_that_is_shorter_than_the_run_is_refused_before_it():
    with pytest.raises(ValueError, match="the run has 8"):
        run({"schedule": partial(lr_scheduler.OneCycleLR, max_lr=1, total_steps=5)}, max_epochs=2)


def test_a_plateau_schedule_that_would_seek_the_highest_loss_is_refused():
    with pytest.raises(ValueError, match="highest train_loss"):
        run({"schedule": partial(ReduceLROnPlateau, monitor="train_loss", mode="max")})


@pytest.mark.parametrize(
    "sparse",
    [{"check_val_every_n_epoch": 2}, {"check_val_every_n_epoch": None, "val_check_interval": 7}],
)
def test_a_plateau_schedule_steps_once_for_each_validation(sparse):
    schedule = partial(ReduceLROnPlateau, monitor="val_accuracy")
    assert run({"schedule": schedule}, max_epochs=5, **sparse)[1].last_epoch == 2


def test_the_command_lines_scheduler_steps_as_a_tasks_does(in_scratch):
    fit = (
        "fit digits/continuous-mlp --model.width 4 --data.max_train_samples 12 --data.batch_size 4"
    )
    cycle = "--lr_scheduler OneCycleLR --lr_scheduler.max_lr 0.1 --lr_scheduler.total_steps 6"
    assert zoo(f"{fit} --trainer.max_epochs 2 --optimizer SGD {cycle} {QUIET} --out a") == 0
    assert final("a")["lr_schedulers"][0]["last_epoch"] == 6
