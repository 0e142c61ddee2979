"""What the tests of training share: things that go wrong at a chosen step, and reading a run."""

import os
import signal

import torch
from pytorch_lightning import Callback

from zoo.cli import main

PLAN = {}
"""What to do before an optimiser step, or after the validation batch `(step, number)`, once.

It is no setting, so the run stays the same.
"""
QUIET = "--trainer.enable_progress_bar false --trainer.enable_model_summary false"
PLANNED = "--trainer.callbacks tests.training.mishaps.Planned"


class Planned(Callback):
    def on_before_optimizer_step(self, trainer, task, optimizer):
        PLAN.pop(trainer.global_step, lambda task: None)(task)

    def on_validation_batch_end(self, trainer, task, outputs, batch, batch_idx):
        PLAN.pop((trainer.global_step, batch_idx), lambda task: None)(task)


class SecondRankDies(Callback):
    def on_train_batch_end(self, trainer, *_):
        if trainer.global_step == 3 and trainer.global_rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)


def sends(number):
    return lambda task: os.kill(os.getpid(), number)


def spoil(task):
    next(task.parameters()).grad.fill_(torch.nan)


def zoo(words):
    """The command's exit status."""
    try:
        return main(words.split())
    except SystemExit as stop:
        return stop.code


def final(folder):
    return torch.load(f"{folder}/final.ckpt", weights_only=True)


def assert_same_weights(first, second, tolerance=0.0):
    weights = (final(folder)["state_dict"] for folder in (first, second))
    torch.testing.assert_close(*weights, rtol=0, atol=tolerance)
