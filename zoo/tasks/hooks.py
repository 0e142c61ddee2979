"""The user's code on batches: Lightning's hooks, outside a training loop, and a transform."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from pytorch_lightning import LightningDataModule, LightningModule, Trainer
from pytorch_lightning.core.hooks import DataHooks
from pytorch_lightning.plugins.environments import LightningEnvironment
from pytorch_lightning.trainer.states import RunningStage, TrainerFn
from pytorch_lightning.utilities.model_helpers import is_overridden

from zoo.data.base import DataModule
from zoo.data.batches import LoaderBatch, unpack
from zoo.data.statistics import column_statistics
from zoo.runtime.documents import Document, Keywords, State
from zoo.runtime.seeding import kept_generators

HOOKS = "on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer"
_DEFAULTS = {name: getattr(DataHooks(), name) for name in HOOKS}
_TRAINING = "optimizer", "schedule"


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
        self._owners: Document = {}
        """For each hook, the copy of the datamodule or module that runs it."""
        for owner in () if isinstance(data, Hooked) else (module, data):
            if names := hooks_of(owner):
                own: Any = copy.copy(owner) if owner is data else copy.deepcopy(owner)
                if owner is module:
                    own.cpu().eval()
                own.trainer = trainer = trainer or idle_trainer()
                self._owners |= dict.fromkeys(names, own)
        self._trainer = trainer

    def __bool__(self) -> bool:
        return bool(self._owners)

    def __call__(self, batch: LoaderBatch) -> Any:
        for name in filter(self._owners.__contains__, HOOKS):
            device = [torch.device("cpu")] if name == "transfer_batch_to_device" else []
            batch = getattr(self._owners[name], name)(batch, *device, 0)
        return batch

    def __getstate__(self) -> State:
        """For a worker that is not forked: no Trainer, but what it is doing, and in which epoch."""
        owners = {name: copy.copy(owner) for name, owner in self._owners.items()}
        for owner in owners.values():
            owner.trainer = None
            if isinstance(owner, LightningModule):  # a recipe's are closures, and no hook's concern
                vars(owner).update((key, None) for key in _TRAINING if key in vars(owner))
        doing = self._trainer and (self._trainer.training, self._trainer.current_epoch)
        return {"owners": owners, "doing": doing}

    def __setstate__(self, state: State) -> None:
        self._owners, self._trainer = state["owners"], None
        if state["doing"]:
            self._trainer = idle_trainer(*state["doing"])
        for owner in self._owners.values():
            owner.trainer = self._trainer


class Hooked(DataModule):
    """Put before a datamodule's class, it gives batches that have been through the hooks."""

    _unhooked: DataModule
    _hooks: BatchHooks

    @property
    def collate(self) -> Any:
        return partial(_collated, self._unhooked, self._hooks)

    def __reduce__(self) -> tuple[Any, ...]:
        """No import path leads to the class, so a pickle makes it again."""
        return _blank, (type(self._unhooked),), self.__getstate__()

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
    served = _blank(type(data))
    vars(served).update(vars(source))
    served._unhooked, served._hooks = source, BatchHooks(source, module)
    return served


def _blank(kind: type) -> Any:
    """An object without attributes, of the hooked form of a datamodule's class."""
    return object.__new__(type(kind.__name__, (Hooked, kind), dict(_DEFAULTS)))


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


def task_arguments(data: DataModule, module: LightningModule | None = None) -> Keywords:
    """The data's, with the statistics of the targets that its hooks leave."""
    arguments = data.description.task_arguments
    if data.description.task != "regression" or (served := hooked(data, module)) is data:
        return arguments
    with kept_generators():
        y = torch.cat([unpack(batch).targets for batch in served.loader(served.splits.train)])
    mean, std = column_statistics(y.reshape(len(y), -1))
    return arguments | {"target_mean": mean.tolist(), "target_std": std.tolist()}


def _collated(data: DataModule, hooks: BatchHooks, samples: object) -> Any:
    return hooks(data.collate(samples))


def idle_trainer(training: bool = False, epoch: int = 0) -> Trainer:
    """One that only says what it is doing."""
    quiet = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
    alone = LightningEnvironment()  # SLURM's would check the job's tasks against this one device
    trainer = Trainer(accelerator="cpu", devices=1, plugins=alone, **dict.fromkeys(quiet, False))  # type: ignore[arg-type]
    trainer.fit_loop.epoch_progress.current.completed = epoch
    trainer.state.fn = TrainerFn.FITTING if training else TrainerFn.TESTING
    trainer.state.stage = RunningStage.TRAINING if training else RunningStage.TESTING
    return trainer
