"""What a network's run logs while it trains."""

import json
import math
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import ModelCheckpoint

from zoo.data import batches
from zoo.data.base import DataModule
from zoo.data.batches import LoaderBatch
from zoo.data.sampler import is_filler
from zoo.internals.lightning_loops import dump_checkpoint
from zoo.runtime import atomic, ranks
from zoo.runtime.versions import Format
from zoo.saving.checkpoint import load_state, save_state
from zoo.tasks.hooks import hooked
from zoo.tasks.task import Task
from zoo.training import callbacks, checkpoints
from zoo.training.metrics_file import MetricsFile
from zoo.training.resuming import Resumable
from zoo.training.tracking.previews import Previews
from zoo.training.tracking.runs import Run

FORMAT = Format(1)
_RECEIPT = "checkpoints/wandb.json"
_BEST = "checkpoints/wandb-best.ckpt"


@contextmanager
def followed(run: Run, data: DataModule, folder: Path) -> Iterator[list[Callback]]:
    """The callbacks for a training in `folder`. However it ends, its checkpoints are stored."""
    training = Training(run, data, folder)
    if run.is_open:
        with run.attempt("log the earlier epochs"):
            for scores in backlog(folder):
                run.log(scores)
            run.when_delivered = partial(clear_backlog, folder)
    try:
        yield [training] if run.tracker else []
    finally:
        if run.is_open:
            with run.attempt("store the checkpoints"):
                training.store_checkpoints()


class Training(Callback):
    """Logs against `epoch`, the passes over the data so far, which may be a fraction.

    It has no state in the checkpoints, so a run may continue with or without wandb.
    """

    def __init__(self, run: Run, data: DataModule, folder: Path) -> None:
        self.run, self.folder, self.best_file = run, folder, folder / _BEST
        self._monitoring: ModelCheckpoint | None = None
        """The recipe's ModelCheckpoint, if it has a best of its own. That becomes final.ckpt."""
        self.previews = Previews(hooked(data), "val" if data.splits.val else "train")
        self._epoch, self._previewed, self._best = 0.0, 0.0, math.inf
        self._batches, self._samples, self._seconds = 0, 0, 0.0

    def store_checkpoints(self) -> None:
        if latest := checkpoints.newest(self.folder):
            best = self.best_file
            if self._monitoring and latest.name != checkpoints.FINAL:
                best = Path(self._monitoring.best_model_path)
            config = self.folder / "config.yaml"
            self.run.log_checkpoints(latest, best if best.is_file() else latest, config)

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if isinstance(own := trainer.checkpoint_callback, ModelCheckpoint) and own.monitor:
            self._monitoring = own
        before = self.run.seconds
        for callback in trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, Resumable):
                callback.idle_seconds = lambda: self.run.seconds - before

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self.run.is_open:
            with self.run.attempt("read the best checkpoint"), suppress(FileNotFoundError):
                if trainer.global_step:
                    self._best = load_state(self.best_file)["badness"]
                else:
                    self.best_file.unlink()
        self._mark = time.perf_counter()

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: LoaderBatch,
        batch_idx: int,
    ) -> None:
        self._seconds += time.perf_counter() - self._mark
        self._batches += 1
        self._epoch = trainer.current_epoch + (batch_idx + 1) / trainer.num_training_batches
        with self.run.attempt("log a step"):
            if not is_filler(trainer.train_dataloader, batch_idx):
                self._samples += batches.count(batches.unpack(batch).inputs)
            every = trainer.log_every_n_steps * trainer.accumulate_grad_batches  # type: ignore[attr-defined]
            if self.run.is_open and every and (trainer.fit_loop.total_batch_idx + 1) % every == 0:
                loss = (outputs or {}).get("loss")  # a module's own step may give none
                scale = trainer.accumulate_grad_batches
                self._log(trainer, {} if loss is None else {"batch_loss": loss.item() * scale})
        self._mark = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if self.run.is_open and not trainer.sanity_checking:
            with self.run.attempt("log the validation"):
                self._log(trainer, _scores(trainer, "val"))
            with self.run.attempt("keep the best checkpoint"):
                self._keep_if_best(trainer, pl_module)
        self._mark = time.perf_counter()

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        # A module ends its epoch after the callbacks do, so its scores are read at the next start.
        self._end_epoch(trainer)
        if self._epoch and trainer.current_epoch.bit_count() == 1:  # after 1, 2, 4, 8, ... epochs
            self._preview(trainer, pl_module)
        self._mark = time.perf_counter()

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._end_epoch(trainer)
        self._preview(trainer, pl_module)

    def _end_epoch(self, trainer: Trainer) -> None:
        if not self._batches:
            return
        speed = sum(ranks.gather(self._samples)) / self._seconds
        self._batches, self._samples, self._seconds = 0, 0, 0.0
        with self.run.attempt("log an epoch"):
            self._log(trainer, {**_scores(trainer, "train"), "samples_per_second": speed})

    def _log(self, trainer: Trainer, values: Mapping[str, object]) -> None:
        rate = float(trainer.optimizers[0].param_groups[0]["lr"])
        place = {"epoch": self._epoch, "global_step": trainer.global_step, "learning_rate": rate}
        self.run.log({**place, **values})

    def _preview(self, trainer: Trainer, task: Task) -> None:
        if self.run.is_open and self._epoch > self._previewed:
            self._previewed = self._epoch
            with self.run.attempt("draw the predictions"):
                if media := self.previews.by(task):
                    self._log(trainer, media)

    def _keep_if_best(self, trainer: Trainer, task: Task) -> None:
        if self._monitoring or task.metric_spec.higher_is_better is None:
            return
        score, error = task.scores["val"][task.metric], callbacks.validation_error(task)
        if error < self._best:
            weights = dump_checkpoint(trainer, weights_only=True)
            weights["state_dict"] = callbacks.validated_weights(trainer, task)
            del weights["loops"]
            save_state(weights | {"badness": error}, self.best_file)
            self._best = error
            self.run.summarise({f"best_val_{task.metric}": score, "best_epoch": self._epoch})


def _scores(trainer: Trainer, split: str) -> dict[str, float]:
    logged = trainer.callback_metrics.items()
    return {key: float(value) for key, value in logged if key.startswith(f"{split}_")}


def backlog(folder: Path) -> list[dict[str, float]]:
    """Return the scores of each epoch in `metrics.csv` since wandb's run last ended in order.

    wandb may have lost them: its process buffers them, and dies with a job that is killed.
    """
    delivered = 0
    with suppress(FileNotFoundError, json.JSONDecodeError, UnicodeDecodeError):
        file = folder / _RECEIPT
        delivered = FORMAT.read(json.loads(file.read_bytes()), file)["epochs"]
    return [{"epoch": n, **scores} for n, scores in _epochs(folder).items() if n > delivered]


def clear_backlog(folder: Path) -> None:
    receipt = {"version": FORMAT.version, "epochs": max(_epochs(folder), default=0)}
    atomic.replace(folder / _RECEIPT, json.dumps(receipt))


def _epochs(folder: Path) -> dict[int, dict[str, float]]:
    """Those that have ended, counted from 1."""
    epochs: dict[int, dict[str, float]] = {}
    for row in MetricsFile(folder / "metrics.csv").rows:
        scores = {k: float(v) for k, v in row.items() if v and k.startswith(("train_", "val_"))}
        if scores and row.get("epoch"):
            epochs.setdefault(int(float(row["epoch"])) + 1, {}).update(scores)
    return {number: scores for number, scores in epochs.items() if "train_loss" in scores}
