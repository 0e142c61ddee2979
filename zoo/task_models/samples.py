"""Predictions of a class or of numbers for each sample, and of a class for each point."""

import math
from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from zoo.data.batches import LoaderBatch, unpack
from zoo.task_models.base import Model, TaskModel

SingleOutput = Literal["logit", "probability"]


class ClassificationModel(TaskModel):
    """Gives a logit for each class, `[samples, classes]`."""

    num_classes: int | None
    single_output: SingleOutput | None
    _most_classes: float

    def restore(
        self, num_classes: int | None = None, single_output: SingleOutput | None = None
    ) -> None:
        if single_output not in (None, "logit", "probability"):
            raise ValueError(f"single_output must be 'logit' or 'probability': {single_output!r}")
        self.num_classes, self.single_output = num_classes, single_output
        self._most_classes = num_classes or math.inf

    def predict(self, batch: LoaderBatch, model: Model | None = None) -> Tensor:
        logits = super().predict(batch, model)
        if self.single_output:
            logits = self._two_logits(logits)
        # Unless their number was given, the model may know classes that the data lacks.
        least, most = self.num_classes or 2, self._most_classes
        if logits.ndim != 2 or not least <= logits.shape[1] <= most:
            raise ValueError(
                f"The model gives {list(logits.shape)}, and must give one logit for each class: "
                f"[samples, {self.num_classes or 'classes'}]"
            )
        return logits

    def _two_logits(self, output: Tensor) -> Tensor:
        if output.shape[1:] not in ((), (1,)):
            raise ValueError(f"The model gives {list(output.shape)}, and not a single output")
        logit = output.reshape(-1, 1)
        if self.single_output == "probability":
            logit = logit.logit(torch.finfo(logit.dtype).eps)
        return torch.cat([-logit, logit], 1) / 2

    def deviation(self, stds: Sequence[Tensor], batch: LoaderBatch) -> Tensor:
        return stds[0].reshape(-1, 1).expand(-1, 2) / 2 if self.single_output else stds[0]


class RegressionModel(TaskModel):
    """Gives `[samples, outputs]` in the data's own units."""

    target_mean: Tensor
    target_std: Tensor

    def restore(self) -> None:
        self.configure_data()

    def configure_data(
        self, target_mean: float | Sequence[float] = 0.0, target_std: float | Sequence[float] = 1.0
    ) -> None:
        mean, std = (torch.tensor(v, dtype=torch.float64) for v in (target_mean, target_std))
        # A tensor without axes would not promote the outputs, and float32 cannot hold an offset.
        self.register_buffer("target_mean", torch.atleast_1d(mean) if mean.any() else mean)
        self.register_buffer("target_std", std)

    def predict(self, batch: LoaderBatch, model: Model | None = None) -> Tensor:
        output, samples = as_rows(super().predict(batch, model)), unpack(batch)
        # Broadcasting would give a number, and a wrong one.
        outputs = as_rows(samples.targets if samples.has_targets else output).shape[1]
        if output.shape[1] != outputs:
            raise ValueError(f"The model has {output.shape[1]} outputs for {outputs} targets")
        if self.raw_units and model is None:
            return output
        return output * self.target_std + self.target_mean

    def deviation(self, stds: Sequence[Tensor], batch: LoaderBatch) -> Tensor:
        return as_rows(stds[0]) * self.target_std


class SegmentationModel(TaskModel):
    """Gives a logit for each class, `[points, classes]`."""

    num_classes: int
    class_names: tuple[str, ...]

    def restore(self, class_names: Sequence[str] = ()) -> None:
        self.num_classes, self.class_names = len(class_names), tuple(class_names)

    def predict(self, batch: LoaderBatch, model: Model | None = None) -> Tensor:
        logits = super().predict(batch, model)
        if logits.ndim != 2 or logits.shape[1] != self.num_classes:
            raise ValueError(
                f"The model gives {list(logits.shape)}, and must give one logit for each class: "
                f"[points, {self.num_classes}]"
            )
        return logits


def as_rows(y: Tensor) -> Tensor:
    """Return `[samples, outputs]`."""
    return y.reshape(y.shape[0], -1)
