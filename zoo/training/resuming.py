"""Saves a run between two steps, so that it goes on as if it had never stopped."""

import io
import logging
import math
import signal
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn, cast

from pytorch_lightning import Callback, LightningModule, Trainer

from zoo.data.batches import LoaderBatch
from zoo.internals.lightning_loops import (
    carry_on,
    dump_checkpoint,
    may_validate_after,
    uncount_batch,
)
from zoo.runtime import ranks
from zoo.runtime.documents import State
from zoo.runtime.signals import Interrupted
from zoo.saving.checkpoint import serialised
from zoo.tasks.task import Task
from zoo.training import checkpoints
from zoo.training.identity import differences
from zoo.training.metrics_file import MetricsFile

_log = logging.getLogger(__name__)

_HOLDING_SECONDS, _HOLDING_SHARE = 0.05, 0.003
"""Checkpoints that are only held take at most so long, plus that share of the training's time."""


class Resumable(Callback):
    """Saves just before a step, when all that follows from the last one is done, validation too.

    A validation may outlast the time that a launcher grants after its signal. So before a step that
    ends in one, a checkpoint is held in memory. A signal during the validation writes that, and the
    resumed run repeats the step. Where validations come in quick succession, an earlier one serves.

    Random numbers and the data's order need no saving: see `zoo.data.sampler`.

    Args:
        conditions: What must be the same for the place in the data to mean the same.
    """

    def __init__(
        self, folder: Path, every_seconds: float, every_steps: int | None, **conditions: int
    ) -> None:
        self.folder, self.conditions = folder, conditions
        self.every_seconds, self.every_steps = every_seconds, every_steps
        self.signal = 0
        self.idle_seconds: Callable[[], float] = lambda: 0.0
        """Time that is not the network's, such as wandb's."""
        self._start = time.perf_counter()
        self._loaded: State | None = None
        self._held: tuple[io.BytesIO, int] | None = None
        """A checkpoint that is not written yet, and its step."""
        self._holding_seconds = 0.0
        self._can_leave_validation = True  # before the first step there is nothing to lose

    @property
    def seconds(self) -> float:
        """Of all the processes that have trained this network."""
        return time.perf_counter() - self._start - self.idle_seconds()

    def note_signal(self, number: int, frame: object) -> None:
        if number == self.signal == signal.SIGINT:
            raise Interrupted(number)  # the second Ctrl-C does not wait
        self.signal = number

    def on_load_checkpoint(
        self, trainer: Trainer, pl_module: LightningModule, checkpoint: State
    ) -> None:
        if checkpoint.get("run_id") != cast(Task, pl_module).origin["run_id"]:
            for stopper in trainer.early_stopping_callbacks:  # its best score is another run's
                checkpoint["callbacks"].pop(stopper.state_key, None)
        self._loaded = checkpoint.get("progress")
        if self._loaded and (changes := differences(self._loaded["conditions"], self.conditions)):
            raise ValueError(
                f"The training in {self.folder} cannot go on, since the number of {changes}. "
                "Undo that, or choose another --out."
            )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mark(trainer)
        if log := _metrics_file(trainer):
            log.rewind(self._loaded["logged_rows"] if self._loaded else 0)
        if self._loaded:
            carry_on(trainer)
            self._start -= self._loaded["seconds"]
            trainer.callback_metrics.update(self._loaded["callback_metrics"])
            trainer.should_stop = self._loaded["should_stop"]
            trainer.accumulate_grad_batches = self._loaded["accumulate_grad_batches"]

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: LoaderBatch, batch_idx: int
    ) -> None:
        task = cast(Task, pl_module)
        if self._loaded:
            task.load_epoch_state(self._loaded["ranks"][ranks.rank()])
            task.scores, self._loaded = self._loaded["scores"], None
        if batch_idx % trainer.accumulate_grad_batches:
            return
        self._can_leave_validation = may_validate_after(trainer, batch_idx)
        is_cheap = self._holding_seconds < _HOLDING_SECONDS + _HOLDING_SHARE * self.seconds
        number, is_due, holds = ranks.highest(
            self.signal, self._is_due(trainer), self._can_leave_validation and is_cheap
        )
        if (number or is_due or holds) and trainer.global_step > self._step:
            start = time.perf_counter()
            self._held = self._checkpoint(trainer, task), trainer.global_step
            if number or is_due:
                self._save(trainer)
            else:
                self._holding_seconds += time.perf_counter() - start
        if number:
            _stop(number)

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: LoaderBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if self._can_leave_validation and (number := ranks.highest(self.signal)[0]):
            self._save(trainer)
            _stop(number)

    def _is_due(self, trainer: Trainer) -> bool:
        return (
            time.perf_counter() - self._time >= self.every_seconds
            or trainer.global_step % (self.every_steps or math.inf) == 0
            or _best(trainer) != self._best  # the one that the last checkpoint names is deleted
        )

    def _mark(self, trainer: Trainer) -> None:
        self._time, self._step, self._best = (
            time.perf_counter(),
            trainer.global_step,
            _best(trainer),
        )

    def _checkpoint(self, trainer: Trainer, task: Task) -> io.BytesIO:
        states = ranks.gather(task.epoch_state())
        if not math.isfinite(loss := sum(state["loss"] for state in states)):
            raise task.diverged("The loss", loss)
        checkpoint, log = dump_checkpoint(trainer), _metrics_file(trainer)
        uncount_batch(checkpoint)
        checkpoint["progress"] = {
            "conditions": self.conditions,
            "ranks": states,
            "scores": task.scores,
            "seconds": self.seconds,
            "logged_rows": len(log.rows) if log else 0,
            "callback_metrics": dict(trainer.callback_metrics),
            "should_stop": trainer.should_stop,
            "accumulate_grad_batches": trainer.accumulate_grad_batches,
        }
        return serialised(checkpoint) if ranks.is_first() else io.BytesIO()

    def _save(self, trainer: Trainer) -> None:
        """Write the checkpoint that is held, if there is a newer one than on the disk."""
        if (held := self._held) is None:
            return
        self._held = None
        try:
            file = ranks.from_first(checkpoints.save_step, *held, self.folder)
            _log.info("Epoch %d: saved %s", trainer.current_epoch, file)
        except OSError as error:
            warnings.warn(f"{error}. The checkpoints before it are kept.", stacklevel=1)
        self._mark(trainer)


def _stop(number: int) -> NoReturn:
    _log.info("Stopped by %s. The same command continues.", signal.Signals(number).name)
    raise Interrupted(number, together=True)


def _best(trainer: Trainer) -> str | None:
    return getattr(trainer.checkpoint_callback, "best_model_path", None)


def _metrics_file(trainer: Trainer) -> MetricsFile | None:
    return next((log for log in trainer.loggers if isinstance(log, MetricsFile)), None)
