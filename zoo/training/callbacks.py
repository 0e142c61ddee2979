"""What a comparison records while Lightning runs."""

from collections import ChainMap
from itertools import count, takewhile
from typing import Any

from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from tqdm.auto import tqdm

from datamodules.dealing import is_filler
from zoo.training import ranks

_KEPT_NUMBERS = 2**28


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
