"""Scores with each test sample's share in their error, so that two can be paired."""

import math
import warnings
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from zoo.data import batches
from zoo.data.base import DataModule
from zoo.tasks.metrics import SampleMean
from zoo.tasks.scored import restored
from zoo.tasks.task import Task


def score(task: Task, data: DataModule, samples: Dataset, predictions: Sequence[Tensor]) -> dict:
    """`value`, and `shares`: a vector whose norm is its standard error.

    That of a difference is the norm of the shares' difference.
    """
    metric = task.new_metric()
    if not isinstance(metric, SampleMean):
        return _by_jackknife(task, data, samples, torch.cat(list(predictions)))
    kept = _Kept()
    for batch, prediction in zip(data.share(samples, 0, 1), predictions, strict=True):
        task.update_metric(cast(Any, kept), prediction, batch)
    each = torch.cat(kept).double()
    value, shares = each.mean().item(), (each - each.mean()) / len(each)
    if metric.root:
        value = math.sqrt(value)
        shares = shares / (2 * value or 1.0)  # the delta method
    return {"value": value, "shares": shares.tolist()}


def summary(scores: Sequence[dict], others: Sequence[dict] | None = None) -> dict[str, Any]:
    """The mean over seeds, less the others' seed by seed, with its spread and standard error.

    The error's square is that over the test samples, plus spread^2 / seeds.
    """
    values, shares = (np.array([one[key] for one in scores]) for key in ("value", "shares"))
    if others is not None:
        values = values - [one["value"] for one in others]
        shares = shares - [one["shares"] for one in others]
    spread = float(values.std(ddof=1)) if len(values) > 1 else None
    variance = np.square(shares.mean(0)).sum() + (spread or 0.0) ** 2 / len(values)
    return {"": float(values.mean()), "_stderr": math.sqrt(variance), "_spread": spread}


class _Kept(list):
    """Stands in for a `SampleMean`."""

    def update(self, scores: Tensor, *_: Any) -> None:
        self.append(scores)


def _by_jackknife(task: Task, data: DataModule, samples: Any, rows: Tensor) -> dict:
    """For a metric over points, whose counts add up: each cloud is left out in turn."""
    states, start = [], 0
    for index in range(len(samples)):
        batch, metric = data.collate([samples[index]]), task.new_metric()
        end = start + len(batches.unpack(batch).targets)
        task.update_metric(metric, rows[start:end], batch)
        start = end
        states.append(cast(dict[str, Tensor], metric.metric_state))

    def value(counts: Iterable[tuple[str, Any]]) -> float:
        metric = restored(task.new_metric(), dict(counts))
        metric.distributed_available_fn = lambda: False  # the first rank is here alone
        with warnings.catch_warnings(action="ignore"):  # that it has had no update
            return float(metric.compute()[task.metric])

    total = {name: sum(state[name] for state in states) for name in states[0]}
    without = np.array([value((name, total[name] - s[name]) for name in s) for s in states])
    shares = (without.mean() - without) * math.sqrt(1 - 1 / len(states))
    return {"value": value(total.items()), "shares": np.nan_to_num(shares).tolist()}
