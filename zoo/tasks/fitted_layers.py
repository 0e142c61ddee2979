"""Fits a network's `FittedLayer`s to the training data, before it is trained or gets a twin."""

from collections.abc import Iterable, Sized
from contextlib import suppress
from typing import cast

import torch
from pytorch_lightning import LightningDataModule
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from zoo.data import batches
from zoo.data.base import DataModule
from zoo.layers.fitted import fit_layers, unfitted_layers
from zoo.runtime.seeding import kept_generators
from zoo.task_models.base import evaluating
from zoo.tasks.hooks import BatchHooks, hooked
from zoo.tasks.scored import LoaderBatch, Scored

_SAMPLES = 2048


class _Seen(Exception):
    """Ends a prediction once the network's inputs are known."""


def fit_to_data(task: Scored, data: object) -> None:
    """Fit the layers that are not fitted yet, on the samples as the network gets them in testing.

    Of our datamodules it takes the same samples on every rank, spread over the training part and
    not augmented. Of another datamodule or a `DataLoader` it takes the first batches.
    """
    if not unfitted_layers(task):
        return
    inputs: list[batches.Inputs] = []

    def record(x: batches.Inputs) -> Tensor:
        inputs.append(x)
        raise _Seen

    with kept_generators(), torch.no_grad(), evaluating(task):
        for batch in _training_batches(task, data):
            with suppress(_Seen):
                task.predict(move_data_to_device(batch, task.device), record)  # type: ignore[call-arg]
            if sum(map(batches.count, inputs)) >= _SAMPLES:
                break
        if inputs:
            fit_layers(task.model, batches.join(inputs))  # type: ignore[arg-type]


def _training_batches(task: Scored, data: object) -> Iterable[LoaderBatch]:
    if isinstance(data, DataModule):
        data = hooked(data, task)
        count = len(cast(Sized, samples := data.splits.train))
        taken = min(count, _SAMPLES)
        return data.loader(Subset(samples, [i * count // taken for i in range(taken)]))
    module = data if isinstance(data, LightningDataModule) else None
    loader = module.train_dataloader() if module else data
    return map(BatchHooks(module, task), loader) if isinstance(loader, DataLoader) else ()
