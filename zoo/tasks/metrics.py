"""Metrics that give their standard error too."""

import torch
from torch import Tensor
from torchmetrics import Metric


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
