"""A trained network or a fitted twin, with all that it needs to predict from raw input."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from datamodules.preparation import Preparation
from zoo.tasks.task import Task


class Output(NamedTuple):
    mean: Tensor
    """As `Task.predict` gives it: logits, or values in the data's own units."""
    std: Tensor | None
    """A twin's deviation, of the same shape and in the same units. A network has none."""


class TrainedModel(nn.Module):
    """What `zoo.load` gives."""

    def __init__(
        self,
        task: Task,
        preparation: Preparation | None,
        class_names: Sequence[str] = (),
        target_name: str = "target",
    ) -> None:
        super().__init__()
        self.task, self.preparation = task, preparation
        self.class_names, self.target_name = tuple(class_names), target_name
        self.eval()

    @property
    def model(self) -> nn.Module:
        """The bare network."""
        return self.task.model

    def forward(self, x: Any) -> Tensor:
        return self.task(x)

    @torch.no_grad()
    def outputs(self, batch: Any) -> Output:
        """For a batch as `Task.predict` takes it, on any device. They come back on the CPU."""
        return Output(self.task.predict(batch), None)
