"""Each test sample's share in a score, by which two predictors' scores are paired.

The norm of the shares is the score's standard error. That of a difference is the norm of the
shares' difference.
"""

import copy
import math
import warnings
from collections import ChainMap
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import torch
from pytorch_lightning import Callback, LightningModule, Trainer
from torch import Tensor
from torchmetrics import Metric

from zoo.data import batches
from zoo.data.batches import LoaderBatch
from zoo.internals.pytree import tree_map_only
from zoo.metric_specs import metric_spec
from zoo.runtime import ranks
from zoo.tasks.metrics import SampleMean
from zoo.tasks.scored import Scored, restored
from zoo.tasks.task import Task
from zoo.training.callbacks import place_of_test_batch

Counts = Tensor | dict[str, Tensor]
"""The scores of a batch's samples; or what another kind of metric counts for one sample."""


def counts_of(task: Task, prediction: Tensor, batch: LoaderBatch) -> Iterator[Counts]:
    """Yield what a batch adds to the metric. Where that is no mean, each cloud counts apart."""
    if isinstance(mean := task.new_metric().to(prediction.device), SampleMean):
        mean.each = []
        task.update_metric(mean, prediction, batch)
        yield from mean.each
        return
    for part in _by_cloud(prediction, batch):
        task.update_metric(metric := task.new_metric().to(prediction.device), *part)
        yield cast(dict[str, Tensor], metric.metric_state)


def shares_of(task: Task, counts: Sequence[Counts]) -> tuple[float, Tensor]:
    """Return the score and its shares: by the delta method for a mean, or else by the jackknife."""
    if isinstance(metric := task.new_metric(), SampleMean):
        each = torch.cat(cast(list[Tensor], counts)).double()
        value, shares = each.mean().item(), (each - each.mean()) / len(each)
        if metric.root:
            value = math.sqrt(value)
            shares = shares / (2 * value or 1.0)
        return value, shares

    def score(state: Iterable[tuple[str, Any]]) -> float:
        metric = restored(task.new_metric().cpu(), dict(state))
        metric.distributed_available_fn = lambda: False  # the counts are those of all ranks
        with warnings.catch_warnings(action="ignore"):  # that it has had no update
            return float(metric.compute()[task.metric])

    states = cast(Sequence[dict[str, Tensor]], counts)
    total = {name: sum(state[name] for state in states) for name in states[0]}
    scores = [score((name, total[name] - own[name]) for name in own) for own in states]
    without = torch.tensor(scores, dtype=torch.float64)
    shares = (without.nanmean() - without) * math.sqrt(1 - 1 / len(states))
    return score(total.items()), shares.nan_to_num()


class SampleCounts(Callback):
    """Keeps what each batch of one test loader adds to the metrics of some predictors.

    Only a batch of several clouds is counted again, since each cloud needs counts of its own.

    Args:
        splits: The name under which each predictor's metric counts that loader.
    """

    def __init__(self, loader: int, task: Task, splits: Sequence[str]) -> None:
        self._loader, self._task, self._splits = loader, task, splits
        self._own: dict[int, list[list[Counts]] | None] = {}

    def on_test_batch_start(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        batch: LoaderBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        if dataloader_idx == self._loader:
            self._metrics = list(map(cast(Scored, pl_module).running_metric, self._splits))
            states = [metric.metric_state for metric in self._metrics]
            self._before: list[Any] = tree_map_only(Tensor, Tensor.clone, states)
            for metric in self._metrics:
                if isinstance(metric, SampleMean):
                    metric.each = []

    def on_test_batch_end(
        self,
        trainer: Trainer,
        pl_module: LightningModule,
        outputs: Any,
        batch: LoaderBatch,
        batch_idx: int,
        dataloader_idx: int = 0,
    ) -> None:
        place = place_of_test_batch(trainer, dataloader_idx, batch_idx)
        if dataloader_idx != self._loader or place is None:
            return
        each = outputs if len(self._splits) > 1 else [outputs]
        try:
            counts = list(map(partial(self._added, batch), self._metrics, self._before, each))
        except (AttributeError, IndexError, RuntimeError, TypeError, ValueError):
            counts = None  # a user's metric may need whole batches, or keep lists
        self._own[place] = tree_map_only(Tensor, Tensor.cpu, counts)

    def _added(
        self, batch: LoaderBatch, metric: Metric, before: dict[str, Tensor], prediction: Tensor
    ) -> list[Counts]:
        if isinstance(metric, SampleMean):
            return list(metric.each or ())
        if len(list(_by_cloud(prediction, batch))) > 1:
            return list(counts_of(self._task, prediction, batch))
        return [{name: getattr(metric, name) - value for name, value in before.items()}]

    def on_test_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._batches = [counts for _, counts in sorted(ChainMap(*ranks.gather(self._own)).items())]

    def shares(self, predictor: int, score: float, clusters: Tensor | None) -> Tensor | None:
        """Return those of each sample or cluster, if there are several and they give `score`."""
        if not self._batches or None in self._batches:
            return None
        counts = [one for each in self._batches if each for one in each[predictor]]
        try:
            value, shares = shares_of(self._task, counts)
        except (IndexError, RuntimeError, TypeError, ValueError):  # its counts do not add up
            return None
        if clusters is not None and len(clusters) == len(shares):
            shares = clusters.unique(return_inverse=True)[1].bincount(shares)
        return shares if len(shares) > 1 and math.isclose(value, score, rel_tol=1e-4) else None


def _by_cloud(prediction: Tensor, batch: LoaderBatch) -> Iterator[tuple[Tensor, LoaderBatch]]:
    samples = batches.unpack(batch)
    sizes = batches.cloud_sizes(samples.data) if samples.is_ragged else []
    if len(sizes) < 2 or len(prediction) != sum(sizes) or batch is not samples.data:
        yield prediction, batch
        return
    columns = {
        name: value.split(sizes)
        for name, value in cast(dict, samples.plain()).items()
        if isinstance(value, Tensor) and value.shape[:1] == prediction.shape[:1]
    }
    for index, rows in enumerate(prediction.split(sizes)):
        cloud = copy.copy(batch)
        for name, parts in columns.items():
            setattr(cloud, name, parts[index])
        yield rows, cloud


def above_zero(error: float, metric: str, count: int) -> float:
    """Return a standard error, or for an accuracy of 0 or 1 how far Wilson's interval reaches."""
    return 1 / (count + 1) if metric_spec(metric).counts_samples and error < 1e-9 else error
