"""Lightning's hooks on batches, for the batches that no training loop hands out."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.core.hooks import DataHooks
from pytorch_lightning.trainer.states import RunningStage, TrainerFn
from pytorch_lightning.utilities.model_helpers import is_overridden

from datamodules import DataModule
from datamodules.statistics import column_statistics
from zoo.tasks.truth import targets_of

HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
_DEFAULTS = {name: getattr(DataHooks(), name) for name in HOOKS}


def hooks_of(owner: LightningDataModule | LightningModule | None) -> list[str]:
    """The names of those that it overrides."""
    return [name for name in HOOKS if is_overridden(name, owner)]


class BatchHooks:
    """Runs the hooks on a batch, on the CPU. As in Lightning, a datamodule's replace a module's.

    Hooks often ask their trainer whether it is training. They get `trainer`, or one that tests.
    """

    def __init__(
        self,
        data: LightningDataModule | None,
        module: LightningModule | None = None,
        trainer: Trainer | None = None,
    ) -> None:
        self._hooks: dict[str, Any] = {}
        for owner in () if isinstance(data, Hooked) else (module, data):
            if names := hooks_of(owner):
                own: Any = copy.copy(owner) if owner is data else copy.deepcopy(owner)
                if owner is module:
                    own.cpu().eval()
                own.trainer = trainer or idle_trainer()
                self._hooks |= {name: getattr(own, name) for name in names}

    def __bool__(self) -> bool:
        return bool(self._hooks)

    def __call__(self, batch: Any) -> Any:
        for name in filter(self._hooks.__contains__, HOOKS):
            device = [torch.device("cpu")] if name == "transfer_batch_to_device" else []
            batch = self._hooks[name](batch, *device, 0)
        return batch


class Hooked(DataModule):
    """Put before a datamodule's class, it gives batches that have been through the hooks."""

    _unhooked: DataModule
    _hooks: BatchHooks

    @property
    def collate(self) -> Any:
        return partial(_collated, self._unhooked, self._hooks)

    def preparation(self) -> None:
        """No file holds a hook, and without it raw input would be prepared wrongly."""


def hooked(data: DataModule, module: LightningModule | None = None) -> DataModule:
    """The data, or a copy whose loaders give the batches as the module gets them in testing."""
    if isinstance(data, Hooked) or not (hooks_of(data) or hooks_of(module)):
        return data
    source = copy.copy(data)
    source.trainer = None
    source.setup("fit")  # a hook may need what this or loading works out
    _ = source.splits
    served: Any = copy.copy(source)
    served.__class__ = type(type(data).__name__, (Hooked, type(data)), dict(_DEFAULTS))
    served._unhooked, served._hooks = source, BatchHooks(source, module)
    return served


def unhooked(data: DataModule) -> DataModule:
    """What `hooked` was given, for a Trainer that runs the hooks itself."""
    if not isinstance(data, Hooked):
        return data
    source: Any = copy.copy(data)
    source.__class__ = type(data._unhooked)
    return source


@contextmanager
def without_hooks(module: LightningModule) -> Iterator[None]:
    """For batches that have been through them."""
    own = {name: vars(module)[name] for name in HOOKS if name in vars(module)}
    vars(module).update(_DEFAULTS)
    try:
        yield
    finally:
        for name in HOOKS:
            del vars(module)[name]
        vars(module).update(own)


def task_arguments(data: DataModule, module: LightningModule | None = None) -> dict[str, Any]:
    """The data's, with the statistics of the targets that its hooks leave."""
    arguments = data.description.task_arguments
    if data.description.task != "regression" or (served := hooked(data, module)) is data:
        return arguments
    with torch.random.fork_rng(devices=[]):
        y = torch.cat([targets_of(batch) for batch in served.loader(served.splits.train)])
    mean, std = column_statistics(y.reshape(len(y), -1))
    return arguments | {"target_mean": mean.tolist(), "target_std": std.tolist()}


def _collated(data: DataModule, hooks: BatchHooks, samples: Any) -> Any:
    return hooks(data.collate(samples))


def idle_trainer(training: bool = False) -> Trainer:
    """One that only says what it is doing."""
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    trainer = Trainer(accelerator="cpu", devices=1, **dict.fromkeys(quiet, False))  # type: ignore[arg-type]
    trainer.state.fn = TrainerFn.FITTING if training else TrainerFn.TESTING
    trainer.state.stage = RunningStage.TRAINING if training else RunningStage.TESTING
    return trainer
