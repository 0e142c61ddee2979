"""Validation and testing, which a network and its twin go through alike."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from pytorch_lightning import LightningModule
from torch import Tensor
from torchmetrics import Metric

from zoo.data.base import DataModule
from zoo.data.batches import LoaderBatch
from zoo.data.namespaces import OneNamespace
from zoo.data.preparation import DataSpec
from zoo.data.sampler import is_filler
from zoo.internals.lightning_modules import attached_trainer, given_data
from zoo.metric_specs import MetricSpec, metric_spec
from zoo.runtime.documents import Settings
from zoo.saving.values import name_of, plain
from zoo.tasks.hooks import Hooked, hooks_of


class Scored(OneNamespace, LightningModule, ABC):
    """Logs `<split>_<metric>`, where the split is train, val, test, or a loader's key in a dict."""

    metric: str
    """The name of the headline score."""
    higher_is_better: bool | None = None
    """Its direction, for a score of your own whose name and `Metric` do not state one."""

    def __init__(self) -> None:
        super().__init__()
        self._metrics: dict[str, Metric] = {}
        self.scores: dict[str, dict[str, float]] = {}
        """Each split's latest scores, in full precision."""
        self.tallies: dict[str, Metric] = {}
        """The metrics that gave them, with what they counted on all ranks."""
        self.trained_on: DataSpec | None = None
        """What a file is to know of the data that it was last fitted to."""

    @abstractmethod
    def predict(self, batch: LoaderBatch) -> Tensor:
        """Return the prediction for a batch of the datamodule, in the data's own units."""

    @abstractmethod
    def new_metric(self) -> Metric:
        """Return an empty metric, whose `compute` gives a dict of scores, headline first."""

    @abstractmethod
    def update_metric(self, metric: Metric, prediction: Tensor, batch: LoaderBatch) -> None:
        """Count a batch and what `predict` gave for it."""

    @property
    def metric_spec(self) -> MetricSpec:
        """The headline score's spec. Its direction is the task's, its name's, or its `Metric`'s."""
        task = self._task
        spec = metric_spec(task.metric)
        rises = spec.higher_is_better if task.higher_is_better is None else task.higher_is_better
        rises = task.new_metric().higher_is_better if rises is None else rises
        return replace(spec, higher_is_better=rises)

    def rises(self, monitor: str) -> bool | None:
        """Say whether a logged key, such as `val_miou`, rises as the model improves, if known."""
        score = monitor.partition("_")[2]
        is_headline = score == getattr(self._task, "metric", None)
        return (self.metric_spec if is_headline else metric_spec(score)).higher_is_better

    def validation_step(
        self, batch: LoaderBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> Tensor:
        split, loader = _named_loader("val", self.trainer.val_dataloaders, dataloader_idx)
        prediction = self.predict_step(batch, batch_idx)
        return self._score(split, prediction, batch, not is_filler(loader, batch_idx))

    def test_step(self, batch: LoaderBatch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        split, loader = _named_loader("test", self.trainer.test_dataloaders, dataloader_idx)
        prediction = self.predict_step(batch, batch_idx)
        return self._score(split, prediction, batch, not is_filler(loader, batch_idx))

    def predict_step(self, batch: LoaderBatch, batch_idx: int, dataloader_idx: int = 0) -> Tensor:
        # Mixed precision is for training: it would spoil a twin's kernel.
        with torch.autocast(self.device.type, enabled=False):
            return self.predict(batch)

    def setup(self, stage: str) -> None:
        self._metrics.clear()  # an interrupted run may have left some
        if self.trainer.precision in ("16-true", "bf16-true"):
            raise ValueError(
                f"The precision {self.trainer.precision} would round the targets and the scores. "
                "Use bf16-mixed."
            )
        if self.trainer.strategy.root_device.type == "mps":
            raise ValueError(
                "Apple's MPS has no float64, which scores and twins need. "
                "Give the Trainer accelerator='cpu'."
            )
        data, task = getattr(self.trainer, "datamodule", None), self._task
        task.meet(self._datamodule, stage)
        if task is not self and not isinstance(data, Hooked):
            for name in hooks_of(task):  # a twin's batches go through its task's hooks
                vars(self).setdefault(name, getattr(task, name))
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            monitor = str(getattr(callback, "monitor", None))
            is_lowest = getattr(callback, "mode", "") == "min"
            if is_lowest and self.rises(monitor):
                raise ValueError(
                    f"{type(callback).__name__} would seek the lowest {monitor}. "
                    "Set its mode to max."
                )

    def meet(self, data: object, stage: str) -> None:
        """Called with the datamodule, if any, before a Trainer runs this module or its twin."""

    def on_fit_start(self) -> None:
        self.trained_on = self._task.trained_on = self._described_data()

    @property
    def _task(self) -> "Scored":
        """A twin's task, or else this module."""
        return next((child for child in self.children() if isinstance(child, Scored)), self)

    def _described_data(self) -> DataSpec:
        return describe_data(self._datamodule, self._task)

    @property
    def _datamodule(self) -> object:
        """The Trainer's; or one of ours whose `train_dataloader()` was given in its place."""
        trainer: Any = attached_trainer(self)
        if trainer is None or trainer.datamodule is not None or trainer.state.fn != "fit":
            return trainer and trainer.datamodule
        loader = given_data(trainer)[0]
        data = getattr(getattr(loader, "collate_fn", None), "__self__", None)
        if not isinstance(data, DataModule) or hooks_of(data):
            return None
        samples, splits = getattr(loader, "dataset", None), data.splits
        return data if samples is splits.train or samples is splits.augmented else None

    @property
    def _training_data(self) -> object:
        """What the Trainer's `fit` was given: a datamodule, or else its loaders."""
        return self._datamodule or given_data(self.trainer)[0]

    def on_validation_epoch_end(self) -> None:
        self._log_scores([split for split in self._metrics if split != "train"])

    def on_test_epoch_end(self) -> None:
        self._log_scores(list(self._metrics))

    def running_metric(self, split: str) -> Metric:
        """Return the metric that counts a split's batches in this epoch, on this rank."""
        if split not in self._metrics:
            self._metrics[split] = self.new_metric().to(self.device)
        return self._metrics[split]

    def _score(self, split: str, prediction: Tensor, batch: LoaderBatch, counts: bool) -> Tensor:
        metric = self.running_metric(split)
        if counts:
            self.update_metric(metric, prediction.detach(), batch)
        return prediction

    def _log_scores(self, splits: list[str]) -> None:
        for split in splits:
            self.tallies[split] = self._metrics.pop(split)
            self.scores[split] = totals(self.tallies[split])
            for index, (name, value) in enumerate(self.scores[split].items()):
                self.log(f"{split}_{name}", value, prog_bar=index == 0)


def describe_data(data: object, task: LightningModule | None = None) -> DataSpec:
    """Return what a file is to know of the data. A datamodule that is not ours tells nothing."""
    if not isinstance(data, DataModule):
        return DataSpec()
    # Without the user's transform or hook, raw input would be prepared wrongly.
    transforms = [] if data.transform is None else [name_of(data.transform)]
    lost = next(iter(transforms + hooks_of(data) + hooks_of(task)), None)
    preparation = None if lost else data.preparation()
    description = data.description
    state, names, target = plain(
        [preparation and preparation.state(), description.class_names, description.target_name]
    )
    return DataSpec(state, tuple(names), target, lost)


def totals(metric: Metric) -> dict[str, float]:
    """The scores over all ranks. The metric is left with the counts of all."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*before the ``update``")  # a rank had only a filler
        values = metric.compute()
    metric.sync(process_group=metric.process_group)
    return {name: float(value) for name, value in values.items()}


def restored(metric: Metric, state: Settings) -> Metric:
    """A new metric, with another's `metric_state`."""
    for name, value in state.items():
        setattr(metric, name, value)
    return metric


def _named_loader(stage: str, loaders: object, index: int) -> tuple[str, object]:
    if isinstance(loaders, Mapping):
        name, loader = list(loaders.items())[index]
        return str(name), loader
    loader = loaders[index] if isinstance(loaders, list | tuple) else loaders
    return f"{stage}_{index}" if index else stage, loader
