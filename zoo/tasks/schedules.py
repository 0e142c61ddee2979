"""Learning rate schedules: our own two, and when and on what any other scheduler steps."""

import math
import sys

from pytorch_lightning import Trainer
from pytorch_lightning.callbacks import GradientAccumulationScheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import CyclicLR, LambdaLR, LRScheduler, OneCycleLR, ReduceLROnPlateau

from zoo.internals.module_state import chained_schedulers
from zoo.runtime.documents import Document, State
from zoo.tasks.scored import Scored

AT_VALIDATION = sys.maxsize
"""The frequency of a scheduler that Lightning never steps, since the task does on validating."""


def warmed_up(optimizer: Optimizer, trainer: Trainer, warmup: float, decays: bool) -> LambdaLR:
    """A linear rise over the share `warmup` of the run, and then a cosine or a constant.

    The run ends at `max_steps` or at `max_epochs`. The way to the latter is counted in epochs, so
    that a callback may change the number of batches in a step.
    """
    steps = trainer.estimated_stepping_batches
    if not 0 < steps < math.inf:
        return LambdaLR(optimizer, lambda _: 1.0)  # an endless run has neither warm-up nor decay
    epochs = trainer.max_epochs or 0
    has_epochs = epochs > 0 and trainer.num_training_batches < math.inf
    per_epoch = _steps_in(trainer, trainer.num_training_batches) if has_epochs else 0

    def rate(step: int) -> float:
        place = step * (steps / trainer.max_steps) if trainer.max_steps > 0 else 0.0
        if has_epochs and step:
            done = _steps_in(trainer, trainer.fit_loop.batch_idx + 1) * per_epoch
            done_now = done / _steps_in(trainer, trainer.num_training_batches)
            by_epochs = trainer.current_epoch * per_epoch + done_now
            place = max(place, by_epochs * (steps / (epochs * per_epoch)))
        return _rate(steps, warmup * steps, decays, place)

    return LambdaLR(optimizer, rate)


def config_of(scheduler: LRScheduler, task: Scored, interval: str | None) -> Document:
    """Lightning's `lr_scheduler` entry for a scheduler that the user has chosen."""
    if isinstance(scheduler, ReduceLROnPlateau):
        return {"scheduler": scheduler, **_plateau(scheduler, task, interval or "epoch")}
    interval = interval or _interval(scheduler, task.trainer)
    return {"scheduler": scheduler, "interval": interval}


def sets_own_rates(scheduler: LRScheduler) -> bool:
    """Whether it is cyclic, and so takes no share of its optimiser's rate."""
    parts = chained_schedulers(scheduler) or [scheduler]
    return any(isinstance(part, OneCycleLR | CyclicLR) for part in parts)


def rebase(checkpoint: State, lr: float) -> None:
    """Have a checkpoint's schedule go on from where it is, as a share of another rate."""
    states = checkpoint.get("optimizer_states", ())
    if not (groups := [group for state in states for group in state["param_groups"]]):
        return
    if (before := checkpoint.get("optimizer_lr")) == lr:
        return
    for group in groups:
        base = group.get("initial_lr", before or group["lr"])
        group["lr"] = lr * (group["lr"] / base if base else 1)
        if "initial_lr" in group:
            group["initial_lr"] = lr
    schedulers = list(checkpoint.get("lr_schedulers", ()))
    for state in schedulers:
        schedulers += chained_schedulers(state)
        if "base_lrs" in state:
            state["base_lrs"] = [lr] * len(state["base_lrs"])
    checkpoint["optimizer_lr"] = lr


def _interval(scheduler: LRScheduler, trainer: Trainer) -> str:
    """PyTorch defines its cyclic schedules in steps, and all others in epochs."""
    if isinstance(scheduler, OneCycleLR):
        if scheduler.total_steps == trainer.max_epochs:
            return "epoch"
        _require_length(scheduler, trainer)
    return "step" if sets_own_rates(scheduler) else "epoch"


def _require_length(cycle: OneCycleLR, trainer: Trainer) -> None:
    """It would fail at its end, in the midst of the run."""
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    may_be_fewer = any(isinstance(c, GradientAccumulationScheduler) for c in callbacks)
    if cycle.total_steps < (steps := trainer.estimated_stepping_batches) and not may_be_fewer:
        raise ValueError(
            f"OneCycleLR has {cycle.total_steps} steps, and the run has {steps}. "
            "Give it that many as total_steps, or set schedule_interval to epoch."
        )


def _plateau(scheduler: ReduceLROnPlateau, task: Scored, interval: str) -> Document:
    """It follows its score in the right direction, and steps only when there is a new one."""
    trainer, monitor = task.trainer, getattr(scheduler, "monitor", None)
    if monitor is None:  # PyTorch's own class has none
        split = "val" if trainer.enable_validation and _has_validation(trainer) else "train"
        monitor = "train_loss" if scheduler.mode == "min" else f"{split}_{task.metric}"
    rises = task.rises(monitor)
    if rises is False and scheduler.mode == "max":
        raise ValueError(f"The schedule would seek the highest {monitor}. Set its mode to min.")
    if rises and scheduler.mode == "min":  # which is the default
        scheduler.mode, scheduler.best, scheduler.mode_worse = "max", -math.inf, -math.inf

    if monitor.startswith("val"):
        every = trainer.check_val_every_n_epoch if interval == "epoch" else None
        return {"monitor": monitor, "frequency": every or AT_VALIDATION}
    is_by_epoch = monitor in ("train_loss", f"train_{task.metric}")
    return {"monitor": monitor, "interval": "epoch" if is_by_epoch else interval}


def _has_validation(trainer: Trainer) -> bool:
    splits = getattr(getattr(trainer, "datamodule", None), "splits", None)
    return bool(getattr(splits, "val", True))


def _steps_in(trainer: Trainer, batches: float) -> int:
    return math.ceil(batches / trainer.accumulate_grad_batches)


def _rate(steps: float, warmup: float, decays: bool, step: float) -> float:
    if step < warmup:
        return min((step + 1) / warmup, 1)
    if not decays:
        return 1.0
    return (1 + math.cos(math.pi * min((step - warmup) / (steps - warmup), 1))) / 2
