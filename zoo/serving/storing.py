"""`zoo.save`, and the twins that a comparison saves."""

import os
from pathlib import Path

from torch import nn

from zoo.data import batches
from zoo.data.base import DataModule
from zoo.inference.restoring import Estimator
from zoo.internals.modules import unwrapped
from zoo.saving import format
from zoo.saving.twins import twin_spec
from zoo.serving.trained import TrainedModel
from zoo.serving.twin import with_twin
from zoo.tasks import KernelBaseline
from zoo.tasks.task import Bare, Task

_LARGEST_TWIN = 10**9  # bytes; all of CIFAR-10 is 0.6 GB


def save(
    model: nn.Module | Estimator, path: str | os.PathLike, data: DataModule | None = None
) -> None:
    """Write a model file, which `zoo.load` reads.

    It is a safetensors file with the weights, or a twin's samples and coefficients, and with a
    description in JSON. It holds no code, and is written whole or not at all.

    Args:
        model: A task, a solved `KernelBaseline`, a fitted `KernelRegressor` or `KernelClassifier`,
            what `zoo.load` gave, or a bare network.
        path: The file, which by custom ends in `.safetensors`.
        data: The datamodule that a task was trained on, from which the file takes the preparation
            of raw input and the class names. By default the one that a Trainer last fitted it to.
    """
    if not isinstance(model, nn.Module | Estimator):
        raise TypeError(f"zoo.save takes a model and then a path, not a {type(model).__name__}")
    if isinstance(model, nn.Module):
        model = unwrapped(model)
    if data is not None and not isinstance(model, Task | KernelBaseline):
        raise ValueError(f"data goes with a task, and not with a {type(model).__name__}")
    if isinstance(model, Estimator):
        format.write(Path(path).expanduser(), twin_spec(model).to_document(), {})
        return
    if not isinstance(model, TrainedModel):
        task = model if isinstance(model, Task | KernelBaseline) else Bare(model)
        model = TrainedModel.of(task, data)
    model.save(path)


def save_twin(twin: KernelBaseline, data: DataModule, folder: Path) -> list[str]:
    """A comparison's `ntk.safetensors` and `nngp.safetensors`; or a note on why they are absent."""
    size = sum(tensor.nbytes for tensor in batches.tensors_of(twin.predictor.support))
    if size > _LARGEST_TWIN:
        return [f"The twin is not saved: its file would hold {size / 1e9:.1f} GB of samples."]
    try:
        for kind in twin.predictor.kinds:
            task = with_twin(twin.task, twin.predictor.regressor(kind))
            TrainedModel.of(task, data).save(folder / f"{kind}{format.SUFFIX}")
    except Exception as error:  # the scores may have taken hours
        return [f"The twin is not saved. {error}"]
    return []
