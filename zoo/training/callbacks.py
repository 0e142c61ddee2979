"""What a run records while Lightning runs."""

import logging
import math
import zlib
from collections import ChainMap
from itertools import count, takewhile
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from pytorch_lightning.callbacks import StochasticWeightAveraging, WeightAveraging
from torch import Tensor, nn

from zoo.data import batches
from zoo.data.batches import LoaderBatch
from zoo.data.sampler import is_filler
from zoo.internals.lightning_loops import averaged_module
from zoo.internals.pytree import tree_leaves, tree_map_only
from zoo.runtime import ranks
from zoo.runtime.documents import State
from zoo.runtime.hashing import tensor_bytes
from zoo.runtime.progress import progress_bar
from zoo.tasks.task import Task

_log = logging.getLogger(__name__)

_KEPT_NUMBERS = 2**28


def validation_error(task: Task) -> float:
    """Return the latest validation score, with the sign that makes less better."""
    return _sign(task) * task.scores["val"][task.metric]


def _sign(task: Task) -> int:
    if (rises := task.metric_spec.higher_is_better) is None:
        raise ValueError(
            f"Which epoch is best depends on whether a higher {task.metric} is better. "
            f"Say so in {type(task).__name__}, by the class attribute higher_is_better."
        )
    return -1 if rises else 1


def validated_weights(trainer: Trainer, task: LightningModule) -> State:
    """Those that validation scores: with `WeightAveraging`, the average."""
    return [task, *_averages(trainer)][-1].state_dict()


def end_with(trainer: Trainer, task: LightningModule, weights: State) -> bool:
    """Make these the weights that are scored and saved, unless SWA has made its average those.

    That average exists only after the last validation, so no score can speak against it.
    """
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        is_swa = isinstance(callback, StochasticWeightAveraging)
        if is_swa and (trainer.current_epoch > callback.swa_end or trainer.max_epochs == -1):
            return False
    for module in task, *_averages(trainer):
        module.load_state_dict(weights)
    return True


def _averages(trainer: Trainer) -> list[nn.Module]:
    callbacks = trainer.callbacks  # type: ignore[attr-defined]
    models = (averaged_module(c) for c in callbacks if isinstance(c, WeightAveraging))
    return [model for model in models if model is not None]


class KeepBest(Callback):
    """A callback that ends a training with the weights that scored best on the validation set.

    It takes no arguments: the score is the task's own metric, whose direction the task knows. The
    latest of equal scores wins. Without a validation set, the last weights stay. The best weights
    so far are kept in each checkpoint, and count again only in the run that saved it, on the same
    validation samples.

    Example:
        ```python
        task, data = zoo.from_recipe("digits/convnet")
        Trainer(max_epochs=30, callbacks=[zoo.KeepBest()]).fit(task, data)
        ```
    """

    def __init__(self) -> None:
        self.best: State = {"badness": math.inf}
        self._is_other_run = False
        self._samples: int | None = None
        """A checksum of the validation batches, as far as this fit has seen them."""
        self._has_validated = False

    def setup(self, trainer: Trainer, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            _sign(pl_module)
            self.best, self._samples, self._has_validated = {"badness": math.inf}, None, False

    def state_dict(self) -> State:
        return self.best

    def on_load_checkpoint(self, trainer: Trainer, pl_module: Any, checkpoint: dict) -> None:
        self._is_other_run = checkpoint.get("run_id") != pl_module.origin.get("run_id")

    def load_state_dict(self, state_dict: State) -> None:
        if not self._is_other_run:
            self.best = state_dict

    def on_validation_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: LoaderBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        # A run folder knows its data. Under a user's Trainer only the batches can tell.
        if _is_in_fit(trainer) and not (self._has_validated or pl_module.origin):
            for leaf in tree_leaves(batches.of(batch).plain()):
                if isinstance(leaf, Tensor):
                    self._samples = zlib.crc32(tensor_bytes(leaf), self._samples or 0)

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        if not (_is_in_fit(trainer) and "val" in pl_module.scores):
            return
        if not (self._has_validated or pl_module.origin):
            self._samples = trainer.strategy.broadcast(self._samples)
            if self.best.get("samples") not in (None, self._samples):
                self.best = {"badness": math.inf}
        self._has_validated = True
        if validation_error(pl_module) <= self.best["badness"]:
            weights = validated_weights(trainer, pl_module)
            self.best = {
                "badness": validation_error(pl_module),
                "epoch": trainer.current_epoch + 1,
                "weights": tree_map_only(Tensor, lambda w: w.to("cpu", copy=True), weights),
                "samples": self._samples,
            }

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if (weights := self.best.get("weights")) and end_with(trainer, pl_module, weights):
            _log.info("Kept the weights of epoch %d, which validated best", self.best["epoch"])


class ValidatesLast(Callback):
    """Validates after the last step, wherever that falls, so the last score is of the last weights.

    It gives no further choice to a callback that keeps the best, so it changes no weights.
    """

    def on_train_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: object,
        batch: LoaderBatch,
        batch_idx: int,
    ) -> None:
        place = trainer.current_epoch + 1, batch_idx + 1
        is_last = place == (trainer.max_epochs, trainer.num_training_batches)
        if is_last or trainer.global_step == trainer.max_steps:
            callbacks = trainer.callbacks  # type: ignore[attr-defined]
            is_chosen = any(isinstance(callback, KeepBest) for callback in callbacks)
            if not (is_chosen or getattr(trainer.checkpoint_callback, "monitor", None)):
                trainer.check_val_every_n_epoch, trainer.should_stop = 1, True


def _is_in_fit(trainer: Trainer) -> bool:
    return trainer.state.fn == "fit" and not trainer.sanity_checking


class Curves(Callback):
    """Each split's headline score, by epoch."""

    def __init__(self) -> None:
        self.scores: dict[str, dict[int, float]] = {}

    def state_dict(self) -> State:
        return {"scores": self.scores}

    def load_state_dict(self, state_dict: State) -> None:
        self.scores = state_dict["scores"]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._record(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._record(trainer, pl_module)

    def _record(self, trainer: Trainer, task: Task) -> None:
        # A module ends its epoch after the callbacks do, so its scores are read at the next start.
        for split in ("train", "val"):
            if (scores := task.scores.pop(split, None)) and trainer.current_epoch:
                self.scores.setdefault(split, {})[trainer.current_epoch] = scores[task.metric]


def place_of_test_batch(trainer: Trainer, loader: int, batch_idx: int) -> int | None:
    """Return a batch's number among those of all ranks, or None if another rank has it too."""
    if is_filler(list(trainer.test_dataloaders.values())[loader], batch_idx):  # type: ignore[union-attr]
        return None
    return batch_idx * ranks.count() + ranks.rank()


class Predictions(Callback):
    """The predictions for one of the test loaders: all its batches, up to a gigabyte.

    With several `predictors`, a step's output stacks theirs, and each has that much. `most` is
    the number of values to keep of each.
    """

    def __init__(self, loader: int, predictors: int = 1, most: int | None = None) -> None:
        self.loader, self.numbers, self.most = loader, 0, predictors * (most or _KEPT_NUMBERS)
        self.batches: list[Tensor] = []
        self._own: dict[int, Tensor] = {}

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: LoaderBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx == self.loader and self.numbers < self.most:
            if (place := place_of_test_batch(trainer, self.loader, batch_idx)) is not None:
                self._own[place] = outputs.cpu()
            self.numbers += outputs.numel() * ranks.count()

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        numbered = ChainMap(*ranks.gather(self._own))
        self.batches = [numbered[b] for b in takewhile(numbered.__contains__, count())]


class EpochBar(Callback):
    """One bar for all of training, shown on a terminal only."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps, done = trainer.estimated_stepping_batches, trainer.global_step
        self.bar = progress_bar("Training", total=steps, initial=done, unit=" steps")

    def on_train_batch_end(self, trainer: Trainer, *_: object) -> None:
        self.bar.update(trainer.global_step - self.bar.n)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.set_postfix(trainer.progress_bar_metrics, refresh=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()
