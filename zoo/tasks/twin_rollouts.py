"""A stepper's twin is fitted to single steps, and its ridge is chosen on whole rollouts."""

import math
from collections.abc import Callable, Sized
from functools import partial
from typing import cast

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import Subset

from zoo.data.base import DataModule
from zoo.data.batches import Inputs
from zoo.task_models.base import Model
from zoo.tasks.hooks import BatchHooks
from zoo.tasks.operator import OperatorRegression
from zoo.tasks.task import Task

_TRAJECTORIES = 8
_DIVERGED = 1e3  # an output, in standard units


def rollout_error(
    task: Task, data: object, device: torch.device
) -> Callable[[Model], float] | None:
    """Return what scores a model on a few trajectories, or None if the task has none.

    They are for validation, or else for training, where a rollout soon leaves the fitted inputs.
    """
    if not (isinstance(task, OperatorRegression) and task.history and isinstance(data, DataModule)):
        return None
    samples, hooks = data.splits.val or data.splits.train, BatchHooks(data, task)
    count = len(cast(Sized, samples))
    few = Subset(samples, range(0, count, math.ceil(count / _TRAJECTORIES)))
    taken = [move_data_to_device(hooks(batch), device) for batch in data.loader(few)]

    def error(model: Model) -> float:
        try:
            found = [task.errors(task.predict(b, partial(_bounded, model)), b)[0] for b in taken]
        except OverflowError:
            return math.inf
        return torch.cat(found).nanmean().item()

    return error


def _bounded(model: Model, x: Inputs) -> Tensor:
    if not ((outputs := model(x)).abs() < _DIVERGED).all():
        raise OverflowError
    return outputs
