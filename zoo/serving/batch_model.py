"""A trained task that takes batches, on which predicting and exporting stand."""

import copy
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, Self, cast

import torch
from torch import Tensor, nn

from zoo.data.batches import LoaderBatch
from zoo.data.preparation import DataSpec, Preparation
from zoo.internals.modules import children_by_name
from zoo.internals.pytree import tree_map
from zoo.runtime.documents import Document
from zoo.serving.twin import Twin
from zoo.task_models.base import TaskModel, evaluating

if TYPE_CHECKING:
    from zoo.tasks.task import Task


class Output(NamedTuple):
    """A model's answer for a batch."""

    mean: Tensor
    """As `Task.predict` gives it: logits, or values in the data's own units."""
    std: Tensor | None
    """A twin's standard deviation, of the same shape and in the same units. A network has none."""

    def rows(self, start: int, stop: int) -> "Output":
        """Return the answer for some of the batch's samples."""
        return Output(self.mean[start:stop], None if self.std is None else self.std[start:stop])


class BatchModel(nn.Module):
    """A task with what it knows of its training data. `TrainedModel` adds raw input and files."""

    def __init__(
        self,
        task: TaskModel,
        preparation: Preparation | None,
        class_names: Sequence[str] = (),
        target_name: str = "target",
    ) -> None:
        super().__init__()
        self.task, self._trained_on = task, task.trained_on  # type: ignore[misc, assignment]
        state = preparation.state() if preparation else None
        self._data = DataSpec(state, tuple(class_names), target_name)
        self._card: Document = {}
        self.training = False  # not by `eval()`: the task may be in the midst of training

    @classmethod
    def from_data(cls, task: TaskModel, data: DataSpec) -> Self:
        """Wrap a task that was trained on the described data."""
        model = cls(task, None)
        model._learn(data)
        return model

    @property
    def task_model(self) -> TaskModel:
        """The task; or after loading, its half that predicts, until `task` is asked for."""
        return cast(TaskModel, children_by_name(self)["task"])

    @property
    def task(self) -> "Task":
        """The LightningModule. A loaded model builds it, and imports Lightning, on first use."""
        from zoo.tasks import Task

        if not isinstance(self.task_model, Task):
            self.task = Task.around(self.task_model)  # type: ignore[misc]
        return cast(Task, self.task_model)

    def _learn(self, data: DataSpec) -> None:
        names = data.class_names or tuple(getattr(self.task_model, "class_names", ()))
        self._data, self._card = replace(data, class_names=names), {}
        _ = self._data.preparation  # an unknown kind is refused now, and not at the first input

    def _follow_task(self) -> None:
        if (data := self.task_model.trained_on) is not self._trained_on and data is not None:
            self._trained_on = data
            self._learn(data)

    @property
    def data_spec(self) -> DataSpec:
        """What it knows of the data that its task was last fitted to."""
        self._follow_task()
        return self._data

    @property
    def preparation(self) -> Preparation | None:
        """The way from raw input to the model's view, if that is known."""
        return self.data_spec.preparation

    @property
    def class_names(self) -> tuple[str, ...]:
        """The name of each output of a classifier."""
        return self.data_spec.class_names

    @property
    def target_name(self) -> str:
        """The name of what a regression predicts."""
        return self.data_spec.target_name

    @property
    def lost_transform(self) -> str | None:
        """The name of the user's transform that its inputs went through, which no file holds."""
        return self.data_spec.transform

    @property
    def card(self) -> Document:
        """Where it comes from and what it scored, as plain values."""
        self._follow_task()
        return self._card

    @card.setter
    def card(self, card: Document) -> None:
        self._follow_task()
        self._card = card

    @property
    def model(self) -> nn.Module:
        """The bare network, or the twin in its place."""
        return self.task_model.model

    @property
    def is_twin(self) -> bool:
        return isinstance(self.model, Twin)

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        with nullcontext() if self.training else evaluating(self.task_model):
            return self.task_model(*args, **kwargs)

    @torch.no_grad()
    def outputs(self, batch: LoaderBatch) -> Output:
        """Predict a batch of a datamodule, in eval mode and without gradients.

        Args:
            batch: As the task's loaders give it, on any device.

        Returns:
            The `mean`, `[samples or points, ...]`, and for a twin the `std` in the same shape. Both
            are on the CPU.
        """
        batch = tree_map(self._placed, batch)
        deviations: Any = self.model.deviations() if isinstance(self.model, Twin) else nullcontext()
        with evaluating(self.task_model), deviations as stds:
            mean = self.task_model.predict(batch)
        return Output(mean.cpu(), self.task_model.deviation(stds, batch).cpu() if stds else None)

    def _placed(self, value: Any) -> Any:
        """On the weights' device, and in float64 for weights that are."""
        weight = next(self.task_model.parameters(), next(self.task_model.buffers(), None))
        if hasattr(value, "edge_attrs"):  # PyG's, which changes in place
            return copy.copy(value).apply(self._placed)
        if not isinstance(value, Tensor) or weight is None:
            return value
        is_wide = not self.is_twin and weight.dtype == torch.float64 and value.is_floating_point()
        return value.to(weight.device, weight.dtype if is_wide else value.dtype)
