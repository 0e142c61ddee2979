"""Metrics that give their standard error too, and the relative L2 errors of functions."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torchmetrics import Metric

from zoo.metric_specs import LEAST_NORM
from zoo.tasks.derivatives import Mesh

Norm = Callable[..., tuple[Tensor, Tensor]]
"""A relative error with the arguments of `relative_l2`."""


class SampleMean(Metric):
    """The mean of one score for each sample, or its root, with the standard error."""

    full_state_update = False
    moments: Tensor

    def __init__(self, name: str, root: bool = False) -> None:
        super().__init__()
        self.name, self.root = name, root
        self.each: list[Tensor] | None = None
        """Set it to a list, to which each update then adds its scores."""
        self.add_state("moments", torch.zeros(3, dtype=torch.float64), dist_reduce_fx="sum")

    def update(self, scores: Tensor) -> None:
        scores = scores.detach().double()
        if self.each is not None:
            self.each.append(scores.flatten())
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


def relative_l2(
    prediction: Tensor, target: Tensor, weights: Tensor, size: Tensor, least: float = 0.0
) -> tuple[Tensor, Tensor]:
    """sqrt(sum w (prediction - target)^2 / sum w target^2) for each sample, and where that is 0/0.

    `weights` broadcast against the target. `size` is a typical target value, and stands in for a
    target that is zero everywhere. No target counts as smaller than `least` times `size`.
    """
    weights = weights.expand(len(weights), *target.shape[1:]).flatten(1)
    # In these units no square leaves float32's range, and a typical target's norm is 1.
    factors = (weights / weights.sum(1, keepdim=True)).sqrt() / size
    error, norm = (
        torch.linalg.vector_norm(values.flatten(1).where(weights > 0, 0) * factors, dim=1)
        for values in (prediction - target, target)
    )
    if least:
        return error / norm.clamp(min=least), norm < least
    is_zero = norm == 0
    return error / norm.masked_fill(is_zero, 1), is_zero


def relative_h1(
    mesh: Mesh,
    periods: Sequence[float],
    prediction: Tensor,
    target: Tensor,
    _: Tensor,
    size: Tensor,
    least: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """As `relative_l2`, in the norm with |f|^2 = int f^2 + |grad f|^2 on the unit cube."""
    both = torch.stack([prediction, target], 1).reshape(len(target), -1, *mesh.shape)
    slopes, weights = mesh.slopes(both, periods)
    prediction, target = torch.cat([both.flatten(2), slopes], 2).chunk(2, 1)
    weights = torch.cat([mesh.weights.flatten(2), weights], 2)
    return relative_l2(prediction, target, weights, size, least)


def standardised_l2(
    prediction: Tensor,
    target: Tensor,
    weights: Tensor,
    mean: Tensor,
    std: Tensor,
    norm: Norm = relative_l2,
) -> tuple[Tensor, Tensor]:
    """`relative_l2` of (values - mean) / std, which no channel's unit or offset changes.

    Predicting the mean scores 1. `mean` and `std` broadcast against the target. A channel that was
    constant in training is measured against its value.
    """
    scale = std.where(std > 0, mean.abs().where(mean != 0, 1))
    prediction, target = ((values - mean) / scale for values in (prediction, target))
    return norm(prediction, target, weights, weights.new_ones(()), LEAST_NORM)


def nrmse(prediction: Tensor, target: Tensor, weights: Tensor, dim: int) -> Tensor:
    """PDEBench's nRMSE of each sample: the mean of RMSE / the target's RMS by frame and channel.

    Both are plain means over the last `dim` axes, at the points whose weight is not 0. A target
    that is zero everywhere has no such ratio, and is left out.
    """
    error, norm = (
        values.where(weights > 0, 0).flatten(-dim).double().norm(dim=-1).flatten(1)
        for values in (prediction - target, target)
    )
    return (error / norm).where(norm > 0, 0).sum(1) / (norm > 0).sum(1).clamp(min=1)


class MeanRelativeL2(SampleMean):
    """It also counts the targets that are too small to divide by, and averages `others` scores."""

    higher_is_better = False
    zero_targets: Tensor
    sums: Tensor

    def __init__(self, name: str, others: Sequence[str] = ()) -> None:
        super().__init__(name)
        self.others = others
        self.add_state("zero_targets", torch.tensor(0), dist_reduce_fx="sum")
        if others:
            self.add_state("sums", torch.zeros(len(others)).double(), dist_reduce_fx="sum")

    def update(self, scores: Tensor, is_zero: Tensor, *others: Tensor) -> None:  # type: ignore[override]
        super().update(scores)
        self.zero_targets = self.zero_targets + is_zero.sum()
        if others:
            self.sums = self.sums + torch.stack([other.detach().double().sum() for other in others])

    def compute(self) -> dict[str, Tensor]:
        others = {name: self.sums[at] / self.moments[0] for at, name in enumerate(self.others)}
        return super().compute() | {"zero_targets": self.zero_targets} | others
