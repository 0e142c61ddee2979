"""What a run records while Lightning runs."""

import logging
import math
from collections import ChainMap
from itertools import count, takewhile
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torch.utils._pytree import tree_map_only
from tqdm.auto import tqdm

from datamodules.dealing import is_filler
from zoo.training import ranks

_log = logging.getLogger(__name__)

_KEPT_NUMBERS = 2**28


def badness(task: Any) -> float:
    """The latest validation score, with the sign that makes less better."""
    score = task.scores["val"][task.metric]
    return -score if task.metric in ("accuracy", "miou") else score


class KeepBest(Callback):
    """Ends a training with the weights that validated best, by the task's own metric.

    The latest of equal scores wins. Without a validation set, the last weights stay.
    """

    def __init__(self) -> None:
        self.best: dict[str, Any] = {"badness": math.inf}

    def state_dict(self) -> dict[str, Any]:
        return self.best

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.best = state_dict

    def on_validation_end(self, trainer: Trainer, pl_module: Any) -> None:
        is_scored = trainer.state.fn == "fit" and "val" in pl_module.scores
        if is_scored and not trainer.sanity_checking and badness(pl_module) <= self.best["badness"]:
            weights = tree_map_only(
                Tensor, lambda w: w.to("cpu", copy=True), pl_module.state_dict()
            )
            epoch = trainer.current_epoch + 1
            self.best = {"badness": badness(pl_module), "epoch": epoch, "weights": weights}

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        if weights := self.best.get("weights"):
            pl_module.load_state_dict(weights)
            _log.info("Kept the weights of epoch %d, which validated best", self.best["epoch"])


class Curves(Callback):
    """Each split's headline score, by epoch."""

    def __init__(self) -> None:
        self.scores: dict[str, dict[int, float]] = {}

    def state_dict(self) -> dict[str, Any]:
        return {"scores": self.scores}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self.scores = state_dict["scores"]

    def on_train_epoch_start(self, trainer: Trainer, pl_module: Any) -> None:
        self._record(trainer, pl_module)

    def on_train_end(self, trainer: Trainer, pl_module: Any) -> None:
        self._record(trainer, pl_module)

    def _record(self, trainer: Trainer, task: Any) -> None:
        # A module ends its epoch after the callbacks do, so its scores are read at the next start.
        for split in ("train", "val"):
            if (scores := task.scores.pop(split, None)) and trainer.current_epoch:
                self.scores.setdefault(split, {})[trainer.current_epoch] = scores[task.metric]


class Predictions(Callback):
    """The predictions for one of the test loaders: all its batches, up to a gigabyte."""

    def __init__(self, loader: int) -> None:
        self.loader, self.numbers = loader, 0
        self.batches: list[Tensor] = []
        self._own: dict[int, Tensor] = {}

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: Any,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx == self.loader and self.numbers < _KEPT_NUMBERS:
            if not is_filler(list(trainer.test_dataloaders.values())[self.loader], batch_idx):  # type: ignore[union-attr]
                self._own[batch_idx * ranks.count() + ranks.rank()] = outputs.cpu()
            self.numbers += outputs.numel() * ranks.count()

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        numbered = ChainMap(*ranks.gather(self._own))
        self.batches = [numbered[b] for b in takewhile(numbered.__contains__, count())]


class EpochBar(Callback):
    """One bar for all of training, shown on a terminal only."""

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        steps = trainer.estimated_stepping_batches
        shown = {"desc": "Training", "unit": " steps", "leave": False, "disable": None}
        self.bar = tqdm(total=steps, initial=trainer.global_step, **shown)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self.bar.update(trainer.global_step - self.bar.n)

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.set_postfix(trainer.progress_bar_metrics, refresh=False)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self.bar.close()
