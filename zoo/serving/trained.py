"""A trained network or a fitted twin, with all that it needs to predict from raw input."""

import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

from zoo.runtime.documents import Document
from zoo.saving import architecture, format
from zoo.saving.spec import ModelSpec
from zoo.saving.weights import state_of
from zoo.serving import predicting
from zoo.serving.batch_model import BatchModel
from zoo.serving.predicting.handler import Predictions
from zoo.serving.twin import Twin, with_twin

# Predicting needs neither Lightning nor the kernels, so each method imports what it alone does.
if TYPE_CHECKING:
    from zoo.data.base import DataModule
    from zoo.tasks import KernelBaseline, Task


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
    def of(cls, task: "Task | KernelBaseline", data: "DataModule | None" = None) -> Self:
        """Wrap a task or a solved twin. `data` is by default what a Trainer last fitted it to."""
        from zoo.tasks import KernelBaseline
        from zoo.tasks.scored import describe_data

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
        from zoo.serving import exporting

        return exporting.export(self, path, layout)

    def save(self, path: str | os.PathLike) -> None:
        """Write the model and what it knows of its data as one file, which `zoo.load` reads."""
        if isinstance(self.model, Twin):
            from zoo.saving.twins import twin_spec

            spec = twin_spec(self.model.regressor)
        else:
            spec = ModelSpec(architecture.describe(self.model))
        spec = replace(spec, task=self.task.task_spec(), data=self.data_spec, card=self.card)
        format.write(Path(path).expanduser(), spec.to_document(), state_of(self.task))
