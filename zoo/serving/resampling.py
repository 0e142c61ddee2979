"""`zoo.resample`."""

import itertools
import logging
from typing import overload

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader

from zoo.data import batches
from zoo.data.base import DataModule
from zoo.internals.modules import unwrapped
from zoo.resampling import STEPS, Resampling, resampled
from zoo.runtime.seeding import kept_generators
from zoo.serving.trained import TrainedModel
from zoo.tasks.hooks import hooked
from zoo.tasks.stand_ins import network_inputs, recorded_inputs, with_network
from zoo.tasks.task import Bare, Task

_log = logging.getLogger(__name__)

_MOST_NUMBERS = 2**28  # of a datamodule's samples: 1 GB
_AUGMENTED_EPOCHS = 4


@overload
def resample(  # type: ignore[overload-overlap]
    model: TrainedModel | Task, width: int, x: object = None, *, steps: int = STEPS
) -> TrainedModel: ...
@overload
def resample(
    model: nn.Module, width: int, x: object = None, *, steps: int = STEPS
) -> nn.Sequential: ...
def resample(model: nn.Module, width: int, x: object = None, *, steps: int = STEPS) -> nn.Module:
    """Return a trained MLP, continuous or plain, as stock layers of another width.

    A hidden layer is the integral of a(z) g(W(z).x + b(z)), and a layer of n units is a quadrature
    of it with n nodes. Given samples, this chooses each layer's nodes one by one, each the one that
    most lowers the squared error, and takes their weights by least squares. Then Adam moves nodes
    and weights towards the model's outputs. No labels are needed, and the model is not changed.

    Without samples, a continuous layer gets the midpoint rule. Its error falls as 1 / width^2 once
    the nodes resolve W(z), and is large before. A plain layer has no such rule, and is fitted on
    Gaussian inputs about 0. Neither error is measured, so give samples where you can.

    A finite layer that has no more units than `width` loses nothing. The further units have no
    outgoing weights.

    Args:
        model: One chain of `Linear` or `ContinuousHidden` layers and torch's activations, with any
            BatchNorm, Dropout, Flatten or fixed scaling, and a last softmax. Or a task with such a
            network, or what `zoo.load` gave.
        width: Units in each hidden layer.
        x: Samples, `[n, ...]`, or a `DataLoader` or a datamodule of ours. For a task or a loaded
            model, a datamodule or whatever `predict` takes. Few samples are joined by jittered
            copies.
        steps: Of Adam, on 256 samples each. With 0 the nodes stay where they were chosen.

    Returns:
        An `nn.Sequential` in eval mode, which `zoo.save` and `zoo.load` take. For a task or a
        loaded model, a `TrainedModel` with that network. Either has a dict `resampling`. Its
        `error` is the root mean square of the change in the outputs, each in units of its standard
        deviation, and `error_before_moving` that of the quadrature alone. Both are `measured_on` so
        many samples that the fit has not seen: a datamodule's validation split, or a tenth of `x`,
        and of few up to a quarter. With fewer than four samples, both are None.

    Raises:
        ValueError: A layer, which the message names, cannot be resampled.

    Example:
        >>> wide, x = zoo.models.MLP(4, 1, width=256, depth=1), torch.randn(1000, 4)
        >>> narrow = zoo.resample(wide, 32, x, steps=100)
        >>> narrow[0].weight.shape, narrow.resampling["error"] < 0.2
        (torch.Size([32, 4]), True)
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"zoo.resample takes a network, not a {type(model).__name__}. zoo.load reads a file."
        )
    model = unwrapped(model)
    wide = TrainedModel.of(model) if isinstance(model, Task) else model
    result: nn.Module
    if isinstance(wide, TrainedModel):
        result = resampled_model(wide, width, _inputs_for(wide, x), steps)
    elif isinstance(x, DataModule):
        task = Bare(model)
        result = resampled(model, width, *inputs_of(task, served(x, task)), steps=steps)
    else:
        result = resampled(model, width, None if x is None else _tensor_of(x), steps=steps)
    _log.info("%s", statement(vars(result)["resampling"]))
    return result


def statement(facts: Resampling) -> str:
    """Return the error that is left as a sentence."""
    if facts["error"] is None:
        return f"Resampled to width {facts['width']}. No samples are left to measure its error on."
    return (
        f"At width {facts['width']}, the outputs change by {facts['error']:.2g} of their standard "
        f"deviation ({facts['error_before_moving']:.2g} before the nodes moved), on "
        f"{facts['measured_on']:,} samples that it was not fitted to."
    )


def served(data: DataModule, task: Task) -> DataModule:
    """Return a copy of the data whose batches are those that the task is tested on."""
    data = data.as_trained(task.trained_on).capped()
    data.serve(getattr(task.model, "view", None) or data.view)
    return hooked(data, task)


def resampled_model(
    wide: TrainedModel, width: int, inputs: list[Tensor], steps: int
) -> TrainedModel:
    """Resample its network on the inputs to fit and those to measure on, where there are any."""
    network = resampled(wide.model, width, *inputs, steps=steps)
    narrow = TrainedModel.from_data(with_network(wide.task, network), wide.data_spec)
    vars(narrow)["resampling"] = facts = vars(network)["resampling"]
    narrow.card = {"resampling": facts}  # the wide one's scores are not its own
    return narrow


def inputs_of(task: Task, data: DataModule) -> list[Tensor]:
    """Return the network's inputs for the training samples, as augmented, and for validation."""
    splits = data.splits
    loader = data.loader(splits.augmented or splits.train, shuffle=True)
    epochs = itertools.repeat(loader, _AUGMENTED_EPOCHS if splits.augmented and splits.val else 1)
    with kept_generators(0):
        inputs = [network_inputs(task, itertools.chain.from_iterable(epochs), _MOST_NUMBERS)]
        if splits.val:
            inputs.append(network_inputs(task, data.loader(splits.val), _MOST_NUMBERS // 8))
    return inputs


def _inputs_for(wide: TrainedModel, x: object) -> list[Tensor]:
    require_network(wide)
    if x is None:
        return []
    if isinstance(x, DataModule):
        return inputs_of(wide.task, served(x, wide.task))
    with recorded_inputs(wide.model) as recorded:
        wide.predict(x)
    return [torch.cat(recorded)]


def require_network(model: TrainedModel) -> None:
    if model.is_twin:
        raise ValueError("A twin has no hidden layer to resample. Name the network.")


def _tensor_of(x: object) -> Tensor:
    if isinstance(x, DataLoader):
        return torch.cat([batches.unpack(batch).inputs for batch in x])
    try:
        return x if isinstance(x, Tensor) else torch.from_numpy(np.array(x, dtype=np.float64))
    except (TypeError, ValueError, RuntimeError):
        raise TypeError(
            f"x must be an array of numbers, a DataLoader or a datamodule, not a {type(x).__name__}"
        ) from None
