"""Another network in a task's place: the inputs that it would get, and the score that it has."""

import copy
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from pytorch_lightning.utilities import move_data_to_device
from torch import Tensor, nn

from zoo.data.batches import LoaderBatch
from zoo.internals.pytree import tree_map_only
from zoo.kernels.inspecting import doubled
from zoo.layers.reading import NotAPerceptronError
from zoo.task_models.base import evaluating
from zoo.tasks.task import Task


def with_network(task: Task, network: nn.Module) -> Task:
    """Return a copy of the task that has this network."""
    return copy.deepcopy(task, {id(task.model): network})


@contextmanager
def recorded_inputs(network: nn.Module) -> Iterator[list[Tensor]]:
    """Collect each tensor that the network is called with."""
    inputs: list[Tensor] = []

    def record(_: nn.Module, args: tuple[object, ...]) -> None:
        if len(args) != 1 or not isinstance(args[0], Tensor):
            name = type(network).__name__
            raise NotAPerceptronError(f"Cannot resample {name}: it does not take one tensor.")
        inputs.append(args[0].detach().clone())

    with network.register_forward_pre_hook(record):
        yield inputs


def network_inputs(task: Task, loader: Iterable[LoaderBatch], most_numbers: int) -> Tensor:
    """Return what the task gives its network for the first batches, as one tensor."""
    with recorded_inputs(task.model) as inputs:
        for _ in _predictions(task, loader):
            if inputs[-1].shape[1:] != inputs[0].shape[1:]:
                raise NotAPerceptronError("Cannot resample a model whose samples differ in shape.")
            if sum(map(Tensor.numel, inputs)) >= most_numbers:
                break
    return torch.cat(inputs)


def score_of(task: Task, loader: Iterable[LoaderBatch]) -> float:
    """Return the headline score on these batches, without a Trainer or the other ranks."""
    metric = task.new_metric().to(next(task.parameters()).device)
    metric.distributed_available_fn = lambda: False
    for prediction, batch in _predictions(task, loader):
        task.update_metric(metric, prediction, batch)
    return float(metric.compute()[task.metric])


def _predictions(task: Task, loader: Iterable[LoaderBatch]) -> Iterator[tuple[Tensor, LoaderBatch]]:
    weight = next(task.parameters())
    for batch in loader:
        batch = move_data_to_device(batch, weight.device)
        if weight.dtype == torch.float64:
            batch = tree_map_only(Tensor, doubled, batch)
        with torch.no_grad(), evaluating(task):
            prediction = task.predict(batch)
        yield prediction, batch
