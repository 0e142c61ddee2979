"""Metrics that give their standard error too, and each score's direction."""

from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from zoo.metric_specs import metric_spec


def higher_is_better(task: Any, score: str) -> bool | None:
    """Whether a task's score, such as "accuracy", rises as the model improves. None if unknown.

    A task may state it for its headline score, by an attribute of this name. Otherwise a customary
    name tells, or else the same attribute of the task's `Metric`.
    """
    is_headline = score == getattr(task, "metric", None)
    return (task.metric_spec if is_headline else metric_spec(score)).higher_is_better


class SampleMean(Metric):
    """The mean of one score for each sample, or its root, with the standard error."""

    full_state_update = False
    moments: Tensor

    def __init__(self, name: str, root: bool = False) -> None:
        super().__init__()
        self.name, self.root = name, root
        self.add_state("moments", torch.zeros(3, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, scores: Tensor) -> None:
        scores = scores.detach().double()
        count = scores.new_tensor(scores.numel())
        self.moments = self.moments + torch.stack([count, scores.sum(), scores.square().sum()])

    def compute(self) -> dict[str, Tensor]:
        count, total, squares = self.moments
        mean = total / count
        error = ((squares / count - mean**2).clamp(min=0) / count).sqrt()
        if self.root:
            mean = mean.sqrt()
            error = torch.where(mean > 0, error / (2 * mean), 0)  # the delta method
        return {self.name: mean, f"{self.name}_stderr": error}
