"""The private state of Lightning's Trainer and its loops, which exact resuming needs."""

from typing import Any

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from pytorch_lightning.strategies.launchers import _SubprocessScriptLauncher
from torch import nn


def dump_checkpoint(trainer: Trainer, weights_only: bool = False) -> dict[str, Any]:
    """Return what `Trainer.save_checkpoint` saves, whose failure leaves other ranks waiting."""
    return trainer._checkpoint_connector.dump_checkpoint(weights_only=weights_only)


def uncount_batch(checkpoint: dict[str, Any]) -> None:
    """Take out of a checkpoint the batch that is about to run, which Lightning has counted."""
    counts = checkpoint["loops"]["fit_loop"]["epoch_loop.batch_progress"]
    counts["is_last_batch"] = False
    for span in ("current", "total"):
        counts[span]["ready"] -= 1


def may_validate_after(trainer: Trainer, batch_idx: int) -> bool:
    """Tell whether Lightning may validate after a batch of the step that begins here."""
    loop = trainer.fit_loop.epoch_loop
    done = loop.total_batch_idx if trainer.check_val_every_n_epoch is None else batch_idx
    every = trainer.val_check_batch  # None, if the clock decides
    if every and done % every + trainer.accumulate_grad_batches < every:
        return False
    return loop._should_check_val_epoch() and any(trainer.num_val_batches)


def carry_on(trainer: Trainer) -> None:
    """Have Lightning go on from the saved counters, and not restart.

    A restart makes up for a save within a step: it runs a step without a batch, which moves a
    ReduceLROnPlateau once too often, and then leaves out that scheduler's step of the epoch.
    """
    loop = trainer.fit_loop.epoch_loop
    trainer.fit_loop._restarting = loop.restarting = False
    loop.reset_restart_stage()
    loop.val_loop.reset_restart_stage()
    loop.reset = lambda: delattr(loop, "reset")  # type: ignore[method-assign]
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        if isinstance(callback, StochasticWeightAveraging):  # it restores its scheduler only there
            callback.on_train_epoch_start(trainer, trainer.lightning_module)


def leave_signals_alone(trainer: Trainer) -> None:
    """Keep a Trainer from installing its handlers of signals."""
    trainer._signal_connector.register_signal_handlers = lambda: None  # type: ignore[method-assign]


def joins_running_ranks(trainer: Trainer) -> bool:
    """Tell whether a Trainer's strategy takes ranks that run already, and spawns none."""
    return isinstance(trainer.strategy.launcher, _SubprocessScriptLauncher)


def averaged_module(callback: WeightAveraging) -> nn.Module | None:
    """Return the copy that holds the average of the weights, once a fit has begun."""
    return None if callback._average_model is None else callback._average_model.module
