"""A trained network or a fitted twin, with all that it needs to predict from raw input."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Self

from torch import nn

from zoo.data import batches
from zoo.data.base import DataModule
from zoo.inference import KernelRegressor, restoring
from zoo.inference.restoring import Estimator
from zoo.internals.module_state import shallow_copy
from zoo.internals.modules import unwrapped
from zoo.runtime.documents import Document
from zoo.saving import architecture, format
from zoo.saving.spec import ModelSpec
from zoo.saving.weights import state_of
from zoo.serving import exporting, predicting
from zoo.serving.batch_model import BatchModel
from zoo.serving.predicting.handler import Predictions
from zoo.serving.twin import Twin
from zoo.tasks import KernelBaseline
from zoo.tasks.scored import describe_data
from zoo.tasks.task import Bare, Task

_LARGEST_TWIN = 10**9  # bytes; all of CIFAR-10 is 0.6 GB


class TrainedModel(BatchModel):
    """A trained network or a fitted twin, with all that it needs to predict from raw input.

    `zoo.load` gives one. `predict` takes files or data in memory, and `outputs` a batch of a
    datamodule. Called as a module, it takes a batch's inputs, and gives what its task does.

    Once a Trainer fits its `task` again, it has the new data's preparation and names, and no card.

    Attributes:
        task: The LightningModule.
        model: The bare network, or the twin in its place.
        class_names: The name of each output of a classifier.
        card: Where it comes from and what it scored, as plain values.
    """

    @classmethod
    def of(cls, task: Task | KernelBaseline, data: DataModule | None = None) -> Self:
        """Wrap a task or a solved twin. `data` is by default what a Trainer last fitted it to."""
        known = task.trained_on if data is None else None
        if isinstance(task, KernelBaseline):
            task = with_twin(task.task, task.predictor.regressor(task.kind))
        return cls.from_data(task, known or describe_data(data))

    def predict(self, raw: object, **options: object) -> Predictions:
        """Predict from raw input, which is prepared as the training data was.

        Args:
            raw: Paths, or data in memory: images, a table, arrays, functions or point clouds.
            options: Those of `zoo predict` for this kind of data, such as `batch_size`.

        Returns:
            A DataFrame with a row for each sample or point. A model of functions gives `Fields`.
        """
        return predicting.predict(self, raw, **options)

    def export(self, path: str | os.PathLike, layout: str | None = None) -> Document:
        """Write the network as a graph with free sizes, which runs without this package.

        The file is checked against PyTorch first.

        Args:
            path: Ends in `.onnx`, or in `.pt2` for `torch.export.load`.
            layout: How an operator's graph takes a function: "grid", "weighted-grid" or
                "scattered". By default as it was trained.

        Returns:
            The file's metadata, and the `difference` from PyTorch as a share of its largest output.
        """
        return exporting.export(self, path, layout)

    def save(self, path: str | os.PathLike) -> None:
        """Write the model and what it knows of its data as one file, which `zoo.load` reads."""
        if isinstance(self.model, Twin):
            spec = _twin_spec(self.model.regressor)
        else:
            spec = ModelSpec(architecture.describe(self.model))
        spec = replace(spec, task=self.task.task_spec(), data=self.data_spec, card=self.card)
        format.write(Path(path).expanduser(), spec.to_document(), state_of(self.task))


def with_twin(task: Task, regressor: KernelRegressor) -> Task:
    """A copy of the task, whose network is the twin."""
    twin = shallow_copy(task)
    twin.model, twin.raw_units = Twin(regressor, task.model), False
    return twin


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
        format.write(Path(path).expanduser(), _twin_spec(model).to_document(), {})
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


def _twin_spec(estimator: Estimator) -> ModelSpec:
    network, twin = restoring.network_of(estimator), restoring.describe(estimator)
    if isinstance(network, nn.ModuleList):
        return ModelSpec(None, twin=twin | {"networks": _described(network)})
    return ModelSpec(None if network is None else architecture.describe(network), twin=twin)


def _described(network: nn.Module) -> object:
    """The networks of a sum of kernels, in lists that are nested as the sum is."""
    if isinstance(network, nn.ModuleList):
        return list(map(_described, network))
    return None if type(network) is nn.Identity else architecture.describe(network).to_document()
